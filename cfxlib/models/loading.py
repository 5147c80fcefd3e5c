"""`load_classifier`: from a name, a saved folder or the user's own network."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfxlib.data.class_files import Classes, class_list
from cfxlib.data.geometry import Geometry
from cfxlib.device import pick_device
from cfxlib.errors import CfxError, briefly
from cfxlib.files import read_json
from cfxlib.models import architectures
from cfxlib.models.cards import CARD, CUSTOM, WEIGHTS, read_card
from cfxlib.models.checkpoints import Checkpoint, is_torchscript, load_state, read_checkpoint
from cfxlib.models.classifier import IMAGENET_MEAN, IMAGENET_STD, Classifier, InputRefused
from cfxlib.models.functions import Calling
from cfxlib.models.preprocessing import measured

Model = str | Path | Classifier | Callable[[Tensor], Any]

SAVED_FILES = (WEIGHTS, "pytorch_model.bin")  # as transformers names them


@torch.inference_mode(False)
@torch.no_grad()
def load_classifier(
    model: str | Path | Callable[[Tensor], Any] = "resnet50",
    *,
    checkpoint: str | Path | None = None,
    classes: Classes | None = None,
    transform: Any = None,
    split: str | None = None,
    geometry: Geometry | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    device: str | torch.device | None = None,
) -> Classifier:
    """Load a classifier with its preprocessing.

    :param model: A timm name, `torchvision/NAME`, a transformers name or folder, a TorchScript
        file, a folder from `Classifier.save`, a module (which is copied), or any function from a
        batch of preprocessed images to scores.
    :param checkpoint: A file of weights to use in place of the model's. It is never run as code.
    :param classes: The outputs' names: a list, a mapping such as `class_to_idx`, or a file.
    :param transform: Your validation transform: torchvision's, timm's, a weights preset, a
        transformers processor, or any function from a Pillow image to a tensor.
    :param split: The layer whose output is the grid of cells, for the swap methods.
    :param geometry: The resize and the crop, in place of a `transform`.
    :param mean: What your `Normalize` subtracts, in place of a `transform`: 1 or 3 numbers.
    :param std: What it divides by.
    :param device: By default the first of CUDA, MPS and the CPU; for a plain function, the CPU.
    """
    given = {"geometry": geometry, "mean": mean, "std": std}
    given = {key: value for key, value in given.items() if value is not None}
    given |= {key: np.ravel(given[key]).tolist() for key in given.keys() - {"geometry"}}  # type: ignore[arg-type]
    if transform is not None and given:
        raise CfxError("Give a transform, or geometry, mean and std, but not both.")
    own = None if checkpoint is None else read_checkpoint(checkpoint)
    network, settings = _network(model, own, geometry)
    if checkpoint is not None:
        settings |= _saved_beside(Path(checkpoint).expanduser())
    if hasattr(network, "transform_input") and own and isinstance(model, str):
        raise CfxError(
            f"A checkpoint of {model} does not say whether transform_input was on: "
            "pass the module in Python, or save it as TorchScript."
        )
    if classes is not None or (own and own.classes and "classes" not in settings):
        names = class_list(own.classes if own and classes is None else classes)  # type: ignore[arg-type]
        settings |= {"classes": names, "is_named": True, "wordnet_ids": (), "origin": "own"}
    default, find = settings.pop("transform", None), settings.pop("find_transform", None)
    is_models_own = settings.pop("is_models_own", True) and transform is None
    if transform is None and len(given) < 3 and not isinstance(settings.get("geometry"), Geometry):
        if settings.get("geometry") == "transform" and geometry is None:
            raise CfxError(f"{model} was saved with a transform of your own: give it again.")
        transform = find() if find else default
    settings |= {"layer": split} if split else {}
    settings["device"] = pick_device(device or ("cpu" if isinstance(network, Calling) else None))

    def classifier(grey: bool) -> Classifier:
        found: dict[str, Any] = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} | settings
        if transform is not None:
            preprocessing = measured(transform, grey and not is_models_own, is_models_own)
            is_stored = is_models_own and "mean" in settings  # a card has the user's own values
            found |= {"geometry": preprocessing["geometry"]} if is_stored else preprocessing
        found |= given
        if grey:
            stats = {key: [float(np.mean(found[key]))] for key in ("mean", "std")}
            found |= {"channels": "L", **stats}
        return Classifier(network, **found)

    try:
        clf = classifier(grey=False)
    except InputRefused as refusal:
        try:
            clf = classifier(grey=True)
        except CfxError:
            raise refusal from refusal.__cause__
    if split:
        clf.layer = clf.split  # a layer that does not work is refused now
    return clf


def _saved_beside(checkpoint: Path) -> dict[str, Any]:
    """The class names and preprocessing that `save` or `save_pretrained` left with the weights."""
    folder, settings = checkpoint.parent, {}
    if checkpoint.name == WEIGHTS and (folder / CARD).exists():
        settings = {key: value for key, value in read_card(folder).items() if key != "name"}
    elif checkpoint.name in SAVED_FILES and (folder / "config.json").exists():
        labels = read_json(folder / "config.json", dict).get("id2label") or {}
        settings = architectures.transformers_classes(class_list(labels))
        if (folder / "preprocessor_config.json").exists():
            settings["find_transform"] = partial(architectures.processor, str(folder))
            settings["is_models_own"] = False
    return settings | {"weights": checkpoint.name}


def _network(model: Any, own: Checkpoint | None, geometry: Geometry | None) -> architectures.Built:
    if isinstance(model, nn.Module):
        return _from_module(model, own)
    if not isinstance(model, str | Path):
        if not callable(model) or isinstance(model, Classifier | type) or own:
            kind = type(model).__name__
            raise CfxError(f"A model is a name, a folder, a module or a function, not this {kind}.")
        return Calling(model), {"name": CUSTOM}
    path = Path(model).expanduser()
    if (path / CARD).exists():
        if (card := read_card(path))["name"] == CUSTOM:
            raise CfxError(
                f"{path} holds weights of your own network, which only your code can build: "
                f"use load_classifier(network, checkpoint='{path / WEIGHTS}')."
            )
        geometry = geometry or (card["geometry"] if not isinstance(card["geometry"], str) else None)
        network, settings = _network(card["name"], own or read_checkpoint(path / WEIGHTS), geometry)
        return network, settings | card | {"weights": path.resolve().name}
    if path.is_file() and is_torchscript(path):
        network, settings = _from_module(torch.jit.load(path, "cpu"), own)
        return network, settings | {"weights": path.name}
    if path.name in SAVED_FILES and path.with_name("config.json").exists():
        path = path.parent
    if (path / "config.json").exists():
        name = str(path.resolve())
        network, settings = architectures.build_from_transformers(name, own, is_folder=True)
    elif isinstance(model, Path) or model.startswith((".", "/", "~")) or path.is_file():
        raise CfxError(
            f"{model} is not a saved classifier (no {CARD} in it). For a file of weights, "
            "name the architecture as the model and give the file as the checkpoint."
        )
    else:
        network, settings = architectures.build(name := model, own, geometry)
    return network, settings | {"name": name}


def _from_module(module: nn.Module, own: Checkpoint | None) -> architectures.Built:
    try:
        network = _bare(copy.deepcopy(_bare(module, inside=False)))
    except Exception as error:  # the user's module may hold anything
        raise CfxError(
            f"The network cannot be copied ({briefly(error)}). Put it in eval mode, and pass "
            "`lambda images: network(images)`."
        ) from error
    if own:
        load_state(network, own.state, CUSTOM)
    if getattr(network, "num_classes", None) == 0:
        raise CfxError("The network has no last layer, so it gives features and not classes.")
    settings: dict[str, Any] = {}
    if hasattr(network, "save_pretrained") and hasattr(network, "config"):
        settings = architectures.transformers_settings(network, str(network.name_or_path))
    for part in network.modules():
        with suppress(AttributeError):  # only timm's networks have one
            settings = settings or architectures.timm_settings(part.pretrained_cfg, Checkpoint({}))  # type: ignore[arg-type]
    return network, settings | {"name": CUSTOM}


def _bare(network: Any, inside: bool = True) -> nn.Module:
    """The network without `torch.compile` or `DataParallel`, which hide its layers from hooks."""
    parallel = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    while isinstance(network, parallel) or "_orig_mod" in dict(network.named_children()):
        network = network.module if isinstance(network, parallel) else network._orig_mod
    for name, child in list(network.named_children()) if inside else ():
        if (bare := _bare(child)) is not child:
            setattr(network, name, bare)
    return network
