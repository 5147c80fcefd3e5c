"""Laying pieces of warped distractors on a picture, at the model's size or the photo's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image
from torch import Tensor

from cfxlib.data.geometry import blurred
from cfxlib.data.photos import open_photo
from cfxlib.graft.framing import Original, Window
from cfxlib.graft.maps import (
    bounds,
    edgeless,
    frame,
    inset,
    lattice,
    pixels_of,
    ramp,
    sampled,
    solid,
    stride,
    without,
)
from cfxlib.graft.subjects import Subject

LONGEST = 1280  # pixels along a graft, beyond which it is enlarged and not sampled


@dataclass(frozen=True, eq=False)
class Sheet:
    """A distractor laid over the query. Every map is (H, W)."""

    donor: int  # which of the images; the query is 0
    kind: str  # "part", "object", "background", "region" or "removal"
    points: Tensor  # where in the distractor each pixel comes from
    colours: Tensor  # (3, H, W): what is there
    paste: Tensor  # how much of it shows
    erase: Tensor  # how much of the query's object gives way to the filled background first
    contrast: Tensor  # how much the query would change
    misfit: Tensor | float  # how badly it fits: a pixel costs 1 + misfit
    firmness: Tensor | float = 1.0  # how much sooner a piece turns opaque here than elsewhere
    trim: float = 0.0  # how far it may be trimmed; a loose fit would show its new edges
    stray: Tensor | float = 0.0  # how sure it is that the two classes look alike there
    face: Tensor | float = 0.0  # its sum is what it costs to cover just half of the query's face
    gain: Tensor | float = 1.0  # (3, 1, 1): what the distractor's colours were multiplied by

    @cached_property
    def whole(self) -> "Piece":
        return Piece(self, torch.ones_like(self.paste))

    def halving(self, opacity: Tensor) -> float:
        """What it costs to leave an old eye beside a new one: nothing for all or none of a face."""
        new, old = (float((share * self.face).sum()) for share in (opacity, 1 - opacity))
        return 4 * new * old / (new + old + 1e-9)

    def tile(self, left: float, top: float, right: float, bottom: float) -> "Piece":
        """A soft rectangle. Tiles side by side sum to 1."""
        edge = 0.1 * (right - left + bottom - top)
        box = left - edge, top - edge, right + edge, bottom + edge
        return Piece(self, inset(pixels_of(self.paste), box, 2 * edge))


@dataclass(frozen=True, eq=False)
class Piece:
    """A soft patch of a sheet."""

    sheet: Sheet
    weight: Tensor  # (H, W)


Pieces = tuple[Piece, ...]


@dataclass(frozen=True, eq=False)
class Canvas:
    """The query, ready to take pieces."""

    image: Tensor  # (3, H, W)
    subject: Subject
    allowed: Tensor  # (H, W): how far each pixel may change
    view: Window = (slice(None), slice(None))  # what the model sees; an object may go on past it
    fill: Callable[[Tensor, Tensor], Tensor] = without  # how its object is taken out

    @property
    def unit(self) -> float:
        """A pixel of a 224-pixel picture, in this one's."""
        return max(self.allowed[self.view].shape) / 224

    @cached_property
    def in_view(self) -> Tensor:
        return self.placed(torch.ones_like(self.allowed[self.view]))

    @property
    def room(self) -> tuple[int, int, int, int]:
        """The box around what may change and is seen."""
        return bounds(self.allowed * self.in_view > 0)

    def placed(self, values: Tensor) -> Tensor:
        """A map of the model's view, on the canvas."""
        whole = values.new_zeros(self.allowed.shape)
        whole[self.view] = values
        return whole

    @cached_property
    def backdrop(self) -> Tensor:
        return self.fill(self.image, self.subject.mask)

    @cached_property
    def goes_on(self) -> Tensor:
        """Where (H, W) the query's object shows no edge: inside it, and where it is ill defined."""
        mask = self.subject.mask
        deep = ramp(blurred(mask, 3 * self.unit), 0.8, 1)
        return edgeless(self.image, mask, 6 * self.unit).maximum(deep)

    def object_sheet(self, donor: int, kind: str, other: Subject, points: Tensor) -> Sheet:
        """A distractor's object in place of the query's, of which no rim or beak is left over."""
        mask, cover = self.subject.mask, sampled(other.matte[None], points)[0]
        # Where the distractor's frame cuts its object off, a part fades into the query's object.
        seen = inset(points, frame(other.mask), 0.15 * other.radius)
        paste = ramp(blurred(cover, 0.6 * self.unit), 0.3, 0.9)
        erase = ramp(blurred(mask, 1.5 * self.unit), 0.03, 0.2) * (seen if kind == "part" else 1)
        erase = erase * ramp(blurred(1 - paste * seen, self.unit), 0.01, 0.1)
        if kind == "part":  # a wide hole cannot be filled well, so there the query's object stays
            wide = ramp(blurred(mask * (1 - cover), 10 * self.unit), 0.6, 0.85)
            stays = ramp(blurred(wide, 14 * self.unit), 0.02, 0.2)
            fading = ramp(blurred(cover, 5 * self.unit), 0.5, 0.98)
            erase, paste = erase * (1 - stays), paste * (1 - stays * mask * (1 - fading))
        # As soft as it will be once drawn at full size and shrunk for the model.
        softness = 0.5 * max(stride(points) ** 2 - 1, 0.1) ** 0.5
        colours = sampled(blurred(other.image, softness), points, "bicubic").clamp(0, 1)
        # Where neither object really ends, a sharp outline would look cut out.
        goes_on = self.goes_on * edgeless(colours, cover, 6 * self.unit)
        inward = ramp(blurred(cover, 0.12 * self.subject.radius), 0.5, 0.98)
        paste = paste * seen * (1 - goes_on * (1 - inward))
        change = self.image.lerp(self.backdrop, erase).lerp(colours, paste) - self.image
        misfit = 16 * (1 - seen) * seen * cover * (1 - mask)  # a stump, in the open
        misfit += 4 * (cover - mask).abs() if kind == "part" else 1.5 * mask * (1 - cover * seen)
        # One coat may fade into the other, but a half-faded outline would be a ghost.
        firmness = 3 - 2 * ramp(blurred(mask * cover, 2 * self.unit), 0.5, 0.95)
        contrast = change.abs().mean(0)
        return Sheet(donor, kind, points, colours, paste, erase, contrast, misfit, firmness)

    def plain_sheet(
        self, donor: int, kind: str, image: Tensor, points: Tensor, paste: Tensor
    ) -> Sheet:
        """A distractor unwarped, for what has no pose: a background, a scan, a texture.

        `points` and `paste` are maps of the model's view, towards whose edge the sheet fades.
        """
        inside = ramp(blurred(self.in_view, 1.5 * self.unit), 0.6, 1)
        points, paste = self.placed(points), self.placed(paste) * inside
        colours = sampled(image, points)
        contrast = paste * (colours - self.image).abs().mean(0)
        return Sheet(donor, kind, points, colours, paste, 0 * paste, contrast, misfit=1, trim=1)

    def layers(self, pieces: Pieces) -> list[tuple[Sheet, Tensor]]:
        """Each sheet with its opacity. Its pieces are summed first, so no seam parts them."""
        weights: dict[Sheet, Tensor] = {}
        for piece in pieces:
            weights[piece.sheet] = piece.weight + weights.get(piece.sheet, 0)
        return [
            (sheet, (sheet.firmness * ramp(each, 0.15, 0.85)).clamp(max=1) * self.allowed)
            for sheet, each in weights.items()
        ]

    def cover(self, pieces: Pieces) -> Tensor:
        """How much (H, W) of each pixel the pieces replace."""
        covers = [
            opacity * sheet.paste.maximum(sheet.erase) for sheet, opacity in self.layers(pieces)
        ]
        return sum(covers, 0 * self.allowed).clamp(max=1)

    def tightened(self, pieces: Pieces, share: float) -> Pieces:
        """The pieces as one solid patch a sheet, where it changes over `share` of its most."""
        spread = {piece: blurred(piece.weight, 4 * self.unit) + 1e-4 for piece in pieces}
        scale = {}
        for sheet, opacity in self.layers(pieces):
            change = blurred(opacity * sheet.contrast * (1.1 - sheet.stray), 1.5 * self.unit)
            total = sum(weight for piece, weight in spread.items() if piece.sheet is sheet)
            scale[sheet] = solid(change > share * change.max(), self.subject.radius) / total
        return tuple(Piece(piece.sheet, spread[piece] * scale[piece.sheet]) for piece in pieces)

    def blend(self, pieces: Pieces) -> Tensor:
        """The picture (3, H, W) with these pieces."""
        image = self.image
        for sheet, opacity in self.layers(pieces):
            if sheet.erase.any():
                image = image.lerp(self.backdrop, opacity * sheet.erase)
            image = image.lerp(sheet.colours, opacity * sheet.paste)
        return image

    def render(self, pieces: Pieces, original: Callable[[int], Original]) -> Image.Image:
        """As `blend`, from the whole photos, which may be larger and have more colour."""
        query, result = original(0), original(0).photo.copy()
        backdrop = self.fill(query.picture, self.subject.mask)
        for sheet, opacity in self.layers(pieces):
            erase, paste = opacity * sheet.erase, opacity * sheet.paste
            if not (used := blurred(erase + paste > 0, 1) > 0.01).any():
                continue
            left, top, right, bottom = query.enclose(used)
            size = right - left, bottom - top
            steps = (max(2, round(side * min(1, LONGEST / max(size)))) for side in size[::-1])
            maps = torch.stack([erase, paste, sheet.points.real, sheet.points.imag, *backdrop])
            erase, paste, x, y, *filling = sampled(maps, places := lattice(bounds(used), *steps))
            alpha = erase + paste - erase * paste
            if sheet.donor:
                colours = sheet.gain * original(sheet.donor).colours(torch.complex(x, y))
            else:
                colours = query.emptied(sheet.paste, places)
            patch = torch.stack(filling).lerp(colours, paste / alpha.clamp(min=1e-6))
            layer = (
                open_photo(patch.clamp(0, 1)),
                Image.fromarray((255 * alpha).round().byte().numpy()),
            )
            picture, mask = (each.resize(size, Image.Resampling.BILINEAR) for each in layer)
            result.paste(picture, (left, top), mask)
        return result
