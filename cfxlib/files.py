"""Writing files that are whole or absent, and reading stored ones back."""

import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from cfxlib.errors import CfxError, briefly

T = TypeVar("T")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which becomes `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def refuse_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    if folder.is_file():
        raise CfxError(f"{folder} is a file, not a folder.")
    for name in names:
        if (folder / name).exists():
            raise CfxError(f"{folder / name} exists already: choose a new folder.")


def read_lines(path: Path) -> list[str]:
    """A text file's lines, stripped. Blank ones stay, so that they can be numbered."""
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        raise CfxError(f"Cannot read {path} as UTF-8 text: {error}") from error


def read_json(path: Path, kind: type[T], newest: int | None = None) -> T:
    """A JSON file, validated as `kind`. Its `format`, if it has one, must not be past `newest`."""
    from pydantic import TypeAdapter

    text = "\n".join(read_lines(path))
    try:
        content = json.loads(text)
        if newest is None or content["format"] <= newest:
            return TypeAdapter(kind).validate_python(content)
    except (ValueError, KeyError, TypeError) as error:
        raise CfxError(f"{path} is damaged: {briefly(error)}") from error
    raise CfxError(f"{path} was written by a newer cfxlib: upgrade.")


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def jsonable(value: Any, decimals: int | None = None) -> Any:
    """`value` as JSON can hold it. What it cannot, such as a mask, is named by its type."""
    if isinstance(value, dict):
        return {key: jsonable(item, decimals) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item, decimals) for item in value]
    if getattr(value, "ndim", None) == 0:  # one of NumPy's or PyTorch's numbers
        value = value.item()
    if isinstance(value, float):
        return value if decimals is None else round(value, decimals)
    is_plain = isinstance(value, str | int | None)
    return value if is_plain else str(value) if isinstance(value, Path) else type(value).__name__
