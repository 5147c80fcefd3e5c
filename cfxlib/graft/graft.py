"""Graft: real parts of the target's photos, warped onto the query until the model flips."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor

from cfxlib.data.dataset import View
from cfxlib.data.geometry import Box
from cfxlib.data.photos import open_photo
from cfxlib.device import half_precision
from cfxlib.errors import CfxError
from cfxlib.graft.align import Finder
from cfxlib.graft.blend import Canvas, Original, Pieces
from cfxlib.graft.maps import blurred, inset, pixels_of, ramp
from cfxlib.graft.search import Search
from cfxlib.graft.stages import background, shortlist, try_objects, try_parts, try_regions
from cfxlib.hashing import digest
from cfxlib.method import Change, PositiveShare
from cfxlib.models.classifier import Classifier

VISIBLE = 2.5 / 255  # a pixel has changed when one of its channels has moved by more
BLUNT = 1.3  # the score above which a whole object must compete with plain regions

Within = Box | Path | Image.Image | np.ndarray | Tensor | None


@dataclass(frozen=True, eq=False)
class Part:
    """One piece of a graft."""

    distractor: int  #: Which one it came from.
    kind: str  #: "part", "object", "background" or "region".
    box: tuple[int, int, int, int]  #: Left, top, right and bottom, in the photo's own pixels.
    area: float  #: The share of the model's view that it was the first to change.
    source_probability: float  #: With this part and those before it.
    target_probability: float
    mask: Tensor = field(repr=False)  #: (H, W): where it is in the model's view.
    donor: Tensor = field(repr=False)  #: (3, H, W): the distractor.
    points: Tensor = field(repr=False)  #: (H, W): the x + iy in it that each pixel came from.


@dataclass(frozen=True, eq=False, kw_only=True)
class Graft(Change):
    """A graft, with its parts in the order in which they were added."""

    parts: list[Part]
    area: float  #: The share of the model's view that visibly changed.
    original: Original  #: The photo before.
    source: int
    target: int
    before: tuple[float, float]  #: The probabilities of the source and the target in the photo.

    def record(self) -> dict[str, Any]:
        parts = [vars(part).items() for part in self.parts]
        listed = [{k: v for k, v in part if not isinstance(v, Tensor)} for part in parts]
        return {"parts": listed, "area": self.area}


@torch.no_grad()
def graft(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    views: Sequence[View],
    seed: int = 0,
    max_distractors: PositiveInt = 20,  # how many are looked at
    donors: PositiveInt = 5,  # how many of them are outlined and tried
    confidence: PositiveShare = 0.9,  # the margin to aim for, as a share of a real photo's
    within: Within = None,  # what may change: (left, top, right, bottom) in the photo, or a mask
    answers: PositiveInt = 1,  # how many different grafts to look for
) -> Graft:
    """Graft parts of the distractors on the photo, using nothing of the model but its logits."""
    order = sorted(range(len(distractors[:max_distractors])), key=lambda n: digest(distractors[n]))
    numbers = [-1, *order]  # of the distractors, in the order of `finder.images`

    @cache
    def original(index: int) -> Original:
        view = views[1 + numbers[index]]
        whole = view.photo()
        return Original(whole, view.geometry.box(whole.size), photo.shape[1:])

    def logits_of(images: Tensor) -> Tensor:
        return torch.cat([clf(batch).float().cpu() for batch in images.split(16)])

    def rough_margins(images: Tensor) -> Tensor:
        with half_precision(clf.device):
            return _margins(logits_of(images), target)

    mask = _read_mask(within, original(0).photo.size)
    allowed = _allowed(original(0), mask)
    finder = Finder(torch.cat([photo[None], distractors[order]]), clf.device)
    canvas = Canvas(photo, finder.sharp(0), allowed)
    margins, posed = shortlist(finder, rough_margins, donors, seed)
    goal = confidence * max(float(np.median(np.abs([*margins.values()]))), 1e-6)
    [before] = logits_of(photo[None])
    source = int(before.index_fill(0, torch.tensor(target), -math.inf).argmax())

    def finished(pieces: Pieces) -> tuple[Graft, float]:
        """The full-size picture, with its margin in full precision."""
        whole = canvas.render(pieces, original)
        if mask is not None:
            whole = Image.composite(whole, original(0).photo, mask)
        image = views[0].geometry.image(whole)
        steps = [canvas.blend(pieces[:count]) for count in range(1, len(pieces))]
        logits = logits_of(torch.stack([*steps, image]))
        parts, done = [], torch.zeros_like(allowed, dtype=torch.bool)
        changed = (image - photo).abs().amax(0) > VISIBLE
        for count, (piece, chances) in enumerate(zip(pieces, logits.softmax(1), strict=False), 1):
            cover, sheet = canvas.cover(pieces[:count]), piece.sheet
            if (new := (cover > 0.4 * cover.max()) & ~done).any():
                where = original(0).enclose(new), float((changed & new).float().mean())
                origin = new, finder.images[sheet.donor], sheet.points
                after = chances[[source, target]].tolist()
                parts.append(Part(numbers[sheet.donor], sheet.kind, *where, *after, *origin))
                done = done | new
        made = Graft(
            image=image,
            photo=whole,
            parts=parts,
            area=float(changed.float().mean()),
            original=original(0),
            source=source,
            target=target,
            before=tuple(before.softmax(0)[[source, target]].tolist()),
        )
        return made, float(_margins(logits, target)[-1])

    found: list[Graft] = []
    taken = torch.zeros_like(allowed)
    for _ in range(answers):
        used = {numbers.index(part.distractor) for made in found for part in made.parts}
        fresh = sorted(margins, key=used.__contains__)[
            : min(donors, max(1, len(margins) - len(used)))
        ]
        search = Search(canvas, rough_margins, goal, 0.15 * goal, 20 * taken)
        surest = sorted(margins, key=lambda donor: (donor in used, -margins[donor]))
        made = _first_true_flip(
            search, _stages(search, finder, fresh, surest, posed, seed), finished
        )
        if found and (made.reason or any(made.image.equal(other.image) for other in found)):
            break
        found.append(made)
        taken = taken.maximum(canvas.cover(search.best()))
    notes = [f"Found {len(found)} of {answers} different answers."] * (len(found) < answers)
    return replace(found[0], others=found[1:], notes=notes)


def _stages(
    search: Search, finder: Finder, donors: list[int], surest: list[int], posed: bool, seed: int
) -> Iterator[None]:
    """Offer ever blunter changes, and pause whenever the best so far may be good enough."""
    rivals = background(search, finder, min(donors, key=lambda donor: finder.sharp(donor).radius))
    if posed:
        yield try_parts(search, finder, donors, rivals, seed)
    try_objects(search, finder, donors, rivals)
    if search.score(search.best()) < BLUNT:
        yield
    for donor in surest[:3]:
        yield try_regions(search, finder, donor)


def _first_true_flip(
    search: Search, stages: Iterator[None], finished: Callable[[Pieces], tuple[Graft, float]]
) -> Graft:
    """The search sees only previews, so its choice must flip again as a full-size picture."""
    safe, checked = search.least / 2, []
    for _ in stages:
        if search.score(search.best()) < math.inf:
            search.trim()
        while search.score(best := search.best()) < math.inf:
            checked.append(finished(best))
            if checked[-1][1] > safe:
                return checked[-1][0]
            search.least = search.margins[best] + 0.1 * search.goal
    made, margin = max([*checked, finished(search.best())], key=lambda pair: pair[1])
    reason = "no graft from these distractors flips the model where the photo may change"
    return made if margin > 0 else replace(made, reason=reason)


def _margins(logits: Tensor, target: int) -> Tensor:
    """How far the target leads the best other class."""
    return logits[:, target] - logits.index_fill(1, torch.tensor(target), -math.inf).amax(1)


def _read_mask(within: Within, size: tuple[int, int]) -> Image.Image | None:
    """`within` as a black and white picture of the photo's size."""
    if within is None:
        return None
    if isinstance(within, tuple):
        left, top, right, bottom = within
        x, y = (np.arange(side) + 0.5 for side in size)
        inside = ((top < y) & (y < bottom))[:, None] & (left < x) & (x < right)
    elif isinstance(within, np.ndarray | Tensor):
        values = (
            torch.as_tensor(np.array(within) if isinstance(within, np.ndarray) else within)
            .cpu()
            .squeeze()
            .numpy()
        )
        inside = values > values.max() / 2
    else:
        values = np.asarray(open_photo(within).convert("L"))
        inside = values > values.max() / 2
    if inside.shape != size[::-1]:
        raise CfxError(
            f"The mask `within` has the shape {inside.shape}; the photo's is {size[::-1]}."
        )
    return Image.fromarray(inside.astype(np.uint8) * 255)


def _allowed(query: Original, mask: Image.Image | None) -> Tensor:
    """How far (H, W) each of the model's pixels may change."""
    pixels, (width, height) = pixels_of(torch.empty(query.shape)), query.photo.size
    places, (left, top, right, bottom) = query.locate(pixels), query.crop
    # A graft fades out towards an edge of the crop, unless the photo ends there too.
    far = math.inf
    edges = (
        left if left > 0.5 else -far,
        top if top > 0.5 else -far,
        right if right < width - 0.5 else far,
        bottom if bottom < height - 0.5 else far,
    )
    allowed = inset(places, edges, (right - left) / 60) * inset(places, (0, 0, width, height), 1e-3)
    if mask is not None:
        inside = replace(query, photo=mask).colours(pixels)[0]
        allowed *= inside * ramp(blurred(inside, max(query.shape) / 150), 0.3, 0.9)
    if not (allowed > 0.01).any():
        raise CfxError("`within` holds nothing of what the model sees of the photo.")
    return allowed
