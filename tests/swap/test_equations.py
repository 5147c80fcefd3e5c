"""Each of the papers' equations, on a case worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import tensor

from cfxlib.swap import cells as shared
from cfxlib.swap import partswap, rivals, wsae


def test_eq_3_layer_cam():
    weights = tensor([[2.0, -1, 1], [-3, 4, 1]])  # the gradient: 2 channels at 3 cells
    cells = tensor([[1.0, 5, -2], [7, 0.5, 1]]).view(1, 2, 1, 3)
    cam = wsae.layer_cam(
        SimpleNamespace(head=lambda x: (x[:, :, 0] * weights).sum((1, 2))[:, None]), cells, 0
    )
    assert cam.tolist() == [[2 * 1, 4 * 0.5, 0]]  # the last is ReLU(-2 + 1)


def test_eq_4_weighted_semantic_map():
    found = wsae.weighted_semantic_map(tensor([8.0, 4, 1, 0]), tensor([False, True, True, True]))
    assert found.tolist() == [0, 4, 1, 0]


def test_eq_5_allowed_pairs():
    pairs = wsae.allowed_pairs(tensor([True, False]), tensor([[False, True], [True, True]]))
    assert pairs.nonzero().tolist() == [[0, 1], [0, 2], [0, 3]]


def test_eq_6_softmax_over_cells_that_are_not_zero():
    weights = wsae.cell_weights(tensor([math.log(2), 0, math.log(6)]))
    assert weights.tolist() == pytest.approx([0.25, 0, 0.75])
    assert wsae.cell_weights(torch.zeros(2), scaled=True).tolist() == [0, 0]
    scaled = wsae.cell_weights(tensor([50.0, 0, 100]), scaled=True)
    assert float(scaled[2] / scaled[0]) == pytest.approx(math.exp(0.5))


@pytest.mark.parametrize(
    ("t", "eq_9", "eq_8"),
    [
        (0.3, [3], []),
        (0.4, [3], []),
        (0.5, [3, 0], [3]),
        (0.8, [3, 0, 4], [3, 0]),
        (1, [3, 0, 4, 2], [3, 0, 4, 2]),
    ],
)
def test_eq_7_to_9_editing_sequence(t, eq_9, eq_8):
    weights = tensor([0.3, 0, 0.1, 0.4, 0.2])
    assert wsae.editing_sequence(weights, t).nonzero()[:, 0].tolist() == sorted(eq_9)
    assert wsae.editing_sequence(weights, t, selection=False).nonzero()[:, 0].tolist() == sorted(
        eq_8
    )


def test_eq_10_and_11_similarity():
    # One cell a photo: the query points along x; the distractors along x, along y and between.
    cosine = shared.cosines(tensor([[2.0, 0], [5, 0], [0, 1], [3, 4]])[..., None, None], (1, 1))
    assert cosine[0].tolist() == pytest.approx([1, 0, 0.6])
    total = math.log(math.exp(10) + math.exp(0) + math.exp(6))
    assert wsae.similarity_score(cosine, 0.1)[0].tolist() == pytest.approx(
        [10 - total, -total, 6 - total], abs=1e-5
    )


def test_u_is_a_share_of_the_pairs_that_are_left():
    cosine, allowed = (
        tensor([[0.9, 0.8, 0.1], [0.3, 0.7, 0.2]]),
        tensor([[0, 0, 1], [1, 1, 1]]).bool(),
    )
    assert shared.best_share(cosine, 0.5, allowed).nonzero().tolist() == [[1, 0], [1, 1]]
    assert not shared.best_share(cosine, 0.5, allowed & False).any()


def test_a_part_with_one_counterpart_outscores_plain_feathers():
    beak, feather = [1.0, 0], [0, 1.0]
    photos = tensor([[beak, feather, feather, feather], [feather, feather, feather, beak]])
    patches = photos.mT.unflatten(2, (2, 2))
    counts = partswap.part_matches(patches, torch.ones(2, 2, 2), (2, 2), 0.01).exp() - 1e-3
    expected = tensor([[0, 0, 0, 1.0]] + [[1 / 9, 1 / 9, 1 / 9, 0]] * 3)
    assert torch.allclose(counts, expected, atol=1e-5)


def test_scouts_map():
    # Logits are channel sums, 9 and 4. Attributions are (2, 3, 4) and (0, 1, 3); confidence is
    # their difference, (2, 2, 1).
    cells = tensor([[2.0, 3, 4], [0, 1, 3]]).view(1, 2, 1, 3)
    found = rivals.discriminant_map(SimpleNamespace(head=lambda x: x.sum((2, 3))), cells, 0, 1)
    assert found.tolist() == [[2 * 3 * 2, 3 * 2 * 2, 0]]


def test_attribute_edits():
    first = frozenset({("wing", "blue"), ("wing", "black"), ("beak", "cone")})
    second = frozenset({("wing", "red"), ("beak", "cone"), ("tail", "fan")})
    assert rivals.attribute_edits(first, second) == 3  # replace a colour, delete one, add the tail
