"""Smooth shapes and leafy scenes, for drawing toybirds."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFilter

Colour = tuple[int, ...]

HABITATS = [  # sky, ground, leaf
    ((206, 226, 236), (150, 184, 128), (84, 134, 72)),
    ((240, 232, 204), (186, 190, 120), (122, 148, 66)),
    ((188, 214, 200), (104, 146, 112), (58, 112, 82)),
    ((244, 224, 200), (200, 164, 116), (186, 128, 58)),
    ((196, 212, 238), (170, 196, 190), (92, 140, 122)),
]
# Fruit comes in the birds' own colours, to tempt a classifier.
FRUIT = [(204, 44, 44), (244, 200, 48), (62, 104, 196), (236, 128, 40), (246, 244, 236)]
BARK = (104, 80, 60)


def curve(points: ArrayLike) -> np.ndarray:
    """A closed Catmull-Rom spline through the points. A repeated point makes a corner."""
    knots = np.asarray(points, dtype=float)
    spans = (_spline_weights(len(knots)) @ knots).reshape(len(knots), -1, 2)
    return spans[(knots != np.roll(knots, -1, axis=0)).any(axis=1)].reshape(-1, 2)


@cache
def _spline_weights(count: int) -> np.ndarray:
    basis = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
    span = np.vander(np.linspace(0, 1, 7, endpoint=False), 4, increasing=True) @ basis
    first = np.pad(span, ((0, 0), (0, count - 4)))
    return np.concatenate([np.roll(first, start - 1, axis=1) for start in range(count)])


def turned(points: ArrayLike, angle: float, about: ArrayLike = (0, 0)) -> np.ndarray:
    """Points turned clockwise on the page, in radians."""
    cos, sin = np.cos(angle), np.sin(angle)
    return (np.asarray(points) - np.asarray(about)) @ np.array([[cos, sin], [-sin, cos]]) + about


def blade(root: ArrayLike, tip: ArrayLike, width: float, blunt: float = 0.8) -> np.ndarray:
    """The outline of a feather or, with a small `blunt`, of a leaf."""
    along = np.subtract(tip, root)
    across = np.array([-along[1], along[0]]) * width / np.hypot(*along)
    half = [(0.4, 1), (0.88, blunt)]
    profile = [(0, 0), *half, (1, 0), *[(t, -side) for t, side in reversed(half)]]
    return curve(np.array(profile) @ np.array([along, across]) + root)


def disc(centre: ArrayLike, radius: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 28)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * radius + centre


def tone(colour: ArrayLike, light: float) -> Colour:
    """The colour mixed with white (`light` up to 1) or with black (down to -1)."""
    base = np.asarray(colour)
    return tuple(int(c) for c in (base + abs(light) * (255 * (light > 0) - base)).clip(0, 255))


class Canvas:
    """A square picture that is drawn on in units of its side."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.pen = ImageDraw.Draw(image, "RGBA" if image.mode == "RGB" else None)

    def fill(self, outline: np.ndarray, colour: Colour | int, edge: Colour | None = None) -> None:
        self.pen.polygon((outline * self.image.width).ravel().tolist(), colour)
        if edge:
            self.line(np.vstack([outline, outline[:1]]), edge, 0.0025)

    def line(self, path: np.ndarray, colour: Colour | int, width: float) -> None:
        side = self.image.width
        self.pen.line((path * side).ravel().tolist(), colour, max(1, round(width * side)))


def paint_scene(rng: np.random.Generator, side: int, perch: np.ndarray) -> Image.Image:
    """Foliage out of focus, twigs with leaves and fruit, and a branch through `perch`."""
    sky, ground, leaf = np.array(HABITATS[rng.integers(len(HABITATS))]) + rng.normal(0, 6, (3, 3))
    fade = np.linspace(sky, ground, 96)[:, None].repeat(96, axis=1)
    far = Canvas(Image.fromarray(fade.clip(0, 255).astype(np.uint8)))
    for _ in range(26):
        colour = tone((sky, ground, leaf)[rng.integers(3)], rng.uniform(-0.1, 0.35))
        far.fill(disc(rng.random(2), rng.uniform(0.03, 0.14)), (*colour, 130))
    blurred = far.image.filter(ImageFilter.GaussianBlur(2))
    scene = Canvas(blurred.resize((side, side), Image.Resampling.BILINEAR))

    for haze in (0.4, 0.3, 0.2, 0.1, 0.0):
        entry = rng.uniform(0, 2 * np.pi)
        t = np.linspace(0, rng.uniform(0.35, 0.6), 9)
        bent = np.stack([t - 0.68, rng.normal(0, 0.5) * t**2 + rng.normal(0, 0.25) * t], axis=1)
        twig = turned(bent, entry) + 0.5
        scene.line(twig, tone(BARK, haze), 0.008)
        for number, node in enumerate(twig[2:]):
            heading = entry + (-1) ** number * rng.uniform(0.5, 1.1)
            tip = node + turned([rng.uniform(0.09, 0.16), 0], heading)
            green = tone(leaf + rng.normal(0, 9, 3), haze + rng.uniform(-0.08, 0.12))
            scene.fill(blade(node, tip, 0.028, blunt=0.3), green)
            scene.line(np.array([node, tip]), tone(green, 0.25), 0.003)
        fruit = tone(FRUIT[rng.integers(len(FRUIT))], haze / 2)
        for berry in twig[rng.integers(3, 9)] + rng.normal(0, 0.018, (rng.integers(5), 2)):
            scene.fill(disc(berry, 0.016), fruit, tone(fruit, -0.25))
            scene.fill(disc(berry - 0.005, 0.004), tone(fruit, 0.7))

    x = np.linspace(-1, 1, 24)
    branch = np.stack([x, rng.normal(0, 0.12) * x + rng.normal(0, 0.15) * x**2], axis=1) + perch
    for drop, light, width in ((0.018, -0.25, 0.04), (0.013, 0.0, 0.028), (0.006, 0.22, 0.008)):
        scene.line(branch + np.array([0, drop]), tone(BARK, light), width)
    return scene.image
