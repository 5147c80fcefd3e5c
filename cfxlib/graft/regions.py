"""Pictures with no object to follow: lining two up, and which pieces of one to try."""

from dataclasses import replace
from itertools import pairwise, product

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from cfxlib.data.geometry import blurred
from cfxlib.graft.blend import Canvas, Piece, Sheet
from cfxlib.graft.kinds import same_scene
from cfxlib.graft.maps import frame, inset, pixels_of, ramp, sampled
from cfxlib.graft.search import Search
from cfxlib.graft.subjects import Finder

MARKS = 4  # how many of a distractor's are tried
RELIT = 1.5  # a greater factor between two pictures is evidence, and not their exposure


def slide(query: Tensor, donor: Tensor) -> Tensor:
    """For each pixel (H, W) of the query, the donor's under the shift that lines them up best."""
    step = max(1, min(query.shape[1:]) // 100)
    pair = avg_pool2d(torch.stack([query, donor]), step)
    pair = pair - pair.mean((2, 3), keepdim=True)
    padded = [2 * side for side in pair.shape[2:]]  # or a shift would wrap round
    first, second = torch.fft.rfft2(pair, padded)
    products = torch.fft.irfft2((first.conj() * second).sum(0), padded)  # one for each shift
    y, x = ((step * side * torch.fft.fftfreq(side)).round() for side in padded)
    shifts = x + 1j * y[:, None]
    correlations = products / (pair.flatten(1).norm(dim=1).prod() + 1e-6)
    # A shift must earn its length, so pictures with nothing to line up stay as they lie.
    merits = correlations - 0.5 * shifts.abs() / max(query.shape)
    return pixels_of(query) + shifts.flatten()[merits.argmax()]


def exposure(query: Tensor, donor: Tensor) -> Tensor:
    """The factors (3, 1, 1) that give a lined-up donor the query's light, which no mark sways."""
    pair = blurred(torch.stack([query, donor]), max(query.shape) / 75).flatten(2)
    ratios = (pair[0] / pair[1]).where(pair.amin(0) > 0.08, torch.nan)
    gain = ratios.nanmedian(1).values.nan_to_num(1)[:, None, None]
    return gain if gain.maximum(1 / gain).max() < RELIT else torch.ones_like(gain)


def lined_up(canvas: Canvas, finder: Finder, donor: int) -> Sheet:
    """A distractor in the query's place and light. It fades out where it ends."""
    query, image = finder.images[0], finder.images[donor]
    points = slide(query, image)
    # Between unlike textures, colour is evidence and not light.
    gain = exposure(query, sampled(image, points)) if same_scene(finder)[donor - 1] else 1
    seen = ramp(blurred(inset(points, frame(image), 0.5), 4 * canvas.unit), 0.5, 0.95)
    sheet = canvas.plain_sheet(donor, "region", (gain * image).clamp(max=1), points, seen)
    return replace(sheet, gain=gain)


def marks_in(contrast: Tensor, usual: Tensor) -> list[Tensor]:
    """Soft masks of the blobs in a map (H, W), the strongest first, each with its faint rim."""
    from scipy.ndimage import distance_transform_edt, label

    unit = max(contrast.shape) / 224
    contrast = blurred(contrast, 1.5 * unit)
    levels = (usual.lerp(contrast.max(), share) for share in (0.3, 0.08))
    cores, faint = (blurred(contrast > level, 2 * unit) > 0.1 for level in levels)
    # What is faint goes to the nearest core, or it would join them all into one.
    distances, nearest = distance_transform_edt(~cores, return_indices=True)
    blobs = torch.from_numpy(label(cores)[0][*nearest] * (distances < 1.5 + 2 * unit)) * faint
    strengths = blobs.flatten().bincount(contrast.square().flatten())[1:]
    strongest = 1 + strengths.argsort(descending=True, stable=True)[:MARKS]
    return [1.5 * blurred(blobs == blob, max(2 * unit, 0.5)) for blob in strongest]


def try_marks(search: Search, sheet: Sheet) -> None:
    """The blobs in which the pictures differ most: a lesion, a crack, a stroke."""
    allowed, whole = search.canvas.allowed, replace(sheet, trim=0)  # a trimmed one leaves a stub
    if (room := sheet.paste * allowed > 0.5).any():
        marks = marks_in(sheet.contrast * allowed, sheet.contrast[room].median())
        pieces = [Piece(whole, mark) for mark in marks]
        search.measure(tuple(pieces[:1]))  # however dear: a cheaper flip may not survive JPEG
        search.grow(pieces)


def try_tiles(search: Search, sheet: Sheet) -> None:
    """Nine tiles, and the spot that matters. Unshifted, all nine are a distractor, which flips."""
    start, (left, top, right, bottom) = search.best(), search.canvas.room
    across, down = (
        pairwise(torch.linspace(*ends, 4).tolist()) for ends in ((left, right), (top, bottom))
    )
    tiles = [sheet.tile(x[0], y[0], x[1], y[1]) for x, y in product(across, down)]
    tiles += search.spot(sheet) if search.sways(sheet) else []
    search.grow(tiles)
    if search.margins[start] < search.least:
        search.grow(tiles, start)
