"""Objects with no pose in common: which cut out cleanly, and how to set one down on another."""

import cmath
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize

from cfxlib.data.geometry import blurred, resized
from cfxlib.graft.maps import frame, inset, lattice, pixels_of, ramp, sampled
from cfxlib.graft.subjects import Finder, Subject
from cfxlib.models.parts import grown_from

CELLS = 24  # places along a side at which an object is tried
TURNS = (0, 0.4, -0.4, 0.8, -0.8)  # in radians; any more, and an animal would lie on its side


def kinship(features: Tensor, objects: Sequence[Subject], own: int) -> Tensor:
    """How good a match each patch (K, D) finds on most of the objects, its `own` aside."""
    others = [other.features for index, other in enumerate(objects) if index != own]
    cosines = (torch.cat(others) @ features.T).split([len(other) for other in others])
    return torch.stack([each.amax(0) for each in cosines]).quantile(0.4, 0)


def refocus(finder: Finder) -> None:
    """Keep to what matches the other objects. A flower passes for one if the query has it too."""
    objects = finder.rough

    def objectness(index: int, patches: Tensor) -> Tensor:
        unit = normalize(patches, dim=0)  # (D, side, side)
        level = levelled(kinship(unit.flatten(1).T, objects, index)).view_as(unit[0])
        return grown_from(unit, level > 0.7, level < 0.45) * ramp(level, 0.35, 0.6)

    finder.look_for(objectness)


def purity(finder: Finder, index: int, subject: Subject) -> float:
    """The mean kinship under the mask of a photo's object: less, if it holds anything else."""
    kept = sampled(subject.mask[None], subject.points[None])[0, 0] + 1e-6
    return float(kinship(subject.features, finder.rough, index) @ kept / kept.sum())


def heart(finder: Finder) -> Tensor:
    """(H, W): where the query is most like the others' objects. Attention strays to petals."""
    level = levelled(kinship(finder.patches[0], finder.rough, 0))
    weights = ramp(level, 0.4, 1).view_as(finder.maps[0]) + 1e-6
    return resized(weights[None, None], finder.images.shape[2:])[0, 0]


def covering(old: Tensor, room: Tensor, donor: Subject, radius: float) -> Tensor:
    """As `warp`, but unbent: the donor at this size, where it hides most of `old` in the `room`.

    Both maps are (H, W). One convolution tries every place, for each turn and its mirror image.
    """
    scale, step = max(donor.radius / radius, 0.5), max(old.shape) / CELLS
    moves = list(product(TURNS, (False, True)))

    def moved(points: Tensor, turn: float, mirrored: bool) -> Tensor:
        points = -points.conj().resolve_conj() if mirrored else points
        return cmath.rect(scale, turn) * points + donor.centre

    reach, soft = CELLS // 2, blurred(donor.mask, 0.5 * step * scale)[None]
    offsets = step * (
        pixels_of(torch.empty(2 * reach + 1, 2 * reach + 1)) - (reach + 0.5) * (1 + 1j)
    )
    reads = (moved(offsets, *move) for move in moves)
    shapes = torch.stack([sampled(soft, at) * inset(at, frame(soft), 1e-3) for at in reads])
    cells = [max(1, round(side / step)) for side in old.shape]
    hidden, seen = conv2d(resized(torch.stack([old, room])[:, None], cells), shapes, padding=reach)
    upright = torch.tensor([1 - 0.08 * abs(turn) for turn, _ in moves])[:, None, None]
    merit = upright * hidden * (seen / (shapes.sum((2, 3), keepdim=True)[:, 0] + 1e-6)) ** 2
    move, place = divmod(int(merit.argmax()), merit[0].numel())
    return moved(pixels_of(old) - lattice(frame(old), *cells).flatten()[place], *moves[move])


def levelled(values: Tensor) -> Tensor:
    """From 0 at the usual lows to 1 at the highs, which no single value sets."""
    low = values.quantile(0.1)
    return (values - low) / (values.topk(4).values[-1] - low + 1e-6)
