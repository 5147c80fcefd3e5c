"""A classifier with its class names and preprocessing, split into features and head."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from numbers import Integral
from pathlib import Path

import torch
from torch import Tensor, nn

from cfxlib.cache import cached_rows, digest, save_tensors
from cfxlib.data.photos import Geometry, check_images
from cfxlib.device import full_precision
from cfxlib.errors import CfxError, unknown
from cfxlib.models.split import split_network, weights_stamp
from cfxlib.words import plain_name

CARD, WEIGHTS, FORMAT = "classifier.json", "model.safetensors", 1
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Classifier:
    """`head(features(images))` equals `classifier(images)`. Make one with `load_classifier`."""

    def __init__(
        self,
        network: nn.Module,
        *,
        name: str,
        device: torch.device,
        classes: Sequence[str] | None = None,
        split: str | None = None,
        geometry: Geometry = Geometry(),
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        wordnet_ids: Sequence[str] = (),
    ) -> None:
        self.network = network.to(device).float().eval().requires_grad_(False)
        self.name, self.device, self.geometry = name, device, geometry
        self.mean, self.std, self.wordnet_ids = tuple(mean), tuple(std), tuple(wordnet_ids)
        shape = (2, 3, geometry.crop, geometry.crop)
        probe = self.normalise(torch.rand(shape, generator=torch.Generator().manual_seed(0)))
        probe[1] = probe[1].sort().values  # two patches of noise would look alike to the network
        try:
            logits = self.network(probe[:1])
        except (RuntimeError, AssertionError) as error:
            raise CfxError(f"The network fails on images of shape {shape[1:]}: {error}") from error
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            raise CfxError("The network must return a tensor (N, classes), with 2 classes or more.")
        self.classes = tuple(map(str, range(logits.shape[1]) if classes is None else classes))
        if len(self.classes) != logits.shape[1]:
            raise CfxError(f"{len(self.classes)} class names for {logits.shape[1]} outputs.")
        self.split, trunk, head = split_network(self.network, split, probe)
        self.trunk, self.head = trunk.eval(), head.eval()
        self._keys: dict[tuple, str] = {}

    def __repr__(self) -> str:
        return f"Classifier({self.name}, {len(self.classes)} classes, split at {self.split})"

    @cached_property
    def cells(self) -> int:
        """How many cells its grid has."""
        side = self.geometry.crop
        return self.features(torch.zeros(1, 3, side, side))[0, 0].numel()

    def normalise(self, images: Tensor) -> Tensor:
        mean, std = torch.tensor([self.mean, self.std], device=self.device)[..., None, None]
        return (images.to(self.device, torch.float32) - mean) / std

    def __call__(self, images: Tensor) -> Tensor:
        """Logits (N, classes) of images (N, 3, H, W) in [0, 1]."""
        return self.head(self.features(images))

    @full_precision()
    def features(self, images: Tensor) -> Tensor:
        """Cells (N, C, h, w) of images (N, 3, H, W) in [0, 1]."""
        check_images(images)
        return self.trunk(self.normalise(images))

    def cached_features(self, images: Iterable[Tensor]) -> Iterator[Tensor]:
        """Each image's cells (C, h, w), through the disk cache."""
        rows = cached_rows(
            "features", self.key(), images, lambda x: [x], lambda xs: self.features(torch.stack(xs))
        )
        return (row.to(self.device) for row in rows)

    def key(self, whole: bool = False) -> str:
        """A hash of the preprocessing and of the trunk's weights, or of the `whole` network's."""
        module = self.network if whole else self.trunk
        # Hashing takes longer than a search, so it is redone only when a weight was written to.
        stamp = (self.mean, self.std, weights_stamp(module))
        if stamp not in self._keys:
            self._keys[stamp] = digest(module, repr(module), self.split, self.mean, self.std)
        return self._keys[stamp]

    def classes_named(self, name: str) -> list[int]:
        """The classes with this name (in any letter case), WordNet id or synonym."""
        plain, numbered = plain_name(name), list(enumerate(self.classes))
        return (
            [i for i, label in numbered if label == name]
            or [i for i, label in numbered if plain_name(label) == plain]
            or [i for i, synset in enumerate(self.wordnet_ids) if plain.startswith(synset)]
            or [i for i, label in numbered if plain in map(plain_name, label.split(","))]
        )

    def class_index(self, name: str | int) -> int:
        """The number of the one class that a name or a number means."""
        if isinstance(name, str):
            matches = self.classes_named(name)
            if len(matches) == 1:
                return matches[0]
            if matches:
                options = "; ".join(f"{i} ({self.classes[i]})" for i in matches)
                raise CfxError(f"{name!r} names several classes. Give its number: {options}.")
            if not name.strip().isdecimal():
                raise unknown("class", name, self.classes)
        elif not isinstance(name, Integral | Tensor):
            raise CfxError(f"A class is a name or a whole number, not {name!r}.")
        if not 0 <= int(name) < len(self.classes):
            raise CfxError(f"Class numbers run from 0 to {len(self.classes) - 1}, not {name}.")
        return int(name)

    def save(self, folder: str | Path) -> Path:
        """Write the weights as safetensors, with a card that `load_classifier(folder)` reads."""
        folder = Path(folder).expanduser()
        if (folder / CARD).exists() or (folder / WEIGHTS).exists():
            raise CfxError(f"{folder} holds a model already: choose a new folder.")
        save_tensors(self.network.state_dict(), folder / WEIGHTS)
        card = {"format": FORMAT, **self.settings(), "geometry": asdict(self.geometry)}
        (folder / CARD).write_text(json.dumps(card, indent=1) + "\n", encoding="utf-8")
        return folder

    def settings(self) -> dict:
        """The keyword arguments that make this classifier again from its network."""
        names = ("name", "classes", "split", "geometry", "mean", "std", "wordnet_ids")
        return {name: getattr(self, name) for name in names}
