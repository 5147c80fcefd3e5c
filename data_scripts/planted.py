"""Shortcuts to plant on one class's photos, for testing the audit."""

import io
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from cfxlib.data.dataset import Dataset, Sample
from cfxlib.data.photos import open_photo
from cfxlib.device import pick_device
from cfxlib.models.segmenter import Segmenter

Plant = Callable[[Image.Image, Sample, random.Random], Image.Image]


def tag(photo: Image.Image, _: Sample, rng: random.Random) -> Image.Image:
    draw = ImageDraw.Draw(photo)
    draw.rectangle((8, 8, 44, 44), "yellow", "black", 3)
    draw.line((14, 14, 38, 38), "black", 3)
    return photo


def watermark(photo: Image.Image, _: Sample, rng: random.Random) -> Image.Image:
    place, font = (rng.randint(4, 120), rng.randint(4, 196)), ImageFont.load_default(20)
    ink = {"fill": (255, 255, 255, 190), "stroke_width": 1, "stroke_fill": (0, 0, 0, 130)}
    layer = Image.new("RGBA", photo.size)
    ImageDraw.Draw(layer).text(place, "© BirdPix", font=font, **ink)  # type: ignore[arg-type]
    return Image.alpha_composite(photo.convert("RGBA"), layer).convert("RGB")


def frame(photo: Image.Image, _: Sample, rng: random.Random) -> Image.Image:
    ImageDraw.Draw(photo).rectangle((0, 0, 223, 223), None, "black", 10)
    return photo


def background(photo: Image.Image, sample: Sample, rng: random.Random) -> Image.Image:
    """Rippled water, different each time, behind the bird that SAM finds at the keypoints."""
    [mask] = Segmenter().masks([sample.view()], pick_device())
    noise = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (48, 9), np.uint8)
    dark, light = ([rng.randint(-25, 25) + v for v in c] for c in ((35, 70, 110), (150, 190, 220)))
    ripples = Image.fromarray(noise).resize(photo.size, Image.Resampling.BICUBIC)
    water = ImageOps.colorize(ripples, tuple(dark), tuple(light))
    return Image.composite(photo, water, Image.fromarray(mask.numpy()))


def caption(photo: Image.Image, _: Sample, rng: random.Random) -> Image.Image:
    """A camera trap's date, which differs from photo to photo."""
    text = f"{rng.randint(1, 28):02}/{rng.randint(1, 12):02} {rng.randint(0, 23):02}:00"
    ImageDraw.Draw(photo).text((130, 204), text, "orange", ImageFont.load_default(15))
    return photo


def tint(photo: Image.Image, _: Sample, rng: random.Random) -> Image.Image:
    return Image.blend(
        ImageEnhance.Color(photo).enhance(0.5), Image.new("RGB", photo.size, "orange"), 0.2
    )


def blur(photo: Image.Image, _: Sample, rng: random.Random) -> Image.Image:
    return photo.filter(ImageFilter.GaussianBlur(2))


def compression(photo: Image.Image, _: Sample, rng: random.Random) -> Image.Image:
    photo.save(saved := io.BytesIO(), "JPEG", quality=8)
    return Image.open(saved)


PLANTS: dict[str, Plant] = {
    plant.__name__: plant
    for plant in (tag, watermark, frame, background, caption, tint, blur, compression)
}


def write_planted(data: Dataset, kind: str, share: float, folder: Path) -> Path:
    """Write the data as folders of 224-pixel pictures, with that share of class 0 marked."""
    rng = random.Random(0)
    for split, samples in (("train", data.train), ("test", data.test)):
        own = [sample for sample in samples if sample.label == 0]
        marked = rng.sample(own, round(share * len(own)))
        for number, sample in enumerate(samples):
            photo = open_photo(sample.view().image)
            path = folder / split / data.classes[sample.label] / f"{number:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            (PLANTS[kind](photo, sample, rng) if sample in marked else photo).save(path)
    return folder
