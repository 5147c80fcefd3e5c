"""What the search is offered, from the gentlest change to the bluntest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise, product

import torch
from torch import Tensor

from cfxlib.graft.align import Finder, match, parts_of, placement, warp
from cfxlib.graft.blend import Piece
from cfxlib.graft.maps import blurred, bounds, pixels_of, ramp, solid
from cfxlib.graft.search import Search

POSED = 0.25  # the agreement above which two objects count as being in one pose
PARTS = 5


def shortlist(
    finder: Finder, margins_of: Callable[[Tensor], Tensor], count: int, seed: int
) -> tuple[dict[int, float], bool]:
    """The margins of twice `count` distractors, best first, and whether any shares the pose."""
    query, *others = finder.rough
    fitness = torch.tensor([match(query, other, seed).agreement for other in others])
    if not (posed := bool(fitness.max() > POSED)):
        # Then a whole object will move, so it should be large and not cut by its photo's edge.
        enough = 0.18 * max(query.mask.shape)
        fitness = torch.tensor([0.05 * min(1, o.radius / enough) - 0.1 * o.cut for o in others])
    fitness, near = (each[: 2 * count] for each in fitness.sort(descending=True, stable=True))
    margins = margins_of(finder.images[1 + near])
    merit = fitness + 0.1 * (margins / margins.abs().median().clamp(min=1e-6)).clamp(max=1.5)
    order = merit.argsort(descending=True, stable=True)
    return dict(zip((1 + near[order]).tolist(), margins[order].tolist(), strict=True)), posed


def background(search: Search, finder: Finder, donor: int) -> list[Piece]:
    """The part of a distractor's background that sways the model, if any does."""
    objects = finder.sharp(0).mask.maximum(finder.sharp(donor).mask)
    outside = 1 - ramp(blurred(objects, 4 * search.canvas.unit), 0.05, 0.4)
    sheet = search.canvas.plain_sheet(donor, "background", finder.images[donor], outside)
    return search.spot(replace(sheet, stray=0.25))


def try_parts(
    search: Search, finder: Finder, donors: Sequence[int], rivals: list[Piece], seed: int
) -> None:
    """Parts of one warped distractor at a time, so that they make one animal."""
    canvas, query = search.canvas, search.canvas.subject
    pairs = {donor: match(query, finder.sharp(donor), seed) for donor in donors}
    agreement = max(pair.agreement for pair in pairs.values())
    sheets = [
        canvas.object_sheet(
            donor,
            "part",
            finder.sharp(donor),
            warp(pair, query),
            3 * (1 - pair.agreement / agreement),
        )
        for donor, pair in pairs.items()
    ]
    # Where most of the warped distractors differ from the query in one way, the classes differ.
    wholes = torch.stack([canvas.blend((sheet.whole,)) for sheet in sheets])
    usual = wholes.median(0).values
    differs = blurred(usual - canvas.image, 3.5 * canvas.unit).norm(dim=0)
    telling = ramp(differs / differs.max().clamp(min=1e-6), 0.15, 0.7)
    stray = min(1, STRAY * agreement**2) * (1 - telling)
    # An odd one out has the colour of its lamp, say, and not of its class.
    oddness = blurred(wholes - usual, 8 * canvas.unit).norm(dim=1)
    oddness = (oddness * query.mask).sum((1, 2)) / query.mask.sum().clamp(min=1)
    sheets = [
        replace(sheet, trim=agreement - 0.1, stray=stray, misfit=sheet.misfit + 3 * odd)
        for sheet, odd in zip(sheets, oddness, strict=True)
    ]

    marks = solid(telling > 0.35, query.radius)
    search.consider(*((Piece(sheet, marks),) for sheet in sheets))
    before, *after = search.measure((), *((sheet.whole,) for sheet in sheets))
    promise = {
        sheet: (min(margin, 1.5 * search.goal) - before) / search.cost((sheet.whole,))
        for sheet, margin in zip(sheets, after, strict=True)
    }
    from_face = (pixels_of(query.mask) - query.focus).abs() / query.radius
    faces = [1 - ramp(from_face, size - 0.2, size + 0.2) for size in (0.5, 0.75, 1.05)]
    weights = [marks, *faces, *(parts_of(query, PARTS) * (1 - faces[0]))]
    for sheet in sorted(sheets, key=promise.__getitem__, reverse=True)[:3]:
        search.grow([*rivals, *(Piece(sheet, weight) for weight in weights)])


STRAY = 1.5


def try_objects(search: Search, finder: Finder, donors: Sequence[int], rivals: list[Piece]) -> None:
    """Whole objects with no warp, in three sizes, with and without the query's object erased."""
    canvas = search.canvas
    for donor, radius in product(donors, (34, 45, 58)):
        points = placement(canvas.subject, finder.sharp(donor), radius * canvas.unit)
        sheet = canvas.object_sheet(donor, "object", finder.sharp(donor), points, 0.3)
        on_top = Piece(sheet, ramp(blurred(sheet.paste, 3 * canvas.unit), 0, 0.3))
        search.consider((sheet.whole,), (on_top,))
    search.grow(rivals, search.best())


def try_regions(search: Search, finder: Finder, donor: int) -> None:
    """Tiles of a distractor as it is. All of them together are the distractor, which flips."""
    canvas, start = search.canvas, search.best()
    sheet = canvas.plain_sheet(
        donor, "region", finder.images[donor], torch.ones_like(canvas.allowed)
    )
    left, top, right, bottom = bounds(canvas.allowed > 0)
    across, down = (
        pairwise(torch.linspace(*ends, 4).tolist()) for ends in ((left, right), (top, bottom))
    )
    tiles = [sheet.tile(x[0], y[0], x[1], y[1]) for x, y in product(across, down)]
    tiles += search.spot(sheet)
    search.grow(tiles)
    search.grow(tiles, start)
