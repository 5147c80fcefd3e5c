"""CUB-200-2011 in its official layout, whole or cut to any subset."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cfxlib.data.dataset import Dataset, FileSample
from cfxlib.errors import CfxError
from cfxlib.files import read_lines
from cfxlib.words import counted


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
    samples, names = [], dict(_rows(root / "images.txt", int, str))
    for file, found in {
        "part_locs.txt": keypoints,
        "image_attribute_labels.txt": attributes,
    }.items():
        _refuse_if_cut(f"{root}: {file}", found, names)
    for image, name in names.items():
        if class_of.get(image) not in label_of or image not in in_train:
            raise CfxError(f"{root}: image {image} ({name}) has no listed class or no split.")
        samples.append(
            FileSample(
                name=name,
                label=label_of[class_of[image]],
                train=bool(in_train[image]),
                path=root / "images" / name,
                keypoints=np.array([*filter(None, keypoints[image])]).reshape(-1, 3)
                if parts
                else None,
                mask_path=masks and (masks / name).with_suffix(".png"),
                attributes=frozenset(filter(None, attributes[image])) if attributes else None,
            )
        )
    families = tuple(name.split()[-1].capitalize() for name in classes)
    unlisted = len(class_of.keys() - names)
    rest = (f"{counted(unlisted, 'photo')} that images.txt lacks",) if unlisted else ()
    name = f"CUB, {len(classes)} species"
    return Dataset(name, classes, tuple(samples), parts, families, passed_over=rest)


def _refuse_if_cut(file: str, rows: dict[int, list[Any]], images: dict[int, str]) -> None:
    """Every image has lines in such a file, and the last as many as all the others."""
    counts = [len(rows.get(image, ())) for image in images]
    if rows and (0 in counts or (len(set(counts[:-1])) == 1 and counts[-1] < counts[0])):
        name = list(images.values())[counts.index(min(counts))]
        raise CfxError(f"{file} lacks lines for {name}. Was the file cut short?")


def _keypoints(folder: Path) -> tuple[tuple[str, ...], dict[int, list[Any]]]:
    """The parts, and for each line of an image its (x, y, part), or None where it is hidden."""
    points: dict[int, list[Any]] = defaultdict(list)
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
        points[image].append((x, y, parts.index(merged[part])) if seen else None)
    return parts, points


def _attributes(root: Path) -> dict[int, list[Any]]:
    present: dict[int, list[Any]] = defaultdict(list)
    labels = root / "attributes" / "image_attribute_labels.txt"
    # The archive leaves the attributes' names beside its main folder.
    names = _first(root / "attributes" / "attributes.txt", root.parent / "attributes.txt")
    if names and labels.exists():
        described = {key: tuple(name.split("::", 1)) for key, name in _rows(names, int, str)}
        for image, attribute, is_present, _ in _rows(labels, int, int, int, str):
            if attribute not in described:
                raise CfxError(f"{labels} uses attribute {attribute}, which {names} lacks.")
            present[image].append(described[attribute] if is_present else None)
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
