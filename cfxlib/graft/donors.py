"""How the distractors are to be laid on the query, and which have most to give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from cfxlib.graft.align import match
from cfxlib.graft.cut_outs import purity, refocus
from cfxlib.graft.kinds import AKIN, QUORUM, affinity, are_bare, is_flat, stand_out
from cfxlib.graft.maps import sampled
from cfxlib.graft.presence import look_apart
from cfxlib.graft.regions import slide
from cfxlib.graft.subjects import Finder, Subject

POSED = 0.25  # the agreement above which two objects count as being in one pose
DISTANT = 0.38  # the affinity below which parts are of use only from an object in the same pose

# Scans and textures match after a shift, birds and dogs after a warp, and insects not at all.
# A dog is unlike birds, and a view with no animal in it is bare.
Layout = Literal["registered", "posed", "loose", "unlike", "bare"]


@dataclass(frozen=True)
class Donors:
    """The distractors that are worth trying, by their numbers in a `Finder`."""

    layout: Layout
    best: list[int]  # by their fit and the model's certainty together
    surest: list[int]  # by that certainty alone
    handicaps: dict[int, float]  # what it adds to a graft's cost to be a weak example
    usual_margin: float  # by which the target leads in them


def choose_donors(
    finder: Finder, margins_of: Callable[[Tensor], Tensor], count: int, seed: int
) -> Donors:
    """Rank the distractors that fit best. The model sees only those, twice `count` of them."""
    layout, fitness = _fitness(finder, seed)
    fitness, near = (each[: 2 * count] for each in fitness.sort(descending=True, stable=True))
    margins = margins_of(finder.images[1 + near])
    usual = max(float(margins.abs().median()), 1e-6)
    sureness = (margins / usual).clamp(max=2.5)
    ranked = (fitness + 0.15 * sureness).argsort(descending=True, stable=True)
    best = (1 + near[ranked]).tolist()
    surest = (1 + near[margins.argsort(descending=True, stable=True)]).tolist()
    # A part of a doubtful example may flip the model without showing what the class is like.
    # Cut-outs need no such handicap, as each is shown to the model alone.
    behind = (sureness[ranked[:count]].quantile(0.75) - sureness[ranked]) * (layout != "loose")
    handicaps = dict(zip(best, (0.2 * behind).clamp(0, 0.3).tolist(), strict=True))
    return Donors(layout, best, surest, handicaps, usual)


def _fitness(finder: Finder, seed: int) -> tuple[Layout, Tensor]:
    """How well each distractor suits the query. Objects may be looked for again, in `finder`."""
    if are_bare(finder):
        look_apart(finder)
        return "bare", _closeness(finder)
    if is_flat(finder):
        return "registered", _closeness(finder)
    query, *others = finder.rough
    agreements = torch.tensor([match(query, other, seed).agreement for other in others])
    # One that stands out has a good outline in any pose. A second look for what such objects share
    # would find the table that they lie on.
    is_clear = stand_out(finder) or len(others) < QUORUM
    has_a_match = bool(agreements.max() > POSED)
    if not (is_clear or has_a_match or share_poses(others, seed)):
        refocus(finder)
        return "loose", _wholeness(finder)
    if affinity(finder) < (AKIN if has_a_match else DISTANT):
        look_apart(finder)
        return "unlike", _wholeness(finder)
    return "posed", agreements


def _closeness(finder: Finder) -> Tensor:
    """How little each distractor differs from the query, once they are lined up."""
    query, *others = finder.images
    slid = torch.stack([sampled(other, slide(query, other)) for other in others])
    return -3 * (slid - query).abs().mean((1, 2, 3))


def _wholeness(finder: Finder) -> Tensor:
    """How fit each one's object is to move whole: large, clean and not cut by the frame."""
    enough = 0.18 * max(finder.images.shape[2:])
    merits = [
        0.05 * min(1, one.radius / enough) + 0.7 * purity(finder, n, one) - 0.1 * one.cut
        for n, one in enumerate(finder.rough[1:], 1)
    ]
    return torch.tensor(merits)


def share_poses(objects: Sequence[Subject], seed: int) -> bool:
    """Whether each nearly agrees with the next on average, as birds do and insects do not.

    Then a query that agrees with none is the odd one out, and still has a good outline.
    """
    agreements = [match(one, other, seed).agreement for one, other in pairwise(objects)]
    return sum(agreements) > 0.8 * POSED * len(agreements)
