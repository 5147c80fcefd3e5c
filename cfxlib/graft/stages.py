"""What the search is offered, from the gentlest change to the bluntest."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

import torch
from torch import Tensor

from cfxlib.data.geometry import blurred
from cfxlib.graft.align import Finder, Subject, likeness, match, parts_of, placement, warp
from cfxlib.graft.blend import Canvas, Piece, Sheet
from cfxlib.graft.cut_outs import covering, heart, purity, refocus
from cfxlib.graft.maps import mirrored_in, pixels_of, ramp, solid, unlikeness
from cfxlib.graft.search import Search

POSED = 0.25  # the agreement above which two objects count as being in one pose
BLUNT = 1.25  # the score above which a graft must compete with the next stage's
PARTS = 5


class Stages:
    """Ranks the distractors, and offers a search what suits these pictures."""

    def __init__(
        self, finder: Finder, margins_of: Callable[[Tensor], Tensor], count: int, seed: int
    ) -> None:
        self.finder, self.count, self.seed = finder, count, seed
        query, *others = finder.rough
        fitness = torch.tensor([match(query, other, seed).agreement for other in others])
        self.registered = finder.is_registered()
        self.posed = bool(fitness.max() > POSED) or share_poses(others, seed)
        if self.registered:
            fitness = -3 * (finder.images[1:] - query.image).abs().mean((1, 2, 3))
        elif not self.posed:
            refocus(finder)
            # A whole object will move, so it should be large, clean and not cut by the frame.
            enough = 0.18 * max(query.mask.shape)
            fitness = torch.tensor(
                [
                    0.05 * min(1, one.radius / enough)
                    + 0.7 * purity(finder, n, one)
                    - 0.1 * one.cut
                    for n, one in enumerate(finder.rough[1:], 1)
                ]
            )
        fitness, near = (each[: 2 * count] for each in fitness.sort(descending=True, stable=True))
        margins = margins_of(finder.images[1 + near])
        self.usual_margin = max(float(margins.abs().median()), 1e-6)
        sureness = (margins / self.usual_margin).clamp(max=2.5)
        ranked = (fitness + 0.15 * sureness).argsort(descending=True, stable=True)
        self.best = (1 + near[ranked]).tolist()
        self.surest = (1 + near[margins.argsort(descending=True, stable=True)]).tolist()
        # A part of a doubtful example may flip the model without showing what the class is like.
        # Cut-outs need no such handicap, as each is shown to the model alone.
        behind = 0.2 * (sureness[ranked[:count]].quantile(0.75) - sureness[ranked]) * self.posed
        self.handicaps = dict(zip(self.best, behind.clamp(0, 0.3).tolist(), strict=True))

    def run(self, search: Search, used: set[int]) -> Iterator[None]:
        """Offer ever blunter changes, and pause whenever the best so far may be good enough."""
        finder = self.finder
        fresh = [donor for donor in self.best if donor not in used] or self.best
        donors = fresh[: self.count]
        if self.registered:
            for donor in donors[:2]:
                try_regions(search, finder, donor)
            yield
        else:
            rivals = background(search, finder, donors[:3])
            if self.posed:
                sheets, telling, trust = warped_sheets(search.canvas, finder, donors, self.seed)
                try_parts(search, sheets, telling, rivals)
                search.trim()
                if search.score(search.best()) < BLUNT:
                    yield
                # The better the warps, the surer it is that a whole object changes too much.
                try_objects(search, {n: finder.sharp(n) for n in donors}, 0.6 * trust**2, self.seed)
                yield
            else:
                try_cut_outs(search, finder, fresh, self.count)
                if search.score(search.best()) < BLUNT:
                    yield
        # A cut-out pays for all that it erases, so a plain box would undercut it too easily.
        misfit = 1 if self.registered else 3 if self.posed else 6
        for donor in sorted(self.surest, key=used.__contains__)[:3]:
            try_regions(search, finder, donor, misfit)
            yield


def share_poses(objects: Sequence[Subject], seed: int) -> bool:
    """Whether each nearly agrees with the next on average, as birds do and insects do not.

    Then a query that agrees with none is the odd one out, and still has a good outline.
    """
    agreements = [match(one, other, seed).agreement for one, other in pairwise(objects)]
    return sum(agreements) > 0.8 * POSED * len(agreements)


def background(search: Search, finder: Finder, donors: Sequence[int]) -> list[Piece]:
    """The part of a distractor's background that sways the model, if most of theirs do."""
    canvas, sheets = search.canvas, []
    outside = 1 - ramp(blurred(canvas.subject.mask, 1.2 * canvas.unit)[canvas.view], 0.15, 0.65)
    for donor in donors:
        points = mirrored_in(blurred(finder.sharp(donor).mask, 3 * canvas.unit) > 0.02)
        sheet = canvas.plain_sheet(donor, "background", finder.images[donor], points, outside)
        sheets.append(replace(sheet, stray=0.25))
    swaying = list(filter(search.sways, sheets))  # one alone may do so by chance
    return search.spot(swaying[0]) if 2 * len(swaying) > len(sheets) else []


