"""What the search is offered, from the gentlest change to the bluntest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from cfxlib.data.geometry import blurred
from cfxlib.graft.align import likeness, match, placement, warp
from cfxlib.graft.blend import Canvas, Piece, Sheet
from cfxlib.graft.cut_outs import covering, heart, purity
from cfxlib.graft.donors import Donors
from cfxlib.graft.job import Job
from cfxlib.graft.maps import mirrored_in, pixels_of, ramp, solid, unlikeness
from cfxlib.graft.presence import try_newcomers, try_removal
from cfxlib.graft.regions import lined_up, try_marks, try_tiles
from cfxlib.graft.search import Search
from cfxlib.graft.subjects import Finder, Subject, parts_of

BLUNT = 1.25  # the score above which a graft must compete with the next stage's
MARKED = 0.65  # the same for marks, which tiles may undercut
PARTS = 5
HALF_FACE = 0.3  # what it adds to change half a face, where the warps are not to be trusted
PLAIN = 3  # the misfit of a piece that follows no object, where there is one to follow


@dataclass(frozen=True)
class Warped:
    """Distractors in the query's pose, and what they say of it together."""

    sheets: list[Sheet]
    telling: Tensor  # (H, W): where the classes differ
    worth: float  # from 0 to 1: how far that can be believed
    from_face: Tensor  # (H, W), in radii of the query's object


def offer(
    search: Search, job: Job, finder: Finder, donors: Donors, count: int, used: set[int], seed: int
) -> Iterator[None]:
    """Offer ever blunter changes, and pause whenever the best so far may be good enough."""
    fresh = [donor for donor in donors.best if donor not in used] or donors.best
    canvas, chosen = search.canvas, fresh[:count]
    if donors.layout == "posed":
        yield from offer_parts(search, finder, chosen, fresh[count:], seed)
    elif donors.layout in ("registered", "bare"):
        yield from offer_regions(search, finder, chosen, may_remove=donors.layout == "bare")
    elif donors.layout == "unlike":
        background(search, finder, chosen[:3])
        try_newcomers(search, {n: job.uncut(finder, n) for n in chosen})
        yield
    else:
        background(search, finder, chosen[:3])
        try_cut_outs(search, finder, fresh, count)
        if search.score(search.best()) < BLUNT:
            yield
    # A whole object pays for all that it erases, so a plain box would undercut it too easily.
    misfit = {"posed": PLAIN, "loose": 6, "unlike": 6}.get(donors.layout, 1)
    for donor in sorted(donors.surest, key=used.__contains__)[:3]:
        image, everywhere = finder.images[donor], torch.ones_like(finder.images[donor, 0])
        sheet = canvas.plain_sheet(donor, "region", image, pixels_of(image), everywhere)
        try_tiles(search, replace(sheet, misfit=misfit))
        yield


def offer_parts(
    search: Search, finder: Finder, chosen: list[int], spare: list[int], seed: int
) -> Iterator[None]:
    """Warped parts, and then whole objects."""
    rivals, trust = background(search, finder, chosen[:3]), 0.0
    # The better the warps, the surer it is that a whole object changes too much.
    # Then the spare distractors' parts are tried first, and an object is dearer.
    for some in filter(None, (chosen, spare)):
        warped = warp_all(search.canvas, {n: finder.sharp(n) for n in some}, seed)
        try_parts(search, warped, rivals)
        search.trim()
        if search.score(search.best()) < BLUNT:
            yield
        if (trust := max(trust, warped.worth)) < 0.5:
            break
    try_objects(search, {n: finder.sharp(n) for n in chosen}, 0.6 * trust**2, seed)
    yield


def offer_regions(
    search: Search, finder: Finder, chosen: list[int], may_remove: bool
) -> Iterator[None]:
    """The query without its object if it may have one, then marks, and then tiles."""
    sheets = [lined_up(search.canvas, finder, donor) for donor in chosen]
    if may_remove:
        try_removal(search, sheets)
        yield
    for sheet in sheets:
        try_marks(search, sheet)
    if search.score(search.best()) < MARKED:
        yield
    for sheet in sheets[:2]:
        try_tiles(search, sheet)
    yield


def background(search: Search, finder: Finder, donors: Sequence[int]) -> list[Piece]:
    """The part of a distractor's background that sways the model, if most of theirs do."""
    canvas, sheets = search.canvas, []
    outside = 1 - ramp(blurred(canvas.subject.mask, 1.2 * canvas.unit)[canvas.view], 0.15, 0.65)
    for donor in donors:
        points = mirrored_in(blurred(finder.sharp(donor).mask, 3 * canvas.unit) > 0.02)
        sheet = canvas.plain_sheet(donor, "background", finder.images[donor], points, outside)
        sheets.append(replace(sheet, misfit=PLAIN, stray=0.25))
    swaying = list(filter(search.sways, sheets))  # one alone may do so by chance
    return search.spot(swaying[0]) if 2 * len(swaying) > len(sheets) else []


