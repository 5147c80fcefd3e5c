"""Graft: real parts of the target's photos, warped onto the query until the model flips."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor

from cfxlib.cache import cached_images
from cfxlib.data.dataset import View
from cfxlib.errors import CfxError
from cfxlib.graft.align import Finder
from cfxlib.graft.blend import Canvas, Pieces
from cfxlib.graft.donors import Layout, choose_donors
from cfxlib.graft.framing import Original, Window, Within, read_mask
from cfxlib.graft.maps import matted
from cfxlib.graft.search import Search
from cfxlib.graft.stages import offer
from cfxlib.hashing import digest
from cfxlib.method import Change, PositiveShare
from cfxlib.models.classifier import Classifier

VISIBLE = 2.5 / 255  # a pixel has changed when one of its channels has moved by more
SURE = 3.6  # a margin of 37 to 1; past it, more change hardly makes a picture more convincing
NO_FLIP = "no graft from these distractors flips the model where the photo may change"


@dataclass(frozen=True, eq=False)
class Part:
    """One piece of a graft."""

    distractor: int  #: Which one it came from.
    kind: str  #: "part", "object", "background" or "region".
    box: tuple[int, int, int, int]  #: Left, top, right and bottom, in the photo's own pixels.
    area: float  #: The share of the model's view that it was the first to change.
    source_probability: float  #: With this part and those before it.
    target_probability: float
    donor: Tensor = field(repr=False)  #: (3, H, W): the distractor.
    extent: Tensor = field(repr=False)  # where it is in the box of the graft's `original`
    sources: Tensor = field(repr=False)  # the x + iy in the distractor of each pixel there
    view: Window = field(repr=False)  # what the model sees of that box

    @property
    def mask(self) -> Tensor:
        """(H, W): where it is in the model's view."""
        return self.extent[self.view]

    @property
    def points(self) -> Tensor:
        """(H, W): the x + iy in the distractor that each pixel of that view came from."""
        return self.sources[self.view]


@dataclass(frozen=True, eq=False, kw_only=True)
class Graft(Change):
    """A graft, with its parts in the order in which they were added."""

    parts: list[Part]
    area: float  #: The share of the model's view that visibly changed.
    original: Original  #: The photo before, and the box of it in which the graft was sought.
    source: int
    target: int
    before: tuple[float, float]  #: The probabilities of the source and the target in the photo.

    def record(self) -> dict[str, Any]:
        names = [one.name for one in fields(Part) if one.repr]
        return {"parts": [{name: getattr(part, name) for name in names} for part in self.parts]}


@torch.no_grad()
def graft(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    views: Sequence[View],
    seed: int = 0,
    max_distractors: PositiveInt = 20,  # how many of the distractors are used
    donors: PositiveInt = 5,  # how many of them are outlined and tried
    confidence: PositiveShare = 1.0,  # lower aims for a smaller lead, and so changes less
    within: Within = None,  # what may change: (left, top, right, bottom) in the photo, or a mask
    answers: PositiveInt = 1,  # how many different grafts to look for
) -> Graft:
    """Graft parts of the distractors on the photo, using nothing of the model but its logits."""
    order = sorted(range(len(distractors[:max_distractors])), key=lambda n: digest(distractors[n]))
    job = _Job(clf, [views[0], *(views[1 + n] for n in order)], order, target, within)
    finder = Finder(torch.cat([photo[None], distractors[order]]), clf.device)
    chosen = choose_donors(finder, job.photos_margins, donors, seed)
    canvas = job.canvas(finder, chosen.layout)
    # Logits have no natural scale, so the goal is set by the margins of real photos.
    # Between look-alikes those are slim, and a change that only equals them shows too little.
    usual = max(chosen.usual_margin, -0.35 * job.margin)
    goal = confidence * min(1.4 * usual, math.sqrt(usual * SURE))
    goal *= 0.8 if chosen.layout == "loose" else 1  # a whole object convinces sooner than a hybrid

    found: list[Graft] = []
    taken = torch.zeros_like(canvas.allowed)
    for _ in range(answers):
        search = Search(
            canvas,
            job.rough_margins,
            goal,
            least=0.15 * goal,
            surcharge=20 * taken,
            handicaps=chosen.handicaps,
            margins={(): job.margin},
        )
        used = {1 + order.index(part.distractor) for made in found for part in made.parts}
        made = job.first_true_flip(search, offer(search, finder, chosen, donors, used, seed))
        if found and (made.reason or any(made.image.equal(other.image) for other in found)):
            break
        found.append(made)
        taken = taken.maximum(canvas.cover(search.best()))
    notes = [f"Found {len(found)} of {answers} different answers."] * (len(found) < answers)
    return replace(found[0], others=found[1:], notes=notes)


