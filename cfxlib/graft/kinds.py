"""What kind of pictures a `Finder` holds: of objects, of one scene, of textures or of nothing."""

from collections.abc import Iterable, Sequence
from copy import copy

from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from cfxlib.graft.cut_outs import refocus
from cfxlib.graft.subjects import Finder
from cfxlib.models.parts import SIDE

EVEN = 0.64  # the evenness above which pictures are textures, even if they match nowhere
AKIN = 0.28  # the affinity below which no part of the others' objects has its like in the first
QUORUM = 3  # the distractors that it takes to tell what their objects have in common
PROMINENT = 0.71  # the share of attention above which objects are not lost in their surroundings


def same_scene(finder: Finder) -> Tensor:
    """For each other photo, whether places match, as they lie or not: so in scans and frames."""
    anywhere = finder.nearest.mean(1)  # about 0.5 for animals, and as they lie half of that
    return (anywhere > 0.8) | (finder.cosines.diagonal(dim1=1, dim2=2).mean(1) > 0.75 * anywhere)


def fixity(finder: Finder) -> float:
    """How well the first photo's object matches the others as it lies: 0.3 for a bird."""
    weights = normalize(finder.maps[0].flatten(), 1, 0)
    return float((finder.cosines.diagonal(dim1=1, dim2=2) @ weights).median())


def evenness(finder: Finder) -> Tensor:
    """How like the rest each photo's oddest place is: 0.4 for an object, 0.8 in textures."""
    places = avg_pool2d(finder.patches.mT.unflatten(2, (SIDE, SIDE)), 3, 1).flatten(2)
    places = normalize(places, dim=1)  # (N, D, places)
    return (normalize(places.mean(2))[:, None] @ places)[:, 0].amin(1)


def prominence(finder: Finder, maps: Tensor | None = None) -> float:
    """The objects' share of the attention: 0.8 for large animals, 0.6 for bees on flowers."""
    maps = finder.maps if maps is None else maps
    return float((normalize(finder.attention.flatten(1), 1) * maps.flatten(1)).sum(1).mean())


def is_flat(finder: Finder) -> bool:
    """Whether nothing stands out from the rest: so in scans, textures and a webcam's frames.

    Photos of an object that draws most attention may still match all over, if most of each is sky.
    But one that never moves, like a product under a fixed camera, is only a part of the scene.
    """
    is_one_scene = bool(same_scene(finder).float().median()) and prominence(finder) <= PROMINENT
    return is_one_scene or fixity(finder) > 0.82 or float(evenness(finder).median()) > EVEN


def sprawl(maps: Tensor) -> float:
    """Of maps (N, SIDE, SIDE), the edges against the rest: 0.2 for birds, and 1 for a horizon."""
    inner = maps[:, 1:-1, 1:-1]
    return float((maps.sum() - inner.sum()) / (maps.numel() - inner.numel()) / inner.mean())


def stand_out(finder: Finder) -> bool:
    """Whether the objects are plain to see, as fruit on a table is and a bee on a flower is not.

    As they were found together, or each alone, they draw most attention or touch no edge.
    """
    ways = (finder.maps, PROMINENT), (finder.alone, 0.79)  # alone, it is attention that picks them
    return any(prominence(finder, maps) > least or sprawl(maps[1:]) < 0.15 for maps, least in ways)


def affinity(finder: Finder) -> float:
    """How well the others' objects match the first photo: 0.6 among birds, 0.2 if it is a dog's."""
    weights = normalize((finder.maps * finder.attention)[1:].flatten(1), 1)
    return float((finder.cosines.amax(1) * weights).sum(1).median())


def familiarity(finder: Finder) -> float:
    """The other way round: how well what draws attention in the first photo matches the others."""
    return float((finder.nearest @ normalize(finder.attention[0].flatten(), 1, 0)).median())


def are_bare(finder: Finder) -> bool:
    """Whether the other photos show no object, though the first may.

    Either it has all that they show and more, or what they share runs along their edges.
    """
    if prominence(finder) > PROMINENT or evenness(finder)[0] > EVEN:
        return False
    if (akin := affinity(finder)) > (0.45 if len(finder.maps) > QUORUM else AKIN):
        return akin > 0.6 and familiarity(finder) < 0.35
    if sprawl(finder.maps[1:]) < 0.6:
        return False
    refocus(again := copy(finder))  # a flower may have passed for the bee on it
    return sprawl(again.maps[1:]) > 0.9


def has_objects(finder: Finder, groups: Iterable[Sequence[int]]) -> bool:
    """Whether each group of the photos shows an object, as a `Finder` always finds something."""
    are_enclosed = (sprawl(finder.maps[list(group)]) < 0.55 for group in groups if group)
    return not is_flat(finder) and all(are_enclosed)
