"""Work that is kept as it finishes, so that an audit goes on after a kill and can be shared."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from filelock import FileLock

from cfxlib.cache import cache_dir, own_share, progress
from cfxlib.files import jsonable, read_json, write_json
from cfxlib.hashing import digest, library_digest

T = TypeVar("T")


def own_jobs(label: str, count: int) -> Iterator[int]:
    """This process's share of a step. The step is named first, since one job can take a minute."""
    if count and own_share(1):
        print(f"{label.capitalize()} ...", file=sys.stderr, flush=True)
    return progress(own_share(count), label)


def gathered(
    label: str, items: Sequence[T], key: Callable[[T], object], work: Callable[[T], dict[str, Any]]
) -> list[dict[str, Any]]:
    """`work(item)` for each item, done once for each `key(item)`.

    Under torchrun a process does its own share first, and then whatever no other has begun.
    """
    (folder := cache_dir("audits")).mkdir(parents=True, exist_ok=True)

    def done(item: T) -> dict[str, Any]:
        path = folder / f"{digest(label, library_digest(), key(item))}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_json(path, jsonable(work(item)))
        return read_json(path, dict)

    own = {index: done(items[index]) for index in own_jobs(label, len(items))}
    return [own.get(index) or done(item) for index, item in enumerate(items)]
