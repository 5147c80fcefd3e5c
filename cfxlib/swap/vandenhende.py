"""Vandenhende et al. 2022: many distractors, and a reward for swapping like for like."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor

from cfxlib.method import PositiveShare, Temperature, Weight
from cfxlib.models.classifier import Classifier
from cfxlib.swap.cells import Count, Swap, best_share, part_cosines, swap_cells


def vandenhende(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    similarity: Literal["dino", "own"] = "dino",  # whose features say that two cells are alike
    weight: Weight = 0.4,  # of the similarity, beside the target's log probability
    temperature: Temperature = 0.1,  # of the similarity's softmax
    u: PositiveShare = 0.2,  # the share of the pairs, the most similar ones, that is kept
    max_distractors: PositiveInt = 20,
    shortlist: Count = 0,
    max_edits: Count = 0,
) -> Swap:
    """Goyal's search over the most similar pairs, each with a bonus for its similarity."""
    distractors = distractors[:max_distractors]
    cosine = part_cosines(clf, photo, distractors, similarity)  # (h*w, N*h*w)
    # The log probability that a distractor's cell is the query cell's counterpart.
    counterpart = (cosine / temperature).log_softmax(1)
    return swap_cells(
        clf,
        photo,
        distractors,
        target,
        allowed=best_share(cosine, u),
        bonus=weight * counterpart,
        shortlist=shortlist,
        max_edits=max_edits,
    )
