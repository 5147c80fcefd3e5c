"""Text: values as people type them, and counts and names as they read them."""

import ast
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any


def literal(text: str) -> Any:
    """A number, list or truth value as Python reads it; anything else stays text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError):
        return text


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{('es' if thing.endswith('s') else 's') * (number != 1)}"


def percent(chance: float) -> str:
    """A probability with enough digits to tell it from 0 and from 1, as far as four can."""
    digits = next((n for n in range(4) if min(chance, 1 - chance) >= 10 ** (-2 - n)), 4)
    return f"{chance:.{digits}%}"


def listed(names: Sequence[str], most: int = 6) -> str:
    return "; ".join(names[:most]) + "; ..." * (len(names) > most)


def plain_name(name: str) -> str:
    """A name without its letter case and separators."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def short(name: str) -> str:
    """A class's name, without the synonyms that ImageNet's come with."""
    return name.split(",")[0] if "," in name and name in _imagenet_names() else name


@cache
def _imagenet_names() -> set[str]:
    from timm.data import ImageNetInfo

    return set(ImageNetInfo().label_descriptions())
