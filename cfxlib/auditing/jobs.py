"""Work that is kept as it finishes, so that an audit goes on after a kill and can be shared."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from filelock import FileLock

from cfxlib.cache import cache_dir, own_share, progress
from cfxlib.files import jsonable, read_json, write_json
from cfxlib.hashing import digest, library_digest

T = TypeVar("T")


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

    own = {index: done(items[index]) for index in progress(own_share(len(items)), label)}
    return [own.get(index) or done(item) for index, item in enumerate(items)]
