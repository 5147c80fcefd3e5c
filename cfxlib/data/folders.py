"""Photos labelled by their folders, and ImageNet's validation set."""

import csv
import random
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from cfxlib.data.dataset import Dataset, FileSample
from cfxlib.data.photos import photos_in
from cfxlib.errors import CfxError

WORDNET_ID = re.compile(r"(n\d{8})[-_ ]?(.*)")
IMAGENET_LABELS = "LOC_val_solution.csv"
HELD_OUT = ("test", "val", "valid", "validation")


def load_folders(root: Path) -> Dataset:
    """A folder a class, under `train/` and `test/` (or `val/`), or else split in halves."""
    held_out = next((root / name for name in HELD_OUT if (root / name).is_dir()), None)
    if held_out and (root / "train").is_dir():
        return _dataset(root, _by_folder(root / "train"), _by_folder(held_out))
    return _split(root, _by_folder(root), train_share=0.5)


def load_imagenet(root: Path) -> Dataset:
    """Validation photos with Kaggle's label file. As in CoLa-DCE, 90% serve as references."""
    paths = {path.stem: path for path in photos_in(root) if "_val_" in path.stem}
    photos = defaultdict(list)
    with (root / IMAGENET_LABELS).open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if not (row.get("ImageId") and row.get("PredictionString")):
                raise CfxError(f"{IMAGENET_LABELS} needs ImageId and PredictionString, got {row}.")
            if path := paths.get(row["ImageId"].strip()):
                photos[row["PredictionString"].split()[0]].append(path)
    return _split(root, photos, train_share=0.9)


def class_names(folders: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Readable names, and WordNet ids if every folder's name starts with one."""
    matches = [match for name in folders if (match := WORDNET_ID.fullmatch(name))]
    if len(matches) < len(folders):
        return tuple(unicodedata.normalize("NFC", name) for name in folders), ()
    return tuple((m[2] or m[1]).replace("_", " ") for m in matches), tuple(m[1] for m in matches)


def _by_folder(root: Path) -> dict[str, list[Path]]:
    photos = defaultdict(list)
    for path in photos_in(root):
        if path.parent != root:
            photos[path.relative_to(root).parts[0]].append(path)
    return photos


def _split(root: Path, photos: dict[str, list[Path]], train_share: float) -> Dataset:
    train, test = {}, {}
    for name, paths in photos.items():
        shuffled = random.Random(0).sample(sorted(paths), len(paths))
        cut = int(len(paths) * train_share)
        train[name], test[name] = sorted(shuffled[:cut]), sorted(shuffled[cut:])
    return _dataset(root, train, test)


def _dataset(root: Path, train: dict[str, list[Path]], test: dict[str, list[Path]]) -> Dataset:
    folders = sorted(train | test)
    if len(folders) < 2:
        raise CfxError(f"{root} needs a folder of photos for each class, and 2 classes or more.")
    samples = tuple(
        FileSample(name=path.relative_to(root).as_posix(), label=label, train=in_train, path=path)
        for in_train, photos in ((True, train), (False, test))
        for label, folder in enumerate(folders)
        for path in photos.get(folder, [])
    )
    classes, ids = class_names(folders)
    return Dataset(root.resolve().name, classes, samples, wordnet_ids=ids)
