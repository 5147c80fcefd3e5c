"""Where the object is in each photo, and which point of one object is which point of another."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize, one_hot

from cfxlib.data.geometry import blurred, resized
from cfxlib.graft.framing import Window
from cfxlib.graft.maps import bounds, frame, lattice, matted, pixels_of, ramp, tidy, without
from cfxlib.models.parts import (
    FINE_SIDE,
    SIDE,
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

    @property
    def centre(self) -> Tensor:
        return (pixels_of(self.mask) * self.mask).sum() / (self.mask.sum() + 1e-6)

    @property
    def focus(self) -> Tensor:
        """The point that draws most attention: on an animal, the face."""
        nearness = (
            -(((self.points - self.points[:, None]).abs() / (0.4 * self.radius)) ** 2)
        ).exp()
        return self.points[(nearness @ self.salience**2).argmax()]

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
        patches, attention = (each.cpu() for each in patch_features(images, device))
        self.patches = normalize(patches.flatten(2), dim=1).mT  # (N, patches, D)
        self.grids = list(zip(patches, attention, strict=True))
        direction = shared_object(patches, attention)
        self.look_for(lambda _, patches: shared_objectness(patches, direction))

    def look_for(self, objectness: Callable[[int, Tensor], Tensor]) -> None:
        """Find the objects anew, by a map (side, side) of a photo's number and its patches."""
        self.objectness = objectness
        self.found: dict[int, Subject] = {}
        self.maps = torch.stack([objectness(n, grid[0]) for n, grid in enumerate(self.grids)])
        masks = resized(self.maps[:, None], self.images.shape[2:])[:, 0]
        self.rough = [
            _subject(image, mask, *grid, (0, 0, image.shape[2], image.shape[1]))
            for image, mask, grid in zip(self.images, masks, self.grids, strict=True)
        ]

    def is_registered(self, weights: Tensor | float = 1.0) -> bool:
        """Whether places match as they lie, with nothing to align: so in scans and textures.

        `weights` (patches,) say which places of the first photo count.
        """
        cosines = self.patches[0] @ self.patches[1:].mT
        in_place = (weights * cosines.diagonal(dim1=1, dim2=2)).mean(1)
        in_place /= (weights * cosines.amax(2)).mean(1)
        return bool(in_place.median() > 0.75)  # about 0.5 for animals, and 0.9 for scans

    @property
    def is_flat(self) -> bool:
        """Whether even the first photo's object matches as it lies: then it is no object."""
        return self.is_registered(self.maps[0].flatten())

    def sharp(self, index: int) -> Subject:
        """A second look, close up, so that a small bird has as many patches as a large one."""
        if index not in self.found:
            _, height, width = self.images[index].shape
            view = slice(0, height), slice(0, width)
            self.found[index] = self.outlined(index, self.images[index], view)
        return self.found[index]

    def outlined(self, index: int, image: Tensor, view: Window) -> Subject:
        """That look, in an `image` of which the photo is a `view`."""
        rough = self.maps[index]
        tight, loose = (bounds(rough >= rough.max() / 2, margin) for margin in (0, 2))
        spans, edges = 2 * view[::-1], frame(image)
        left, top, right, bottom = (  # an object that meets the view's edge may go on
            int(edge) if end in (0, SIDE) else span.start + cell * (span.stop - span.start) // SIDE
            for end, cell, span, edge in zip(tight, loose, spans, edges, strict=True)
        )
        close = image[:, top:bottom, left:right]
        patches, attention = (x[0].cpu() for x in patch_features([close], self.device, FINE_SIDE))
        rough = self.objectness(index, patches)
        logits = Segmenter().outline(close, rough, self.device)
        logits, rough = (resized(x[None, None], close.shape[1:])[0, 0] for x in (logits, rough))
        # SAM misses thin beaks and legs, which stand out by their colour.
        unlike = (close - without(close, (rough > 0.4) | (logits > 0))).norm(dim=0)
        logits += 4 * rough * (ramp(unlike, 0.15, 0.5) - 0.15)
        mask = torch.zeros(image.shape[1:])
        mask[top:bottom, left:right] = (2 * logits).sigmoid() * tidy(logits > -0.5, 0.03)
        return _subject(image, mask, patches, attention, (left, top, right, bottom))


@dataclass(frozen=True, eq=False)
class Match:
    """Points of the query's object, and the same points of a distractor's."""

    here: Tensor  # (K,)
    there: Tensor  # (K,), mirrored if `mirrored`
    trust: Tensor  # (K,)
    mirrored: bool
    turn: Tensor  # the `a` and `b` of the rigid move that most of the points agree on
    shift: Tensor
    agreement: float  # from 0 to 1: how alike the two poses are

    @property
    def worth(self) -> float:
        """From 0 to 1: how sure it is that what differs after a warp is the class, not the pose."""
        return min(1, 1.7 * self.agreement**2)

    @property
    def scale(self) -> float:
        """How many of the distractor's pixels span what one of the query's does, pose aside."""
        weights = self.trust**2 / (self.trust**2).sum()
        here, there = (
            weights @ (points - (weights * points).sum()).abs()
            for points in (self.here, self.there)
        )
        return float((there + 1) / (here + 1))


