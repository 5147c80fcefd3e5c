"""`survey`: many explanations of one pair of classes, grouped by the part that they changed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from cfxlib.cache import progress
from cfxlib.concepts.tracing import trace_concepts
from cfxlib.data.dataset import Sample
from cfxlib.data.geometry import resized, square_at
from cfxlib.errors import CfxError
from cfxlib.explanation import Explanation
from cfxlib.graft.kinds import has_objects
from cfxlib.graft.maps import bounds, pixels_of
from cfxlib.graft.subjects import Finder
from cfxlib.methods import resolve
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import SIDE
from cfxlib.models.predicting import predict
from cfxlib.plots.style import png, signed
from cfxlib.plots.surveys import survey_figure
from cfxlib.swap.cells import Swap
from cfxlib.target_choice import Subject, as_samples, lot

APART = 0.75  # the cosine distance from which two edits changed different parts
OFF_OBJECT, WHOLE = "off the object", "the whole object"
EXAMPLES, CONCEPTS = 4, 3


@dataclass(frozen=True, eq=False)
class Group:
    """The edits that changed one part."""

    name: str  #: The part: by its keypoints' name, if the photos have any.
    share: float  #: Its share of the effect, each photo that flipped counting the same.
    photos: int  #: In how many it was changed.
    examples: Tensor  #: (N, 2, 3, H, W): its strongest edits, close up, before and after.
    concepts: dict[int, float]  #: The channels that carried most of those, with their mean shares.


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """What had to change in many photos of one class. It shows its figure in a notebook."""

    source: str  #: The class that the model gave the photos.
    target: str  #: The class that it gave the distractors.
    results: list[Explanation]  #: One for each photo, in an order that their content decides.
    groups: list[Group]  #: The largest share first.
    heat: Tensor  #: (h, w): each place's share of the effect, in the frame of the model's view.
    model: str  #: The model, in words.

    def figure(self) -> Figure:
        """Each group with its share and its examples."""
        flipped = sum(result.flipped for result in self.results)
        figure = survey_figure(self.groups, self.source, self.target, flipped, len(self.results))
        return signed(figure, f"Model: {self.model}.")

    def _repr_png_(self) -> bytes:
        return png(self.figure())


@dataclass(frozen=True, eq=False)
class _Edit:
    photo: int
    result: Explanation = field(repr=False)
    mask: Tensor  # (H, W)
    share: float  # of its photo's gain
    kind: str = ""  # that of a graft's part

    @property
    def change(self) -> Tensor:
        """(H, W), summing to 1, and highest where the pixels changed most."""
        moved = (self.result.image - self.result.original.image).square().sum(0) + 1e-6
        return moved * self.mask / (moved * self.mask).sum()

    @property
    def pictures(self) -> Tensor:
        """(2, 3, H, W): the photo without this edit, and with no other."""
        before = self.result.original.image
        return torch.stack([before, self.result.image.where(self.mask, before)])


@torch.inference_mode(False)
@torch.no_grad()
def survey(
    clf: Classifier,
    photos: Subject | Iterable[Subject],
    distractors: Subject | Iterable[Subject],
    method: str | Callable[..., Any] = "graft",
    *,
    parts: Sequence[str] = (),
    **changes: Any,
) -> Survey:
    """Find which parts decide between two classes. The order of the photos does not matter.

    :param clf: A classifier from `load_classifier`.
    :param photos: Photos of one class, or their folder. The class is the one that the model gives
        most of them, and the others are left out.
    :param distractors: The same for the other class.
    :param method: Any that takes distractors. A graft may change the background too.
    :param parts: The names of the photos' keypoints, as in a data set's `parts`.
    :param changes: The method's settings.
    """
    usual = {"max_distractors": 20, "shortlist": 64} if resolve(method, changes).is_swap else {}
    chosen = resolve(method, usual | changes)
    if not chosen.distractors:
        raise CfxError(f"A survey needs a method that takes distractors, not {chosen.name}.")
    (source, queries), (target, others) = (_majority(clf, each) for each in (photos, distractors))
    if source == target:
        raise CfxError(f"The model takes both sets of photos for {clf.classes[source]!r}.")
    donors = [sample.view(clf.geometry) for sample in others[: chosen.distractors]]
    results = [
        chosen.run(clf, [sample.view(clf.geometry), *donors], target)
        for sample in progress(queries, "surveying")
    ]
    edits = [edit for n, one in enumerate(results) if one.flipped for edit in _edits(n, one)]
    images = [view.image for view in (*(one.original for one in results), *donors)]
    finder, sides = Finder(torch.stack(images), clf.device), range(len(images))
    can_be_off = has_objects(finder, [sides[: len(results)], sides[len(results) :]])
    labels = _labels(edits, finder, can_be_off)
    total = sum(edit.share for edit in edits)
    members: dict[str | int, list[_Edit]] = defaultdict(list)
    for label in dict.fromkeys(labels.values()):  # clusters that get the same name become one
        own = [edit for edit in edits if labels[edit] == label]
        members[label if isinstance(label, str) else _name(own, parts) or label] += own
    ranked = sorted(members.items(), key=lambda item: -sum(edit.share for edit in item[1]))
    groups = [
        _group(label if isinstance(label, str) else f"part {rank}", own, total)
        for rank, (label, own) in enumerate(ranked, 1)
    ]
    grid = clf.grid if chosen.is_swap else (7, 7)
    heat = torch.zeros(grid)
    for edit in edits:
        [cells] = adaptive_avg_pool2d(edit.change[None], grid)
        heat += edit.share * cells / cells.sum()
    names = clf.classes[source], clf.classes[target]
    return Survey(*names, results, groups, heat / (total or 1), str(clf))


def _majority(clf: Classifier, photos: Subject | Iterable[Subject]) -> tuple[int, list[Sample]]:
    if not (samples := sorted(as_samples(photos), key=lambda sample: lot(sample, 0))):
        raise CfxError("A survey needs photos of both classes.")
    seen = predict(clf, samples).argmax(1)
    label = int(seen.mode().values)
    return label, [sample for sample, one in zip(samples, seen, strict=True) if one == label]


def _edits(photo: int, result: Explanation) -> Iterator[_Edit]:
    """A result's steps, which share its gain in the log odds of the target against the source."""
    made, changed = result.details, (result.image != result.original.image).any(0)
    if isinstance(made, Swap):
        steps: list[Any] = made.search.edits
        masks = []
        for edit in steps:
            masks.append(torch.zeros_like(changed))
            masks[-1][made.pixels(edit.query_cell)] = True
    else:
        steps = getattr(made, "parts", [])
        masks = [part.mask for part in steps]
    if not steps:
        yield _Edit(photo, result, changed, 1.0)
        return
    chances = [(float(result.before.max()), float(result.before[result.target_index]))]
    chances += [(step.source_probability, step.target_probability) for step in steps]
    odds = torch.tensor([math.log((new + 1e-9) / (old + 1e-9)) for old, new in chances])
    shares = normalize(odds.diff().clamp(min=1e-6), 1, 0).tolist()
    kinds = [getattr(step, "kind", "") for step in steps]
    yield from (_Edit(photo, result, *each) for each in zip(masks, shares, kinds, strict=True))


