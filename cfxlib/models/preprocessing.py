"""A user's own transform, run as it is and measured, so that a change can be traced to a photo."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cfxlib.data.geometry import FILTERS, Box, Geometry
from cfxlib.errors import CfxError, briefly
from cfxlib.hashing import digest

Prepare = Callable[[Image.Image], Tensor]  # to the network's input (C, H, W)

PROBE_SIZES = ((640, 480), (333, 500), (501, 374))


@dataclass(frozen=True, kw_only=True)
class Transformed(Geometry):
    """What a transform makes of a photo, with its normalisation undone."""

    see: Callable[[Image.Image], Tensor] = field(repr=False)
    key: str  # of its answers to the probes
    is_models_own: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        return str(self.plain or f"its own transform, to {self.crop} pixels")

    def _seen(self, photo: Image.Image) -> Tensor:
        return self.see(photo).clamp(0, 1).contiguous()

    def box(self, size: tuple[int, int]) -> Box:
        return self.plain.box(size) if self.plain else self._measured_box(size)

    def _measured_box(self, size: tuple[int, int]) -> Box:
        """Follow a ramp through the transform, once across and once down."""
        ends = []
        for axis, length in enumerate(size):
            ramp = ((np.arange(length) + 0.5) * 255 / length).round().astype(np.uint8)
            line = Image.fromarray(ramp[:, None] if axis else ramp[None])
            seen = self._seen(line.resize(size, Image.Resampling.NEAREST).convert("RGB"))[0]
            values = (seen[:, seen.shape[1] // 2] if axis else seen[len(seen) // 2]).numpy()
            inside = np.flatnonzero((values != values[0]) & (values != values[-1]))  # no padding
            inside = inside[len(inside) // 8 : -len(inside) // 8]
            slope, start = (
                np.polyfit(inside + 0.5, values[inside], 1) if len(inside) > 1 else (0, 0)
            )
            if slope <= 0:
                raise CfxError("The transform mirrors or turns the photo: do that in the network.")
            ends.append((start * length, (start + slope * len(values)) * length))
        (left, right), (top, bottom) = ends
        return float(left), float(top), float(right), float(bottom)

    @cached_property
    def plain(self) -> Geometry | None:
        """The resize and central crop that does the same, if there is one."""
        (height, width), size = self.shape, PROBE_SIZES[0]
        swatch = Image.new("RGB", size, (200, 90, 40))
        seen = 255 * self._seen(swatch)[:, height // 2, width // 2].numpy()
        if all(abs(seen - swatch.convert(m).getpixel((0, 0))).max() > 1.5 for m in ("RGB", "L")):
            return None  # it mixes the colours in a way of its own
        left, top, right, bottom = self._measured_box(size)
        scaled = round(size[1] * height / (bottom - top)), round(size[0] * width / (right - left))
        photos = [_probe_photo(size) for size in PROBE_SIZES]
        expected = [self._seen(photo) for photo in photos]
        resize: Any
        sides = [scaled[0] + error for error in (0, -1, 1, -2, 2)]  # the ramp has only 256 levels
        for resize, kind in product((*sides, self.shape, scaled), FILTERS):
            if np.all(np.array(resize) >= self.shape):
                guess = Geometry(resize, self.crop, kind)
                errors = (guess.image(p)[0] - e[0] for p, e in zip(photos, expected, strict=True))
                if all(error.abs().max() < 2.5 / 255 for error in errors):
                    return guess
        return None


def measured(transform: Any, grey: bool = False, is_models_own: bool = False) -> dict[str, Any]:
    """The `geometry`, `mean`, `std` and `channels` of a classifier with this preprocessing."""
    prepare = _as_function(transform, ["L"] if grey else ["RGB", "L"])
    photos = [_probe_photo(size) for size in PROBE_SIZES]
    planes = [photos[1].convert("L").rotate(angle) for angle in (0, 90, 180)]
    photos[1] = Image.merge("RGB", planes)  # grey would hide what it does to colours
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        outputs = [prepare(photo) for photo in photos]
        if not all(torch.equal(prepare(photos[1]), outputs[1]) for _ in range(12)):
            raise CfxError("The transform is random: give the one that you validate with.")
    _, height, width = outputs[0].shape
    if any(output.shape != outputs[0].shape for output in outputs):
        raise CfxError(
            "The transform must give one shape for photos of any size. If yours all have one size, "
            "start it with Resize((height, width)) at that size, which leaves them as they are."
        )
    black, white, red, middle = (
        prepare(Image.new("RGB", PROBE_SIZES[0], colour))[:, height // 2, width // 2]
        for colour in ("black", "white", "red", (102, 102, 102))
    )
    std = 1 / (white - black)
    mean = -black * std
    colours = outputs[1].permute(1, 2, 0) * std + mean  # (H, W, C)
    is_grey = (colours - colours[..., :1]).abs().max() < 0.01
    order = "L" if is_grey else "BGR" if (red * std + mean).argmax() == 2 else "RGB"

    def unscaled(output: Tensor) -> Tensor:
        image = (output * std[:, None, None] + mean[:, None, None]).expand(3, -1, -1)
        return image.flip(0) if order == "BGR" else image

    is_linear = ((middle * std + mean - 0.4).abs() < 0.01).all()
    if not (is_linear and (unscaled(outputs[0]) - 0.5).abs().max() < 0.7):
        raise CfxError(
            "The transform changes the colours by more than a fixed mean and std: "
            "do that step in the network."
        )
    geometry = Transformed(
        (height, width),
        see=lambda photo: unscaled(prepare(photo)),
        key=digest(*outputs),
        is_models_own=is_models_own,
    )
    stats = {"mean": mean, "std": std}
    rounded = {name: [float(f"{x:.6g}") for x in one.tolist()] for name, one in stats.items()}
    return {"geometry": geometry, "channels": order, **rounded}


def _as_function(transform: Any, modes: list[str]) -> Prepare:
    from torchvision.transforms.functional import pil_to_tensor

    if hasattr(transform, "get_state_dict"):  # one of torchvision's weights
        transform = transform.transforms()
    if hasattr(transform, "to_json_string"):  # one of transformers' processors
        transform = partial(transform, return_tensors="pt")

    def prepare(photo: Image.Image, mode: str, given_as: Callable[[Image.Image], Any]) -> Tensor:
        output = transform(given_as(photo if photo.mode == mode else photo.convert(mode)))
        output = output["pixel_values"][0] if isinstance(output, Mapping) else output
        if isinstance(output, Image.Image) or not torch.as_tensor(output).is_floating_point():
            raise TypeError("it gives no floats. Is ToTensor missing?")
        image = torch.as_tensor(output).as_subclass(Tensor).float()
        if image.ndim != 3 or len(image) not in (1, 3):
            raise TypeError(f"it gives {tuple(image.shape)}, and C must be 1 or 3.")
        return image

    problems = []
    decoders = (lambda photo: photo), pil_to_tensor  # Pillow's, and torchvision's
    for mode, given_as in product(modes, decoders):
        try:
            prepare(_probe_photo(PROBE_SIZES[0]), mode, given_as)
            return partial(prepare, mode=mode, given_as=given_as)
        except Exception as error:  # the user's code may raise anything
            problems.append(briefly(error))
    raise CfxError(f"The transform must turn a Pillow image into a (C, H, W) tensor: {problems[0]}")


def _probe_photo(size: tuple[int, int]) -> Image.Image:
    """Grey blocks, whose sharp edges show any shift and the kind of interpolation."""
    blocks = np.random.default_rng(0).integers(30, 226, (24, 31), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).convert("RGB")
