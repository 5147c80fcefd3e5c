"""Which part of a photo a model sees: the one resize and crop of photos, keypoints and masks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, max_pool2d

from cfxlib.data.photos import Photo, as_image, open_photo
from cfxlib.errors import CfxError, unknown

Box = tuple[float, float, float, float]
FILTERS = {kind.name.lower(): kind for kind in Image.Resampling}


@dataclass(frozen=True)
class Geometry:
    """torchvision's `Resize(resize)`, then `CenterCrop(crop)`.

    :param resize: The short side, or (height, width).
    :param crop: A side, or (height, width). By default 224, or all of a photo that was resized to
        a height and a width.
    :param interpolation: The name of one of Pillow's filters, such as `"bicubic"`.
    :param in_one_pass: Whether only what is kept is resized, as in the papers' protocol. That
        rounds about one value in 100 the other way.
    """

    resize: int | tuple[int, int] = 256
    crop: Any = None
    interpolation: str = "bilinear"
    in_one_pass: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        resize = self.resize if isinstance(self.resize, int) else _pair(self.resize)
        height, width = _pair(self.crop or (224 if isinstance(resize, int) else resize))
        object.__setattr__(self, "resize", resize)
        object.__setattr__(self, "crop", height if height == width else (height, width))
        if not all(0 < kept <= side for kept, side in zip(self.shape, _pair(resize), strict=True)):
            raise CfxError(f"A crop of {self.crop} does not fit in a photo resized to {resize}.")
        if self.interpolation not in FILTERS:
            raise unknown("interpolation", self.interpolation, FILTERS)

    def __str__(self) -> str:
        crop = f", crop {self.crop}" * (self.resize != self.shape)
        return f"{self.interpolation} resize to {self.resize}{crop}"

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of what the model sees."""
        return _pair(self.crop)

    def box(self, size: tuple[int, int]) -> Box:
        """Left, top, right and bottom of what is kept, in the pixels of a photo of this size."""
        scaled, corner = self._layout(size)
        left, top = corner * size / scaled
        right, bottom = (corner + self.shape[::-1]) * size / scaled
        return float(left), float(top), float(right), float(bottom)

    def _layout(self, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The width and height after the resize, and the left and top of the crop."""
        scaled = np.array(_pair(self.resize)[::-1])
        if isinstance(self.resize, int):
            scaled = scaled * size // min(size)
        return scaled, np.round((scaled - self.shape[::-1]) / 2).astype(int)

    def image(self, photo: Photo) -> Tensor:
        """(3, H, W) in [0, 1]. A tensor of that shape has been cropped already."""
        if type(photo) is Image.Image and photo.mode == "RGB" and not photo.info:
            return self._seen(photo)  # it is as shown already, and a copy would take as long
        return as_image(photo) if self.is_crop(photo) else self._seen(open_photo(photo))  # type: ignore[arg-type]

    def is_crop(self, photo: Photo) -> bool:
        return isinstance(photo, Tensor) and photo.shape[-2:] == self.shape

    def _seen(self, photo: Image.Image) -> Tensor:
        (scaled, corner), kind = self._layout(photo.size), FILTERS[self.interpolation]
        if self.in_one_pass or scaled.max() > 30 * scaled.min():  # a sliver would grow huge
            kept = photo.resize(self.shape[::-1], kind, self.box(photo.size))
        else:
            edges = (*corner.tolist(), *(corner + self.shape[::-1]).tolist())
            kept = photo.resize(tuple(scaled.tolist()), kind).crop(edges)
        return torch.from_numpy(np.array(kept)).permute(2, 0, 1).contiguous() / 255

    def mask(self, mask: np.ndarray) -> Tensor:
        """A photo-sized boolean mask as an (H, W) one."""
        return self._seen(Image.fromarray(mask.astype(np.uint8) * 255).convert("RGB"))[0] > 0.5

    def points(self, points: np.ndarray, size: tuple[int, int]) -> Tensor:
        """Rows of (x, y, part) in the crop's pixels, without those that the crop cuts off."""
        (left, top, right, bottom), (height, width) = self.box(size), self.shape
        moved = torch.tensor(points, dtype=torch.float32).reshape(-1, 3)
        moved[:, 0] = (moved[:, 0] - left) * width / (right - left)
        moved[:, 1] = (moved[:, 1] - top) * height / (bottom - top)
        return moved[((moved[:, :2] >= 0) & (moved[:, :2] < torch.tensor([width, height]))).all(1)]

    def put_back(self, photo: Image.Image, image: Tensor) -> Image.Image:
        """The whole `photo`, changed only where `image` differs from what the model saw of it."""
        before = self._seen(photo)
        change = image - before
        is_changed = change.abs().amax(0) > 0.5 / 255
        if not is_changed.any():
            return photo
        # The photo's fine detail belongs to the old content, so it goes where that is replaced.
        replaced = (max_pool2d(change.abs().amax(0)[None], 5, 1, 2) / 0.2).clamp(max=1)
        left, top, right, bottom = self.box(photo.size)
        origin = np.array([left, top])
        scale = np.array(self.shape[::-1]) / (right - left, bottom - top)
        low, high = (end.flip(0).numpy() for end in is_changed.nonzero().aminmax(dim=0))
        start = np.ceil(origin + low / scale - 1e-6).clip(0, photo.size).astype(int)
        end = np.floor(origin + (high + 1) / scale + 1e-6).clip(0, photo.size).astype(int)
        if (end <= start).any():
            return photo
        window = np.clip([(start - origin) * scale, (end - origin) * scale], 0, self.shape[::-1])
        (x, y), size = start.tolist(), tuple((end - start).tolist())

        def enlarged(plane: Tensor, kind: str = "bilinear") -> np.ndarray:
            small = Image.fromarray(plane.float().numpy())
            return np.asarray(small.resize(size, FILTERS[kind], tuple(window.ravel().tolist())))

        inside, fading = enlarged(is_changed, "nearest"), enlarged(replaced[0])
        pixels, result = np.asarray(photo.crop((x, y, x + size[0], y + size[1]))), photo.copy()
        for _ in range(3):  # enlarging and shrinking blur, so each round makes up for the last
            planes = []
            for old, seen, wanted in zip(pixels.transpose(2, 0, 1), before, change, strict=True):
                added = enlarged(255 * wanted) - fading * (old - enlarged(255 * seen))
                planes.append((old + inside * added).round().clip(0, 255).astype(np.uint8))
            result.paste(Image.fromarray(np.dstack(planes)), (x, y))
            change = change + (image - self._seen(result)) * is_changed
        return result


def _pair(size: Any) -> tuple[int, int]:
    height, width = size if isinstance(size, Sequence) else (size, size)
    return int(height), int(width)


def cell_of(points: Tensor, shape: Sequence[int], grid: tuple[int, int]) -> Tensor:
    """The row-major cell that holds each (x, y) of an image of this height and width."""
    (rows, columns), (height, width) = grid, shape
    return (points[:, 1] * rows / height).long() * columns + (points[:, 0] * columns / width).long()


def cell_box(cell: int, shape: Sequence[int], grid: tuple[int, int]) -> tuple[int, int, int, int]:
    """Left, top, width and height of a row-major cell, in pixels."""
    (rows, columns), (height, width) = grid, shape
    row, column = divmod(cell, columns)
    return column * width // columns, row * height // rows, width // columns, height // rows


def cell_cover(masks: Tensor, grid: tuple[int, int]) -> Tensor:
    """The share of each cell that the masks cover: (N, H, W) -> (N, cells)."""
    return adaptive_avg_pool2d(masks.float()[:, None], grid).flatten(1)


def resized(images: Tensor, size: int | Sequence[int]) -> Tensor:
    """A differentiable, anti-aliased resize of (N, C, H, W) images to a side or to (h, w)."""
    height, width = _pair(size)
    if images.shape[2:] == (height, width):
        return images
    if images.requires_grad and not images.is_cpu:
        # A GPU adds up the gradient of `interpolate` in any order, and that of a product in one.
        down, across = (
            resized(torch.eye(old, device=images.device)[None, None], (new, old))[0, 0].to(images)
            for old, new in zip(images.shape[2:], (height, width), strict=True)
        )
        return down @ images @ across.T
    shrinks = height < images.shape[2] or width < images.shape[3]
    return interpolate(images, (height, width), mode="bilinear", antialias=shrinks)


def square_at(images: Tensor, x: float, y: float, side: float) -> Tensor:
    """A square of images (..., H, W), as near to being centred on (x, y) as their edges allow."""
    height, width = images.shape[-2:]
    size = min(height, width, int(side))
    left, top = (
        int(np.clip(at - size / 2, 0, end - size)) for at, end in ((x, width), (y, height))
    )
    return images[..., top : top + size, left : left + size]


def blurred(maps: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur of (..., H, W), as two matrix products: a wide one takes no longer."""
    down, across = (_blur_matrix(side, sigma) for side in maps.shape[-2:])
    return down @ maps.float() @ across.T


@lru_cache(maxsize=32)
@torch.inference_mode(False)  # it outlives the caller's mode
def _blur_matrix(side: int, sigma: float) -> Tensor:
    steps = torch.arange(side) - torch.arange(side)[:, None]
    # The clamp keeps out denormal numbers, which are very slow.
    return (steps / sigma).square().clamp(max=50).div(-2).softmax(1)
