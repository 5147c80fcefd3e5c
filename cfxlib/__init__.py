"""Visual counterfactual explanations: what in a photo must change for another class to win."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cfxlib.data.loading import load_dataset
    from cfxlib.data.photos import Geometry
    from cfxlib.diffusion.model import load_diffusion
    from cfxlib.errors import CfxError
    from cfxlib.evaluation.runs import evaluate
    from cfxlib.explaining import explain
    from cfxlib.models.fitting import fit_head
    from cfxlib.models.loading import load_classifier
    from cfxlib.surveying import survey
    from cfxlib.swap.search import search_edits

__version__ = "0.2.0"
__all__ = ["CfxError", "Geometry", "evaluate", "explain", "fit_head", "load_classifier"]
__all__ += ["load_dataset", "load_diffusion", "search_edits", "survey"]

# PyTorch takes seconds to import, and `cfx --help` should not wait for it.
_HOMES = {
    "CfxError": "errors",
    "Geometry": "data.photos",
    "evaluate": "evaluation.runs",
    "explain": "explaining",
    "fit_head": "models.fitting",
    "load_classifier": "models.loading",
    "load_dataset": "data.loading",
    "load_diffusion": "diffusion.model",
    "search_edits": "swap.search",
    "survey": "surveying",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cfxlib' has no attribute {name!r}")
    return getattr(import_module(f"cfxlib.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
