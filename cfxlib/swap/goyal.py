"""Goyal et al. 2019: the greedy search, with every pair of cells allowed."""

from pydantic import PositiveInt
from torch import Tensor

from cfxlib.models.classifier import Classifier
from cfxlib.swap.cells import Count, Swap, swap_cells


def goyal(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    max_distractors: PositiveInt = 1,  # how many of those given are used
    shortlist: Count = 0,  # pairs scored for each edit; 0 is the exact search
    max_edits: Count = 0,  # the edits after which it gives up; 0 is no limit
) -> Swap:
    """Swap in the cell that most raises the target's probability, until the class flips."""
    distractors = distractors[:max_distractors]
    return swap_cells(clf, photo, distractors, target, shortlist=shortlist, max_edits=max_edits)