def warped_sheets(
    canvas: Canvas, finder: Finder, donors: Sequence[int], seed: int
) -> tuple[list[Sheet], Tensor, float]:
    """Distractors in the query's pose, a map (H, W) of where the classes differ, and its worth."""
    query, sheets, cosines, agreement = canvas.subject, [], [], 0.0
    for donor in donors:
        other = finder.sharp(donor)
        pairs = match(query, other, seed)
        sheets.append(canvas.object_sheet(donor, "part", other, warp(pairs, query)))
        cosines.append(likeness(query, other, sheets[-1].points))
        agreement = max(agreement, pairs.agreement)
    fits = query.spread(torch.stack(cosines, 1))  # (donors, H, W)
    # Where most of the warped distractors depart from the query in one way, the classes differ.
    wholes = torch.stack([canvas.blend((sheet.whole,)) for sheet in sheets])
    usual = wholes.median(0).values
    trust = min(1, 1.7 * agreement**2)  # that map is only as good as the warps
    telling = ramp(unlikeness(usual, canvas.image, canvas.unit, trust**2), 0.15, 0.7)
    # An odd one out has the colour of its lamp, say, and not of its class.
    oddness = ((wholes - usual) * query.mask).sum((2, 3)).norm(dim=1) / (query.mask.sum() + 1)
    misfits = 15 * (fits.amax(0) - fits) + 6 * oddness[:, None, None]
    stray = trust * (1 - telling)
    priced = [
        replace(sheet, misfit=sheet.misfit + misfit, stray=stray, trim=agreement - 0.1)
        for sheet, misfit in zip(sheets, misfits, strict=True)
    ]
    return priced, telling, trust


def try_parts(search: Search, sheets: list[Sheet], telling: Tensor, rivals: list[Piece]) -> None:
    """Parts of one warped distractor at a time, so that they make one animal."""
    query = search.canvas.subject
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
        pieces = [Piece(sheet, weight) for weight in weights]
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


def try_regions(search: Search, finder: Finder, donor: int, misfit: float = 1) -> None:
    """Tiles of a distractor as it is. All of them together are the distractor, which flips."""
    canvas, start, image = search.canvas, search.best(), finder.images[donor]
    sheet = canvas.plain_sheet(donor, "region", image, pixels_of(image), torch.ones_like(image[0]))
    sheet = replace(sheet, misfit=misfit)
    left, top, right, bottom = canvas.room
    across, down = (
        pairwise(torch.linspace(*ends, 4).tolist()) for ends in ((left, right), (top, bottom))
    )
    tiles = [sheet.tile(x[0], y[0], x[1], y[1]) for x, y in product(across, down)]
    tiles += search.spot(sheet) if search.sways(sheet) else []
    search.grow(tiles)
    if search.margins[start] < search.least:
        search.grow(tiles, start)
