"""Painting one toybird, feather by feather.

Shapes are in the bird's own units: it faces right, y points down, and its body is about 2 long.
"""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageChops, ImageFilter

from cfxlib.data.dataset import Annotated
from cfxlib.data.toybird_scenes import Canvas, Colour, blade, curve, disc, paint_scene, tone, turned

LOOKS = {
    "beak": {"cone": (248, 186, 40), "needle": (44, 42, 50), "hook": (208, 62, 52)},
    "crown": {
        "red": (210, 40, 44),
        "black": (34, 33, 42),
        "yellow": (250, 208, 44),
        "blue": (52, 108, 208),
    },
    "wing": {
        "brown": (146, 90, 50),
        "green": (84, 144, 62),
        "blue": (56, 112, 204),
        "barred": (44, 44, 56),
    },
    "belly": {"yellow": (250, 210, 56), "white": (246, 243, 234), "orange": (236, 118, 40)},
    "tail": {"forked": (66, 52, 48), "fan": (176, 92, 48), "long": (48, 78, 160)},
}
# fmt: off
HEAD_POINTS = {"beak": (1.42, -0.74), "crown": (0.8, -1.12), "eye": (0.95, -0.8),
               "nape": (0.38, -0.72), "throat": (1.05, -0.42)}
BODY_POINTS = {"breast": (0.82, 0.05), "belly": (0.15, 0.55), "back": (-0.1, -0.45),
               "wing": (-0.3, 0.0)}
HEAD = [(0.3, -0.66), (0.45, -1.06), (0.82, -1.22), (1.15, -1.05), (1.25, -0.72), (1.13, -0.38),
        (0.8, -0.15), (0.4, -0.25)]
BODY = [(0.42, -0.8), (1.0, -0.55), (1.05, -0.05), (0.74, 0.5), (0.1, 0.76), (-0.6, 0.62),
        (-1.22, 0.4), (-1.16, 0.14), (-0.6, -0.24), (0.0, -0.54)]
BELLY = [(1.3, -0.38), (0.92, -0.32), (0.5, -0.22), (0.0, 0.1), (-0.95, 0.42), (-0.5, 1.0),
         (1.1, 0.9)]
CAP = [(1.24, -0.92), (1.24, -0.92), (0.95, -0.93), (0.66, -0.82), (0.42, -0.6), (0.27, -0.56),
       (0.27, -0.56), (0.36, -1.05), (0.8, -1.29), (1.14, -1.13)]
BEAKS = {
    "cone": [(1.17, -0.98), (1.17, -0.98), (1.48, -0.9), (1.78, -0.7), (1.78, -0.7), (1.46, -0.55),
             (1.16, -0.5), (1.16, -0.5), (1.12, -0.73)],
    "needle": [(1.2, -0.83), (1.2, -0.83), (1.55, -0.79), (1.95, -0.69), (1.95, -0.69),
               (1.55, -0.67), (1.2, -0.64), (1.2, -0.64), (1.14, -0.73)],
    "hook": [(1.18, -0.93), (1.18, -0.93), (1.55, -0.92), (1.76, -0.74), (1.74, -0.5),
             (1.74, -0.5), (1.58, -0.62), (1.18, -0.55), (1.18, -0.55), (1.12, -0.73)],
}
TAILS = {  # each feather's angle and length, from the outside in
    "forked": [(-0.26, 1.2), (0.26, 1.2), (-0.16, 0.95), (0.16, 0.95), (0.0, 0.68)],
    "fan": [(-0.48, 0.9), (0.48, 0.9), (-0.32, 0.96), (0.32, 0.96), (-0.16, 1.0), (0.16, 1.0),
            (0.0, 1.02)],
    "long": [(-0.13, 0.9), (0.13, 0.9), (-0.07, 1.2), (0.07, 1.2), (0.0, 1.5)],
}
# fmt: on
KEYPOINTS = (*HEAD_POINTS, *BODY_POINTS, "tail", "leg")
NECK, RUMP = np.array([0.75, -0.55]), np.array([-0.95, 0.26])
OVERSAMPLE = 2
UNNAMED = len(LOOKS) + 1  # in the map of parts: 0 is the scene, 1 to 5 are the parts


