"""Networks by name, from timm, torchvision and transformers, each with its own preprocessing.

Each function gives the network, and what it knows of the classifier's keyword arguments.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cfxlib.data.geometry import Geometry
from cfxlib.errors import CfxError, unknown
from cfxlib.models.checkpoints import Checkpoint, State, load_state, without_prefix
from cfxlib.models.hub import fetching, from_transformers, hub_weights
from cfxlib.words import listed

Built = tuple[nn.Module, dict[str, Any]]

DEFAULT_WEIGHTS = {"resnet50": "a1_in1k", "resnet18": "a1_in1k", "vgg16": "tv_in1k"}
# These are built from torchvision's classes, for which the exact scorer and zennit are written.
PLAIN = re.compile(r"resnet(18|34|50|101|152)|vgg(11|13|16|19)(_bn)?")
VGG_LAYERS = {"pre_logits.fc1": "0", "pre_logits.fc2": "3", "head.fc": "6"}
UNLIKELY_COUNT = 1009  # of classes: no hidden layer is as wide, so it marks the last ones


def build(name: str, own: Checkpoint | None, geometry: Geometry | None) -> Built:
    import timm
    import torchvision

    source, _, short = name.rpartition("/")
    architecture, _, tag = short.lower().partition(".")
    if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return _from_timm(name, own, {})
    if source not in ("", "timm", "torchvision"):
        return build_from_transformers(name, own)
    if source != "torchvision" and timm.is_model(architecture):
        pretrained = f"{architecture}.{tag or DEFAULT_WEIGHTS.get(architecture, '')}".rstrip(".")
        try:
            config = timm.get_pretrained_cfg(pretrained)
        except RuntimeError:
            raise unknown("model", name, timm.list_pretrained(f"{architecture}.*")) from None
        if own is None and not (config and config.has_weights):
            raise CfxError(f"{name} has no weights on the hub: give a checkpoint.")
        if PLAIN.fullmatch(architecture):
            return _plain(architecture, config, own, is_timms=bool(source or tag))
        is_resized = geometry and config and config.fixed_input_size
        is_resized = is_resized and geometry.shape != config.input_size[1:]  # type: ignore[union-attr]
        return _from_timm(pretrained, own, {"img_size": geometry.shape} if is_resized else {})  # type: ignore[union-attr]
    known = torchvision.models.list_models(torchvision.models)
    if architecture not in known:
        raise unknown("model", name, [*DEFAULT_WEIGHTS, *timm.list_models(), *known])
    if own is None:
        raise CfxError(f"{name} has no weights on the hub: give a checkpoint.")
    presets = torchvision.models.get_model_weights(architecture).__members__
    if (tag or "default").upper() not in presets:
        raise unknown("weights", tag, presets)
    network = _from_torchvision(architecture, own.state, architecture)
    return network, {"transform": presets[(tag or "default").upper()]}


def _from_torchvision(architecture: str, state: State, name: str) -> nn.Module:
    import torchvision

    # Random weights take longer to draw than real ones to read, and plain networks need none.
    where = torch.device("meta" if PLAIN.fullmatch(architecture) else "cpu")
    with where, torch.random.fork_rng([]):
        network = torchvision.models.get_model(architecture, num_classes=UNLIKELY_COUNT)
    load_state(network, state, name, UNLIKELY_COUNT)
    return network.to(memory_format=torch.channels_last)


def _plain(architecture: str, config: Any, own: Checkpoint | None, is_timms: bool) -> Built:
    state, renamed = own.state if own else hub_weights(config.hf_hub_id), {}
    for key, value in state.items():  # timm stores VGG's dense layers as convolutions
        if match := re.fullmatch(rf"(.*?)({'|'.join(VGG_LAYERS)})\.(\w+)", key):
            key = f"{match[1]}classifier.{VGG_LAYERS[match[2]]}.{match[3]}"
            value = value.flatten(1) if value.ndim > 1 else value
        renamed[key] = value
    network = _from_torchvision(architecture, renamed, architecture)
    settings = timm_settings(config.to_dict(), own)
    is_plain_pytorch = own and not (is_timms or own.arguments)  # 256, 224 and ImageNet's mean
    return network, settings | ({"geometry": Geometry()} if is_plain_pytorch else {})


def _from_timm(name: str, own: Checkpoint | None, options: dict[str, Any]) -> Built:
    import timm

    if own and own.arguments.get("img_size") and timm.get_pretrained_cfg(name).fixed_input_size:
        options = {"img_size": own.arguments["img_size"]} | options
    options |= {"num_classes": UNLIKELY_COUNT} if own else {"pretrained": True}
    with fetching(name), torch.random.fork_rng([]):
        network = timm.create_model(name, **options)
        settings = timm_settings(network.pretrained_cfg, own)
        if not network.num_classes:
            network.reset_classifier(2)
            settings["origin"] = "headless"
    if own:
        load_state(network, own.state, name, UNLIKELY_COUNT)
    return network.to(memory_format=torch.channels_last), settings


def timm_settings(config: dict[str, Any], own: Checkpoint | None) -> dict[str, Any]:
    from timm import data

    arguments = own.arguments if own else {}
    transform = data.create_transform(**data.resolve_data_config(arguments, config))
    settings = {"transform": transform, "is_models_own": not arguments}
    if own is None and config.get("label_names"):  # someone's own classes, from their repository
        return settings | {"classes": config["label_names"]}
    if own is None:
        subset = data.infer_imagenet_subset(config)
        settings |= {"origin": "stock"} | (_imagenet_classes(subset) if subset else {})
    return settings


def _imagenet_classes(subset: str = "imagenet-1k") -> dict[str, Any]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    ids = info.label_names()
    return {"classes": list(map(info.label_name_to_description, ids)), "wordnet_ids": ids}


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def build_from_transformers(name: str, own: Checkpoint | None, is_folder: bool = False) -> Built:
    model, report = from_transformers(
        "AutoModelForImageClassification", name, output_loading_info=True
    )
    if own:
        first = next(key for key in model.state_dict() if key.startswith(model.base_model_prefix))
        state = without_prefix(own.state, [first])
        last = [key for key in state if re.fullmatch(r"\w*classifier(\.\w+)?\.bias", key)]
        if last:
            model.config.id2label = {n: f"LABEL_{n}" for n in range(len(state[last[-1]]))}
        # Only transformers' own loader knows how a file's names map to today's layers.
        with fetching(name):
            model, report = type(model).from_pretrained(
                None, config=model.config, state_dict=state, output_loading_info=True
            )
    settings = transformers_settings(model, name)
    missing, stray = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    if missing and not own and all("classifier" in key for key in missing):
        settings["origin"] = "headless"
    elif missing or (own and stray):
        raise CfxError(f"The weights do not fit {name}, as to {listed(missing + stray, 3)}.")
    elif "wordnet_ids" in settings and not (own or is_folder):
        settings["origin"] = "stock"
    return _Logits(model), settings


def transformers_settings(model: Any, name: str) -> dict[str, Any]:
    settings = transformers_classes(
        [model.config.id2label[n] for n in range(model.config.num_labels)]
    )
    # The processor is fetched only if the user gives no preprocessing of their own.
    return settings | ({"find_transform": partial(processor, name)} if name else {})


def transformers_classes(labels: Sequence[str]) -> dict[str, Any]:
    if len(labels) == 1000 and labels[0].startswith("tench"):
        return _imagenet_classes()
    return {"classes": labels} if len(labels) > 1 and labels[0] != "LABEL_0" else {}


def processor(name: str) -> Any:
    if Path(name).is_dir() and not list(Path(name).glob("*processor_config.json")):
        raise CfxError(
            f"{name} holds no image processor. Give the preprocessing: transform=, or all of "
            "--size, --mean and --std."
        )
    return from_transformers("AutoImageProcessor", name)
