"""A user's own torchvision-style data set, whose items are a photo and a class number."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from cfxlib.data.dataset import Dataset, FileSample, HeldSample, Sample
from cfxlib.data.folders import class_names, drawn_for_training
from cfxlib.data.geometry import Geometry
from cfxlib.errors import CfxError, briefly

TRANSFORM_NAMES = ("transform", "transforms")


def _unwrapped(source: Any) -> tuple[Any, list[int]]:
    """The data set inside any `Subset`s, and the items that they keep of it."""
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise CfxError(
            f"Data is a folder or a torchvision-style Dataset, not {type(source).__name__}."
        )
    if not isinstance(source, Subset):
        return source, list(range(len(source)))
    whole, kept = _unwrapped(source.dataset)
    return whole, [kept[index] for index in source.indices]


def own_preprocessing(source: Any) -> dict[str, Any]:
    """The arguments with which `load_classifier` feeds a network what this data set would."""
    from torchvision.datasets.vision import StandardTransform

    whole, kept = _unwrapped(source)
    for name in TRANSFORM_NAMES:
        transform = getattr(whole, name, None)
        if callable(transform) and not isinstance(transform, StandardTransform):  # that takes pairs
            return {"transform": transform}
    item = whole[kept[0]] if kept else None
    image = item[0] if isinstance(item, tuple | list) else None
    if isinstance(image, Tensor) and image.is_floating_point() and image.ndim > 1:
        return {"geometry": Geometry((image.shape[-2], image.shape[-1])), "mean": 0, "std": 1}
    return {}


def load_torch_dataset(source: Any) -> Dataset:
    """Its photos as they are before its `transform`, with each class halved at random."""
    from torchvision.datasets import ImageFolder

    whole, kept = _unwrapped(source)
    raw, is_relabelled = copy.copy(whole), getattr(whole, "target_transform", None) is not None
    for name in TRANSFORM_NAMES:
        if getattr(raw, name, None) is not None:
            setattr(raw, name, lambda *item: item[0] if len(item) == 1 else item)
    if isinstance(raw, ImageFolder):  # filtering its samples leaves its targets stale
        raw.targets = [label for _, label in raw.samples]
    try:
        has_targets = hasattr(raw, "targets") and not is_relabelled
        labels = {i: int(raw.targets[i] if has_targets else raw[i][1]) for i in kept}
        count = max(labels.values()) + 1
    except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise CfxError(
            f"A data set's items must be a photo and a class number. ({briefly(error)})"
        ) from error
    names = None if is_relabelled else getattr(whole, "classes", None)
    classes, ids = class_names([str(name) for name in (range(count) if names is None else names)])
    members = ([i for i in kept if labels[i] == label] for label in set(labels.values()))
    train = set().union(*map(drawn_for_training, members))

    def sample(index: int) -> Sample:
        common: dict[str, Any] = {"label": labels[index], "train": index in train}
        if isinstance(whole, ImageFolder):
            path = Path(whole.samples[index][0])
            return FileSample(name=os.path.relpath(path, whole.root), path=path, **common)
        return HeldSample(name=f"item {index}", get=partial(_photo, raw, index), **common)

    name = Path(whole.root).name if isinstance(whole, ImageFolder) else type(whole).__name__
    return Dataset(name, classes, tuple(map(sample, kept)), wordnet_ids=ids, is_halved=True)


def _photo(source: Any, index: int) -> Any:
    return source[index][0]
