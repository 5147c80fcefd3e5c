"""What the settings of both families share: they are checked, and can be changed by name."""

import ast
import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from cfxlib.errors import CfxError, unknown


@dataclass(frozen=True)
class Settings:
    SHARES: ClassVar[tuple[str, ...]] = ()  # numbers that end at 1
    POSITIVE: ClassVar[tuple[str, ...]] = ()  # numbers that cannot be 0

    def __post_init__(self) -> None:
        for field in fields(self):
            name, kind, value = field.name, field.type, getattr(self, field.name)
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise unknown(name, value, get_args(kind))
            if kind in (bool, str) and type(value) is not kind:
                raise CfxError(
                    f"{name} must be {'true or false' if kind is bool else 'text'}, not {value!r}."
                )
            if kind in (int, float):
                top = 1 if name in self.SHARES else math.inf
                is_number = hasattr(value, "__index__") or (
                    kind is float and isinstance(value, float)
                )
                is_number &= not isinstance(value, bool)
                if not (is_number and math.isfinite(value) and 0 <= value <= top) or (
                    value == 0 and name in self.POSITIVE
                ):
                    wanted = "a whole number" if kind is int else "a number"
                    low = "above 0" if name in self.POSITIVE else "from 0"
                    raise CfxError(
                        f"{name} must be {wanted} {low}{' to 1' * (top == 1)}, not {value!r}."
                    )
                object.__setattr__(self, name, kind(value))  # type: ignore[operator]

    def changed(self, **changes: Any) -> Self:
        names = [field.name for field in fields(self)]
        for name in changes.keys() - names:
            raise unknown("setting", name, names)
        return replace(self, **changes)


def literal(text: str) -> Any:
    """A number, list or truth value as Python reads it; anything else stays text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError):
        return text
