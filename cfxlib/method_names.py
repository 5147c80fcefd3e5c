"""The built-in methods, and the module of each. Importing this loads no PyTorch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

METHODS = {
    "graft": "graft.graft",
    "goyal": "swap.goyal",
    "vandenhende": "swap.vandenhende",
    "scout": "swap.rivals",
    "dervakos": "swap.rivals",
    "wsae": "swap.wsae",
    "partswap": "swap.partswap",
    "ldce": "diffusion.ldce",
    "cola-dce": "diffusion.cola_dce",
    "quickpaint": "diffusion.quickpaint",
}
FILES = ("explanation.png", "counterfactual.png", "result.json")  # what an explanation saves
AUDIT_FILES = ("report.html", "audit.json")


def built_in(name: str) -> Callable[..., Any]:
    return getattr(import_module(f"cfxlib.{METHODS[name]}"), name.replace("-", "_"))
