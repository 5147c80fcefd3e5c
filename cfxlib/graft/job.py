"""Putting a graft to the model: roughly while searching, then as the full-size picture."""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter

import torch
from PIL import Image
from torch import Tensor

from cfxlib.data.dataset import View
from cfxlib.device import has_bfloat16
from cfxlib.errors import CfxError
from cfxlib.graft.blend import Canvas, Pieces
from cfxlib.graft.donors import Layout
from cfxlib.graft.framing import Original, Window, Within, read_mask
from cfxlib.graft.maps import matted, regrown, without
from cfxlib.graft.result import VISIBLE, Graft, Part
from cfxlib.graft.search import Search
from cfxlib.graft.subjects import Finder, Subject
from cfxlib.models.classifier import Classifier
from cfxlib.models.predicting import cached_logits

NO_FLIP = "no graft from these distractors flips the model where the photo may change"


class Job:
    """The model and the whole photos. The search sees only margins and previews."""

    def __init__(
        self, clf: Classifier, views: list[View], order: list[int], target: int, within: Within
    ) -> None:
        self.clf, self.views, self.order, self.target = clf, views, order, target
        self.originals: dict[int, Original] = {}
        self.mask = read_mask(within, self.original(0).photo.size)
        if not (self.original(0).allowed(self.mask) > 0.01).any():
            raise CfxError("`within` holds nothing of what the model sees of the photo.")
        self.before = cached_logits(clf, views[0].image[None])
        self.source = int(_rivals(self.before, target).argmax())
        self.margin = float(_margins(self.before, target))
        self.quick = self._rounded() if has_bfloat16(clf.device) else clf

    def _rounded(self) -> Callable[[Tensor], Tensor]:
        """The model in half precision, if it survives that."""
        quick = self.clf.rounded()
        try:
            rough = float(_margins(_logits(quick, self.views[0].image[None]), self.target))
        except (TypeError, RuntimeError):
            return self.clf
        return quick if math.isclose(rough, self.margin, rel_tol=0.1, abs_tol=0.5) else self.clf

    def original(self, index: int) -> Original:
        if index not in self.originals:
            view, whole = self.views[index], self.views[index].photo()
            crop = view.geometry.box(whole.size)
            self.originals[index] = Original(whole, crop, view.image.shape[1:])
        return self.originals[index]

    def widened(self, index: int, image: Tensor, mask: Tensor) -> tuple[Original, Tensor, Window]:
        """A view with its photo's margins where a mask leaves it, and where the view then lies."""
        wide, view = self.original(index).widened(mask)
        if wide.shape == mask.shape:
            return wide, image, view
        picture = wide.picture.clone()
        picture[:, *view] = image
        return wide, picture, view

    def canvas(self, finder: Finder, layout: Layout) -> Canvas:
        """The query and, where its object leaves the model's view, the photo's margins too."""
        rough, registered = finder.rough[0], layout == "registered"
        wide, image, view = self.widened(0, rough.image, rough.mask * (not registered))
        self.originals[0] = wide
        core = finder.core() if layout == "posed" else 0
        subject = rough if registered else finder.outlined(0, image, view, core)
        if layout == "loose":  # the ground between an ant's legs can stay
            subject = replace(subject, mask=matted(image, subject.mask))
        # Under an object of another shape, all of the hole may show.
        fill = regrown if layout == "unlike" else without
        return Canvas(image, subject, wide.allowed(self.mask), view, fill)

    def uncut(self, finder: Finder, index: int) -> tuple[Subject, complex]:
        """A distractor's object with what the crop cut off, and where the crop starts in it."""
        _, image, view = self.widened(index, finder.images[index], finder.rough[index].mask)
        is_cut = image.shape != finder.images[index].shape
        subject = finder.outlined(index, image, view) if is_cut else finder.sharp(index)
        return subject, complex(view[1].start, view[0].start)

    def photos_margins(self, images: Tensor) -> Tensor:
        return _margins(cached_logits(self.clf, images), self.target)

    def rough_margins(self, images: Tensor) -> Tensor:
        return _margins(_logits(self.quick, images), self.target)

    def first_true_flip(self, search: Search, stages: Iterator[None]) -> Graft:
        """The search's choice must flip again as a full-size picture, or the search goes on."""
        safe = search.least / 2
        checked: dict[Pieces, tuple[Graft, float]] = {}

        def check(pieces: Pieces) -> tuple[Graft, float]:
            if pieces not in checked:
                checked[pieces] = self.finished(search, pieces)
            return checked[pieces]

        for _ in stages:
            search.trim()
            while search.score(best := search.best()) < math.inf:
                made, margin = check(best)
                if margin <= safe:
                    search.least = search.margins[best] + 0.1 * search.goal
                elif best in search.frail or self.survives_jpeg(made.photo):
                    return made
                else:
                    search.frail.add(best)
        made, margin = max(map(check, [*checked, search.best()]), key=itemgetter(1))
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
                distractor=self.order[sheet.donor - 1] if sheet.donor else None,
                kind=sheet.kind,
                box=query.enclose(mask),
                area=float((changed & mask[view]).float().mean()),
                source_probability=float(chances[self.source]),
                target_probability=float(chances[self.target]),
                donor=self.views[sheet.donor].image,
                extent=mask,
                pasted=mask & (sheet.paste > 0.2),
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
