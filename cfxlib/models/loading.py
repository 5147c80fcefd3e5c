"""`load_classifier`: from a name, a saved folder or the user's own network."""

import copy
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cfxlib.data.photos import Geometry
from cfxlib.device import pick_device
from cfxlib.errors import CfxError, unknown
from cfxlib.models.classifier import CARD, FORMAT, WEIGHTS, Classifier
from cfxlib.models.hub import from_transformers, hub_weights, read_checkpoint

DEFAULT_WEIGHTS = {"resnet50": "a1_in1k", "resnet18": "a1_in1k", "vgg16": "tv_in1k"}
# These are built from torchvision's classes, for which the exact scorer and zennit are written.
PLAIN = re.compile(r"resnet(18|34|50|101|152)|vgg(11|13|16|19)(_bn)?")
VGG_LAYERS = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}
CUSTOM = "custom network"


@torch.inference_mode(False)
def load_classifier(
    model: str | Path | nn.Module = "resnet50",
    *,
    checkpoint: str | Path | None = None,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    geometry: Geometry | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    device: str | torch.device | None = None,
) -> Classifier:
    """Load a classifier and split it into features and head.

    `model` is a timm name, `torchvision/NAME`, a transformers name or folder, a folder written by
    `Classifier.save`, or a module. A module is copied, so the caller's is never changed.
    `checkpoint` holds weights to use in place of the pretrained ones. `split` names the layer
    whose output is the grid of cells; `geometry`, `mean` and `std` are the preprocessing.
    """
    where = pick_device(device)
    state = None if checkpoint is None else read_checkpoint(checkpoint)
    settings: dict[str, Any]
    if isinstance(model, nn.Module):
        network, settings = copy.deepcopy(model), {"name": CUSTOM}
        if state is not None:
            _load(network, state, CUSTOM)
    elif (folder := Path(model).expanduser()).joinpath(CARD).exists():
        settings = _read_card(folder)
        network, _ = _build(settings["name"], state or read_checkpoint(folder / WEIGHTS))
    elif (folder / "preprocessor_config.json").exists():
        network, settings = _build_from_transformers(str(folder.resolve()), state)
    elif isinstance(model, Path) or model.startswith((".", "/", "~")) or folder.is_file():
        raise CfxError(
            f"{model} is not a saved classifier (no {CARD} in it). For a file of weights, "
            "name the architecture as the model and give the file as the checkpoint."
        )
    else:
        network, settings = _build(model, state)
    given = {"classes": classes, "split": split, "geometry": geometry, "mean": mean, "std": std}
    settings |= {key: value for key, value in given.items() if value is not None}
    if classes is not None:
        settings.pop("wordnet_ids", None)
    return Classifier(network, device=where, **settings)


def _read_card(folder: Path) -> dict[str, Any]:
    try:
        card = json.loads((folder / CARD).read_text(encoding="utf-8-sig"))
        version, card["geometry"] = card.pop("format"), Geometry(**card["geometry"])
    except (ValueError, KeyError, TypeError) as error:
        raise CfxError(f"{folder / CARD} is damaged: {error!r}") from error
    if version > FORMAT:
        raise CfxError(f"{folder} was saved by a newer cfxlib (format {version}): upgrade.")
    if card["name"] == CUSTOM:
        raise CfxError(
            f"{folder} holds weights of your own network, which only your code can build: "
            f"use load_classifier(network, checkpoint='{folder / WEIGHTS}', classes=...)."
        )
    return card


def _build(name: str, state: dict[str, Tensor] | None) -> tuple[nn.Module, dict[str, Any]]:
    import timm
    import torchvision

    source, _, short = name.rpartition("/")
    if source not in ("", "timm", "torchvision"):
        return _build_from_transformers(name, state)
    architecture, _, tag = short.lower().partition(".")
    known = torchvision.models.list_models() if source == "torchvision" else timm.list_models()
    if architecture not in known:
        raise unknown("model", name, [*DEFAULT_WEIGHTS, *known])
    settings: dict[str, Any] = {"name": name}
    if source != "torchvision":
        tag = tag or DEFAULT_WEIGHTS.get(architecture, "")
        try:
            config = timm.get_pretrained_cfg(f"{architecture}.{tag}" if tag else architecture)
        except RuntimeError:
            raise unknown("model", name, timm.list_pretrained(f"{architecture}.*")) from None
        size = config.input_size[-1]
        settings |= {"mean": config.mean, "std": config.std}
        settings["geometry"] = Geometry(round(size / 0.875), size)
    if state is None:
        if source == "torchvision" or not config.hf_hub_id:
            raise CfxError(f"{name} has no weights on the hub: give a checkpoint.")
        state = hub_weights(config.hf_hub_id)
        if config.num_classes == 1000:
            imagenet = timm.data.ImageNetInfo()
            settings["classes"] = [imagenet.index_to_description(i) for i in range(1000)]
            settings["wordnet_ids"] = imagenet.label_names()

    def create(**options: int) -> nn.Module:
        if source == "torchvision" or PLAIN.fullmatch(architecture):
            return torchvision.models.get_model(architecture, **options)
        return timm.create_model(architecture, **options)

    if architecture.startswith("vgg"):  # timm stores the dense layers as convolutions
        for key in [key for key in state if key.rpartition(".")[0] in VGG_LAYERS]:
            layer, _, kind = key.rpartition(".")
            value = state.pop(key)
            state[f"{VGG_LAYERS[layer]}.{kind}"] = value.flatten(1) if value.ndim > 1 else value
    # Random weights take longer to draw than real ones to read, and plain networks need none.
    with (
        torch.device("meta" if PLAIN.fullmatch(architecture) else "cpu"),
        torch.random.fork_rng([]),
    ):
        network = create(num_classes=_class_count(create, state))
    _load(network, state, name)
    return network.to(memory_format=torch.channels_last), settings  # type: ignore[call-overload]


def _class_count(create: Any, state: dict[str, Tensor]) -> int:
    with torch.device("meta"):
        last = list(create(num_classes=2).state_dict())[-1]
    return len(state[last]) if last in state else 2


def _load(network: nn.Module, state: dict[str, Tensor], name: str) -> None:
    try:
        network.load_state_dict(state, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise CfxError(f"The checkpoint does not fit {name}. {cause}") from error


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def _build_from_transformers(name: str, state: dict[str, Tensor] | None) -> tuple[nn.Module, dict]:
    model = from_transformers("AutoModelForImageClassification", name, use_safetensors=True)
    processor = from_transformers("AutoImageProcessor", name)
    size = getattr(model.config, "image_size", 224)
    settings = {"name": name, "mean": processor.image_mean, "std": processor.image_std}
    settings["geometry"] = Geometry(round(size / 0.875), size)
    network = _Logits(model)
    if state is None:
        settings["classes"] = [model.config.id2label[i] for i in range(model.config.num_labels)]
    else:
        state = {f"model.{key.removeprefix('model.')}": value for key, value in state.items()}
        if (weight := state.get("model.classifier.weight")) is not None:
            model.classifier = nn.Linear(weight.shape[1], len(weight))
        _load(network, state, name)
    return network, settings