def warp_all(canvas: Canvas, others: dict[int, Subject], seed: int) -> Warped:
    """A sheet for each distractor, priced by how it fits beside the rest."""
    query, sheets, cosines, matches = canvas.subject, [], [], []
    for donor, other in others.items():
        matches.append(match(query, other, seed))
        sheets.append(canvas.object_sheet(donor, "part", other, warp(matches[-1], query)))
        cosines.append(likeness(query, other, sheets[-1].points))
    best = max(matches, key=lambda pairs: pairs.agreement)
    fits = query.spread(torch.stack(cosines, 1))  # (donors, H, W)
    # Where most of the warped distractors depart from the query in one way, the classes differ.
    wholes = torch.stack([canvas.blend((sheet.whole,)) for sheet in sheets])
    usual = wholes.median(0).values
    telling = ramp(unlikeness(usual, canvas.image, canvas.unit, best.worth**2), 0.15, 0.7)
    # An odd one out has the colour of its lamp, say, and not of its class.
    oddness = ((wholes - usual) * query.mask).sum((2, 3)).norm(dim=1) / (query.mask.sum() + 1)
    misfits = 15 * (fits.amax(0) - fits) + 6 * oddness[:, None, None]
    from_face = (pixels_of(query.mask) - query.focus(others.values())).abs() / query.radius
    face = query.mask * (from_face < 0.45)
    face *= HALF_FACE * (1 - best.worth) / (face.sum() + 1e-9)
    stray, trim = best.worth * (1 - telling), best.agreement - 0.1
    priced = [
        replace(sheet, misfit=sheet.misfit + misfit, stray=stray, trim=trim, face=face)
        for sheet, misfit in zip(sheets, misfits, strict=True)
    ]
    return Warped(priced, telling, best.worth, from_face)


def try_parts(search: Search, warped: Warped, rivals: list[Piece]) -> None:
    """Parts of one warped distractor at a time, so that they make one animal."""
    query, sheets = search.canvas.subject, warped.sheets
    marks = solid(warped.telling > 0.35, query.radius)
    search.consider(*((Piece(sheet, marks),) for sheet in sheets))
    before, *after = search.measure((), *((sheet.whole,) for sheet in sheets))
    promise = {
        sheet: (min(margin, 1.5 * search.goal) - before) / search.cost((sheet.whole,))
        for sheet, margin in zip(sheets, after, strict=True)
    }
    faces = [1 - ramp(warped.from_face, size - 0.2, size + 0.2) for size in (0.5, 0.75, 1.05)]
    weights = [marks, *faces, *(parts_of(query, PARTS) * (1 - faces[0]))]
    for sheet in sorted(sheets, key=promise.__getitem__, reverse=True)[:3]:
        pieces = [Piece(sheet, weight) for weight in weights]
        search.grow(pieces)
        if rivals and search.could_win((*rivals, pieces[0])):
            search.grow([*rivals, *pieces])
        # Parts that did little from one distractor are not worth a forward pass from the next.
        pieces.sort(key=lambda piece: -search.margins.get((piece,), before))
        weights = [piece.weight for piece in pieces[:PARTS]]


def try_objects(search: Search, others: dict[int, Subject], stray: float, seed: int) -> None:
    """Whole objects with no warp, in the place and about the size of the query's."""
    canvas, query = search.canvas, search.canvas.subject
    scales = {donor: match(query, other, seed).scale for donor, other in others.items()}
    for (donor, other), radius in product(others.items(), (query.radius, 1.3 * query.radius)):
        points = placement(query, other, query.points.mean(), radius)
        sheet = canvas.object_sheet(donor, "object", other, points)
        # A head alone, grown to the size of a whole animal, is no object.
        growth = math.log(scales[donor] * radius / other.radius)
        misfit = 1.5 + 2 * (query.cut + other.cut) + 12 * max(growth - 0.25, 0)
        search.consider((replace(sheet, misfit=sheet.misfit + misfit, stray=stray).whole,))


def try_cut_outs(search: Search, finder: Finder, donors: Sequence[int], count: int) -> None:
    """The same with no pose in common, where the query's mask gives neither size nor outline."""
    canvas, others = search.canvas, [finder.sharp(donor).cut_out() for donor in donors]
    # An outline may have missed its object, so those that convince on plain grey come first.
    alone = search.margins_of(torch.stack([(one.image - 0.5) * one.mask + 0.5 for one in others]))
    pure = torch.tensor([purity(finder, *each) for each in zip(donors, others, strict=True)])
    misfits = 1.5 + 8 * (pure.max() - pure) - (alone / alone.max().clamp(min=1e-6)).clamp(0, 1)
    old, ranked = canvas.placed(heart(finder)), alone.argsort(descending=True, stable=True)
    for (rank, place), size in product(enumerate(ranked.tolist()), (25, 34, 46)):
        if rank >= count and search.score(search.best()) < BLUNT:
            break
        points = covering(old, canvas.allowed * canvas.in_view, others[place], size * canvas.unit)
        sheet = canvas.object_sheet(donors[place], "object", others[place], points)
        sheet = replace(sheet, misfit=sheet.misfit + misfits[place])
        search.consider((sheet.whole,))
        # On top of the old object, little of it may peer out beside the new one.
        on_top = replace(sheet, stray=0.5 * float((old * (1 - sheet.paste)).sum() / old.sum()))
        search.consider((Piece(on_top, ramp(blurred(sheet.paste, 1.5 * canvas.unit), 0, 0.3)),))
