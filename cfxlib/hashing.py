"""Telling whether data, code or a network is the same as before."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

PLAIN = (bool, int, float, str, bytes, type(None), Tensor, np.ndarray, np.generic)
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "numpy", "scipy", "cfxlib")
_GREW_FROM: dict[str, str] = {}  # a function's digest, by the one that running it left it with


def digest(*parts: object) -> str:
    """A hash of arrays, tensors and networks by their content, and of the rest by its `repr`."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, nn.Module):
            state.update(digest(*part.state_dict().values()).encode())
        elif isinstance(part, Tensor):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        else:
            state.update(part if isinstance(part, bytes) else repr(part).encode())
        state.update(b"\0")
    return state.hexdigest()[:32]


@cache
def library_digest() -> str:
    """A hash of cfxlib's own code, tables and weights."""
    kinds = (".py", ".html", ".safetensors", ".txt", ".csv")
    paths = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in kinds)
    return digest(*(path.read_bytes() for path in paths))


def code_digest(value: object, weights: bool = False) -> str:
    """A hash of a function's or a module's code, and of the values and functions that it reads."""
    seen: dict[int, object] = {}  # each is kept alive, so that no other value takes its id

    def ingredients(value: object) -> Iterator[object]:
        if isinstance(value, PLAIN):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            if weights and isinstance(value, nn.Module):
                yield from value.parameters(recurse=False)
            for inner in _contents(value):
                yield from ingredients(inner)

    return digest(*ingredients(value))


@contextmanager
def code_digests(values: list[Any]) -> Iterator[list[str]]:
    """Each one's `code_digest`, which stays the same whatever they write meanwhile."""
    before = [_GREW_FROM.get(key, key) for key in (code_digest(one, True) for one in values)]
    try:
        yield before
    finally:
        _GREW_FROM.update(zip((code_digest(one, True) for one in values), before, strict=True))


def _contents(value: Any) -> list[object]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.ismodule(value) or inspect.isclass(value):
        return [value.__name__]
    if isinstance(value, FunctionType):
        if (value.__module__ or "").partition(".")[0] in LIBRARIES:
            return [value.__qualname__]
        read: list[object] = [value.__globals__.get(name) for name in _names(value.__code__)]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that is not set yet
                read.append(cell.cell_contents)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, read]
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    if isinstance(value, nn.Module):
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        # A tensor among its attributes is often the last input's, kept for a look.
        public = {name: one for name, one in public.items() if not isinstance(one, Tensor)}
        return [vars(type(value)).get("forward"), public, hooks, list(value.children())]
    return [type(value), vars(type(value)).get("__call__"), public]


def _names(code: CodeType) -> list[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two answers of a network differ by no more than rounding."""
    tolerance = 1e-4 * max(float(first.abs().max()), 1e-2)
    return first.shape == second.shape and torch.allclose(first, second, 0, tolerance)
