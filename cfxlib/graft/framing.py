"""Where the model's pixels lie in the whole photo, and which of them may change."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from cfxlib.data.geometry import Box, blurred, resized
from cfxlib.data.photos import open_photo
from cfxlib.errors import CfxError
from cfxlib.graft.maps import (
    bounds,
    frame,
    inset,
    lattice,
    pixels_of,
    ramp,
    regrown,
    sampled,
    stride,
)

Window = tuple[slice, slice]  # rows and columns
Within = Box | Path | Image.Image | np.ndarray | Tensor | None

FINEST = 768  # pixels along a picture in which a hole is filled
WIDEST = 0.4  # how far a graft may go on past the model's view, as a share of that view's side


@dataclass(frozen=True, eq=False)
class Original:
    """A whole photo, and the box of it that a picture of this shape shows."""

    photo: Image.Image
    crop: Box
    shape: torch.Size

    def locate(self, points: Tensor) -> Tensor:
        """Points in the picture's pixels, in the photo's own."""
        (left, top, right, bottom), (height, width) = self.crop, self.shape
        x, y = points.real * (right - left) / width, points.imag * (bottom - top) / height
        return torch.complex(left + x, top + y)

    def enclose(self, mask: Tensor) -> tuple[int, int, int, int]:
        """The box of the photo's own pixels around a mask of the picture's."""
        corners = torch.view_as_complex(torch.tensor(bounds(mask)).float().view(2, 2))
        left, top, right, bottom = (
            torch.view_as_real(self.locate(corners)).round().int().flatten().tolist()
        )
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def colours(self, points: Tensor) -> Tensor:
        """The photo (3, h, w) at points (h, w) in the picture's pixels."""
        points = self.locate(points)
        factor, size = max(1, int(stride(points))), torch.tensor(self.photo.size)
        # Only what lies around the points is read: as floats, 24 megapixels take 300 MB.
        low, high = torch.view_as_real(points / factor).flatten(0, 1).floor().long().aminmax(dim=0)
        start = factor * (low.minimum(size // factor) - 3).clamp(min=0)
        end = (factor * (high.clamp(min=0) + 4)).minimum(size)
        reduced = pil_to_tensor(self.photo.reduce(factor, (*start.tolist(), *end.tolist()))) / 255
        return sampled(reduced, (points - complex(*start)) / factor, "bicubic").clamp(0, 1)

    @cached_property
    def picture(self) -> Tensor:
        """The box (3, H, W), read as a graft's pieces are."""
        return self.colours(pixels_of(torch.empty(self.shape)))

    def emptied(self, mask: Tensor, points: Tensor) -> Tensor:
        """As `colours`, with what is under a mask of the picture's filled in, at a finer grain."""
        zoom = min(max((self.crop[2] - self.crop[0]) / self.shape[1], 1), FINEST / max(self.shape))
        shape = [round(zoom * side) for side in self.shape]
        fine = self.colours(lattice(frame(mask), *shape))
        return sampled(regrown(fine, resized(mask[None, None], shape)[0, 0]), zoom * points)

    def widened(self, mask: Tensor) -> tuple["Original", Window]:
        """With the photo's margins on each side that a mask is near, and where the old box lies."""
        crop, (height, width) = np.array(self.crop), self.shape
        sides, edges = np.array([width, height] * 2), np.array([0, 0, *self.photo.size])
        step = np.tile(crop[2:] - crop[:2], 2) / sides * (-1, -1, 1, 1)  # a pixel, going outwards
        x, y = width // 10 + 1, height // 10 + 1  # a new beak may be longer than the old one
        is_near = [bool(e.max() > 0.5) for e in (mask[:, :x], mask[:y], mask[:, -x:], mask[-y:])]
        added = np.clip((edges - crop) / step + 1e-6, 0, WIDEST * sides).astype(int) * is_near
        left, top, right, bottom = added.tolist()
        shape = torch.Size([top + height + bottom, left + width + right])
        wide = Original(self.photo, tuple((crop + added * step).tolist()), shape)
        return wide, (slice(top, top + height), slice(left, left + width))

    def allowed(self, mask: Image.Image | None) -> Tensor:
        """How far (H, W) each pixel may change, given the user's `mask` of the photo."""
        (width, height), (left, top, right, bottom) = self.photo.size, self.crop
        places = self.locate(pixels_of(torch.empty(self.shape)))
        # A graft fades out towards an edge of the box, unless the photo ends there too.
        far, step = math.inf, (right - left) / self.shape[1]
        edges = (
            left if left > step else -far,
            top if top > step else -far,
            right if right < width - step else far,
            bottom if bottom < height - step else far,
        )
        allowed = inset(places, edges, (right - left) / 60)
        allowed *= inset(places, (0, 0, width, height), 1e-3)
        if mask is not None:
            inside = replace(self, photo=mask).picture[0]
            allowed *= inside * ramp(blurred(inside, max(self.shape) / 150), 0.3, 0.9)
        return allowed


def read_mask(within: Within, size: tuple[int, int]) -> Image.Image | None:
    """`within` as a black and white picture of the photo's size."""
    if within is None:
        return None
    if isinstance(within, tuple):
        left, top, right, bottom = within
        x, y = (np.arange(side) + 0.5 for side in size)
        inside = ((top < y) & (y < bottom))[:, None] & (left < x) & (x < right)
    elif isinstance(within, np.ndarray | Tensor):
        values = np.asarray(within.cpu() if isinstance(within, Tensor) else within).squeeze()
        inside = values > values.max() / 2
    else:
        values = np.asarray(open_photo(within).convert("L"))
        inside = values > values.max() / 2
    if inside.shape != size[::-1]:
        raise CfxError(
            f"The mask `within` has the shape {inside.shape}; the photo's is {size[::-1]}."
        )
    return Image.fromarray(inside.astype(np.uint8) * 255)
