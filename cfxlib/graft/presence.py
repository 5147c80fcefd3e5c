"""An object that the other class has nothing like: taking one out, and putting one in."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cfxlib.data.geometry import blurred
from cfxlib.graft.align import placement
from cfxlib.graft.blend import Canvas, Piece, Sheet
from cfxlib.graft.cut_outs import levelled
from cfxlib.graft.maps import inset, pixels_of, ramp, regrown
from cfxlib.graft.search import Search
from cfxlib.graft.subjects import Finder, Subject
from cfxlib.models.parts import centres_of, nearer_first

SCENERY = 1.75  # a removal that costs more would take out scenery, and not an object
RADII = (22, 32, 44, 58)  # of an object that is put in, in pixels of a 224-pixel picture


def look_apart(finder: Finder) -> None:
    """Take for each photo's object what draws attention in it, since they share none."""
    objects = finder.alone.clone()
    # A row of trees draws attention too, so the query's object must be what no distractor has.
    novelty = levelled(-finder.nearest.amax(0) + objects[0].flatten() / 4)
    objects[0] *= ramp(novelty, 0.4, 0.7).view_as(objects[0]) + 1e-6
    centres = [
        centres_of(unit, inside, 1 - inside)
        for unit, inside in zip(normalize(finder.grids, dim=1), objects, strict=True)
    ]
    finder.look_for(lambda index, grid: nearer_first(normalize(grid, dim=0), centres[index]))


def removal(canvas: Canvas, reach: float) -> Sheet:
    """The query's own surroundings in place of its object, and of what is within `reach` of it."""
    image, query = canvas.image, canvas.subject
    paste = ramp(blurred(query.mask, 0.5 * reach), 0.02, 0.15)
    colours = regrown(image, paste)
    contrast = paste * (colours - image).abs().mean(0)
    return Sheet(0, "removal", pixels_of(image), colours, paste, 0 * paste, contrast, 1 + query.cut)


def try_removal(search: Search, lined_up: Sequence[Sheet]) -> None:
    """Narrowly, then widely, since nothing will cover a leg that the outline missed."""
    canvas = search.canvas
    narrow, wide = (removal(canvas, reach * canvas.unit) for reach in (6, 14))
    around = (wide.paste - narrow.paste) * canvas.in_view
    # A distractor of the same view, empty, shows what is really behind the object.
    real = [
        Piece(replace(sheet, misfit=0, trim=0), narrow.paste)
        for sheet in lined_up
        if (around * sheet.contrast).sum() < 0.03 * (around * sheet.paste).sum()
    ]
    for piece in (*real, narrow.whole, wide.whole):
        if search.cost((piece,)) < SCENERY:
            search.consider((piece,))


def free_place(canvas: Canvas, radius: float) -> Tensor:
    """Where an object of this size may go, hides little of the query's, and is not in the sky."""
    pixels, (left, top, right, bottom) = pixels_of(canvas.allowed), canvas.room
    free = blurred(canvas.allowed * (1 - 0.4 * canvas.subject.mask), 0.6 * radius)
    offsets = (pixels - complex((left + right) / 2, 0.4 * top + 0.6 * bottom)) / (224 * canvas.unit)
    astray = 0.2 * offsets.abs() + 1.5 * (-offsets.imag).clamp(min=0)
    return pixels.flatten()[(free * inset(pixels, canvas.room, 2.2 * radius) - astray).argmax()]


def try_newcomers(search: Search, others: dict[int, tuple[Subject, complex]]) -> None:
    """Whole objects, the smallest first: beside what the query shows, or in its place.

    Each comes with the point at which the model's view of it starts.
    """
    canvas, query = search.canvas, search.canvas.subject
    untouched = replace(canvas, subject=replace(query, mask=torch.zeros_like(query.mask)))
    for radius in (size * canvas.unit for size in RADII):
        ways = (untouched, free_place(canvas, radius)), (canvas, query.centre)
        for (ground, centre), (donor, (other, start)) in product(ways, others.items()):
            points = placement(query, other, centre, radius)
            sheet = ground.object_sheet(donor, "object", other, points)
            # What is left of a half-hidden animal looks like a part of the new one.
            left = query.mask - ground.subject.mask
            hidden = float((left * sheet.paste).sum() / (left.sum() + 1))
            misfit = sheet.misfit + 1 + 4 * other.cut
            sheet = replace(sheet, points=points - start, misfit=misfit, stray=2 * hidden)
            search.consider((sheet.whole,))
