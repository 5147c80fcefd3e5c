"""From photos and settings to the allowed pairs and their bonus, and on to the search."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cfxlib.data.dataset import View
from cfxlib.data.photos import cell_box, cell_cover
from cfxlib.errors import CfxError
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import FINE_SIDE, SIDE, objectness, patch_features
from cfxlib.models.segmenter import Segmenter
from cfxlib.swap import maps
from cfxlib.swap.search import Search, search_edits
from cfxlib.swap.settings import SWAP_METHODS, SwapSettings

FINE_GRID = 14 * 14  # a vision transformer's


@dataclass(frozen=True, eq=False)
class Swap:
    """A search, with what it was made from."""

    search: Search
    query: View
    distractors: Sequence[View]
    grid: tuple[int, int]
    allowed: Tensor  # (h*w, N*h*w)
    seconds: float  # choosing the pairs and searching; features and masks are made beforehand
    notes: list[str]

    def composite(self, edits: int | None = None) -> Tensor:
        """The query with the pixels of the first `edits` swapped cells pasted in, or of all."""
        image = self.query.image.clone()
        for edit in self.search.edits[:edits]:
            into, source = (self.pixels(cell) for cell in (edit.query_cell, edit.distractor_cell))
            image[:, *into] = self.distractors[edit.distractor].image[:, *source]
        return image

    def pixels(self, cell: int) -> tuple[slice, slice]:
        left, top, width, height = cell_box(cell, self.query.image.shape[-1], self.grid)
        return slice(top, top + height), slice(left, left + width)


def swap_settings(clf: Classifier, method: str, **changes: Any) -> SwapSettings:
    """The method's defaults for this classifier, with `changes`."""
    settings = SWAP_METHODS[method]
    if settings.shortlist and clf.cells >= FINE_GRID:
        # There an edit is a small step, which the gradient foresees well, and many are needed.
        settings = settings.changed(shortlist=4)
    return settings.changed(**changes)


def swap(
    clf: Classifier, query: View, distractors: Sequence[View], target: int, settings: SwapSettings
) -> Swap:
    """Run one swap method, on as many of the distractors as it takes."""
    distractors = distractors[: settings.max_distractors]
    views = [query, *distractors]
    images = [view.image for view in views]
    cells = torch.stack(list(clf.cached_features(images)))  # (1 + N, C, h, w), the query first
    grid = (cells.shape[2], cells.shape[3])
    on_object, notes = object_cells(views, grid, settings, clf.device)
    parts, attention = cells, None
    if side := {"dino": SIDE, "parts": FINE_SIDE}.get(settings.similarity):
        parts, attention = patch_features(images, clf.device, side)

    started = time.perf_counter()
    source = int(clf.head(cells[:1].clone()).argmax())
    own, theirs = on_object[:1], on_object[1:] | (not settings.distractor_mask)
    if settings.weighted_map or settings.sequence:
        own = _weighty(clf, cells[:1], source, own, settings, settings.sequence)
    if settings.distractor_map or settings.distractor_sequence:
        theirs = _weighty(clf, cells[1:], target, theirs, settings, settings.distractor_sequence)
    if settings.choose == "scout":
        own = _peak(maps.discriminant_map(clf.head, cells[:1], source, target), own)
        theirs = _peak(maps.discriminant_map(clf.head, cells[1:], target, source), theirs)
    if settings.choose == "dervakos":
        theirs = theirs & _nearest_description(query, distractors).to(clf.device)[:, None]
    allowed, bonus = maps.allowed_pairs(own[0], theirs), None
    if settings.similarity == "parts":
        assert attention is not None
        match = maps.part_matches(parts, objectness(parts, attention), grid, settings.temperature)
        match += settings.salience * maps.salience(attention, grid)
        allowed, bonus = maps.most_similar(match, allowed, settings.u), settings.weight * match
    elif settings.similarity != "none":
        cosine = maps.cosines(parts, grid)
        allowed = maps.most_similar(cosine, allowed, settings.u)
        bonus = settings.weight * maps.similarity_score(cosine, settings.temperature)
    found = search_edits(
        clf.head,
        cells[0],
        cells[1:],
        target,
        allowed=allowed,
        bonus=bonus,
        finish=settings.finish,
        shortlist=settings.shortlist or None,
        max_edits=settings.max_edits or None,
    )
    return Swap(
        found, query, distractors, grid, allowed.cpu(), time.perf_counter() - started, notes
    )


def object_cells(
    views: Sequence[View], grid: tuple[int, int], settings: SwapSettings, device: torch.device
) -> tuple[Tensor, list[str]]:
    """Which cells show the object, (N, h*w). An empty mask rules out nothing, and is reported."""
    if settings.mask == "none":
        masks = torch.ones(len(views), *grid)
    elif settings.mask == "dino":
        masks = objectness(*patch_features([view.image for view in views], device))
    elif settings.mask == "true":
        given = [view.mask for view in views if view.mask is not None]
        if len(given) < len(views):
            raise CfxError("mask='true' needs a data set with masks; these photos have none.")
        masks = torch.stack(given)
    else:
        segmenter = Segmenter(settings.sam_weights, settings.sam_size)
        masks = segmenter.masks(views, device, keypoints=settings.mask == "sam")
    cover = cell_cover(masks.cpu(), grid)
    needed = torch.tensor([settings.cover] + [settings.distractor_cover] * (len(views) - 1))
    # A small object may fill no cell that far: it keeps its best.
    chosen = (cover >= cover.amax(1).minimum(needed)[:, None]) & (cover > 0)
    empty = ~chosen.any(1)
    names = ["the query", *(f"distractor {number}" for number in range(len(views) - 1))]
    notes = [
        f"The mask of {name} is empty, so all of its cells were allowed."
        for name, is_empty in zip(names, empty, strict=True)
        if is_empty
    ]
    return (chosen | empty[:, None]).to(device), notes


def _weighty(
    clf: Classifier, cells: Tensor, label: int, on_object: Tensor, settings: SwapSettings, cut: bool
) -> Tensor:
    """The cells where the weighted semantic map is not zero or, if `cut`, its editing sequence."""
    semantic = maps.weighted_semantic_map(maps.layer_cam(clf.head, cells, label), on_object)
    if not cut:
        return semantic > 0
    chosen = torch.zeros_like(on_object)
    for row, weights in zip(chosen, maps.cell_weights(semantic), strict=True):
        row[maps.editing_sequence(weights, settings.t, settings.selection)] = True
    return chosen


def _peak(scores: Tensor, among: Tensor) -> Tensor:
    best = scores.masked_fill(~among, -1).argmax(1, keepdim=True)
    return among & torch.zeros_like(among).scatter(1, best, True)


def _nearest_description(query: View, distractors: Sequence[View]) -> Tensor:
    described = [view.attributes for view in distractors if view.attributes is not None]
    if query.attributes is None or len(described) < len(distractors):
        raise CfxError(
            "dervakos needs attributes for each photo, as toybirds and the full CUB have."
        )
    distances = torch.tensor([maps.attribute_edits(query.attributes, other) for other in described])
    return torch.arange(len(distances)) == distances.argmin()
