"""A classifier with its class names and preprocessing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from cfxlib.cache import behaviour_key, cached_rows
from cfxlib.data.geometry import Geometry, resized
from cfxlib.data.photos import check_images
from cfxlib.device import full_precision, half_precision, rounded_weights
from cfxlib.errors import CfxError, briefly, unknown
from cfxlib.hashing import code_digest, digest
from cfxlib.models.cards import CUSTOM, save_classifier
from cfxlib.models.outputs import find_reader
from cfxlib.models.split import Split, split_network, weights_stamp
from cfxlib.words import plain_name

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LUMA = (0.299, 0.587, 0.114)  # as Pillow and torchvision make grey

_held_keys: ContextVar[dict[tuple, str]] = ContextVar("held_keys")


@contextmanager
def keys_held() -> Iterator[None]:
    """Take a network's code to stay as it is meanwhile, so that only new weights change its key."""
    token = _held_keys.set(_held_keys.get({}))
    try:
        yield
    finally:
        _held_keys.reset(token)


class InputRefused(CfxError):
    """The network raised an error on what its preprocessing gives."""


@dataclass(eq=False, repr=False)
class Classifier:
    """Call it on images in [0, 1] for logits. Make one with `load_classifier`."""

    network: nn.Module
    _: KW_ONLY
    name: str
    device: torch.device
    classes: Sequence[str] = ()  #: The names of its outputs, or their numbers.
    geometry: Geometry = field(default_factory=Geometry)  #: What it sees of a photo.
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    channels: str = "RGB"  # or "BGR", or "L" for grey
    layer: str | None = None  # where it is to be split
    wordnet_ids: Sequence[str] = ()
    is_named: bool = True  # else `classes` are only the outputs' numbers
    origin: str = "own"  # or "stock", or "headless": only these may be given a new last layer
    weights: str = ""  # the user's file
    fitted_on: str = ""  # the data that its last layer was fitted to

    def __post_init__(self) -> None:
        self.network.to(self.device).float().eval()
        for weight in self.network.parameters():
            weight.requires_grad_(False)
        self.mean, self.std = tuple(self.mean), tuple(self.std)
        if len(self.mean) not in (1, 3) or len(self.std) not in (1, 3) or 0 in self.std:
            raise CfxError(f"mean and std are 1 or 3 numbers, std not 0: {self.mean}, {self.std}.")
        probe = self.normalise(self.probe)
        try:
            output, alone = self.network(probe), self.network(probe[1:])
        except CfxError:
            raise
        except Exception as error:  # the user's code may raise anything
            raise InputRefused(
                f"The network fails on input of shape {tuple(probe.shape)}. Give its preprocessing "
                f"(transform=, or --size and --crop). It said: {briefly(error)}"
            ) from error
        self.logits = find_reader(self.network, probe, output, len(self.classes) or None)
        together, alone = self.logits(output), self.logits(alone)
        if not together.isfinite().all():
            raise CfxError("The network's scores are not finite.")
        if (together[1:] - alone).abs().max() > 0.01 + 0.02 * together.abs().max():
            raise CfxError("The network answers one picture differently each time: call .eval().")
        self.is_named &= bool(self.classes)
        self.classes = tuple(self.classes or map(str, range(together.shape[1])))
        if len(self.classes) != together.shape[1]:
            raise CfxError(f"{len(self.classes)} class names for {together.shape[1]} outputs.")
        self._known: dict[tuple, Any] = {}

    def __repr__(self) -> str:
        return f"Classifier({self.name}, {len(self.classes)} classes)"

    def __str__(self) -> str:
        fitted = f", with a new last layer fitted to {self.fitted_on}" * bool(self.fitted_on)
        return self.name + f" from {self.weights}" * bool(self.weights) + fitted

    @property
    def preprocessing(self) -> str:
        """Its preprocessing, in words."""
        mean, std = (" ".join(f"{x:z.4g}" for x in stats) for stats in (self.mean, self.std))
        order = {"L": ", grey", "BGR": ", BGR"}.get(self.channels, "")
        return f"{self.geometry}{order}, mean {mean}, std {std}"

    @cached_property
    def probe(self) -> Tensor:
        """Two fixed images, of coloured blotches and grain, that tell networks apart."""
        rng, shape = torch.Generator().manual_seed(0), self.geometry.shape
        blotches = resized(torch.rand(2, 3, 5, 6, generator=rng), shape)
        return blotches.lerp(torch.rand(2, 3, *shape, generator=rng), 0.3)

    def normalise(self, images: Tensor) -> Tensor:
        """The network's input for images (N, 3, H, W) in [0, 1]."""
        images = images.to(self.device, torch.float32)
        mean, std, luma = (images.new_tensor(x)[:, None, None] for x in (self.mean, self.std, LUMA))
        if self.channels == "L":
            images = (images * luma).sum(1, keepdim=True)
        return ((images.flip(1) if self.channels == "BGR" else images) - mean) / std

    @full_precision()
    def __call__(self, images: Tensor) -> Tensor:
        """Logits (N, classes) of images (N, 3, H, W) in [0, 1]."""
        check_images(images)
        return self.logits(self.network(self.normalise(images))).to(self.device)

    def rounded(self) -> Callable[[Tensor], Tensor]:
        """The classifier as it is now, in bfloat16 where the hardware has that."""
        # Autocast would round frozen weights anew in each call: half of VGG-16's time.
        weights = rounded_weights(self.network, self.device)
        call = partial(functional_call, self.network, weights, tie_weights=False)

        def logits(images: Tensor) -> Tensor:
            with half_precision(self.device):
                output = (call if weights else self.network)(self.normalise(images))
                return self.logits(output).to(self.device).float()

        if weights and self.name == CUSTOM:
            try:
                logits(self.probe[:1])
            except (TypeError, RuntimeError):  # the user's code may keep a layer in 32 bits
                weights.clear()
        return logits

    @cached_property
    def _split(self) -> Split:
        return split_network(self.network, self.logits, self.layer, self.normalise(self.probe))

    @property
    def split(self) -> str:
        """The layer whose output is the grid of cells. The network is split when first asked."""
        return self._split.layer

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of its cells."""
        return self._split.grid

    @property
    def head(self) -> nn.Module:
        """From cells to logits: `head(features(images))` equals `classifier(images)`."""
        return self._split.head

    @full_precision()
    def features(self, images: Tensor) -> Tensor:
        """Cells (N, C, h, w) of images (N, 3, H, W) in [0, 1]."""
        check_images(images)
        return self._split.trunk(self.normalise(images))

    def cached_features(self, images: Iterable[Tensor]) -> Iterator[Tensor]:
        """Each image's cells (C, h, w), through the disk cache."""
        key = self._key(self._split.trunk, self.features)
        rows = cached_rows(
            "features", key, images, lambda x: [x], lambda xs: self.features(torch.stack(xs))
        )
        return (row.to(self.device) for row in rows)

    def key(self) -> str:
        """A hash of its weights, its code, its normalisation and its answer to the probe."""
        return self._key(self.network, self)

    @torch.no_grad()
    def _key(self, module: nn.Module, answer: Any) -> str:
        held, stamp = _held_keys.get({}), weights_stamp(module)
        if (self, module, stamp) in held:
            return held[self, module, stamp]
        # Hashing takes longer than a search, so it is redone only when a weight was written to.
        if stamp not in self._known:
            self._known[stamp] = digest(module)
        make = digest(self._known[stamp], code_digest(module), self.mean, self.std, self.channels)
        # The user's own code may read anything, so only its answer shows that it is unchanged.
        if (make,) not in self._known or self.name == CUSTOM:
            self._known[make,] = behaviour_key(make, answer(self.probe))
        return held.setdefault((self, module, stamp), self._known[make,])

    def classes_named(self, name: str) -> list[int]:
        """The classes with this name (in any letter case), or ImageNet's id or synonym for it."""
        plain, numbered = plain_name(name), list(enumerate(self.classes))
        synonyms = numbered if self.wordnet_ids else []
        return (
            [i for i, label in numbered if label == name]
            or [i for i, label in numbered if plain_name(label) == plain]
            or [i for i, synset in enumerate(self.wordnet_ids) if plain.startswith(synset)]
            or [i for i, label in synonyms if plain in map(plain_name, label.split(","))]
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
        return save_classifier(self, Path(folder).expanduser())
