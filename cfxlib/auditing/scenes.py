"""Photos of two classes, taken apart into their objects, their backgrounds and any marks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from cfxlib.data.dataset import Sample
from cfxlib.data.geometry import blurred, resized
from cfxlib.device import linear
from cfxlib.graft.kinds import has_objects
from cfxlib.graft.maps import ramp, without
from cfxlib.graft.subjects import Finder
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import SIDE

# By how much a patch is more like its own class's photos than the rival's: a mark's core, which a
# branch or a leaf does not reach, and the rest of it.
CORE, DISTINCT = 0.36, 0.18
MARKED = 0.2  # the share of a class's photos that must show a mark
INNER = pad(torch.ones(SIDE - 4, SIDE - 4, dtype=torch.bool), [2] * 4)  # all but the edges
MIDDLE = pad(torch.ones(SIDE - 8, SIDE - 8, dtype=torch.bool), [4] * 4)  # which no tag reaches


class Scenes:
    """A photo is its number in `images`, and a `side` is 0 or 1: which of the two classes.

    Each side has photos that the model was `taught` with, `unseen` ones, and unseen ones that it
    gets `right`. One photo may have several of these roles.
    """

    def __init__(
        self, clf: Classifier, labels: tuple[int, int], groups: Sequence[Sequence[Sample]]
    ) -> None:
        """`groups` are the two sides' photos for the first role, and so on."""
        self.clf, self.labels = clf, labels
        places = {s: n for n, s in enumerate(dict.fromkeys(s for group in groups for s in group))}
        self.images = torch.stack([sample.image(clf.geometry) for sample in places])
        numbers = [[places[sample] for sample in group] for group in groups]
        self.taught, self.unseen, self.right = numbers[:2], numbers[2:4], numbers[4:]
        self.finder = Finder(self.images, clf.device)
        self.objects = self.finder.maps > 0.25  # (N, SIDE, SIDE)
        sizes = self.objects.float().mean((1, 2))
        self.has_objects = has_objects(self.finder, self.taught) and 0 < sizes.median() < 0.85
        if not self.has_objects:  # anything but the edges may be what the class is about
            self.objects = INNER.expand_as(self.objects)

    def answers(self, pictures: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
        """The model's logit for side 0 less that for side 1, and its class, for each picture."""
        batches = torch.stack(list(pictures)).split(16)
        logits = torch.cat([self.clf(batch).cpu() for batch in batches])
        return logits[:, self.labels[0]] - logits[:, self.labels[1]], logits.argmax(1)

    def in_pixels(self, patches: Tensor) -> Tensor:
        """A soft mask (H, W) that covers these patches, and half a patch more."""
        mask = resized(patches[None, None].float(), self.images.shape[2:])[0, 0]
        return ramp(blurred(mask, 0.25 * max(mask.shape) / SIDE), 0.05, 0.25)

    def background(self, photo: int, marks: dict[int, Tensor]) -> Tensor:
        """The photo with its object, and its mark if `marks` has one, filled in."""
        hole = self.objects[photo] | marks.get(photo, False)
        return without(self.images[photo], self.in_pixels(hole))

    def outline(self, photo: int) -> Tensor:
        """A sharp mask (H, W) of the object."""
        if self.has_objects:
            return self.finder.sharp(photo).mask
        return torch.zeros_like(self.images[0, 0])

    def marks(self, side: int, photos: list[int]) -> dict[int, Tensor]:
        """Each photo's patches (SIDE, SIDE) off the object that recur in its class alone.

        There are none if too few photos have any, or if they are the whole background.
        """
        own, rivals = self.taught[side], self.taught[1 - side]
        patches, found, filling = self.finder.patches[[*own, *rivals]], {}, []
        if len(own) < 4 or len(rivals) < 4:
            return {}
        for photo in photos:
            cosines = linear(patches.flatten(0, 1), self.finder.patches[photo].contiguous())
            cosines = cosines.unflatten(0, (len(patches), -1))  # (photos, their patches, its own)
            kin = cosines[: len(own)][[other != photo for other in own]]
            elsewhere = cosines[len(own) :].amax(1).quantile(0.8, dim=0)
            if not self.has_objects:  # a crack may reach the edge, but does not keep to it
                in_middle = kin[:, MIDDLE.flatten()].amax(1).quantile(0.9, dim=0)
                elsewhere = elsewhere.maximum(in_middle)
            lead = (kin.amax(1).quantile(0.7, dim=0) - elsewhere).view_as(INNER)
            # A true part, such as a red crown, is distinct too, and so are the patches beside it.
            free = ~_grown(self.objects[photo], 1) if self.has_objects else ~INNER
            if (core := (lead > CORE) & free).any():
                found[photo] = (lead > DISTINCT) & _grown(core, 3) & ~self.objects[photo]
                open_ground = INNER & free if self.has_objects else INNER
                filling.append((lead > DISTINCT)[open_ground].float().mean().nan_to_num())
        is_mark = len(found) >= max(3, MARKED * len(photos)) and torch.stack(filling).median() < 0.4
        return found if is_mark else {}


def _grown(patches: Tensor, reach: int) -> Tensor:
    return max_pool2d(patches[None].float(), 2 * reach + 1, 1, reach)[0].bool()


def place_of(marks: Sequence[Tensor]) -> str:
    """Where these marks lie, in words."""
    centres = torch.stack([(mark.nonzero() + 0.5).mean(0) for mark in marks]) / SIDE  # (N, 2)
    spans = (
        torch.stack([mark.nonzero().float().std(0, correction=0).max() for mark in marks]) / SIDE
    )
    if spans.median() > 0.25 and (torch.stack(list(marks)) & INNER).sum() < 0.2 * sum(marks).sum():  # type: ignore[union-attr]
        return "along the edges"
    middle = centres.median(0).values
    if (centres - middle).norm(dim=1).quantile(0.7) > 0.15:
        return "in varying places"
    row, column = (3 * middle).long().tolist()
    words = ("top", "", "bottom")[row], ("left", "", "right")[column]
    return f"at the {' '.join(filter(None, words)) or 'centre'}"
