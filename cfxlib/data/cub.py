"""CUB-200-2011 in its official layout, whole or cut to any subset."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cfxlib.data.dataset import Dataset, FileSample
from cfxlib.errors import CfxError
from cfxlib.words import read_lines


def load_cub(root: Path) -> Dataset:
    """Load the folder that holds `images.txt`. Masks and attributes are used where present."""
    folders = dict(_rows(root / "classes.txt", int, str))
    label_of = {class_id: label for label, class_id in enumerate(folders)}
    classes = tuple(name.split(".", 1)[-1].replace("_", " ") for name in folders.values())
    class_of = dict(_rows(root / "image_class_labels.txt", int, int))
    in_train = dict(_rows(root / "train_test_split.txt", int, int))
    parts, keypoints = _keypoints(root / "parts")
    attributes = _attributes(root)
    masks = _first(root / "segmentations", root.parent / "segmentations")
    samples = []
    for image, name in _rows(root / "images.txt", int, str):
        if class_of.get(image) not in label_of or image not in in_train:
            raise CfxError(f"{root}: image {image} ({name}) has no listed class or no split.")
        samples.append(
            FileSample(
                name=name,
                label=label_of[class_of[image]],
                train=bool(in_train[image]),
                path=root / "images" / name,
                keypoints=np.array(keypoints[image]).reshape(-1, 3) if parts else None,
                mask_path=masks and (masks / name).with_suffix(".png"),
                attributes=frozenset(attributes[image]) if attributes else None,
            )
        )
    families = tuple(name.split()[-1].capitalize() for name in classes)
    return Dataset(f"CUB, {len(classes)} species", classes, tuple(samples), parts, families)


def _keypoints(folder: Path) -> tuple[tuple[str, ...], dict[int, list[tuple[float, ...]]]]:
    points: dict[int, list[tuple[float, ...]]] = defaultdict(list)
    if not folder.is_dir():
        return (), points
    # The metrics do not tell a left wing from a right one.
    merged = {
        part: name.removeprefix("left ").removeprefix("right ")
        for part, name in _rows(folder / "parts.txt", int, str)
    }
    parts = tuple(dict.fromkeys(merged.values()))
    for image, part, x, y, seen in _rows(folder / "part_locs.txt", int, int, float, float, int):
        if part not in merged:
            raise CfxError(f"{folder}: part_locs.txt uses part {part}, which parts.txt lacks.")
        if seen:
            points[image].append((x, y, parts.index(merged[part])))
    return parts, points


def _attributes(root: Path) -> dict[int, list[tuple[str, str]]]:
    present: dict[int, list[tuple[str, str]]] = defaultdict(list)
    labels = root / "attributes" / "image_attribute_labels.txt"
    # The archive leaves the attributes' names beside its main folder.
    names = _first(root / "attributes" / "attributes.txt", root.parent / "attributes.txt")
    if names and labels.exists():
        described = {key: tuple(name.split("::", 1)) for key, name in _rows(names, int, str)}
        for image, attribute, is_present, _ in _rows(labels, int, int, int, str):
            if is_present:
                present[image].append(described[attribute])
    return present


def _first(*paths: Path) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def _rows(path: Path, *types: Callable[[str], Any]) -> Iterator[tuple[Any, ...]]:
    """Each line's fields. The last field takes the rest of the line, spaces and all."""
    for number, line in enumerate(read_lines(path), 1):
        if fields := line.split(maxsplit=len(types) - 1):
            try:
                yield tuple(kind(text) for kind, text in zip(types, fields, strict=True))
            except ValueError:
                expected = " ".join(kind.__name__ for kind in types)
                raise CfxError(
                    f"{path}, line {number}: expected {expected}, got {line!r}"
                ) from None
