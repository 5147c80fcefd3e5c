"""A planted shortcut: a round tag in the corner of a photo."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

from cfxlib.data.dataset import Annotated, Sample

INSET = 20  # pixels from the corner, so that a centre crop keeps the tag


@dataclass(frozen=True, eq=False, kw_only=True)
class Tagged(Sample):
    """Another sample with a tag, whose place is its part `"tag"`."""

    plain: Sample
    size: int

    def content(self) -> object:
        return self.plain.content(), self.size

    def load(self) -> Annotated:
        item = self.plain.load()
        photo, place = item.photo.copy(), Image.new("1", item.photo.size)
        for ring, colour in enumerate(["red", "white", "red", "white", "red"]):
            near, far = INSET + ring * self.size // 10, INSET + self.size - ring * self.size // 10
            ImageDraw.Draw(photo).ellipse((near, near, far, far), colour)
            ImageDraw.Draw(place).ellipse((near, near, far, far), 1)
        return replace(item, photo=photo, part_masks=item.part_masks | {"tag": np.array(place)})


def tagged(sample: Sample, size: int = 56) -> Tagged:
    return Tagged(name=sample.name, label=sample.label, train=sample.train, plain=sample, size=size)