def _labels(edits: list[_Edit], finder: Finder, can_be_off: bool) -> dict[_Edit, str | int]:
    """Each edit's group: its kind, or else a cluster of what DINOv2 saw where it was made."""
    from sklearn.cluster import AgglomerativeClustering

    labels: dict[_Edit, str | int] = {}
    seen: dict[_Edit, Tensor] = {}
    for edit in edits:
        weights = normalize(resized(edit.change[None, None], SIDE).flatten(), 1, 0)
        patches, on_object = finder.patches[edit.photo], finder.maps[edit.photo]
        covered = (resized(edit.mask[None, None].float(), SIDE) * on_object).sum() / on_object.sum()
        if edit.kind in ("object", "removal"):
            labels[edit] = WHOLE
        elif can_be_off and edit.kind != "part" and weights @ on_object.flatten() < 0.15:
            labels[edit] = OFF_OBJECT
        elif covered > 0.7:
            labels[edit] = WHOLE
        else:  # less the object's mean, which says what it is and not where
            seen[edit] = (weights - normalize(on_object.flatten(), 1, 0)) @ patches
    clusters = [0] * len(seen)
    if len(seen) > 1:
        merging = AgglomerativeClustering(
            None, metric="cosine", linkage="average", distance_threshold=APART
        )
        clusters = merging.fit_predict(torch.stack(list(seen.values())).numpy()).tolist()
    return labels | dict(zip(seen, clusters, strict=True))


def _name(edits: list[_Edit], parts: Sequence[str]) -> str:
    """The keypoint that is nearest to most of the change, if there are keypoints."""
    votes: Counter[str] = Counter()
    for edit in edits:
        if parts and (points := edit.result.original.keypoints) is not None and len(points):
            places = torch.complex(points[:, 0], points[:, 1])
            nearest = (pixels_of(edit.mask)[edit.mask][:, None] - places).abs().argmin(1)
            for point, weight in enumerate(nearest.bincount(edit.change[edit.mask]).tolist()):
                votes[parts[int(points[point, 2])]] += weight * edit.share
    return max(votes, key=votes.__getitem__, default="")


def _group(name: str, edits: list[_Edit], total: float) -> Group:
    strongest, crops = sorted(edits, key=lambda edit: -edit.share)[:EXAMPLES], []
    carried: dict[int, float] = defaultdict(float)
    for edit in strongest:
        result, (left, top, right, bottom) = edit.result, bounds(edit.mask)
        side = 1.3 * max(right - left, bottom - top, edit.mask.shape[1] / 4)
        close = square_at(edit.pictures, (left + right) / 2, (top + bottom) / 2, side)
        crops.append(resized(close, 160))
        with suppress(CfxError, RuntimeError):  # a model may have no layers, or no gradient
            before, after = edit.pictures
            traced = trace_concepts(result.clf, before, after, result.target_index, k=8)
            for channel, share in zip(traced.channels.tolist(), traced.shares, strict=True):
                carried[channel] += float(share) / len(strongest)
    share, photos = sum(edit.share for edit in edits) / total, {edit.photo for edit in edits}
    concepts = dict(sorted(carried.items(), key=lambda item: -item[1])[:CONCEPTS])
    return Group(name, share, len(photos), torch.stack(crops), concepts)
