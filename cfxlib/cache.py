"""Tensors on disk, keyed by everything that they were computed from."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import platformdirs
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from cfxlib.files import atomic
from cfxlib.hashing import agree, digest

T = TypeVar("T")

_seconds_filling = 0.0


def cache_dir(*parts: str) -> Path:
    """A folder under `$CFX_CACHE`, or under the user's cache folder when that is not set."""
    root = os.environ.get("CFX_CACHE") or platformdirs.user_cache_dir("cfxlib")
    return Path(root).expanduser().joinpath(*parts)


def warm_clock() -> float:
    """Seconds on a clock that stands still while the cache is filled."""
    return time.perf_counter() - _seconds_filling


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with atomic(path) as draft:
        whole = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        draft.write_bytes(safetensors.torch.save(whole))


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Iterate, with a progress bar on a terminal once the work has taken a second."""
    return iter(tqdm(items, desc=label, delay=1, leave=False, disable=None))


def own_share(count: int) -> range:
    """Which of that many jobs fall to this process: all of them, unless torchrun started it."""
    return range(int(os.environ.get("RANK", "0")), count, int(os.environ.get("WORLD_SIZE", "1")))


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
    global _seconds_filling
    for batch in batched(items, batch_size):
        paths = [cache_dir(kind, f"{digest(model_key, *key(item))}.safetensors") for item in batch]
        rows = {path: row for path in paths if (row := _read(path)) is not None}
        missing = {path: item for path, item in zip(paths, batch, strict=True) if path not in rows}
        if missing:
            started = warm_clock()
            with torch.no_grad():
                computed = compute(list(missing.values())).cpu().contiguous()
            for path, row in zip(missing, computed, strict=True):
                rows[path] = row
                save_tensors({digest(row): row}, path)
            _seconds_filling = time.perf_counter() - started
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


def agreed(kind: str, key: str, compute: Callable[[], Tensor]) -> Tensor:
    """A tensor that one process computes, and all others then read to the last digit."""
    with _lock(key):
        return next(cached_rows(kind, key, [None], lambda _: [], lambda _: compute()[None]))


def behaviour_key(make: str, answer: Tensor) -> str:
    """A key for a network of this `make` that gives this `answer` to a probe.

    An answer's last digits vary with the device and the threads, so it takes the key of an
    earlier one that agrees with it.
    """
    with _lock(make):
        for path in sorted(cache_dir("probes", make).glob("[!.]*")):
            if (earlier := _read(path)) is not None and agree(earlier, answer.cpu()):
                return path.stem
        key = digest(make, answer)
        save_tensors({digest(answer): answer}, cache_dir("probes", make, f"{key}.safetensors"))
        return key


def _lock(key: str) -> FileLock:
    cache_dir("locks").mkdir(parents=True, exist_ok=True)
    return FileLock(cache_dir("locks", key))


def _read(path: Path) -> Tensor | None:
    # An entry is stored under its own digest, so a damaged one reads as missing.
    with suppress(OSError, safetensors.SafetensorError, ValueError):
        [(checksum, row)] = safetensors.torch.load(path.read_bytes()).items()
        if checksum == digest(row):
            return row
    return None
