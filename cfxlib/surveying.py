"""`survey`: many explanations of one pair of classes, summed into one picture."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cfxlib.cache import progress
from cfxlib.data.dataset import View
from cfxlib.errors import CfxError
from cfxlib.methods import resolve
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import patch_features
from cfxlib.models.predicting import predict
from cfxlib.plots.style import png, signed
from cfxlib.plots.swaps import survey_figure
from cfxlib.swap.cells import Swap, cosines
from cfxlib.target_choice import Subject, as_samples


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """`heat` is each cell's share of all the target's gain, drawn on the first swap's photo."""

    source: str
    target: str
    swaps: list[Swap]
    heat: Tensor  # (h, w)
    model: str

    def figure(self) -> Figure:
        figure = survey_figure(self.swaps, self.heat, self.source, self.target)
        return signed(figure, f"Model: {self.model}.")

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
    if not resolve(method, {}).is_swap:
        raise CfxError(f"A survey sums the edits of a swap method, which {method} is not.")
    chosen = resolve(method, {"max_distractors": 20, "shortlist": 64} | changes)
    source, queries = _majority(clf, photos)
    target, donors = _majority(clf, distractors, chosen.distractors)
    if source == target:
        raise CfxError(f"The model takes both sets of photos for {clf.classes[source]!r}.")
    results = (chosen.run(clf, [one, *donors], target) for one in progress(queries, "surveying"))
    swaps = [result.details for result in results]
    grid = swaps[0].grid
    heat = torch.zeros(grid[0] * grid[1])
    for made in swaps:
        # Photos differ in pose, so a cell's gain goes to its counterparts in the first photo.
        patches, _ = patch_features([made.query, queries[0].image], clf.device)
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
        str(clf),
    )


def _majority(
    clf: Classifier, photos: Subject | Iterable[Subject], most: int | None = None
) -> tuple[int, list[View]]:
    if not (samples := as_samples(photos)):
        raise CfxError("A survey needs photos of both classes.")
    seen = predict(clf, samples).argmax(1)
    label = int(seen.mode().values)
    kept = [sample for sample, one in zip(samples, seen, strict=True) if one == label]
    return label, [sample.view(clf.geometry) for sample in kept[:most]]
