"""What a graft gives: the picture, and the parts that made it."""

from dataclasses import dataclass, field, fields
from typing import Any

from PIL import Image
from torch import Tensor

from cfxlib.graft.framing import Original, Window
from cfxlib.method import Change

VISIBLE = 2.5 / 255  # a pixel has changed when one of its channels has moved by more


@dataclass(frozen=True, eq=False)
class Part:
    """One piece of a graft."""

    distractor: int | None  #: Which one it came from. A removal comes from none.
    kind: str  #: "part", "object", "background", "region" or "removal".
    box: tuple[int, int, int, int]  #: Left, top, right and bottom, in the photo's own pixels.
    area: float  #: The share of the model's view that it was the first to change.
    source_probability: float  #: With this part and those before it.
    target_probability: float
    donor: Tensor = field(repr=False)  #: (3, H, W): the distractor.
    extent: Tensor = field(repr=False)  # where it is in the box of the graft's `original`
    pasted: Tensor = field(repr=False)  # where in that the distractor shows; the rest was erased
    sources: Tensor = field(repr=False)  # the x + iy in the distractor of each pixel there
    view: Window = field(repr=False)  # what the model sees of that box

    @property
    def mask(self) -> Tensor:
        """(H, W): where it is in the model's view."""
        return self.extent[self.view]

    @property
    def points(self) -> Tensor:
        """(H, W): the x + iy in the distractor that each pixel of that view came from."""
        return self.sources[self.view]


@dataclass(frozen=True, eq=False, kw_only=True)
class Graft(Change):
    """A graft, with its parts in the order in which they were added."""

    photo: Image.Image
    parts: list[Part]
    area: float  #: The share of the model's view that visibly changed.
    original: Original  #: The photo before, and the box of it in which the graft was sought.
    source: int
    target: int
    before: tuple[float, float]  #: The probabilities of the source and the target in the photo.

    def record(self) -> dict[str, Any]:
        names = [one.name for one in fields(Part) if one.repr]
        return {"parts": [{name: getattr(part, name) for name in names} for part in self.parts]}
