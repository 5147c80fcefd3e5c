"""Soft masks, and reading pictures at points.

A point is the complex number x + iy, in pixels. Turning, scaling and shifting it is then
`a * point + b`, and mirroring it is `point.conj()`.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, pad

from cfxlib.data.geometry import Box, blurred, resized


def lattice(box: Box, height: int, width: int) -> Tensor:
    """The centres (height, width) of the cells that divide a box."""
    left, top, right, bottom = box
    x = left + (torch.arange(width) + 0.5) * (right - left) / width
    y = top + (torch.arange(height) + 0.5) * (bottom - top) / height
    return x + 1j * y[:, None]


def frame(image: Tensor) -> Box:
    return 0, 0, image.shape[-1], image.shape[-2]


def pixels_of(image: Tensor) -> Tensor:
    """The centres (H, W) of an image's pixels."""
    return lattice(frame(image), *image.shape[-2:])


def bounds(mask: Tensor, margin: int = 0) -> tuple[int, int, int, int]:
    """The box around the true pixels of a mask, which must have some."""
    corners = mask.nonzero().flip(1)
    left, top = (corners.amin(0) - margin).clamp(min=0).tolist()
    right, bottom = (corners.amax(0) + 1 + margin).tolist()
    return left, top, min(right, mask.shape[1]), min(bottom, mask.shape[0])


def ramp(values: Tensor, low: float, high: float) -> Tensor:
    """A smooth step from exactly 0 at `low` to exactly 1 at `high`."""
    share = ((values - low) / (high - low)).clamp(0, 1)
    return share * share * (3 - 2 * share)


def inset(points: Tensor, box: Box, feather: float) -> Tensor:
    """0 at the points outside a box, rising to 1 at `feather` inside it."""
    left, top, right, bottom = box
    across = (points.real - left).minimum(right - points.real)
    down = (points.imag - top).minimum(bottom - points.imag)
    return ramp(across, 0, feather) * ramp(down, 0, feather)


def apart(first: Tensor, second: Tensor) -> Tensor:
    """How far (H, W) the colours of two pictures lie apart. `norm` takes 90 times as long."""
    return (first - second).square().sum(0).sqrt()


def edgeless(image: Tensor, mask: Tensor, sigma: float) -> Tensor:
    """1 where a mask's outline parts like colours, as it does across a furry neck; else 0."""
    sides = blurred(torch.stack([torch.cat([image * m, m[None]]) for m in (mask, 1 - mask)]), sigma)
    inside, outside = sides[:, :3] / (sides[:, 3:] + 1e-4)
    return 1 - ramp(apart(inside, outside), 0.15, 0.4)


