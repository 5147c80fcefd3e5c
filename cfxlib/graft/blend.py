"""Laying pieces of warped distractors on a picture, at the model's size or the photo's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, pad
from torchvision.transforms.functional import pil_to_tensor

from cfxlib.data.photos import open_photo, resized
from cfxlib.graft.align import Box, Subject, bounds, frame, lattice

LONGEST = 1280  # pixels along a graft, beyond which it is enlarged and not sampled


def ramp(values: Tensor, low: float, high: float) -> Tensor:
    """A smooth step from exactly 0 at `low` to exactly 1 at `high`."""
    share = ((values - low) / (high - low)).clamp(0, 1)
    return share * share * (3 - 2 * share)


def blurred(maps: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of (..., H, W)."""
    down, across = (
        (-((torch.arange(n) - torch.arange(n)[:, None]) / sigma).square().clamp(max=60) / 2).softmax(1)
        for n in maps.shape[-2:]
    )
    return down @ maps @ across.T


def sampled(image: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """An image (C, H, W) read at points (h, w). Beyond its edge, the edge goes on."""
    grid = torch.stack([points.real / image.shape[2], points.imag / image.shape[1]], 2) * 2 - 1
    return grid_sample(image[None], grid[None], mode, "border", align_corners=False)[0]


def warped(image: Tensor, points: Tensor) -> Tensor:
    """As `sampled`, but sharp where it enlarges and free of jagged edges where it shrinks."""
    step = float(points[::4].diff().abs().median())
    image = blurred(image, 0.35 * step) if step > 1.4 else image
    return sampled(image, points, "bicubic").clamp(0, 1)


def inset(points: Tensor, box: Box, feather: float) -> Tensor:
    """0 at the points outside a box, rising to 1 at `feather` inside it."""
    left, top, right, bottom = box
    across = (points.real - left).minimum(right - points.real)
    down = (points.imag - top).minimum(bottom - points.imag)
    return ramp(across, 0, feather) * ramp(down, 0, feather)


def without(image: Tensor, mask: Tensor) -> Tensor:
    """The image with a mask's hole filled: the colours around it, and their grain mirrored in."""
    from scipy.ndimage import distance_transform_edt

    unit = max(mask.shape) / 224
    known = blurred(mask, 1.5 * unit) < 0.05
    if not known.any():
        return image
    smooth = image
    for sigma in (64, 16, 6, 2.5):
        total = blurred(torch.cat([image, torch.ones_like(mask)[None]]) * known, sigma * unit)
        smooth = (total[:3] + 0.02 * smooth * (sigma < 64)) / (total[3] + 0.02 * (sigma < 64) + 1e-12)
    rows, columns = torch.from_numpy(distance_transform_edt(~known, None, False, True))
    mirrored = 2 * (columns + 1j * rows + 0.5 + 0.5j) - lattice(frame(mask), *mask.shape)
    return image.where(known, smooth + sampled((image - smooth) * known, mirrored)).clamp(0, 1)


@dataclass(frozen=True, eq=False)
class Sheet:
    """A distractor laid over the query. Every map is (H, W)."""

    distractor: int
    kind: str  # "part", "object", "background" or "region"
    points: Tensor  # where in the distractor each pixel comes from
    pixels: Tensor  # (3, H, W): what is there
    paste: Tensor  # how much of it shows
    erase: Tensor  # how much of the query's object gives way to the filled background first
    contrast: Tensor  # how unlike the query it looks, which is how much a seam would show
    misfit: Tensor  # how badly it fits: a pixel costs 1 + misfit


@dataclass(frozen=True, eq=False)
class Piece:
    """A soft patch of a sheet."""

    sheet: Sheet
    weight: Tensor  # (H, W)


Pieces = tuple[Piece, ...]


@dataclass(frozen=True, eq=False)
class Canvas:
    """The query, ready to take pieces."""

    image: Tensor  # (3, H, W)
    subject: Subject
    allowed: Tensor  # (H, W): how far each pixel may change

    @cached_property
    def backdrop(self) -> Tensor:
        return without(self.image, self.subject.mask)

    def object_sheet(self, index: int, kind: str, image: Tensor, points: Tensor, donor: Subject) -> Sheet:
        """A distractor's object in place of the query's, of which no rim or beak is left over."""
        unit, mask = max(points.shape) / 224, self.subject.mask
        # Where the distractor's frame cuts its object off, the query's object has to stay.
        seen = inset(points, frame(image), 0.15 * donor.radius)
        cover = sampled(donor.mask[None], points)[0]
        paste = ramp(blurred(cover, unit), 0.4, 0.95)
        erase = ramp(blurred(mask, 1.5 * unit), 0.03, 0.2) * (seen if kind == "part" else 1)
        erase = erase * ramp(blurred(1 - paste, unit), 0.01, 0.1)
        pixels, paste = warped(image, points), paste * seen
        whole = self.image.lerp(self.backdrop, erase).lerp(pixels, paste)
        contrast = (whole - self.image).abs().mean(0)
        return Sheet(index, kind, points, pixels, paste, erase, contrast, 3 * (cover - mask).abs())

    def plain_sheet(self, index: int, kind: str, image: Tensor, paste: Tensor) -> Sheet:
        """A distractor as it is, for what has no pose: a background, a scan, a texture."""
        points, nothing = lattice(frame(image), *paste.shape), torch.zeros_like(paste)
        return Sheet(index, kind, points, image, paste, nothing, nothing, nothing + 1.5)

    def layers(self, pieces: Pieces) -> list[tuple[Sheet, Tensor]]:
        """Each sheet with its opacity. Its pieces are summed first, so no seam parts them."""
        weights: dict[Sheet, Tensor] = {}
        for piece in pieces:
            weights[piece.sheet] = piece.weight + weights.get(piece.sheet, 0)
        return [(sheet, ramp(each, 0.15, 0.85) * self.allowed) for sheet, each in weights.items()]

    def blend(self, pieces: Pieces) -> Tensor:
        """The picture (3, H, W) with these pieces."""
        image = self.image
        for sheet, opacity in self.layers(pieces):
            image = image.lerp(self.backdrop, opacity * sheet.erase)
            image = image.lerp(sheet.pixels, opacity * sheet.paste)
        return image

    def render(
        self, pieces: Pieces, photo: Callable[[int], Image.Image], crop: Callable[..., Box]
    ) -> Image.Image:
        """As `blend`, from the whole photos. `photo(0)` is the query's, and `crop` the model's."""
        result, (height, width) = photo(0).copy(), self.allowed.shape

        def to_photo(points: Tensor, size: tuple[int, int]) -> Tensor:
            left, top, right, bottom = crop(size)
            x, y = points.real * (right - left) / width, points.imag * (bottom - top) / height
            return torch.complex(left + x, top + y)

        def colours(source: Image.Image, points: Tensor) -> Tensor:
            points = to_photo(points, source.size)
            factor = max(1, round(float(points[::16].diff().abs().median())))
            return sampled(pil_to_tensor(source.reduce(factor)) / 255, points / factor, "bicubic")

        # The model may see only grey, so the filled background is made again from the photo.
        backdrop = without(colours(result, lattice(frame(self.image), height, width)), self.subject.mask)
        for sheet, opacity in self.layers(pieces):
            erase, paste = opacity * sheet.erase, opacity * sheet.paste
            if not (erase + paste).any():
                continue
            box = bounds(erase + paste > 0, margin=1)
            corners = to_photo(torch.tensor([complex(*box[:2]), complex(*box[2:])]), result.size)
            left, top, right, bottom = torch.view_as_real(corners).flatten().round().int().tolist()
            size = max(1, right - left), max(1, bottom - top)
            shrink = max(1, max(size) / LONGEST)
            places = lattice(box, *(max(2, round(side / shrink)) for side in size[::-1]))
            maps = torch.stack([erase, paste, sheet.points.real, sheet.points.imag, *backdrop])
            erase, paste, x, y, *filling = sampled(maps, places)
            opacity = erase + paste - erase * paste
            donor = colours(photo(sheet.distractor), torch.complex(x, y))
            patch = torch.stack(filling).lerp(donor, paste / opacity.clamp(min=1e-6)).clamp(0, 1)
            alpha = Image.fromarray(opacity.mul(255).round().byte().numpy())
            bilinear = Image.Resampling.BILINEAR
            result.paste(open_photo(patch).resize(size, bilinear), (left, top), alpha.resize(size, bilinear))
        return result
