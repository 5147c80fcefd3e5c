"""Fetching models by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from cfxlib.errors import CfxError, briefly


@contextmanager
def fetching(name: str | Path) -> Iterator[None]:
    """Turn a failed download into one line that names the model."""
    try:
        yield
    except CfxError:
        raise
    except Exception as error:  # the hub's time-outs share no base class with its other errors
        raise CfxError(
            f"Cannot load the model {name}: check its name and the network. ({briefly(error)})"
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
