"""The methods by name. Importing this loads no PyTorch."""

from typing import Any

from cfxlib.diffusion.settings import DIFFUSION_METHODS, DiffusionSettings, diffusion_settings
from cfxlib.errors import unknown
from cfxlib.swap.settings import SWAP_METHODS, SwapSettings

METHODS = (*SWAP_METHODS, *DIFFUSION_METHODS)
FILES = ("explanation.png", "counterfactual.png", "result.json")  # what an explanation saves


def method_settings(method: str, **changes: Any) -> SwapSettings | DiffusionSettings:
    """A method's defaults with `changes`. `DiffusionModel.settings` suits them to a model."""
    if method in SWAP_METHODS:
        return SWAP_METHODS[method].changed(**changes)
    if method in DIFFUSION_METHODS:
        return diffusion_settings(method, **changes)
    raise unknown("method", method, METHODS)


def default_model(method: str) -> str:
    """The network that the method's paper explains."""
    return "resnet18" if method in DIFFUSION_METHODS else "resnet50"
