"""Decoding photos, and the one resize-and-crop that photos, keypoints and masks all share."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn.functional import interpolate

from cfxlib.errors import CfxError

Photo = str | Path | Image.Image | Tensor

MAX_PIXELS = 250_000_000
# Phones take 200 megapixels, which is past the limit that Pillow comes with.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"}


def open_photo(photo: Photo) -> Image.Image:
    """A file, Pillow image or (3, H, W) tensor in [0, 1] as the RGB picture that a viewer shows."""
    if isinstance(photo, Tensor):
        check_images(photo[None])
        return Image.fromarray(photo.mul(255).round().byte().permute(1, 2, 0).cpu().numpy())
    if isinstance(photo, Image.Image):
        return _as_shown(photo)
    if not isinstance(photo, str | Path):
        raise CfxError(
            f"A photo is a path, a Pillow image or a tensor, not {type(photo).__name__}."
        )
    try:
        with Image.open(BytesIO(photo_bytes(photo))) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _as_shown(image)
    except Image.DecompressionBombError:
        raise CfxError(f"{photo} is over the limit of {MAX_PIXELS // 10**6} megapixels.") from None
    except UnidentifiedImageError:
        raise CfxError(
            f"{photo} is not a picture in a known format, such as JPEG or PNG."
        ) from None
    except (OSError, SyntaxError) as error:
        raise CfxError(f"Cannot read the photo {photo}: {error}") from error


def photo_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise CfxError(f"Cannot read the photo {path}: {error.strerror}.") from error


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def check_images(images: Tensor) -> None:
    """Refuse a batch that is not (N, 3, H, W) with floating values in [0, 1]."""
    if images.ndim != 4 or images.shape[1] != 3:
        raise CfxError(f"Images must have the shape (N, 3, H, W), not {tuple(images.shape)}.")
    low, high = images.detach().aminmax()
    if not (images.is_floating_point() and low >= -1e-3 and high <= 1 + 1e-3):
        raise CfxError(
            f"Images must be floats in [0, 1], not normalised; these are {images.dtype} "
            f"from {low:.3g} to {high:.3g}."
        )


def list_photos(source: Photo) -> list[Photo]:
    """A folder's photos in name order, a batch's images, or the one photo."""
    if isinstance(source, str | Path) and Path(source).expanduser().is_dir():
        found = photos_in(Path(source).expanduser())
        if not found:
            raise CfxError(f"The folder {source} holds no photos ({' '.join(sorted(SUFFIXES))}).")
        return list(found)
    return list(source) if isinstance(source, Tensor) and source.ndim == 4 else [source]


def photos_in(folder: Path) -> list[Path]:
    """The photos anywhere under `folder`, without hidden files and what hidden folders hold."""
    # Unlike pathlib's, this glob follows links to folders and passes over hidden names.
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    return sorted(path for path in paths if path.suffix.lower() in SUFFIXES and path.is_file())


@dataclass(frozen=True)
class Geometry:
    """Scale the short side to `resize`, then keep the central `crop` x `crop` pixels."""

    resize: int = 256
    crop: int = 224

    def box(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of what is kept, in the pixels of a photo of this size."""
        scaled = np.array([self.resize * side // min(size) for side in size])
        corner = np.round((scaled - self.crop) / 2)
        left, top = corner * size / scaled
        right, bottom = (corner + self.crop) * size / scaled
        return left, top, right, bottom

    def image(self, photo: Photo) -> Tensor:
        """(3, crop, crop) in [0, 1]. A tensor of that shape has been cropped already."""
        if isinstance(photo, Tensor) and photo.shape == (3, self.crop, self.crop):
            check_images(photo[None])
            return photo.detach().float().cpu()
        return self._window(open_photo(photo)).permute(2, 0, 1).contiguous() / 255

    def mask(self, mask: np.ndarray) -> Tensor:
        """A photo-sized boolean mask as a (crop, crop) one."""
        return self._window(Image.fromarray(mask.astype(np.uint8) * 255)) > 127

    def points(self, points: np.ndarray, size: tuple[int, int]) -> Tensor:
        """Rows of (x, y, part) in the crop's pixels, without those that the crop cuts off."""
        left, top, right, bottom = self.box(size)
        moved = torch.tensor(points, dtype=torch.float32).reshape(-1, 3)
        moved[:, 0] = (moved[:, 0] - left) * self.crop / (right - left)
        moved[:, 1] = (moved[:, 1] - top) * self.crop / (bottom - top)
        return moved[((moved[:, :2] >= 0) & (moved[:, :2] < self.crop)).all(1)]

    def _window(self, image: Image.Image) -> Tensor:
        kept = image.resize((self.crop, self.crop), Image.Resampling.BILINEAR, self.box(image.size))
        return torch.from_numpy(np.array(kept))


def cell_of(points: Tensor, size: int, grid: tuple[int, int]) -> Tensor:
    """The row-major cell that holds each (x, y) of a `size` x `size` image."""
    rows, columns = grid
    return (points[:, 1] * rows / size).long() * columns + (points[:, 0] * columns / size).long()


def cell_box(cell: int, size: int, grid: tuple[int, int]) -> tuple[int, int, int, int]:
    """Left, top, width and height of a row-major cell, in pixels."""
    rows, columns = grid
    row, column = divmod(cell, columns)
    return column * size // columns, row * size // rows, size // columns, size // rows


def cell_cover(masks: Tensor, grid: tuple[int, int]) -> Tensor:
    """The share of each cell that the masks cover: (N, H, W) -> (N, cells)."""
    return torch.nn.functional.adaptive_avg_pool2d(masks.float()[:, None], grid).flatten(1)


def resized(images: Tensor, size: int | Sequence[int]) -> Tensor:
    """A differentiable, anti-aliased resize of (N, C, H, W) images to a side or to (h, w)."""
    height, width = (size, size) if isinstance(size, int) else size
    if images.shape[2:] == (height, width):
        return images
    shrinks = height < images.shape[2] or width < images.shape[3]
    return interpolate(images, (height, width), mode="bilinear", antialias=shrinks)
