"""Which point of one object is which point of another."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cfxlib.data.geometry import resized
from cfxlib.graft.maps import frame, lattice, pixels_of
from cfxlib.graft.subjects import COARSE, Subject


@dataclass(frozen=True, eq=False)
class Match:
    """Points of the query's object, and the same points of a distractor's."""

    here: Tensor  # (K,)
    there: Tensor  # (K,), mirrored if `mirrored`
    trust: Tensor  # (K,)
    mirrored: bool
    turn: Tensor  # the `a` and `b` of the rigid move that most of the points agree on
    shift: Tensor
    agreement: float  # from 0 to 1: how alike the two poses are

    @property
    def worth(self) -> float:
        """From 0 to 1: how sure it is that what differs after a warp is the class, not the pose."""
        return min(1, 1.7 * self.agreement**2)

    @property
    def scale(self) -> float:
        """How many of the distractor's pixels span what one of the query's does, pose aside."""
        weights = self.trust**2 / (self.trust**2).sum()
        here, there = (
            weights @ (points - (weights * points).sum()).abs()
            for points in (self.here, self.there)
        )
        return float((there + 1) / (here + 1))


def match(query: Subject, donor: Subject, seed: int) -> Match:
    """Match patches that choose each other, then find the commonest move among them by RANSAC."""
    cosines = query.features @ donor.features.T  # (K, L)
    likeness, best = cosines.max(1)
    is_near = (donor.points - donor.points[best, None]).abs() < 0.35 * donor.radius
    chances = (cosines / 0.04).masked_fill(~is_near, -torch.inf).softmax(1)
    there = chances.to(torch.cfloat) @ donor.points
    mutual = ((likeness - cosines.amax(0)[best]) / 0.1).exp()
    trust = query.salience * likeness.clamp(min=0.01) * mutual

    here, generator = query.points, torch.Generator().manual_seed(seed)
    first, second = torch.multinomial(trust, 256, True, generator=generator).view(2, -1, 1)
    both = torch.stack([there, there.conj()])  # (2, K): as it is, and mirrored
    turns = (both[:, first] - both[:, second]) / (here[first] - here[second] + 1e-6)  # (2, 128, 1)
    # Matches that crowd on one spot would agree on shrinking the object to a point.
    expected = donor.radius / query.radius
    turns = torch.polar(turns.abs().clamp(expected / 1.6, expected * 1.6), turns.angle())
    shifts = both[:, first] - turns * here[first]
    misses = (turns * here + shifts - both[:, None]).abs() / (0.3 * donor.radius)
    votes = (trust / (1 + misses**4)).mean(2)  # (2, 128)
    side, trial = divmod(int(votes.argmax()), votes.shape[1])
    move = turns[side, trial], shifts[side, trial]
    sharpness = min(1, 1.6 * float(move[0].abs())) ** 0.5  # an enlarged part is blurred
    return Match(here, both[side], trust, bool(side), *move, float(votes.max()) * sharpness)


def warp(pairs: Match, query: Subject) -> Tensor:
    """For each pixel (H, W) of the query, the point of the distractor that belongs there.

    Moving least squares: each place gets the rigid move that best fits the matches near it.
    Where those are few or poor, the common move prevails, so the warp stiffens. Where the poses
    agree well, all places keep one scale: a short tail is not blown up to cover a long one.
    """
    reach, prior = 0.4 * query.radius, 0.005 * (query.radius / pairs.agreement) ** 2

    def moved(places: Tensor, trust: Tensor) -> Tensor:
        weights = trust / (1 + ((places[:, None] - pairs.here).abs() / reach) ** 2) ** 3  # (P, K)
        weights = weights / weights.sum(1, keepdim=True)
        here, there = weights.to(torch.cfloat) @ pairs.here, weights.to(torch.cfloat) @ pairs.there
        before, after = pairs.here - here[:, None], pairs.there - there[:, None]
        turn = (weights * before.conj() * after).sum(1) + prior * pairs.turn
        turn = turn / ((weights * before.abs() ** 2).sum(1) + prior)
        turn = turn.sgn() * turn.abs().lerp(pairs.turn.abs(), pairs.worth)
        return turn * (places - here) + there

    guess = pairs.turn * pairs.here + pairs.shift
    for tolerance in (0.8, 0.5, 0.35):
        misses = (guess - pairs.there).abs() / (tolerance * reach * pairs.turn.abs())
        trust = pairs.trust / (1 + misses**2) ** 2
        guess = moved(pairs.here, trust)
    # Only the departure from the common move is enlarged, as that is flat at the picture's edge.
    places, pixels = lattice(frame(query.mask), COARSE, COARSE), pixels_of(query.mask)
    bend = moved(places.flatten(), trust).view_as(places) - pairs.turn * places
    bend = torch.complex(*resized(torch.stack([bend.real, bend.imag])[None], pixels.shape)[0])
    points = pairs.turn * pixels + bend
    return points.conj().resolve_conj() if pairs.mirrored else points


def likeness(query: Subject, donor: Subject, points: Tensor) -> Tensor:
    """For each of the query's patches (K,), its cosine to the one that a warp puts on it."""
    there = points[query.points.imag.long(), query.points.real.long()]
    distances, nearest = (there[:, None] - donor.points).abs().min(1)
    return (query.features * donor.features[nearest]).sum(1) * (distances < 0.25 * donor.radius)


def placement(query: Subject, donor: Subject, centre: Tensor, radius: float) -> Tensor:
    """As `warp`, but unbent: the distractor's object at this place and size, inside the picture."""
    scale = max(donor.radius / radius, 0.5)
    start, end = torch.tensor(frame(query.mask)).view(2, 2)
    inside = torch.view_as_real(centre).maximum(start + radius).minimum(end - radius)
    return scale * (pixels_of(query.mask) - torch.view_as_complex(inside)) + donor.centre