def unlikeness(first: Tensor, second: Tensor, unit: float, discount: float) -> Tensor:
    """How much (H, W) two pictures differ, at most 1, less a share where an edge only shifted."""
    first, second = blurred(torch.stack([first, second]), 3.5 * unit)
    step, (height, width) = max(1, round(2 * unit)), first.shape[1:]
    padded, starts = pad(second, [2 * step] * 4, "replicate"), range(0, 5 * step, step)
    gaps = [
        apart(first, padded[:, y : y + height, x : x + width]) for y, x in product(starts, starts)
    ]
    differs, least = gaps[len(gaps) // 2], torch.stack(gaps).amin(0)
    shifted = 1 - ramp(blurred(least > 0.27 * least.max(), 4 * unit), 0.01, 0.1)
    differs = differs * (1 - discount * shifted)
    return differs / differs.max().clamp(min=1e-6)


def matted(image: Tensor, mask: Tensor, levels: int = 12) -> Tensor:
    """A mask without what has the colours around it, such as the ground between an ant's legs."""
    red, green, blue = (image * (levels - 1e-3)).long()
    bins, unit = (red * levels + green) * levels + blue, max(mask.shape) / 224

    def commonness(weights: Tensor) -> Tensor:
        """Of each pixel's colour, among the pixels with these weights."""
        counts = bins.flatten().bincount(weights.flatten(), levels**3).view(levels, levels, levels)
        counts = blurred(blurred(counts, 0.5).transpose(0, 2), 0.3).transpose(0, 2)
        return counts.flatten()[bins] / (counts.sum() + 1e-6)

    around, kept = commonness(((blurred(mask, 10 * unit) > 0.03) & (mask < 0.1)).float()), mask
    for _ in range(4):  # what is dropped no longer speaks for its own colour
        inside = commonness(kept)
        kept = mask * ramp(blurred(inside / (inside + around + 1e-9), unit), 0.4, 0.65)
    return kept


def defringed(image: Tensor, mask: Tensor) -> Tensor:
    """A mask without those pixels of its rim that have the colour of what is just outside."""
    unit = max(mask.shape) / 224
    depth = blurred(mask, 1.5 * unit)
    near = (blurred(_weighted(image, side), 3 * unit) for side in (depth > 0.9, depth < 0.1))
    (inside, thickness), (outside, _) = ((sums[:3] / (sums[3] + 1e-6), sums[3]) for sums in near)
    # Each colour is placed on the line from outside to inside. One far off it, a beak's, stays.
    span, offset = apart(inside, outside) + 1e-6, image - outside
    along = (offset * (inside - outside)).sum(0) / span
    aside = (offset.square().sum(0) - along**2).clamp(min=0).sqrt()
    own = ramp((along.clamp(min=0) + aside) / span, 0.2, 0.7)
    # A thin part is all rim, and is left alone.
    can_tell = ramp(span, 0.2, 0.45) * ramp(thickness, 0.08, 0.2) * (1 - ramp(depth, 0.9, 0.99))
    return mask * (1 - can_tell * (1 - own))


def _weighted(image: Tensor, known: Tensor) -> Tensor:
    """(4, H, W): the known colours and their weight. Once blurred, their ratio is a local mean."""
    return torch.cat([image * known, known[None]])


def tidy(mask: Tensor, share: float) -> Tensor:
    """A boolean mask without the specks that are less than this share of its largest blob."""
    from scipy.ndimage import label

    blobs = torch.from_numpy(label(mask)[0]).long()
    sizes = blobs[mask].bincount(minlength=1)
    return mask & (sizes >= share * sizes.max())[blobs]


def islands(mask: Tensor) -> list[Tensor]:
    """The separate blobs of a boolean mask, the smallest first."""
    from scipy.ndimage import label

    blobs, count = label(mask)
    return sorted((torch.from_numpy(blobs == 1 + n) for n in range(count)), key=torch.count_nonzero)


def solid(mask: Tensor, radius: float) -> Tensor:
    """A soft mask with no specks, and no gaps through which an old eye or nose would show."""
    from scipy.ndimage import binary_fill_holes

    mask = tidy(mask, 0.2)
    grown = torch.from_numpy(binary_fill_holes(blurred(mask, 0.2 * radius) > 0.2))
    closed = mask | (blurred(grown, 0.2 * radius) > 0.8)
    return ramp(blurred(closed, radius**2 / (6 * max(mask.shape))), 0.05, 0.85)


def sampled(image: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """An image (C, H, W) read at points (h, w). Beyond its edge, the edge goes on."""
    grid = torch.stack([points.real / image.shape[2], points.imag / image.shape[1]], 2) * 2 - 1
    return grid_sample(image[None], grid[None], mode, "border", align_corners=False)[0]


def stride(points: Tensor) -> float:
    """How far apart neighbouring points usually are."""
    return float(points[::8].diff().abs().median())


def mirrored_in(hole: Tensor) -> Tensor:
    """For each pixel (H, W) of a hole, its mirror image in the hole's edge; elsewhere, itself."""
    from scipy.ndimage import distance_transform_edt

    rows, columns = torch.from_numpy(distance_transform_edt(hole, None, False, True)) + 0.5
    edge = columns + 1j * rows
    points = 2 * edge - pixels_of(hole)
    return points.where(sampled(hole[None].float(), points)[0] < 0.5, edge)


def _hole(mask: Tensor) -> Tensor:
    """The pixels that a soft mask may have touched, whose colours are not its surroundings'."""
    return blurred(mask, 1.5 * max(mask.shape) / 224) >= 0.05


def without(image: Tensor, mask: Tensor) -> Tensor:
    """The image with a mask's hole filled: the colours around it, and their grain mirrored in."""
    unit, known = max(mask.shape) / 224, ~_hole(mask)
    if not known.any():
        return image
    step = max(1, max(mask.shape) // 256)  # smooth colours need few pixels
    weighted = avg_pool2d(_weighted(image, known), step, ceil_mode=True)
    smooth = weighted[:3].sum((1, 2), keepdim=True) / weighted[3].sum()
    for sigma in (40, 12, 3):  # each scale fills in as far as it can reach
        total = blurred(weighted, sigma * unit / step)
        smooth = (total[:3] + 0.02 * smooth) / (total[3] + 0.02)
    [smooth] = resized(smooth[None], mask.shape)
    return (smooth + sampled(image - smooth, mirrored_in(~known))).clamp(0, 1)


def regrown(image: Tensor, mask: Tensor) -> Tensor:
    """As `without`, for a wide hole: where there was nothing to mirror, the filling is mirrored."""
    for _ in range(4):
        image, points = without(image, mask), mirrored_in(_hole(mask))
        is_streak = (points == points.roll(1, 0)) | (points == points.roll(1, 1))
        if not (mask := mask * (is_streak | (inset(points, frame(mask), 1e-3) == 0))).any():
            break
    return image
