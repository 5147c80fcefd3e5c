"""Toybirds: drawn birds whose species differ in known parts, so the right counterfactual is known.

Ground truth at the level of parts is the idea of FunnyBirds (Hesse et al. 2023).
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from cfxlib.data.dataset import Annotated, Attributes, Dataset, Sample
from cfxlib.data.toybird_drawing import KEYPOINTS, LOOKS, describe_pose, paint_bird
from cfxlib.errors import unknown
from cfxlib.hashing import digest

PARTS = tuple(LOOKS)

# A family shares its last name. Its members differ in one or two parts.
SPECIES = {
    #                    beak      crown     wing      belly     tail
    "Ruby Finch":       ("cone",   "red",    "brown",  "yellow", "forked"),
    "Sooty Finch":      ("cone",   "black",  "brown",  "yellow", "forked"),
    "Snowy Finch":      ("cone",   "red",    "brown",  "white",  "forked"),
    "Moss Warbler":     ("needle", "yellow", "green",  "white",  "fan"),
    "Sky Warbler":      ("needle", "yellow", "blue",   "white",  "fan"),
    "Ember Warbler":    ("needle", "yellow", "green",  "orange", "fan"),
    "Azure Jay":        ("hook",   "blue",   "blue",   "white",  "long"),
    "Scarlet Jay":      ("hook",   "red",    "blue",   "white",  "long"),
    "Pied Jay":         ("hook",   "blue",   "barred", "white",  "long"),
    "Rusty Chat":       ("needle", "black",  "barred", "orange", "fan"),
    "Gold-billed Chat": ("cone",   "black",  "barred", "orange", "fan"),
    "Ribbon Chat":      ("needle", "black",  "barred", "orange", "long"),
}  # fmt: skip


@dataclass(frozen=True, eq=False, kw_only=True)
class Toybird(Sample):
    """One bird. Its seed fixes the pose and the scene; its attributes fix the parts."""

    seed: tuple[int, ...]
    attributes: Attributes

    def draw(self, size: int = 256) -> Annotated:
        """The same picture at any size."""
        return _drawn(self.attributes, self.seed, size)

    def load(self) -> Annotated:
        return self.draw()

    def content(self) -> object:
        return sorted(self.attributes), self.seed, _drawing_version()

    def with_parts(self, **looks: str) -> "Toybird":
        """This bird in this scene with other parts, as in `bird.with_parts(crown="blue")`."""
        for part, look in looks.items():
            if part not in LOOKS:
                raise unknown("part", part, LOOKS)
            if look not in LOOKS[part]:
                raise unknown(part, look, LOOKS[part])
        return replace(self, attributes=frozenset((dict(self.attributes) | looks).items()))

    def as_species(self, label: int) -> "Toybird":
        """The true counterfactual: this bird in this scene, as another species."""
        return replace(self, label=label, attributes=_attributes(label, self.seed))

    def differing_parts(self, label: int) -> list[str]:
        """The parts that must change for this bird to be of that species."""
        changed = dict(self.attributes - _attributes(label, self.seed))
        return [part for part in PARTS if part in changed]


def load_toybirds(train: int = 40, test: int = 40, seed: int = 0) -> Dataset:
    """That many birds of each species. A larger set holds the birds of a smaller one."""
    samples = tuple(
        Toybird(
            name=f"{'train' if in_train else 'test'}/{species}/{number}",
            label=label,
            train=in_train,
            attributes=_attributes(label, (seed, int(in_train), label, number)),
            seed=(seed, int(in_train), label, number),
        )
        for in_train, count in ((True, train), (False, test))
        for number in range(count)
        for label, species in enumerate(SPECIES)
    )
    families = tuple(species.split()[-1] for species in SPECIES)
    return Dataset("toybirds", tuple(SPECIES), samples, KEYPOINTS, families)


def _attributes(label: int, seed: tuple[int, ...]) -> Attributes:
    looks = zip(PARTS, list(SPECIES.values())[label], strict=True)
    return frozenset([*looks, *describe_pose(seed).items()])


@cache
def _drawing_version() -> str:
    return digest(
        *(path.read_bytes() for path in sorted(Path(__file__).parent.glob("toybird_*.py")))
    )


@lru_cache(maxsize=256)
def _drawn(attributes: Attributes, seed: tuple[int, ...], size: int) -> Annotated:
    return paint_bird(dict(attributes), seed, size)