def paint_bird(looks: dict[str, str], seed: tuple[int, ...], size: int) -> Annotated:
    """A bird with these parts in the pose and scene that the seed gives."""
    bird = _Bird(looks, seed, size * OVERSAMPLE)
    for paint in (bird.legs, bird.tail, bird.body, bird.crown, bird.face, bird.wing):
        paint()
    parts = np.asarray(bird.parts.image.resize((size, size), Image.Resampling.NEAREST))
    head = bird.place(bird.on_head(list(HEAD_POINTS.values())))
    body = bird.place(np.vstack([*BODY_POINTS.values(), bird.on_tail(0, 0.62)]))
    points = np.vstack([head, body, bird.feet[0] - (0, 0.15 * bird.scale)]) * size
    return Annotated(
        bird.canvas.image.reduce(OVERSAMPLE),
        np.column_stack([points, range(len(KEYPOINTS))]),
        parts > 0,
        {part: parts == number for number, part in enumerate(LOOKS, 1)},
    )


def describe_pose(seed: tuple[int, ...]) -> dict[str, str]:
    """The attributes that tell one bird from another of its species."""
    scale, facing, lean = _pose(np.random.default_rng(seed))
    return {
        "size": "large" if scale > 0.165 else "small",
        "facing": "right" if facing > 0 else "left",
        "posture": "upright" if lean < -0.075 else "level",
    }


def _pose(rng: np.random.Generator) -> tuple[float, int, float]:
    return rng.uniform(0.14, 0.19), rng.choice([-1, 1]), rng.uniform(-0.35, 0.2)


