"""partswap, which is ours: swap parts that choose each other, with no annotation and no mask."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from cfxlib.method import PositiveShare, Temperature, Weight
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import FINE_SIDE, objectness, patch_features
from cfxlib.swap.cells import Count, Swap, best_share, part_cosines, swap_cells
from cfxlib.swap.scoring import project

FINE_GRID = 14 * 14  # a vision transformer's


def part_matches(
    patches: Tensor, on_object: Tensor, grid: tuple[int, int], temperature: float
) -> Tensor:
    """The log of how many patches two cells have that choose each other, (h*w, N*h*w).

    A softmax each way is a soft mutual nearest neighbour. It is high for a beak or an eye, which
    has one counterpart, and low for plain feathers, which have many.
    """
    unit, inside = normalize(patches.flatten(2), dim=1), on_object.flatten(1)
    one_patch = torch.eye(unit.shape[2]).unflatten(1, patches.shape[2:])
    in_cell = normalize(adaptive_avg_pool2d(one_patch, grid).flatten(1), p=1).to(unit)  # (P, h*w)
    own, counts = in_cell * inside[0, :, None], []
    for theirs, their_object in zip(unit[1:], inside[1:], strict=True):
        logits = project(unit[0].T.contiguous(), theirs / temperature)  # (P, P)
        mutual = logits.softmax(0) * logits.softmax(1)
        counts.append(own.T @ mutual @ (in_cell * their_object[:, None]))
    return (torch.cat(counts, 1) + 1e-3).log()


def attention_drawn(attention: Tensor, grid: tuple[int, int]) -> Tensor:
    """The log of the attention that both cells of a pair draw, (h*w, N*h*w)."""
    drawn = adaptive_avg_pool2d(attention.cpu(), grid).flatten(1).log().to(attention.device)
    return drawn[0, :, None] + drawn[1:].flatten()


def partswap(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    similarity: Literal["parts", "dino", "own"] = "parts",  # mutual matches, or plain cosines
    weight: Weight = 0.5,  # of the match, beside the target's log probability
    temperature: Temperature = 0.07,  # of the match's softmaxes
    salience: Weight = 0.5,  # the weight of DINOv2's attention, beside the match
    u: PositiveShare = 1.0,  # the share of the pairs, the best matched, that is kept
    finish: Weight = 0.3,  # added to the score of an edit that flips the class
    max_distractors: PositiveInt = 20,
    shortlist: Count | None = None,  # pairs scored an edit: 64, or 4 on a grid of 14 x 14 or more
    max_edits: Count = 0,
) -> Swap:
    """Goyal's search over many distractors, with a bonus for cells that show the same part."""
    distractors = distractors[:max_distractors]
    if similarity == "parts":
        patches, attention = patch_features([photo, *distractors], clf.device, FINE_SIDE)
        match = part_matches(patches, objectness(patches, attention), clf.grid, temperature)
        ranking = match = match + salience * attention_drawn(attention, clf.grid)
    else:
        ranking = part_cosines(clf, photo, distractors, similarity)
        match = (ranking / temperature).log_softmax(1)
    if shortlist is None:
        # On a fine grid an edit is a small step, which the gradient foresees well.
        shortlist = 4 if len(match) >= FINE_GRID else 64
    options = {"finish": finish, "shortlist": shortlist, "max_edits": max_edits}
    allowed, bonus = best_share(ranking, u), weight * match
    made = swap_cells(clf, photo, distractors, target, allowed=allowed, bonus=bonus, **options)
    return replace(made, settings={"shortlist": shortlist})
