"""A saved classifier: its weights, and a card with all else that makes it again."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from cfxlib.cache import save_tensors
from cfxlib.data.geometry import Geometry
from cfxlib.errors import CfxError
from cfxlib.files import read_json, write_json
from cfxlib.models.preprocessing import Transformed

CARD, WEIGHTS, FORMAT = "classifier.json", "model.safetensors", 2
CUSTOM = "custom network"


@dataclass
class Card:
    name: str
    classes: tuple[str, ...]
    # In place of a geometry: the architecture's own preprocessing, or the user's, given again.
    geometry: Geometry | Literal["model", "transform"]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    split: str | None = None
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    wordnet_ids: tuple[str, ...] = ()
    is_named: bool | None = None  # None marks format 1, which always resized in one pass
    fitted_on: str = ""


def save_classifier(clf: Any, folder: Path) -> Path:
    if (folder / CARD).exists() or (folder / WEIGHTS).exists():
        raise CfxError(f"{folder} holds a model already: choose a new folder.")
    geometry = clf.geometry
    if isinstance(geometry, Transformed):
        geometry = "model" if geometry.is_models_own else geometry.plain or "transform"
    names = {field.name for field in fields(Card)} - {"geometry", "split"}
    card = Card(geometry=geometry, split=clf.layer, **{name: getattr(clf, name) for name in names})
    save_tensors(clf.network.state_dict(), folder / WEIGHTS)
    write_json(folder / CARD, {"format": FORMAT, **asdict(card)})
    return folder


def read_card(folder: Path) -> dict[str, Any]:
    """The keyword arguments of the classifier in `folder`."""
    card = vars(read_json(folder / CARD, Card, FORMAT))
    if card["is_named"] is None:
        card["geometry"] = replace(card["geometry"], in_one_pass=True)
        card["is_named"] = card["classes"] != tuple(map(str, range(len(card["classes"]))))
    card["layer"] = card.pop("split")
    return card
