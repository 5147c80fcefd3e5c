"""SCOUT (Wang and Vasconcelos 2020) and Dervakos et al. 2023, as WSAE-Net compares with them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from cfxlib.data.dataset import Attributes, View
from cfxlib.errors import CfxError
from cfxlib.models.classifier import Classifier
from cfxlib.swap.cells import Count, Swap, cells_of, gradient, swap_cells


def discriminant_map(clf: Classifier, cells: Tensor, label: int, rival: int) -> Tensor:
    """SCOUT: cells that speak for `label`, not for `rival`, and make the model sure; (N, h*w)."""

    def attribution(score: Callable[[Tensor], Tensor]) -> Tensor:
        return (gradient(clf, cells, score) * cells).sum(1).relu().flatten(1)

    def confidence(logits: Tensor) -> Tensor:
        # The log odds have the probability's gradient up to a factor, and never round to zero.
        ranked = logits.sort(descending=True).values
        return ranked[:, 0] - ranked[:, 1:].logsumexp(1)

    against = attribution(lambda logits: logits[:, rival])
    absent = against.amax(1, keepdim=True) - against
    return attribution(lambda logits: logits[:, label]) * absent * attribution(confidence)


def scout(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    max_distractors: PositiveInt = 1,
    shortlist: Count = 0,
    max_edits: Count = 1,
) -> Swap:
    """No search: swap the most telling cell of the query for that of the distractor."""
    distractors = distractors[:max_distractors]
    cells = cells_of(clf, photo, distractors)
    source, places = int(clf.head(cells[:1].clone()).argmax()), torch.arange(cells[0, 0].numel())
    own = places == discriminant_map(clf, cells[:1], source, target).argmax(1).cpu()
    theirs = places == discriminant_map(clf, cells[1:], target, source).argmax(1).cpu()[:, None]
    limits = {"shortlist": shortlist, "max_edits": max_edits}
    allowed = own[:, None] & theirs.flatten()
    return swap_cells(clf, photo, distractors, target, allowed=allowed, **limits)


def attribute_edits(first: Attributes, second: Attributes) -> int:
    """Dervakos: the insertions, deletions and replacements between two descriptions."""
    lost, gained = (Counter(what for what, _ in only) for only in (first - second, second - first))
    return (lost | gained).total()


def dervakos(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    views: Sequence[View],
    max_distractors: PositiveInt = 1000,  # how many it chooses among: in effect the whole class
    shortlist: Count = 0,
    max_edits: Count = 0,
) -> Swap:
    """Goyal's search, on the one distractor whose description is nearest to the query's."""
    described = [view.attributes for view in views[: 1 + max_distractors]]
    if None in described:
        raise CfxError("dervakos needs attributes for each photo, as toybirds and all of CUB have.")
    own, *others = (attributes or frozenset() for attributes in described)
    nearest = min(range(len(others)), key=lambda n: attribute_edits(own, others[n]))
    limits: dict = {"shortlist": shortlist, "max_edits": max_edits}
    made = swap_cells(clf, photo, distractors[[nearest]], target, **limits)
    # The others never went through the network, but an edit's number counts them.
    edits = [replace(edit, distractor=nearest) for edit in made.search.edits]
    allowed = torch.kron(torch.arange(len(others)) == nearest, made.allowed)
    search = replace(made.search, edits=edits)
    return replace(made, search=search, distractors=distractors[: len(others)], allowed=allowed)
