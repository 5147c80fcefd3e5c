"""What kind of pictures a `Finder` holds: of objects, of one scene, or of textures."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from cfxlib.graft.subjects import Finder
from cfxlib.models.parts import SIDE

EVEN = 0.64  # the evenness above which pictures are textures, even if they match nowhere
PROMINENT = 0.71  # the share of attention above which objects are not lost in their surroundings


def is_registered(finder: Finder, weights: Tensor | float = 1.0) -> bool:
    """Whether places match as they lie, with nothing to align: so in scans and textures.

    `weights` (patches,) say which places of the first photo count.
    """
    in_place = (weights * finder.cosines.diagonal(dim1=1, dim2=2)).mean(1)
    in_place /= (weights * finder.cosines.amax(2)).mean(1)
    return bool(in_place.median() > 0.75)  # about 0.5 for animals, and 0.9 for scans


def matches_all_over(finder: Finder) -> bool:
    """Whether every place of the first photo has a close match somewhere in most others."""
    return bool(finder.cosines.amax(2).mean(1).median() > 0.8)  # about 0.5 for animals


def is_one_scene(finder: Finder) -> bool:
    """Whether places match, as they lie or not: so in scans, and in a webcam's frames."""
    return matches_all_over(finder) or is_registered(finder)


def evenness(finder: Finder) -> float:
    """How like the rest a usual photo's oddest place is: 0.4 for an object, 0.8 in textures."""
    places = avg_pool2d(finder.patches.mT.unflatten(2, (SIDE, SIDE)), 3, 1).flatten(2)
    places = normalize(places, dim=1)  # (N, D, places)
    return float((normalize(places.mean(2))[:, None] @ places).amin(2).median())


def prominence(finder: Finder) -> float:
    """The objects' share of the attention: 0.8 for large animals, 0.6 for bees on flowers."""
    attention = torch.stack([grid[1] for grid in finder.grids])
    return float(((attention * finder.maps).sum((1, 2)) / attention.sum((1, 2))).mean())


def is_flat(finder: Finder) -> bool:
    """Whether nothing stands out from the rest: so in scans, textures and a webcam's frames.

    Photos of an object that draws most attention may still match all over, if most of each is sky.
    """
    return (is_one_scene(finder) and prominence(finder) <= PROMINENT) or evenness(finder) > EVEN


def are_enclosed(maps: Tensor) -> bool:
    """Whether what maps (N, SIDE, SIDE) show keeps off the edges, as an object does."""
    inner = maps[:, 1:-1, 1:-1]
    on_edges = (maps.sum() - inner.sum()) / (maps.numel() - inner.numel())
    return bool(on_edges < 0.55 * inner.mean())  # 0.2 for birds, 0.4 for dogs, 1 for a horizon


def has_objects(finder: Finder, groups: Iterable[Sequence[int]]) -> bool:
    """Whether each group of the photos shows an object, as a `Finder` always finds something."""
    if is_flat(finder) or is_registered(finder, finder.maps[0].flatten()):
        return False
    return all(are_enclosed(finder.maps[list(group)]) for group in groups if group)