class _Job:
    """The model and the whole photos. The search sees only margins and previews."""

    def __init__(
        self, clf: Classifier, views: list[View], order: list[int], target: int, within: Within
    ) -> None:
        self.clf, self.views, self.order, self.target = clf, views, order, target
        self.originals: dict[int, Original] = {}
        self.mask = read_mask(within, self.original(0).photo.size)
        if not (self.original(0).allowed(self.mask) > 0.01).any():
            raise CfxError("`within` holds nothing of what the model sees of the photo.")
        self.key = clf.key()
        self.before = cached_images("logits", self.key, [views[0].image], clf)
        self.source = int(_rivals(self.before, target).argmax())
        self.quick, self.margin = clf.rounded(), float(_margins(self.before, target))
        try:  # not every model survives half precision
            rough = float(self.rough_margins(views[0].image[None]))
        except (TypeError, RuntimeError):
            rough = math.nan
        if not math.isclose(rough, self.margin, rel_tol=0.1, abs_tol=0.5):
            self.quick = clf

    def original(self, index: int) -> Original:
        if index not in self.originals:
            view, whole = self.views[index], self.views[index].photo()
            crop = view.geometry.box(whole.size)
            self.originals[index] = Original(whole, crop, view.image.shape[1:])
        return self.originals[index]

    def canvas(self, finder: Finder, layout: Layout) -> Canvas:
        """The query and, where its object leaves the model's view, the photo's margins too."""
        rough, registered = finder.rough[0], layout == "registered"
        wide, view = self.original(0).widened(rough.mask * (not registered))
        self.originals[0], image = wide, rough.image
        if wide.shape != rough.mask.shape:
            image = wide.picture.clone()
            image[:, *view] = rough.image
        subject = rough if registered else finder.outlined(0, image, view)
        if layout == "loose":  # the ground between an ant's legs can stay
            subject = replace(subject, mask=matted(image, subject.mask))
        return Canvas(image, subject, wide.allowed(self.mask), view)

    def photos_margins(self, images: Tensor) -> Tensor:
        return _margins(cached_images("logits", self.key, images, self.clf), self.target)

    def rough_margins(self, images: Tensor) -> Tensor:
        return _margins(_logits(self.quick, images), self.target)

    def first_true_flip(self, search: Search, stages: Iterator[None]) -> Graft:
        """The search's choice must flip again as a full-size picture, or the search goes on."""
        safe, finished = search.least / 2, cache(partial(self.finished, search))
        checked = []
        for _ in stages:
            search.trim()
            while search.score(best := search.best()) < math.inf:
                made, margin = finished(best)
                checked.append(best)
                if margin <= safe:
                    search.least = search.margins[best] + 0.1 * search.goal
                elif best in search.frail or self.survives_jpeg(made.photo):
                    return made
                else:
                    search.frail.add(best)
        made, margin = max(map(finished, [*checked, search.best()]), key=itemgetter(1))
        return made if margin > 0 else replace(made, reason=NO_FLIP)

    def survives_jpeg(self, whole: Image.Image) -> bool:
        """Whether a copy flips too, as people will make one to forward it."""
        query, copy = self.views[0], io.BytesIO()
        if max(whole.size) > 8 * max(query.image.shape):  # shrinking evens JPEG's losses out
            return True
        whole.save(copy, "JPEG", quality=90)
        image = query.geometry.image(Image.open(copy))
        return bool(_margins(_logits(self.clf, image[None]), self.target) > 0)

    def finished(self, search: Search, pieces: Pieces) -> tuple[Graft, float]:
        """The full-size picture, with its margin in full precision."""
        canvas, geometry = search.canvas, self.views[0].geometry
        whole = canvas.render(pieces, self.original)
        made, margin = self.described(canvas, pieces, whole)
        if max(margin, 0) >= min(search.margins[pieces], search.goal) / 2:
            return made, margin
        # Resampling twice softens a part, which some models mind: sharpen it to match the preview.
        preview, cover = canvas.blend(pieces)[:, *canvas.view], canvas.cover(pieces)[canvas.view]
        sharp = geometry.put_back(whole, preview.where(cover > 0, made.image))
        return max((made, margin), self.described(canvas, pieces, sharp), key=itemgetter(1))

    def described(self, canvas: Canvas, pieces: Pieces, whole: Image.Image) -> tuple[Graft, float]:
        query, classes = self.original(0), [self.source, self.target]
        if self.mask is not None:
            whole = Image.composite(whole, query.photo, self.mask)
        image = self.views[0].geometry.image(whole)
        changed = (image - self.views[0].image).abs().amax(0) > VISIBLE
        # A piece that others all but cover is no part of its own.
        steps, done, view = [], torch.zeros_like(canvas.allowed).bool(), canvas.view
        for count, piece in enumerate(pieces, 1):
            cover = canvas.cover(pieces[:count])
            new = (cover > 0.4 * cover[view].max()) & ~done
            if new[view].sum() > 0.05 * done[view].sum():
                steps.append((count, piece.sheet, new))
                done = done | new
        previews = [canvas.blend(pieces[:count])[:, *view] for count, *_ in steps[:-1]]
        logits = _logits(self.clf, torch.stack([*previews, image]))
        parts = [
            Part(
                distractor=self.order[sheet.donor - 1],
                kind=sheet.kind,
                box=query.enclose(mask),
                area=float((changed & mask[view]).float().mean()),
                source_probability=float(chances[self.source]),
                target_probability=float(chances[self.target]),
                donor=self.views[sheet.donor].image,
                extent=mask,
                sources=sheet.points,
                view=view,
            )
            for (_, sheet, mask), chances in zip(steps, logits.softmax(1), strict=False)
        ]
        made = Graft(
            image=image,
            photo=whole,
            parts=parts,
            area=float(changed.float().mean()),
            original=query,
            source=self.source,
            target=self.target,
            before=tuple(self.before.softmax(1)[0, classes].tolist()),
        )
        return made, float(_margins(logits, self.target)[-1])


def _logits(model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return torch.cat([model(batch).cpu() for batch in images.split(16)])


def _rivals(logits: Tensor, target: int) -> Tensor:
    return logits.index_fill(1, torch.tensor(target), -math.inf)


def _margins(logits: Tensor, target: int) -> Tensor:
    """How far the target leads the best other class."""
    return logits[:, target] - _rivals(logits, target).amax(1)
