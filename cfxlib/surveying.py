"""`survey`: many explanations of one pair of classes, summed into one picture."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cfxlib.cache import progress
from cfxlib.casting import Subject, flatten, probabilities, view_all
from cfxlib.data.dataset import View
from cfxlib.errors import CfxError
from cfxlib.methods import method_settings
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import patch_features
from cfxlib.plots.style import png
from cfxlib.plots.swaps import survey_figure
from cfxlib.swap.maps import cosines
from cfxlib.swap.methods import Swap, swap
from cfxlib.swap.settings import SwapSettings


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """`heat` is each cell's share of all the target's gain, drawn on the first swap's photo."""

    source: str
    target: str
    swaps: list[Swap]
    heat: Tensor  # (h, w)

    def figure(self) -> Figure:
        return survey_figure(self.swaps, self.heat, self.source, self.target)

    def _repr_png_(self) -> bytes:
        return png(self.figure())


@torch.no_grad()
def survey(
    clf: Classifier,
    photos: Subject | Iterable[Subject],
    distractors: Subject | Iterable[Subject],
    method: str = "goyal",
    **changes: Any,
) -> Survey:
    """Find which parts decide between the class of `photos` and the class of `distractors`.

    Each class is the one that the model gives most of those photos; the others are left out.
    The default method may edit anywhere, so that it can find a shortcut in the background.
    """
    settings = method_settings(method, max_distractors=20, shortlist=64).changed(**changes)
    assert isinstance(settings, SwapSettings)  # the sampler has no such settings
    (source, queries), (target, donors) = _majority(clf, photos), _majority(clf, distractors)
    if source == target:
        raise CfxError(f"The model takes both sets of photos for {clf.classes[source]!r}.")
    swaps = [swap(clf, query, donors, target, settings) for query in progress(queries, "surveying")]
    grid = swaps[0].grid
    heat = torch.zeros(grid[0] * grid[1])
    for made in swaps:
        # Photos differ in pose, so a cell's gain goes to its counterparts in the first photo.
        patches, _ = patch_features([made.query.image, queries[0].image], clf.device)
        counterparts = (cosines(patches, grid).cpu() / 0.05).softmax(1)
        before = made.search.target_probability
        for edit in made.search.edits:
            heat += max(0, edit.target_probability - before) * counterparts[edit.query_cell]
            before = edit.target_probability
    return Survey(
        clf.classes[source],
        clf.classes[target],
        swaps,
        (heat / heat.sum().clamp(min=1e-9)).view(grid),
    )


def _majority(clf: Classifier, photos: Subject | Iterable[Subject]) -> tuple[int, list[View]]:
    views = view_all(clf, flatten(photos))
    if not views:
        raise CfxError("A survey needs photos of both classes.")
    seen = probabilities(clf, views).argmax(1)
    label = int(seen.mode().values)
    return label, [view for view, one in zip(views, seen, strict=True) if one == label]
