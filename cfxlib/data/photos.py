"""Finding photos, and decoding them to the picture that a viewer shows."""

import os
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import pillow_heif
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError
from torch import Tensor

from cfxlib.errors import CfxError

Photo = str | Path | Image.Image | Tensor | np.ndarray

MAX_PIXELS = 250_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".bmp"}
SUFFIXES |= {".gif", ".tif", ".tiff", ".ppm", ".pgm", ".jp2"}
HIDDEN = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")  # how such names begin

pillow_heif.register_heif_opener()
# Phones take 200 megapixels, and Photoshop writes megabytes of history: both pass Pillow's limits.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def open_photo(photo: Photo) -> Image.Image:
    """A file, Pillow image, (H, W, 3) array or (3, H, W) tensor as an upright sRGB picture."""
    if isinstance(photo, Tensor | np.ndarray):
        pixels = as_image(photo).mul(255).round().byte()
        return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
    if isinstance(photo, Image.Image):
        return _as_shown(photo)
    if not isinstance(photo, str | Path):
        kind = type(photo).__name__
        raise CfxError(f"A photo is a path, a Pillow image, an array or a tensor, not {kind}.")
    content = BytesIO(photo_bytes(photo))
    try:
        with Image.open(content) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _as_shown(image)
    except Image.DecompressionBombError:
        problem = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels."
    except UnidentifiedImageError:
        problem = "it is not a picture in a known format, such as JPEG or PNG."
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        problem = str(error)
    raise CfxError(f"Cannot read the photo {photo}: {problem}")


def photo_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise CfxError(f"Cannot read the photo {path}: {error.strerror}.") from error


def _as_shown(stored: Image.Image) -> Image.Image:
    image, profile = ImageOps.exif_transpose(stored), stored.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow would clip such grey to black or white
        image = _eight_bits(np.asarray(image))
        if getattr(stored, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
            image = ImageOps.invert(image)  # this TIFF stores white as 0
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGBA").convert("L" if image.mode == "LA" else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers ignore a profile that does not fit
            own, shown = ImageCms.ImageCmsProfile(BytesIO(profile)), ImageCms.createProfile("sRGB")
            if "sRGB" not in ImageCms.getProfileDescription(own):
                image = ImageCms.profileToProfile(image, own, shown, outputMode="RGB") or image
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}  # it has been acted on, and must not be again
    return image


def _eight_bits(grey: np.ndarray) -> Image.Image:
    white, low, high = 1 if grey.dtype.kind == "f" else 65535, grey.min(), grey.max()
    if not 0 <= low <= high <= white or (white > 1 and 0 < high < 4096):
        raise CfxError(
            f"its {grey.dtype} values run from {low:g} to {high:g}, so it is unclear which is "
            "white. Scale them to 8 bits, to the full 16 bits, or to floats from 0 to 1."
        )
    return Image.fromarray((grey * (255 / white)).round().astype(np.uint8))


def stored_like(changed: Image.Image, original: Photo | None) -> Image.Image:
    """A picture that stayed grey, at its grey original's depth: their code must load both alike."""
    if isinstance(original, str | Path):
        with Image.open(Path(original).expanduser()) as stored:
            return stored_like(changed, stored)
    if not (isinstance(original, Image.Image) and original.mode.startswith(("L", "I", "F"))):
        return changed
    grey = changed.convert("L")
    if grey.convert("RGB").tobytes() != changed.tobytes():
        return changed
    if not original.mode.startswith("I"):
        return grey
    deep, levels = np.asarray(ImageOps.exif_transpose(original)), np.asarray(grey, np.uint16)
    is_unchanged = (deep / 257).round() == levels  # there the original's finer levels are kept
    return Image.fromarray(np.where(is_unchanged, deep, 257 * levels).astype(np.uint16))


def as_image(pixels: Tensor | np.ndarray) -> Tensor:
    """(3, H, W) in [0, 1], from bytes or such floats, in colour or grey."""
    if isinstance(pixels, np.ndarray):
        is_channels_last = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)
        if is_channels_last and pixels.dtype == np.uint8 and pixels.shape[2] == 4:
            return as_image(np.asarray(open_photo(Image.fromarray(pixels))))
        pixels = torch.from_numpy(
            (pixels.transpose(2, 0, 1) if is_channels_last else pixels).copy()
        )
    image = pixels.detach().cpu()
    image = image / 255 if image.dtype == torch.uint8 else image
    if image.ndim == 2 or (image.ndim == 3 and len(image) == 1):
        image = image.expand(3, -1, -1)
    check_images(image[None])
    return image.float()


def check_images(images: Tensor) -> None:
    """Refuse a batch that is not (N, 3, H, W) with floating values in [0, 1]."""
    if images.ndim != 4 or images.shape[1] != 3 or not images.numel():
        raise CfxError(f"Images must have the shape (N, 3, H, W), not {tuple(images.shape)}.")
    low, high = (
        images.detach().aminmax() if images.is_floating_point() else images.float().aminmax()
    )
    if not (images.is_floating_point() and low >= -1e-3 and high <= 1 + 1e-3):
        raise CfxError(
            f"Images must be floats in [0, 1], not normalised; these are {images.dtype} "
            f"from {low:.3g} to {high:.3g}."
        )


def list_photos(source: Photo) -> list[Photo]:
    """A folder's photos in name order, a batch's images, or the one photo."""
    if isinstance(source, str | Path) and Path(source).expanduser().is_dir():
        found = list(filter(is_photo, files_in(Path(source).expanduser())))
        if not found:
            raise CfxError(f"The folder {source} holds no photos ({' '.join(sorted(SUFFIXES))}).")
        return list(found)
    is_batch = isinstance(source, Tensor | np.ndarray) and source.ndim == 4
    return list(source) if is_batch else [source]  # type: ignore[arg-type]


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_in(folder: Path, visited: tuple[Path, ...] = ()) -> list[Path]:
    """The files anywhere under `folder`, without hidden ones and what hidden folders hold.

    A link to a folder is followed, unless it leads back up or to a folder beside it.
    """
    found, visited = [], (*visited, folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.name.startswith(HIDDEN):
            continue
        if not entry.is_dir():
            found.append(path)
        elif not entry.is_symlink() or not (
            any(above.is_relative_to(path.resolve()) for above in visited)
            or path.resolve().parent == visited[-1]
        ):
            found += files_in(path, visited)
    return found
