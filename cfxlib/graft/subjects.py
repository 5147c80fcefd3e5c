"""Where the object is in each photo, and what its parts are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, one_hot

from cfxlib.data.geometry import blurred, resized
from cfxlib.graft.framing import Window
from cfxlib.graft.maps import (
    apart,
    bounds,
    defringed,
    frame,
    lattice,
    matted,
    pixels_of,
    ramp,
    tidy,
    without,
)
from cfxlib.models.parts import (
    FINE_SIDE,
    SIDE,
    objectness,
    patch_features,
    shared_object,
    shared_objectness,
)
from cfxlib.models.segmenter import Segmenter

COARSE = 40  # points along a side of a map that is smooth enough to be enlarged afterwards


@dataclass(frozen=True, eq=False)
class Subject:
    """The object of a photo."""

    image: Tensor  # (3, H, W)
    mask: Tensor  # (H, W) in [0, 1]
    points: Tensor  # (K,): the centres of the patches that show it
    features: Tensor  # (K, D), of unit length
    salience: Tensor  # (K,), 1 on average: a face must line up more than a flank

    @cached_property
    def radius(self) -> float:
        """That of a disc of the same area."""
        return float((self.mask.sum() / torch.pi).sqrt().clamp(min=1))

    @cached_property
    def matte(self) -> Tensor:
        """The mask with no fringe of its surroundings, which would be a halo anywhere else."""
        return defringed(self.image, self.mask)

    @property
    def centre(self) -> Tensor:
        return (pixels_of(self.mask) * self.mask).sum() / (self.mask.sum() + 1e-6)

    def focus(self, others: Iterable["Subject"]) -> Tensor:
        """The point that draws most attention: on an animal, the face.

        In a close-up its own attention strays to an ear, so its matches in `others` vote too.
        """
        votes = [one.salience[(self.features @ one.features.T).argmax(1)] for one in others]
        salience = torch.stack([self.salience.clamp(max=3), *votes]).mean(0)
        distances = (self.points - self.points[:, None]).abs() / (0.45 * self.radius)
        return self.points[((-(distances**2)).exp() @ salience**2).argmax()]

    def spread(self, values: Tensor) -> Tensor:
        """Values (K, C) of the patches as smooth maps (C, H, W), each pixel's from the nearest."""
        distances = (lattice(frame(self.mask), COARSE, COARSE)[..., None] - self.points).abs()
        maps = (-((distances / (0.25 * self.radius)) ** 2)).softmax(2) @ values
        return resized(maps.permute(2, 0, 1)[None], self.mask.shape)[0]

    def cut_out(self) -> "Subject":
        """Its largest piece with nothing of its surroundings, to be set down somewhere else."""
        mask = matted(self.image, self.mask * blurred(tidy(self.mask > 0.3, 1), 1).gt(0.05))
        return replace(self, mask=mask)

    @property
    def cut(self) -> float:
        """How much of its outline is the photo's edge, in radii."""
        edges = self.mask[[0, -1]].sum() + self.mask[:, [0, -1]].sum()
        return float(edges) / self.radius


def _subject(
    image: Tensor, mask: Tensor, patches: Tensor, attention: Tensor, box: tuple[int, int, int, int]
) -> Subject:
    left, top, right, bottom = box
    cover = resized(mask[None, None, top:bottom, left:right], patches.shape[1:])[0, 0]
    inside = cover >= min(0.4, float(cover.flatten().topk(8).values[-1]))
    salience = avg_pool2d(attention.sqrt()[None], 3, 1, 1, count_include_pad=False)[0, inside] ** 2
    points, features = lattice(box, *cover.shape)[inside], normalize(patches[:, inside].T, dim=1)
    return Subject(image, mask, points, features, salience / salience.mean())


