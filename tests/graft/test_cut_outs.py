"""Objects with no pose in common, on shapes and features whose answer is known."""

import cmath

import pytest
import torch
from torch.nn.functional import normalize

from cfxlib.graft import subjects
from cfxlib.graft.cut_outs import covering, heart, purity, refocus
from cfxlib.graft.maps import pixels_of, sampled
from cfxlib.graft.subjects import Finder, Subject

PIXELS = pixels_of(torch.empty(96, 128))
EVERYWHERE = torch.ones(96, 128)


def wedge(centre, turn=0.0, is_mirrored=False):
    """A right triangle with its centroid there, which no turn makes into its mirror image."""
    z = (PIXELS - centre) * cmath.rect(1, -turn)
    x, y = (-z.real if is_mirrored else z.real) + 20, z.imag + 10
    return ((x > 0) & (y > 0) & (x / 60 + y / 30 < 1)).float()


def set_down(old, room=EVERYWHERE, radius=None):
    donor = Subject(torch.zeros(3, 96, 128), wedge(60 + 45j), None, None, None)
    return sampled(donor.mask[None], covering(old, room, donor, radius or donor.radius))[0]


@pytest.mark.parametrize("turn", [0, 0.8, -0.4])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_cut_out_is_moved_turned_and_mirrored_to_hide_the_old_object(turn, is_mirrored):
    old = wedge(72 + 50j, turn, is_mirrored)
    assert (set_down(old) * old).sum() > 0.85 * old.sum()


def test_a_cut_out_has_the_size_asked_for_and_keeps_to_its_room():
    new = set_down(wedge(100 + 50j), (PIXELS.real < 90).float(), radius=12)
    assert new.sum() == pytest.approx(torch.pi * 12**2, rel=0.05)
    assert new[:, 60:90].sum() > 0.8 * new.sum()


def test_a_flower_that_few_objects_share_is_told_from_the_insect(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    insect, flower, *grounds = normalize(torch.randn(8, 384, generator=generator), dim=1)
    patches = torch.stack(grounds)[:, :, None, None].repeat(1, 1, 14, 14)
    patches[:, :, 2:7, 2:7] = insect[:, None, None]
    patches[:2, :, 7:12, 2:7] = flower[:, None, None]  # the query's, and one distractor's
    monkeypatch.setattr(subjects, "patch_features", lambda *_: (patches, torch.ones(6, 14, 14)))
    finder = Finder(torch.zeros(6, 3, 224, 224), torch.device("cpu"))
    finder.look_for(lambda n, grid: (grid - grounds[n][:, None, None]).any(0).float())
    assert [round(purity(finder, n, finder.rough[n]), 1) for n in (1, 2)] == [0.5, 1]

    refocus(finder)
    only_the_insect = torch.zeros(14, 14)
    only_the_insect[2:7, 2:7] = 1
    torch.testing.assert_close(finder.maps, only_the_insect.expand(6, -1, -1), atol=0.01, rtol=0)
    assert heart(finder)[32:112, 32:112].sum() > 0.9 * heart(finder).sum()
