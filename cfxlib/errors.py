"""The one exception that a user's input can cause."""

import difflib
from collections.abc import Iterable


class CfxError(ValueError):
    """A problem that the user can mend. `cfx` prints its message with no traceback."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> CfxError:
    """The error for a name that is not among `choices`, with the likeliest ones."""
    spelled = {choice.casefold(): choice for choice in choices}
    typed = str(name).casefold()
    close = [key for key in spelled if typed in key] + difflib.get_close_matches(typed, spelled)
    if close:
        hint = "Did you mean: " + "; ".join(spelled[key] for key in list(dict.fromkeys(close))[:5])
        return CfxError(f"Unknown {kind} {name!r}. {hint}?")
    listed = list(spelled.values())
    more = "; ..." if len(listed) > 20 else ""
    return CfxError(f"Unknown {kind} {name!r}. Choose from: {'; '.join(listed[:20])}{more}")


def briefly(error: BaseException) -> str:
    """Another library's error, as the end of one line."""
    return " ".join(str(error).split())[:240] or type(error).__name__
