"""Lining up pictures that have no object, and the marks in which they differ."""

import pytest
import torch

from cfxlib.data.geometry import blurred
from cfxlib.graft.maps import pixels_of
from cfxlib.graft.regions import MARKS, exposure, marks_in, slide


@pytest.mark.parametrize("seed", range(8))
def test_two_crops_of_one_picture_are_shifted_by_how_far_apart_they_were_cut(seed):
    generator = torch.Generator().manual_seed(seed)
    whole = blurred(torch.rand(3, 320, 320, generator=generator), 3)
    height, width = [(28, 28), (60, 90), (224, 224), (256, 200)][seed % 4]
    x, y = torch.randint(-height // 8, height // 8, (2,), generator=generator).tolist()
    query, donor = (whole[:, 32 + v :, 32 + u :][:, :height, :width] for u, v in ((x, y), (0, 0)))
    assert (slide(query, donor) - pixels_of(query) - complex(x, y)).abs().max() < 1.5


@pytest.mark.parametrize("grain", [0, 1], ids=["blank", "noise"])
def test_pictures_with_nothing_in_common_stay_as_they_lie(grain):
    query, donor = grain * torch.rand(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    assert slide(query, donor).equal(pixels_of(query))


def test_the_exposure_is_found_though_there_is_a_mark_and_a_black_surround():
    query = torch.zeros(3, 150, 150)
    query[:, 40:110, 40:110] = 0.5
    gain = torch.tensor([1.25, 1, 0.8])[:, None, None]
    donor = query / gain
    donor[:, 60:80, 60:80] = 1
    assert torch.allclose(exposure(query, donor), gain, atol=0.01)
    for too_dark in (0 * query, 0.4 * query):
        assert exposure(too_dark, donor).equal(torch.ones(3, 1, 1))


def test_marks_come_strongest_first_and_a_faint_bridge_does_not_join_them():
    contrast = torch.zeros(224, 224)
    contrast[48:52, 20:200], contrast[40:60, 20:40], contrast[30:70, 150:200] = 0.2, 1, 1
    large, small = marks_in(contrast, torch.tensor(0.0))
    assert large[50, 170] >= 1 and small[50, 30] >= 1
    assert large[50, 30] + small[50, 170] + (large + small)[50, 100] < 1e-3


@pytest.mark.parametrize(("spots", "count"), [(0, 0), (7, MARKS)])
def test_there_are_no_marks_in_a_blank_map_and_only_a_few_of_many(spots, count):
    contrast = torch.zeros(224, 224)
    for spot in range(spots):
        contrast[100:110, 30 * spot : 30 * spot + 10] = 1
    assert len(marks_in(contrast, torch.tensor(0.0))) == count
