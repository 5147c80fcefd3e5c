"""Tensors on disk, keyed by everything that they were computed from."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import platformdirs
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

T = TypeVar("T")


def cache_dir(*parts: str) -> Path:
    """A folder under `$CFX_CACHE`, or under the user's cache folder when that is not set."""
    root = os.environ.get("CFX_CACHE") or platformdirs.user_cache_dir("cfxlib")
    return Path(root).expanduser().joinpath(*parts)


def digest(*parts: object) -> str:
    """A hash of tensors and networks by their content, and of anything else by its `repr`."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.nn.Module):
            state.update(digest(*part.state_dict().values()).encode())
        elif isinstance(part, Tensor):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            state.update(part if isinstance(part, bytes) else repr(part).encode())
        state.update(b"\0")
    return state.hexdigest()[:32]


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


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with atomic(path) as draft:
        whole = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        draft.write_bytes(safetensors.torch.save(whole))


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Iterate, with a progress bar on a terminal once the work has taken a second."""
    return iter(tqdm(items, desc=label, delay=1, leave=False, disable=None))


def batched(items: Iterable[T], size: int = 8) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def cached_rows(
    kind: str,
    model_key: str,
    items: Iterable[T],
    key: Callable[[T], Sequence[object]],
    compute: Callable[[list[T]], Tensor],
    batch_size: int = 8,
) -> Iterator[Tensor]:
    """Yield `compute`'s row for each item, on the CPU, computing only what is not on disk."""
    for batch in batched(items, batch_size):
        paths = [cache_dir(kind, f"{digest(model_key, *key(item))}.safetensors") for item in batch]
        rows = {path: row for path in paths if (row := _read(path)) is not None}
        missing = {path: item for path, item in zip(paths, batch, strict=True) if path not in rows}
        if missing:
            with torch.no_grad():
                computed = compute(list(missing.values())).cpu().contiguous()
            for path, row in zip(missing, computed, strict=True):
                rows[path] = row
                save_tensors({digest(row): row}, path)
        yield from (rows[path] for path in paths)


def cached_images(
    kind: str,
    model_key: str,
    images: Iterable[Tensor],
    compute: Callable[[Tensor], Tensor],
    batch_size: int = 8,
) -> Tensor:
    """`cached_rows` for images, which are their own keys; all the rows at once."""
    rows = cached_rows(
        kind, model_key, images, lambda x: [x], lambda xs: compute(torch.stack(xs)), batch_size
    )
    return torch.stack(list(rows))


def _read(path: Path) -> Tensor | None:
    # An entry is stored under its own digest, so a damaged one reads as missing.
    with suppress(OSError, safetensors.SafetensorError, ValueError):
        [(checksum, row)] = safetensors.torch.load(path.read_bytes()).items()
        if checksum == digest(row):
            return row
    return None
