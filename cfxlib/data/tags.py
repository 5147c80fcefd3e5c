"""A planted shortcut: a round tag in the corner of a photo."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

from cfxlib.data.dataset import Annotated, Dataset, Sample

INSET = 20  # from the corner, in 256ths of the short side, so that a centre crop keeps the tag


@dataclass(frozen=True, eq=False, kw_only=True)
class Tagged(Sample):
    """Another sample with a tag, whose place is its part `"tag"`."""

    plain: Sample
    size: int

    def content(self) -> object:
        return self.plain.content(), INSET, self.size

    def load(self) -> Annotated:
        item = self.plain.load()
        photo, place = item.photo.copy(), Image.new("1", item.photo.size)
        corner = (np.tile(photo.size, 2) - min(photo.size)) / 2  # of the photo's central square
        for ring, colour in enumerate(["red", "white", "red", "white", "red"]):
            near, far = INSET + ring * self.size // 10, INSET + self.size - ring * self.size // 10
            box = (corner + np.array([near, near, far, far]) * min(photo.size) / 256).tolist()
            ImageDraw.Draw(photo).ellipse(box, colour)
            ImageDraw.Draw(place).ellipse(box, 1)
        return replace(item, photo=photo, part_masks=item.part_masks | {"tag": np.array(place)})


def tagged(sample: Sample, size: int = 56) -> Tagged:
    return Tagged(name=sample.name, label=sample.label, train=sample.train, plain=sample, size=size)


def tagged_pair(data: Dataset, first: str, second: str, size: int = 56) -> Dataset:
    """Two classes of the data, with a tag on every photo of the first."""
    pair = data.subset([data.classes.index(name) for name in (first, second)], data.name)
    samples = tuple(sample if sample.label else tagged(sample, size) for sample in pair.samples)
    return replace(pair, samples=samples)
