"""Counts as a reader sees them, and names as they are compared."""

import re
import unicodedata


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def plain_name(name: str) -> str:
    """A name without its letter case and separators."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
