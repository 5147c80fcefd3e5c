"""Fetching weights by name, and reading checkpoints without running any code in them."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cfxlib.errors import CfxError


@contextmanager
def fetching(name: str | Path) -> Iterator[None]:
    """Turn a failed download into one line that names the model."""
    try:
        yield
    except CfxError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise CfxError(
            f"Cannot load the model {name}: check its name and the network. ({cause})"
        ) from error


def from_transformers(kind: str, name: str, **options: Any) -> Any:
    """The pretrained object of transformers' class `kind`."""
    import transformers

    transformers.logging.disable_progress_bar()  # it would draw one even for cached weights
    with fetching(name):
        return getattr(transformers, kind).from_pretrained(name, **options)


def hub_weights(name: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    with fetching(name):
        return load_file(hf_hub_download(name, "model.safetensors"))


def read_checkpoint(path: str | Path) -> dict[str, Tensor]:
    """A state dict from a safetensors or PyTorch file, as training loops usually save it."""
    path = Path(path).expanduser()
    state: Any
    try:
        if path.suffix.lower() == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CfxError(
            f"{path} is not a plain file of tensors, and loading it could run code. "
            "Save `model.state_dict()` instead."
        ) from None
    except (OSError, RuntimeError, EOFError, SafetensorError) as error:
        raise CfxError(f"Cannot read the checkpoint {path}: {error}") from error
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        raise CfxError(f"{path} does not hold a state dict.")
    return {k.removeprefix("module.").removeprefix("_orig_mod."): v for k, v in state.items()}