class _Bird:
    def __init__(self, looks: dict[str, str], seed: tuple[int, ...], side: int) -> None:
        # No part's look changes how many numbers are drawn, so a new part leaves the rest alone.
        self.rng = rng = np.random.default_rng(seed)
        self.looks = looks
        self.scale, self.facing, self.lean = _pose(rng)
        self.nod = rng.uniform(-0.2, 0.35)
        self.flick, self.plump = rng.uniform(-0.3, 0.4), rng.uniform(0.92, 1.12)
        room = np.array([0.43 - 2.15 * self.scale, 0.4 - 1.55 * self.scale])
        self.centre = 0.5 + rng.uniform(-1, 1, 2) * room + (0.25 * self.scale * self.facing, 0)
        light = rng.uniform(-0.12, 0.08)
        self.colours = {
            part: tone(LOOKS[part][looks[part]] + rng.normal(0, 8, 3), light) for part in LOOKS
        }
        self.coat = tone(np.array([150, 140, 128]) + rng.normal(0, 6, 3), rng.uniform(-0.2, 0.1))
        self.hips = self.place([(0.2, 0.6), (-0.1, 0.6)])
        self.feet = self.hips + np.array([0.12 * self.facing, 0]) * self.scale
        self.feet[:, 1] = self.centre[1] + 1.2 * self.scale
        self.canvas = Canvas(paint_scene(rng, side, self.feet.mean(0)))
        self.parts = Canvas(Image.new("L", (side, side)))

    def place(self, points: ArrayLike) -> np.ndarray:
        """From the bird's units to the picture's."""
        posed = turned(np.multiply(points, (1, self.plump)), self.lean)
        return posed * (self.facing * self.scale, self.scale) + self.centre

    def on_head(self, points: ArrayLike) -> np.ndarray:
        return turned(points, self.nod, NECK)

    def on_tail(self, angle: float, length: float) -> np.ndarray:
        return RUMP + turned([-length, 0], angle + self.flick - 0.25)

    def shape(self, outline: np.ndarray, part: str, colour: Colour, edge: float = -0.35) -> None:
        placed = self.place(outline)
        self.canvas.fill(placed, colour, tone(colour, edge))
        self.parts.fill(placed, list(LOOKS).index(part) + 1)

    def legs(self) -> None:
        for hip, foot in zip(self.hips, self.feet, strict=True):
            knee = (hip + foot) / 2 - (0.1 * self.facing * self.scale, 0)
            toes = foot + np.array([(-0.13, 0.08), (0, 0), (0.03, 0.14), (0.17, 0.07)]) * self.scale
            for path in ([hip, knee, foot], *([foot, toe] for toe in toes)):
                self.canvas.line(np.array(path), (70, 52, 48), 0.055 * self.scale)
                self.parts.line(np.array(path), UNNAMED, 0.055 * self.scale)

    def tail(self) -> None:
        for number, (angle, length) in enumerate(TAILS[self.looks["tail"]]):
            colour, tip = (
                tone(self.colours["tail"], 0.03 * number - 0.08),
                self.on_tail(angle, length),
            )
            self.shape(blade(RUMP, tip, 0.105), "tail", colour)
            self.canvas.line(self.place([RUMP, tip]), tone(colour, 0.25), 0.002)

    def body(self) -> None:
        size = self.canvas.image.size
        outline, belly = Canvas(Image.new("L", size)), Canvas(Image.new("L", size))
        for knots in (BODY, self.on_head(HEAD)):
            outline.fill(self.place(curve(knots)), 255)
        belly.fill(self.place(curve(BELLY)), 255)
        plumage = Canvas(Image.new("RGB", size, self.coat))
        cheek = self.on_head(blade((1.3, -0.62), (0.5, -0.55), 0.22))
        plumage.fill(self.place(cheek), tone(self.coat, 0.55))
        plumage.image.paste(self.colours["belly"], mask=_soft(belly.image, 0.004))
        roots = self.rng.uniform((-1.2, -1.2), (1.25, 0.8), (420, 2))
        flow = np.stack([-0.13 + 0.1 * roots[:, 0].clip(0), 0.06 + 0.06 * roots[:, 0]], axis=1)
        strokes = np.stack([self.place(roots), self.place(roots + flow)], axis=1)
        for number, stroke in enumerate(strokes):
            plumage.line(stroke, (255, 255, 255, 44) if number % 2 else (40, 24, 10, 26), 0.004)
        # Light falls from above: shade what a blurred silhouette, shifted up, no longer covers.
        lit = ImageChops.offset(_soft(outline.image, 0.2 * self.scale), 0, -size[0] // 70)
        plumage.image.paste((44, 32, 36), mask=lit.point(lambda v: (255 - v) * 0.5))
        self.canvas.image.paste(plumage.image, mask=outline.image)
        self.parts.image.paste(UNNAMED, mask=outline.image)
        on_belly = ImageChops.multiply(belly.image, outline.image)
        self.parts.image.paste(list(LOOKS).index("belly") + 1, mask=on_belly)

    def crown(self) -> None:
        colour = self.colours["crown"]
        self.shape(self.on_head(curve(CAP)), "crown", colour, edge=-0.15)
        for root, tip in (
            ((0.62, -0.9), (0.24, -0.76)),
            ((0.8, -1.0), (0.22, -1.0)),
            ((0.98, -1.08), (0.3, -1.24)),
            ((1.13, -1.04), (0.52, -1.36)),
        ):
            tuft = self.on_head(blade(root, tip, 0.085, blunt=0.35))
            self.shape(tuft, "crown", tone(colour, self.rng.uniform(0, 0.14)), edge=-0.15)

    def face(self) -> None:
        colour = self.colours["beak"]
        self.shape(self.on_head(curve(BEAKS[self.looks["beak"]])), "beak", colour)
        gape = self.on_head([(1.14, -0.72), (1.4, -0.73), (1.66, -0.7)])
        self.canvas.line(self.place(gape), tone(colour, -0.45), 0.003)
        for shift, radius, light in ((0, 0.1, 0.92), (0, 0.078, 0.06), (0.028, 0.024, 1.0)):
            eye = disc(np.add(HEAD_POINTS["eye"], (shift, -shift)), radius)
            self.canvas.fill(self.place(self.on_head(eye)), tone((0, 0, 0), light))

    def wing(self) -> None:
        colour, barred = self.colours["wing"], self.looks["wing"] == "barred"
        rows = [  # first and last root, first and last tip, feathers, width, light
            ((0.15, 0.22), (0.1, -0.3), (-1.3, 0.3), (-0.8, -0.04), 7, 0.095, -0.2),
            ((0.3, 0.2), (0.2, -0.36), (-0.42, 0.37), (-0.52, -0.18), 6, 0.085, -0.04),
            ((0.46, 0.06), (0.32, -0.4), (-0.02, 0.31), (-0.18, -0.3), 6, 0.08, 0.06),
            ((0.54, -0.1), (0.42, -0.4), (0.22, 0.16), (0.06, -0.34), 5, 0.08, 0.14),
        ]
        for row, (*ends, count, width, light) in enumerate(rows):
            roots, tips = np.linspace(ends[0], ends[1], count), np.linspace(ends[2], ends[3], count)
            for root, tip in zip(roots, tips, strict=True):
                feather = tone(colour, light + self.rng.uniform(-0.04, 0.04))
                self.shape(blade(root, tip, width), "wing", feather, -0.3 if row else 0.3)
                if barred and row in (1, 2):
                    bar = blade(tip + 0.16 * (root - tip) / np.hypot(*(root - tip)), tip, 0.07)
                    self.shape(bar, "wing", (240, 238, 230), edge=-0.1)


def _soft(mask: Image.Image, radius: float) -> Image.Image:
    return mask.filter(ImageFilter.BoxBlur(radius * mask.width))
