"""What every data set gives: samples, each of which can be viewed through a geometry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from cfxlib.data.photos import Geometry, open_photo, photo_bytes

Attributes = frozenset[tuple[str, str]]  # pairs of what is described and its value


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

    image: Tensor  # (3, S, S) in [0, 1]
    keypoints: Tensor | None = None  # (K, 3)
    mask: Tensor | None = None  # (S, S) bool
    part_masks: dict[str, Tensor] = field(default_factory=dict)
    attributes: Attributes | None = None
    source: Callable[[], Image.Image] | None = None

    def photo(self) -> Image.Image:
        """The whole photo at its own size, decoded anew."""
        return self.source() if self.source else open_photo(self.image)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """One labelled photo. Nothing is decoded until it is asked for."""

    name: str
    label: int
    train: bool
    attributes: Attributes | None = None

    def load(self) -> Annotated:
        raise NotImplementedError

    def content(self) -> object:
        """What the pixels depend on: a cache key that needs no decoding."""
        raise NotImplementedError

    def view(self, geometry: Geometry = Geometry()) -> View:
        item = self.load()
        return View(
            geometry.image(item.photo),
            None if item.keypoints is None else geometry.points(item.keypoints, item.photo.size),
            None if item.mask is None else geometry.mask(item.mask),
            {part: geometry.mask(mask) for part, mask in item.part_masks.items()},
            self.attributes,
            lambda: self.load().photo,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FileSample(Sample):
    path: Path
    keypoints: np.ndarray | None = None
    mask_path: Path | None = None

    def content(self) -> bytes:
        return photo_bytes(self.path)

    def load(self) -> Annotated:
        mask = None
        if self.mask_path is not None:
            mask = np.asarray(open_photo(self.mask_path).convert("L")) > 127
        return Annotated(open_photo(self.path), self.keypoints, mask)


@dataclass(frozen=True)
class Dataset:
    """Samples with their class names. `groups` names each class's family of look-alikes."""

    name: str
    classes: tuple[str, ...]
    samples: tuple[Sample, ...] = field(repr=False)
    parts: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    wordnet_ids: tuple[str, ...] = ()

    @property
    def train(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.train]

    @property
    def test(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.train]

    def subset(self, labels: Sequence[int]) -> "Dataset":
        """These classes alone, numbered anew in this order."""

        def kept(names: tuple[str, ...]) -> tuple[str, ...]:
            return names and tuple(names[label] for label in labels)

        samples = tuple(
            replace(s, label=labels.index(s.label)) for s in self.samples if s.label in labels
        )
        name = f"{self.name.split(',')[0]}, {len(labels)} species"
        return Dataset(
            name, kept(self.classes), samples, self.parts, kept(self.groups), kept(self.wordnet_ids)
        )
