"""What a method is, ours or a reader's: `(clf, photo, distractors, target) -> picture`.

Its further parameters are its settings, which are checked against their annotations. Those named
in `SUPPLIED` are filled in by the library.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, get_args, get_type_hints

from PIL import Image
from pydantic import ConfigDict, Field, ValidationError, create_model
from torch import Tensor

from cfxlib.errors import CfxError, unknown

SUPPLIED = ("views", "seed", "diffusion")

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Temperature = Annotated[float, Field(ge=1e-4, le=1e6)]  # lower ones overflow a softmax


@dataclass(frozen=True, eq=False, kw_only=True)
class Change:
    """A method's picture, with whatever else it has to tell. A bare picture will do as well."""

    image: Tensor  #: (3, H, W) in [0, 1]: the changed photo, as the model sees it.
    photo: Image.Image | None = None  #: The same at the photo's own size, if the method made it.
    cells: Tensor | None = None  #: (C, h, w), if the method changed these and not the pixels.
    reason: str | None = None  #: Why the method gave up.
    notes: list[str] = field(default_factory=list)  #: What the user should know.
    settings: dict[str, Any] = field(default_factory=dict)  #: Those that it chose for itself.
    others: list[Any] = field(default_factory=list)  #: Further answers, each a `Change`.

    def record(self) -> dict[str, Any]:
        """What `result.json` and a run's records hold besides the outcome."""
        return {}


def declared_settings(function: Callable[..., Any]) -> dict[str, tuple[Any, Any]]:
    """Each setting's type and default. Those of a `**changes: Unpack[...]` have no default."""
    declared: dict[str, tuple[Any, Any]] = {}
    for one in list(inspect.signature(function, eval_str=True).parameters.values())[4:]:
        if one.kind is one.VAR_KEYWORD:
            for keys in get_args(one.annotation):
                hints = get_type_hints(keys, include_extras=True)
                declared |= {n: (kind, one.empty) for n, kind in hints.items() if n not in declared}
        elif one.name not in SUPPLIED and one.kind is not one.VAR_POSITIONAL:
            kind = Any if one.annotation is one.empty else one.annotation
            declared[one.name] = kind, ... if one.default is one.empty else one.default
    return declared


def checked_settings(function: Callable[..., Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Every setting of `function`: its default, or its validated change."""
    declared: dict[str, Any] = declared_settings(function)
    for name in changes.keys() - declared:
        raise unknown("setting", name, declared)
    fields = {
        n: f for n, f in declared.items() if n in changes or f[1] is not inspect.Parameter.empty
    }
    config = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    try:
        return dict(create_model("Settings", __config__=config, **fields)(**changes))
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise CfxError(f"{name} = {changes.get(name)!r}: {first['msg'].lower()}.") from None
