"""Which pieces to graft: the least change that the whole network takes for the target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cfxlib.graft.blend import Canvas, Piece, Pieces, Sheet
from cfxlib.graft.maps import islands

SEAM = 30  # what a half-blended pixel costs between black and white, where a plain one costs 1
MIXED = 0.1  # what each further sheet adds, since one cause is easier to read than two
MOTLEY = 0.3  # what it adds to mix kinds of piece, such as a part and a background
FRAIL = 0.5  # what it adds that a JPEG copy tips back
DOUBT = 1.15  # what a bare flip adds to the score, against one that reaches the goal


@dataclass
class Search:
    """Tries sets of pieces, and keeps the margin by which the target leads in each."""

    canvas: Canvas
    margins_of: Callable[[Tensor], Tensor]
    goal: float  # the margin beyond which more is no better
    least: float  # the margin below which a flip is too frail to count
    surcharge: Tensor  # (H, W), on what earlier answers have changed
    handicaps: dict[int, float]  # by donor, what it adds to the cost to be a weak example
    margins: dict[Pieces, float]  # at first, only that of no pieces
    costs: dict[Pieces, float] = field(default_factory=dict)
    frail: set[Pieces] = field(default_factory=set)
    trimmed: set[Pieces] = field(default_factory=set)

    def measure(self, *trials: Pieces) -> list[float]:
        if new := [pieces for pieces in dict.fromkeys(trials) if pieces not in self.margins]:
            pictures = torch.stack([self.canvas.blend(one)[:, *self.canvas.view] for one in new])
            self.margins.update(zip(new, self.margins_of(pictures).tolist(), strict=True))
        return [self.margins[pieces] for pieces in trials]

    def cost(self, pieces: Pieces) -> float:
        """The root of the area, dearer for poor fits and seams, plus stray change and cut faces."""
        if pieces not in self.costs:
            layers, seen = self.canvas.layers(pieces), self.canvas.in_view
            area = stray = halving = 0.0
            for sheet, opacity in layers:
                price = seen + sheet.misfit + SEAM * (1 - opacity) * sheet.contrast + self.surcharge
                area += float((opacity * sheet.paste.maximum(sheet.erase) * price).sum())
                change = opacity * sheet.contrast
                stray = max(stray, float((change * sheet.stray).sum() / (change.sum() + 1e-6)))
                halving += sheet.halving(opacity)
            kinds = {sheet.kind for sheet, _ in layers}
            mixed = MIXED * len(layers[1:]) + MOTLEY * (len(kinds) > 1)
            handicap = max((self.handicaps.get(sheet.donor, 0) for sheet, _ in layers), default=0)
            self.costs[pieces] = math.sqrt(area / seen.sum()) + stray + halving + mixed + handicap
        return self.costs[pieces]

    def score(self, pieces: Pieces) -> float:
        """Lower is better, and infinite if it does not flip."""
        if self.margins[pieces] < self.least:
            return math.inf
        doubt = DOUBT * max(1 - self.margins[pieces] / self.goal, 0) ** 2
        return self.cost(pieces) + doubt + FRAIL * (pieces in self.frail)

    def best(self) -> Pieces:
        """The flip with the best score, or failing that what came nearest."""
        return min(self.margins, key=lambda pieces: (self.score(pieces), -self.margins[pieces]))

    def could_win(self, pieces: Pieces) -> bool:
        """Whether a set is worth a forward pass: it changes something, and is cheap enough."""
        return 0.005 < self.cost(pieces) < self.score(self.best()) + 0.05

    def consider(self, *trials: Pieces) -> None:
        self.measure(*filter(self.could_win, trials))

    def grow(self, pieces: Sequence[Piece], start: Pieces = ()) -> None:
        """Try each piece alone, then add them in order of gain for cost, up to the goal."""
        left = [piece for piece in pieces if self.could_win((piece,))]
        before, *after = self.measure(start, *((*start, piece) for piece in left))
        # A piece that does nothing alone may still count with others, so each has a small gain.
        floor = 0.02 * abs(self.goal - before)
        gain = {p: max(margin - before, 0) + floor for p, margin in zip(left, after, strict=True)}
        chosen = start
        while left and self.margins[chosen] < max(self.goal, self.least):
            # A piece is worth only as much of its gain as it adds to what is covered already.
            free = 1 - self.canvas.cover(chosen)
            fresh = {p: self.canvas.cover((p,)) for p in left}
            worth = {
                p: gain[p]
                * float((fresh[p] * free).sum() / fresh[p].sum())
                / max(self.cost((*chosen, p)) ** 2 - self.cost(chosen) ** 2, 0.02)
                for p in left
            }
            chosen = (*chosen, max(worth, key=worth.__getitem__))
            left.remove(chosen[-1])
            if not self.could_win(chosen):
                return
            self.measure(chosen)

    def sways(self, sheet: Sheet) -> bool:
        """Whether all of a sheet goes a good part of the way to the goal."""
        before, margin = self.measure((), (sheet.whole,))
        return margin - before >= 0.35 * (self.goal - before)

    def spot(self, sheet: Sheet) -> list[Piece]:
        """Where a sheet matters: close in while one corner keeps most of the gain."""
        piece, box = sheet.whole, torch.tensor(self.canvas.room).float()
        before, margin = self.measure((), (piece,))
        for keeps in (0.55, 0.65, 0.75, 0.75, 0.75):
            x, y = (0.35 * (box[2:] - box[:2])).tolist()
            cuts = [[0, 0, -x, -y], [x, 0, 0, -y], [0, y, -x, 0], [x, y, 0, 0]]
            corners = box + torch.tensor(cuts)
            tiles = [sheet.tile(*corner.tolist()) for corner in corners]
            margins = self.measure(*((tile,) for tile in tiles))
            if max(margins) - before < keeps * (min(margin, self.goal) - before):
                break
            margin = max(margins)
            piece, box = tiles[margins.index(margin)], corners[margins.index(margin)]
        return [piece]

    def trim(self) -> None:
        """Drop the best set's needless pieces, the places where it changes least, and islands."""
        if self.best() in self.trimmed or self.score(self.best()) == math.inf:
            return
        for piece in self.best()[:-1]:
            self.consider(tuple(other for other in self.best() if other is not piece))
        best = self.best()
        most = min((piece.sheet.trim for piece in best), default=0)
        for share in (share for share in (0.05, 0.2, 0.35, 0.5, 0.65) if share < most):
            [margin] = self.measure(self.canvas.tightened(best, share))
            if margin < 0.6 * min(self.goal, self.margins[best]):
                break
        for island in islands(self.canvas.cover(self.best()) > 0)[-4:-1]:
            self.consider(tuple(Piece(one.sheet, one.weight * ~island) for one in self.best()))
        self.trimmed.add(self.best())
