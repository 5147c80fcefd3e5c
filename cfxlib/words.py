"""Text: lines as people save them, counts as they read them, and names as they are compared."""

import re
import unicodedata
from pathlib import Path

from cfxlib.errors import CfxError


def read_lines(path: Path) -> list[str]:
    """A text file's lines, stripped. Blank ones stay, so that they can be numbered."""
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise CfxError(f"Cannot read {path} as UTF-8 text: {error}") from error


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def plain_name(name: str) -> str:
    """A name without its letter case and separators."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