class Finder:
    """Finds the kind of object that the photos share: `rough` for all, and `sharp` on request."""

    def __init__(self, images: Tensor, device: torch.device) -> None:
        self.images, self.device = images, device
        # (N, D, SIDE, SIDE) and (N, SIDE, SIDE)
        self.grids, self.attention = (each.cpu() for each in patch_features(images, device))
        self.patches = normalize(self.grids.flatten(2), dim=1).mT  # (N, patches, D)
        self.alone = objectness(self.grids, self.attention)  # each photo's object, found by itself
        direction = shared_object(self.grids, self.attention, self.alone)
        self.look_for(lambda _, patches: shared_objectness(patches, direction))

    def look_for(self, map_of: Callable[[int, Tensor], Tensor]) -> None:
        """Find the objects anew, by a map (side, side) of a photo's number and its patches."""
        self.map_of = map_of
        self.found: dict[int, Subject] = {}
        self.maps = torch.stack([map_of(n, grid) for n, grid in enumerate(self.grids)])
        masks = resized(self.maps[:, None], self.images.shape[2:])[:, 0]
        self.rough = [
            _subject(image, mask, grid, attention, (0, 0, image.shape[2], image.shape[1]))
            for image, mask, grid, attention in zip(
                self.images, masks, self.grids, self.attention, strict=True
            )
        ]

    @cached_property
    def cosines(self) -> Tensor:
        """(others, patches, patches): the first photo's patches against each other photo's."""
        return self.patches[0] @ self.patches[1:].mT

    @cached_property
    def nearest(self) -> Tensor:
        """(others, patches): for each of the first photo's patches, the best of those cosines."""
        return self.cosines.amax(2)

    def core(self) -> Tensor | float:
        """(H, W): in a close-up, what matches most of the others' objects. Otherwise nothing.

        The first photo's own map splits it in two even if it is all face, and may lose the muzzle.
        """
        best = self.cosines.argmax(2)  # (others, patches)
        agreed = self.maps[1:].flatten(1).gather(1, best).median(0).values.view(SIDE, SIDE)
        if agreed.mean() <= max(0.5, float(self.maps[0].mean()) + 0.2):
            return 0
        agreed = resized(agreed[None, None], self.images.shape[2:])[0, 0]
        return ramp(blurred(agreed, 0.7 * max(agreed.shape) / SIDE), 0.6, 0.8)

    def sharp(self, index: int) -> Subject:
        """A second look, close up, so that a small bird has as many patches as a large one."""
        if index not in self.found:
            _, height, width = self.images[index].shape
            view = slice(0, height), slice(0, width)
            self.found[index] = self.outlined(index, self.images[index], view)
        return self.found[index]

    def outlined(
        self, index: int, image: Tensor, view: Window, core: Tensor | float = 0
    ) -> Subject:
        """That look, in an `image` of which the photo is a `view`. The mask takes in its `core`."""
        rough = self.maps[index]
        tight, loose = (bounds(rough >= rough.max() / 2, margin) for margin in (0, 2))
        spans, edges = 2 * view[::-1], frame(image)
        left, top, right, bottom = (  # an object that meets the view's edge may go on
            int(edge) if end in (0, SIDE) else span.start + cell * (span.stop - span.start) // SIDE
            for end, cell, span, edge in zip(tight, loose, spans, edges, strict=True)
        )
        close = image[:, top:bottom, left:right]
        patches, attention = (x[0].cpu() for x in patch_features([close], self.device, FINE_SIDE))
        rough = self.map_of(index, patches)
        logits = Segmenter().outline(close, rough, self.device)
        logits, rough = (resized(x[None, None], close.shape[1:])[0, 0] for x in (logits, rough))
        # SAM misses thin beaks and legs, which stand out by their colour.
        unlike = apart(close, without(close, (rough > 0.4) | (logits > 0)))
        logits += 4 * rough * (ramp(unlike, 0.15, 0.5) - 0.15)
        mask = torch.zeros(image.shape[1:])
        mask[top:bottom, left:right] = (2 * logits).sigmoid() * tidy(logits > -0.5, 0.03)
        mask[view] = mask[view].clamp(min=core)
        return _subject(image, mask, patches, attention, (left, top, right, bottom))


def parts_of(subject: Subject, count: int) -> Tensor:
    """Soft maps (count, H, W) that sum to 1: k-means on the patches, spread to the nearest."""
    places = torch.view_as_real(subject.points) / subject.radius
    rows = torch.cat([subject.features, 0.7 * places], 1)
    centres = rows.mean(0, keepdim=True)
    for _ in range(count):
        centres = torch.cat([centres, rows[torch.cdist(rows, centres).amin(1).argmax(), None]])
    centres = centres[1:]
    for _ in range(10):
        members = one_hot(torch.cdist(rows, centres).argmin(1), count).float()  # (K, count)
        centres = members.T @ rows / members.sum(0)[:, None].clamp(min=1)
    return subject.spread(members)
