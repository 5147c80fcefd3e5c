"""What every data set gives: samples, each of which can be viewed through a geometry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from cfxlib.cache import cached_rows
from cfxlib.data.geometry import Geometry
from cfxlib.data.photos import Photo, open_photo, photo_bytes
from cfxlib.hashing import digest
from cfxlib.words import counted, listed

Attributes = frozenset[tuple[str, str]]  # pairs of what is described and its value

LARGE_FILE = 300_000  # bytes, from which reading a cached crop beats decoding


@dataclass(frozen=True)
class Annotated:
    """A photo and its annotations, in the photo's own pixels."""

    photo: Image.Image
    keypoints: np.ndarray | None = None  # (K, 3): x, y and part of each visible keypoint
    mask: np.ndarray | None = None  # (H, W) bool
    part_masks: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class View:
    """A photo and its annotations as a model sees them: resized and cropped."""

    image: Tensor  #: (3, H, W) in [0, 1].
    geometry: Geometry  #: What made it of the whole photo.
    photo: Callable[[], Image.Image]  #: Call it to decode the whole photo.
    keypoints: Tensor | None = None  #: (K, 3): x, y and part of each visible one.
    mask: Tensor | None = None  #: (H, W), true on the object.
    part_masks: dict[str, Tensor] = field(default_factory=dict)
    attributes: Attributes | None = None  #: Pairs of what is described and its value.
    given: Photo | None = None  # the user's own file or picture


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """One photo, with its label if it has one. Nothing is decoded until it is asked for."""

    name: str
    label: int = -1
    train: bool = False
    attributes: Attributes | None = None

    def load(self) -> Annotated:
        raise NotImplementedError

    def content(self) -> object:
        """What the pixels depend on: a cache key that needs no decoding."""
        raise NotImplementedError

    def annotations(self) -> Sequence[object]:
        """What else a method or a metric may read."""
        return [sorted(self.attributes or ())]

    def image(self, geometry: Geometry) -> Tensor:
        return geometry.image(self.load().photo)

    def view(self, geometry: Geometry = Geometry()) -> View:
        item = self.load()
        return View(
            geometry.image(item.photo),
            geometry,
            lambda: self.load().photo,
            None if item.keypoints is None else geometry.points(item.keypoints, item.photo.size),
            None if item.mask is None else geometry.mask(item.mask),
            {part: geometry.mask(mask) for part, mask in item.part_masks.items()},
            self.attributes,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FileSample(Sample):
    path: Path
    keypoints: np.ndarray | None = None
    mask_path: Path | None = None

    def content(self) -> bytes:
        return photo_bytes(self.path)

    def annotations(self) -> Sequence[object]:
        mask = self.mask_path and photo_bytes(self.mask_path)
        return [*super().annotations(), self.keypoints, mask]

    def load(self) -> Annotated:
        mask = None
        if self.mask_path is not None:
            mask = np.asarray(open_photo(self.mask_path).convert("L")) > 127
        return Annotated(open_photo(self.path), self.keypoints, mask)

    def image(self, geometry: Geometry) -> Tensor:
        if len(content := self.content()) < LARGE_FILE:
            return geometry.image(self.path)
        [image] = cached_rows(
            "crops", repr(geometry), [[content]], list, lambda _: geometry.image(self.path)[None]
        )
        return image

    def view(self, geometry: Geometry = Geometry()) -> View:
        if self.keypoints is not None or self.mask_path is not None:
            return replace(super().view(geometry), given=self.path)
        image = self.image(geometry)
        whole = cache(lambda: open_photo(self.path))  # a method and the check of it both ask
        return View(image, geometry, whole, attributes=self.attributes, given=self.path)


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldSample(Sample):
    """A photo that the user's program holds, or that their own data set gives."""

    get: Callable[[], Photo]

    def content(self) -> str:
        photo = self.get()
        return digest(photo if isinstance(photo, Tensor) else np.asarray(open_photo(photo)))

    def load(self) -> Annotated:
        return Annotated(open_photo(self.get()))

    def image(self, geometry: Geometry) -> Tensor:
        return geometry.image(self.get())

    def view(self, geometry: Geometry = Geometry()) -> View:
        given = self.get()
        framing = Geometry(geometry.shape) if geometry.is_crop(given) else geometry
        return View(geometry.image(given), framing, lambda: open_photo(given), given=given)


@dataclass(frozen=True)
class Dataset:
    """Samples with their class names. `groups` names each class's family of look-alikes."""

    name: str
    classes: tuple[str, ...]
    samples: tuple[Sample, ...] = field(repr=False)
    parts: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    wordnet_ids: tuple[str, ...] = ()
    is_halved: bool = False  # the photos came without a split, and were given one
    passed_over: tuple[str, ...] = ()

    def __str__(self) -> str:
        classes = f"{counted(len(self.classes), 'class')} ({listed(self.classes)})"
        photos = f"{len(self.train):,} training and {counted(len(self.test), 'test photo')}"
        photos = counted(len(self.samples), "photo") if self.is_halved else photos
        rest = f" Passed over: {listed(self.passed_over)}." * bool(self.passed_over)
        return f"{self.name} has {classes} and {photos}.{rest}"

    @property
    def train(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.train]

    @property
    def test(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.train]

    def subset(self, labels: Sequence[int], name: str = "") -> "Dataset":
        """These classes alone, numbered anew in this order."""
        place = {label: number for number, label in enumerate(labels)}
        samples = tuple(replace(s, label=place[s.label]) for s in self.samples if s.label in place)
        kept: dict = {
            key: names and tuple(names[label] for label in labels)
            for key in ("classes", "groups", "wordnet_ids")
            for names in [getattr(self, key)]
        }
        name = name or f"{self.name.split(',')[0]}, {len(labels)} species"
        return replace(self, name=name, samples=samples, **kept)
