"""Reading checkpoints as training loops save them, without running any code in them."""

import pickle
import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from cfxlib.errors import CfxError, briefly
from cfxlib.words import listed

State = dict[str, Tensor]

# As in timm's own loader, a moving average comes before the weights that it follows.
WRAPPERS = ("state_dict_ema", "state_dict", "model_state_dict", "model_state", "model", "net")
CLASS_KEYS = ("classes", "class_names", "class_to_idx")
PARALLEL = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel's and torch.compile's
BOOKKEEPING = re.compile(r"loss|criterion|metric|acc")


@dataclass
class Checkpoint:
    state: State
    classes: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)  # of timm's training script


class _Inert(list):
    """Stands in for a NumPy number or a list's subclass that a checkpoint names."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _InertMapping:
    """Stands in for any other, such as a callback, a path or a dict's subclass."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_checkpoint(path: str | Path) -> Checkpoint:
    path = Path(path).expanduser()
    stand_ins: list[Any] = []
    content: Any
    if is_torchscript(path):
        raise CfxError(f"{path} is a TorchScript program: give it as the model, if you trust it.")
    try:
        if path.suffix.lower() == ".safetensors":
            return Checkpoint(load_file(path))
        if zipfile.is_zipfile(path):
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
                kind = (
                    _Inert
                    if re.match(r"numpy|collections.deque|.*[lL]ist$", name)
                    else _InertMapping
                )
                stand_ins.append(Namespace if name == "argparse.Namespace" else (kind, name))
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        content, stand_ins = None, [_Inert]
    except Exception as error:  # a file that was cut short raises whatever it then runs into
        raise CfxError(f"Cannot read the checkpoint {path}: {briefly(error)}") from error
    entries = content if isinstance(content, dict) else {}
    states = {key: value for key, value in entries.items() if _is_state(value)}
    named = [states[key] for key in WRAPPERS if key in states]
    found = [entries] if _is_state(entries) else named[:1] or list(states.values())
    if not found and stand_ins:
        raise CfxError(
            f"{path} is not a plain file of tensors, and loading it could run code. "
            "Save `model.state_dict()` instead."
        )
    if len(found) != 1:
        raise CfxError(f"{path} must hold one state dict, and holds {listed(list(states)) or 0}.")
    classes = next((entries[key] for key in CLASS_KEYS if key in entries), None)
    arguments = dict(vars(entries["args"])) if isinstance(entries.get("args"), Namespace) else {}
    return Checkpoint(
        {PARALLEL.sub("", key): value for key, value in found[0].items()},
        classes if isinstance(classes, list | tuple | dict) else None,
        arguments if "arch" in entries and "crop_pct" in arguments else {},
    )


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _is_state(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(torch.is_tensor, value.values()))


def without_prefix(state: State, keys: list[str]) -> State:
    """The weights of the one network in a training wrapper, such as Lightning's `model.`."""
    ends = (key.removesuffix(keys[0]) for key in state if keys and key.endswith(keys[0]))
    prefixes = [prefix for prefix in ends if all(prefix + key in state for key in keys[:-2])]
    if len(prefixes) != 1:
        return state
    # Any other layer of the wrapper is part of the model, and must not be dropped.
    return {
        key.removeprefix(prefixes[0]): value
        for key, value in state.items()
        if key.startswith(prefixes[0]) or not BOOKKEEPING.search(key)
    }


def load_state(network: nn.Module, state: State, name: str, classes: int | None = None) -> None:
    """Give `network` these weights. Layers of `classes` outputs take the checkpoint's number."""
    spelled = {PARALLEL.sub("", key): key for key in network.state_dict()}
    state = without_prefix(state, [key for key in spelled if key.endswith("weight")])
    state = {spelled.get(key, key): value for key, value in state.items()}
    for path, layer in network.named_modules():
        weight = state.get(f"{path}.weight")
        if classes and weight is not None and isinstance(layer, nn.Linear | nn.Conv2d):
            shape = list(layer.weight.shape)
            shape[0] = len(weight) if shape[0] == classes else shape[0]
            shape[1] = 1 if shape[1] == 3 and weight.shape[1:2] == (1,) else shape[1]  # grey input
            if shape != list(layer.weight.shape):
                reshape_layer(layer, torch.empty(shape), torch.empty(shape[0]))
    try:
        missing, stray = network.load_state_dict(state, strict=False, assign=True)
        found = {"lacks": missing, "also has": stray}
        problem = " ".join(f"It {how} ({listed(keys, 2)})." for how, keys in found.items() if keys)
    except RuntimeError as error:
        problem = briefly(error)
    if problem:
        raise CfxError(
            f"The checkpoint does not fit {name}. {problem} If torchvision built it, say "
            "torchvision/NAME. If you changed its layers, pass the module in Python."
        )


def reshape_layer(layer: nn.Linear | nn.Conv2d, weight: Tensor, bias: Tensor) -> None:
    kind = "features" if isinstance(layer, nn.Linear) else "channels"
    vars(layer).update({f"out_{kind}": len(weight), f"in_{kind}": weight.shape[1]})
    layer.weight = nn.Parameter(weight)
    layer.bias = None if layer.bias is None else nn.Parameter(bias)
