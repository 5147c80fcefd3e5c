"""Stand-in attributes for photos that have keypoints: the colour that each visible part shows.

Most of CUB's own attributes name a part's colour. These are computed, and far rougher.
"""

from dataclasses import replace

import numpy as np

from cfxlib.data.dataset import Attributes, Dataset, Sample

COLOURS = {
    "black": (25, 25, 25),
    "grey": (125, 125, 125),
    "white": (230, 230, 230),
    "brown": (100, 70, 45),
    "buff": (195, 170, 130),
    "rufous": (165, 85, 40),
    "red": (200, 35, 35),
    "orange": (235, 135, 30),
    "yellow": (230, 210, 50),
    "olive": (115, 115, 55),
    "green": (65, 140, 70),
    "blue": (55, 100, 190),
}
REACH = 3  # pixels around a keypoint


def described(data: Dataset) -> Dataset:
    """The data, with those attributes on its test photos."""

    def colours(sample: Sample) -> Attributes:
        item, found = sample.load(), set()
        for x, y, part in [] if item.keypoints is None else item.keypoints.astype(int).tolist():
            patch = np.asarray(
                item.photo.crop((x - REACH, y - REACH, x + REACH + 1, y + REACH + 1))
            )
            distances = np.linalg.norm(np.median(patch, (0, 1)) - list(COLOURS.values()), axis=1)
            found.add((data.parts[part], list(COLOURS)[distances.argmin()]))
        return frozenset(found)

    samples = (s if s.train else replace(s, attributes=colours(s)) for s in data.samples)
    return replace(data, samples=tuple(samples))