def match(query: Subject, donor: Subject, seed: int) -> Match:
    """Match patches that choose each other, then find the commonest move among them by RANSAC."""
    cosines = query.features @ donor.features.T  # (K, L)
    likeness, best = cosines.max(1)
    is_near = (donor.points - donor.points[best, None]).abs() < 0.35 * donor.radius
    chances = (cosines / 0.04).masked_fill(~is_near, -torch.inf).softmax(1)
    there = chances.to(torch.cfloat) @ donor.points
    mutual = ((likeness - cosines.amax(0)[best]) / 0.1).exp()
    trust = query.salience * likeness.clamp(min=0.01) * mutual

    here, generator = query.points, torch.Generator().manual_seed(seed)
    first, second = torch.multinomial(trust, 256, True, generator=generator).view(2, -1, 1)
    both = torch.stack([there, there.conj()])  # (2, K): as it is, and mirrored
    turns = (both[:, first] - both[:, second]) / (here[first] - here[second] + 1e-6)  # (2, 128, 1)
    # Matches that crowd on one spot would agree on shrinking the object to a point.
    expected = donor.radius / query.radius
    turns = torch.polar(turns.abs().clamp(expected / 1.6, expected * 1.6), turns.angle())
    shifts = both[:, first] - turns * here[first]
    misses = (turns * here + shifts - both[:, None]).abs() / (0.3 * donor.radius)
    votes = (trust / (1 + misses**4)).mean(2)  # (2, 128)
    side, trial = divmod(int(votes.argmax()), votes.shape[1])
    move = turns[side, trial], shifts[side, trial]
    sharpness = min(1, 1.6 * float(move[0].abs())) ** 0.5  # an enlarged part is blurred
    return Match(here, both[side], trust, bool(side), *move, float(votes.max()) * sharpness)


def warp(pairs: Match, query: Subject) -> Tensor:
    """For each pixel (H, W) of the query, the point of the distractor that belongs there.

    Moving least squares: each place gets the rigid move that best fits the matches near it.
    Where those are few or poor, the common move prevails, so the warp stiffens. Where the poses
    agree well, all places keep one scale: a short tail is not blown up to cover a long one.
    """
    reach, prior = 0.4 * query.radius, 0.005 * (query.radius / pairs.agreement) ** 2

    def moved(places: Tensor, trust: Tensor) -> Tensor:
        weights = trust / (1 + ((places[:, None] - pairs.here).abs() / reach) ** 2) ** 3  # (P, K)
        weights = weights / weights.sum(1, keepdim=True)
        here, there = weights.to(torch.cfloat) @ pairs.here, weights.to(torch.cfloat) @ pairs.there
        before, after = pairs.here - here[:, None], pairs.there - there[:, None]
        turn = (weights * before.conj() * after).sum(1) + prior * pairs.turn
        turn = turn / ((weights * before.abs() ** 2).sum(1) + prior)
        turn = turn.sgn() * turn.abs().lerp(pairs.turn.abs(), pairs.worth)
        return turn * (places - here) + there

    guess = pairs.turn * pairs.here + pairs.shift
    for tolerance in (0.8, 0.5, 0.35):
        misses = (guess - pairs.there).abs() / (tolerance * reach * pairs.turn.abs())
        trust = pairs.trust / (1 + misses**2) ** 2
        guess = moved(pairs.here, trust)
    # Only the departure from the common move is enlarged, as that is flat at the picture's edge.
    places, pixels = lattice(frame(query.mask), COARSE, COARSE), pixels_of(query.mask)
    bend = moved(places.flatten(), trust).view_as(places) - pairs.turn * places
    bend = torch.complex(*resized(torch.stack([bend.real, bend.imag])[None], pixels.shape)[0])
    points = pairs.turn * pixels + bend
    return points.conj().resolve_conj() if pairs.mirrored else points


def likeness(query: Subject, donor: Subject, points: Tensor) -> Tensor:
    """For each of the query's patches (K,), its cosine to the one that a warp puts on it."""
    there = points[query.points.imag.long(), query.points.real.long()]
    distances, nearest = (there[:, None] - donor.points).abs().min(1)
    return (query.features * donor.features[nearest]).sum(1) * (distances < 0.25 * donor.radius)


def placement(query: Subject, donor: Subject, centre: Tensor, radius: float) -> Tensor:
    """As `warp`, but unbent: the distractor's object at this place and size, inside the picture."""
    scale = max(donor.radius / radius, 0.5)
    start, end = torch.tensor(frame(query.mask)).view(2, 2)
    inside = torch.view_as_real(centre).maximum(start + radius).minimum(end - radius)
    return scale * (pixels_of(query.mask) - torch.view_as_complex(inside)) + donor.centre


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
