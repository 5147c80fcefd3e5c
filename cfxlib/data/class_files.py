"""Class names as people keep them: a list, a mapping, or a file of either."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cfxlib.errors import CfxError
from cfxlib.files import read_json, read_lines

Classes = Iterable[str] | Mapping[Any, Any] | str | Path

NUMBERED = (
    re.compile(r"""["']?(?P<number>\d+)(\.0+)?["']?(\s*[,;:=]\s*|[.)]?\s+)(?P<name>.*[^,]),?"""),
    re.compile(r"(?P<name>.+?)(\s*[,;:=]\s*|\s+)(?P<number>\d+)(\.0+)?,?"),
)
BLANK = re.compile(r"[,;\s]*|#\s.*")  # a spreadsheet's empty row, or a comment


def class_list(classes: Classes) -> tuple[str, ...]:
    """The names in the order of the model's outputs."""
    if isinstance(classes, str | Path):
        path = Path(classes).expanduser()
        if path.suffix.lower() == ".json":
            return class_list(read_json(path, list[str] | dict[str, str | int]))  # type: ignore[arg-type]
        lines = [line for line in read_lines(path) if not BLANK.fullmatch(line)]
        if not lines:
            raise CfxError(f"{path} names no classes.")
        return _from_lines(lines, path)
    if not isinstance(classes, Mapping):
        return tuple(map(str, classes))
    is_by_name = not any(isinstance(value, str) for value in classes.values())  # class_to_idx
    pairs = [(v, k) if is_by_name else (k, v) for k, v in classes.items()]
    return _in_order([(str(number), str(name)) for number, name in pairs], "The classes")


def _from_lines(lines: list[str], path: Path) -> tuple[str, ...]:
    for pattern in NUMBERED:
        matches = {line: pattern.fullmatch(line) for line in lines}
        pairs = [(m["number"], m["name"].strip("\"'")) for line in lines if (m := matches[line])]
        if not _is_index(pairs, len(lines)):
            continue
        unnumbered = [line for line in lines if not matches[line]]
        are_headings = unnumbered == lines[:1] and re.fullmatch(r"\D*[,;\t]\D*", lines[0])
        if unnumbered and not are_headings:
            raise CfxError(f"{path} numbers most of its classes, but not {unnumbered[0]!r}.")
        return _in_order(pairs, str(path))
    return tuple(line.strip('"') for line in lines)


def _is_index(pairs: list[tuple[str, str]], lines: int) -> bool:
    """Where the numbers tell the names apart, as in "1 euro" and "2 euro", they are no index."""
    numbers, names = [int(number) for number, _ in pairs], {name for _, name in pairs}
    if 2 * len(pairs) <= lines or 2 * len(names) <= len(pairs):
        return False
    return min(numbers) <= 1 and (max(numbers) <= lines or numbers != sorted(numbers))


def _in_order(pairs: list[tuple[str, str]], source: str) -> tuple[str, ...]:
    names = {int(number): name for number, name in pairs if number.isdecimal()}
    first = min(names, default=0)
    if first > 1 or sorted(names) != list(range(first, first + len(pairs))):
        raise CfxError(f"{source} must be numbered from 0 or 1, with no gap and no repeat.")
    return tuple(names[number] for number in sorted(names))
