"""Which pieces to graft: the cheapest set that the whole network takes for the target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from cfxlib.graft.align import frame, lattice
from cfxlib.graft.blend import Canvas, Piece, Pieces, Sheet, blurred, inset, ramp

SEAM = 6.0  # the cost of a seam between black and white, in pixels of plain change
DOUBT = 2.0  # a bare flip must be e^DOUBT times cheaper than one that reaches the goal


@dataclass
class Search:
    """Tries sets of pieces, and keeps the margin by which the target leads in each."""

    canvas: Canvas
    margins_of: Callable[[Tensor], Tensor]
    goal: float  # the margin beyond which more is no better
    taken: Tensor | float = 0.0  # what earlier answers changed, which costs extra
    margins: dict[Pieces, float] = field(default_factory=dict)
    costs: dict[Pieces, float] = field(default_factory=dict)

    def measure(self, trials: Sequence[Pieces]) -> list[float]:
        if new := [pieces for pieces in dict.fromkeys(trials) if pieces not in self.margins]:
            pictures = torch.stack([self.canvas.blend(pieces) for pieces in new])
            self.margins.update(zip(new, self.margins_of(pictures).tolist(), strict=True))
        return [self.margins[pieces] for pieces in trials]

    def cost(self, pieces: Pieces) -> float:
        """The area that changes, and more for poor fits and for seams across unlike colours."""
        if pieces not in self.costs:
            self.costs[pieces] = 1e-6
            for sheet, opacity in self.canvas.layers(pieces):
                seam = SEAM * 4 * (1 - opacity) * sheet.contrast
                price = opacity * sheet.paste.maximum(sheet.erase) * (1 + sheet.misfit + seam + 8 * self.taken)
                self.costs[pieces] += float(price.mean())
        return self.costs[pieces]

    def score(self, pieces: Pieces) -> float:
        """Lower is better, and infinite if it does not flip."""
        progress = min(self.margins[pieces] / self.goal, 1)
        return self.cost(pieces) * math.exp(DOUBT * (1 - progress)) if progress > 0.1 else math.inf

    def ranked(self) -> list[Pieces]:
        """Everything tried: the flips by their score, then the rest by their margin."""
        return sorted(self.margins, key=lambda pieces: (self.score(pieces), -self.margins[pieces]))

    def could_win(self, pieces: Pieces) -> bool:
        return self.cost(pieces) < min(map(self.score, self.margins))

    def grow(self, pieces: Sequence[Piece], start: Pieces = ()) -> None:
        """Try each piece alone, then add them in order of gain for cost, up to the goal."""
        pieces = [piece for piece in pieces if self.could_win((*start, piece))]
        before, *after = self.measure([start, *((*start, piece) for piece in pieces)])
        # A piece that does nothing alone may still count with others, so each has a small gain.
        floor = 0.02 * abs(self.goal - before)
        gains = {p: max(margin - before, 0) + floor for p, margin in zip(pieces, after, strict=True)}
        chosen = start
        while gains and self.margins[chosen] < self.goal:
            added = {p: max(self.cost((*chosen, p)) - self.cost(chosen), 1e-6) for p in gains}
            chosen = (*chosen, max(gains, key=lambda piece: gains[piece] / added[piece]))
            del gains[chosen[-1]]
            if not self.could_win(chosen):
                return
            self.measure([chosen])

    def spot(self, sheet: Sheet) -> Piece:
        """Halve a sheet again and again, for as long as one corner keeps most of its gain."""
        best = Piece(sheet, torch.ones_like(sheet.paste))
        before, margin = self.measure([(), (best,)])
        corner, size = 0j, complex(*frame(sheet.paste)[2:])
        for _ in range(5):
            if margin - before < 0.2 * (self.goal - before):
                break
            spare, size = 0.35 * size, 0.65 * size
            corners = [corner + step for step in (0, spare.real, 1j * spare.imag, spare)]
            pieces = [tile(sheet, each, size) for each in corners]
            margins = self.measure([(piece,) for piece in pieces])
            if max(margins) - before < 0.65 * (min(margin, self.goal) - before):
                break
            margin = max(margins)
            best, corner = pieces[margins.index(margin)], corners[margins.index(margin)]
        return best

    def trim(self) -> None:
        """Drop the best set's needless pieces, then the places where little would change."""
        for piece in self.ranked()[0][:-1]:
            self.measure([tuple(other for other in self.ranked()[0] if other is not piece)])
        best = self.ranked()[0]
        change = (self.canvas.blend(best) - self.canvas.image).norm(dim=0)
        unit = max(change.shape) / 224
        change = blurred(change, 3 * unit)
        for share in (0.2, 0.35, 0.5, 0.65):
            kept = ramp(blurred((change > share * change.max()).float(), 3 * unit), 0, 0.6)
            trimmed = tuple(replace(piece, weight=piece.weight * kept) for piece in best)
            if self.measure([trimmed])[0] < 0.5 * min(self.goal, self.margins[best]):
                break


def tile(sheet: Sheet, corner: complex, size: complex) -> Piece:
    """A soft rectangle of a sheet. Tiles side by side sum to 1."""
    feather = 0.12 * (size.real + size.imag) / 2
    near, far = corner - feather * (1 + 1j), corner + size + feather * (1 + 1j)
    pixels = lattice(frame(sheet.paste), *sheet.paste.shape)
    return Piece(sheet, inset(pixels, (near.real, near.imag, far.real, far.imag), 2 * feather))
