"""Grafts between a class that shows an object and one that shows none."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import cfxlib
from cfxlib.data.toybird_scenes import paint_scene
from cfxlib.graft.maps import regrown, without

WHOLE = cfxlib.Geometry((224, 224))


def scene(seed):
    painted = paint_scene(np.random.default_rng(seed), 448, np.array([0.5, 0.7]))
    return painted.convert("RGB").reduce(2)


def perched(bird, seed):
    """A bird in that scene, and where it is."""
    drawn = bird.draw(224)
    return Image.composite(drawn.photo, scene(seed), Image.fromarray(drawn.mask)), drawn.mask


def changed(result, photo):
    return (np.asarray(result.photo) != np.asarray(photo)).any(2)


@pytest.fixture(scope="module")
def trap(resnet18, birds, tmp_path_factory):
    """A model that tells whether there is a bird, and the folder of its photos."""
    root = tmp_path_factory.mktemp("trap")
    for name in ("bird", "empty"):
        (root / name).mkdir()
    for n, bird in enumerate(birds.train[:8]):
        perched(bird, n)[0].save(root / f"bird/{n}.png")
        scene(n).save(root / f"empty/{n}.png")
    return cfxlib.fit_head(cfxlib.load_classifier("resnet18", geometry=WHOLE), root), root


def test_a_bird_is_taken_out_whole_and_its_record_names_no_distractor(trap, birds, tmp_path):
    (clf, root), (photo, bird) = trap, perched(birds.test[0], 50)
    result = cfxlib.explain(clf, photo, root / "empty")
    saved = result.save(tmp_path / "why")
    [part] = json.loads((saved / "result.json").read_text())["parts"]
    assert (part["kind"], part["distractor"]) == ("removal", None)
    assert clf(WHOLE.image(Image.open(saved / "counterfactual.png"))[None]).argmax() == 1
    assert changed(result, photo).sum() < 2.5 * bird.sum()
    before, after = ((WHOLE.image(x) - WHOLE.image(scene(50))).abs() for x in (photo, result.photo))
    assert after[:, bird].mean() < 0.4 * before[:, bird].mean()


def test_the_same_view_empty_gives_what_is_really_behind_the_bird(trap, birds):
    (clf, root), (photo, _) = trap, perched(birds.test[0], 3)
    result = cfxlib.explain(clf, photo, root / "empty")
    assert result.distractors[result.record()["parts"][0]["distractor"]].endswith("3.png")
    assert (WHOLE.image(result.photo) - WHOLE.image(scene(3))).abs().mean() < 0.003


@pytest.mark.parametrize("within", [None, (0, 100, 130, 224)])
def test_an_empty_view_gets_one_small_bird_where_it_may_change(trap, within):
    clf, root = trap
    result = cfxlib.explain(clf, scene(50), root / "bird", within=within)
    assert result.flipped and [part.kind for part in result.details.parts] == ["object"]
    moved = changed(result, scene(50))
    assert moved.mean() < 0.15 and not (within and (moved[:100].any() or moved[:, 130:].any()))


def test_a_bird_that_the_crop_cuts_is_put_in_whole(birds):
    def red(images):
        amount = (images[:, 0] - images[:, 1:].amax(1) - 0.4).clamp(min=0).mean((1, 2))
        return (3000 * amount - 1).clamp(max=3)[:, None] * torch.tensor([-1, 1])

    clf = cfxlib.load_classifier(red, geometry=cfxlib.Geometry(224, 224), mean=[0], std=[1])
    drawn, wide = birds.test[0].draw(224), Image.new("RGB", (448, 224), (150, 170, 190))
    columns = drawn.mask.any(0).nonzero()[0]
    tail = drawn.part_masks["tail"].nonzero()[1].mean()
    # The crop, from 112 to 336, then ends a quarter of the way along the bird from its tail.
    edge, share = (112, 0.25) if tail < columns.mean() else (336, 0.75)
    left = edge - int(np.quantile(columns, share))
    wide.paste(drawn.photo, (left, 0), Image.fromarray(drawn.mask))
    [part] = cfxlib.explain(clf, scene(50), [wide]).details.parts
    taken = 112 + part.sources.real[part.pasted] - left
    assert part.kind == "object"
    assert (taken.min(), taken.max()) == pytest.approx((columns[0], columns[-1]), abs=12)


@pytest.mark.parametrize("is_put_in", [True, False])
def test_a_survey_says_that_it_is_the_whole_object(trap, birds, is_put_in):
    clf, root = trap
    photo = scene(50) if is_put_in else perched(birds.test[0], 50)[0]
    found = cfxlib.survey(clf, [photo], root / ("bird" if is_put_in else "empty"))
    assert [group.name for group in found.groups] == ["the whole object"]


def test_a_wide_hole_at_the_edge_is_filled_with_grain_and_no_streaks():
    grain = 0.3 + 0.4 * torch.rand(3, 224, 224, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(224, 224)
    mask[:, 60:] = 1
    streaked, filled = (
        fill(grain * (1 - mask), mask)[:, :, 150:].diff().abs().mean()
        for fill in (without, regrown)
    )
    assert streaked < 0.02 and filled == pytest.approx(grain.diff().abs().mean(), rel=0.25)
