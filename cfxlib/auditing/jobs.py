"""Work that is kept as it finishes, so that an audit goes on after a kill and can be shared."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from filelock import FileLock

from cfxlib.cache import cache_dir, own_share, progress
from cfxlib.files import jsonable, read_json, write_json
from cfxlib.hashing import digest, library_digest

T = TypeVar("T")
R = TypeVar("R")


def in_turn(label: str, items: Sequence[T], work: Callable[[T], R]) -> Iterator[R]:
    """`work(item)` for each item, where `work` keeps what is slow in the cache.

    Under torchrun a process does its own share first, and then whatever no other has done.
    """
    if items and own_share(1):  # the step is named first, since one job can take a minute
        print(f"{label.capitalize()} ...", file=sys.stderr, flush=True)
    if len(share := own_share(len(items))) < len(items):
        for index in progress(share, label):
            work(items[index])
    return map(work, progress(items, label))


def gathered(
    label: str, items: Sequence[T], key: Callable[[T], object], work: Callable[[T], dict[str, Any]]
) -> list[dict[str, Any]]:
    """`work(item)` for each item, done once for each `key(item)` by any process."""
    (folder := cache_dir("audits")).mkdir(parents=True, exist_ok=True)

    def done(item: T) -> dict[str, Any]:
        path = folder / f"{digest(label, library_digest(), key(item))}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_json(path, jsonable(work(item)))
        return read_json(path, dict)

    return list(in_turn(label, items, done))
