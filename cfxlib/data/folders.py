"""Photos labelled by their folders, and ImageNet's validation set."""

import csv
import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from cfxlib.data.dataset import Dataset, FileSample
from cfxlib.data.photos import files_in, is_photo
from cfxlib.errors import CfxError
from cfxlib.words import counted, listed, plain_name

T = TypeVar("T")
Folders = dict[str, list[Path]]  # the photos anywhere under each

WORDNET_ID = re.compile(r"(n\d{8})[-_ ]?(.*)")
IMAGENET_LABELS = "LOC_val_solution.csv"
SPLITS = {  # a word of the folder's name, as in Train, seg_test, valid_set or TestingData
    role: re.compile(rf"(?<![a-z])({words})(set|data|images)?(?![a-z])")
    for role, words in {
        "train": "train|training|trn|trainval",
        "test": "test|testing|tst|holdout",
        "val": "val|valid|validate|validation|dev|eval|evaluation",
    }.items()
}


def load_folders(root: Path) -> Dataset:
    """A folder a class, alone or under folders such as `train/` and `val/`."""
    files = files_in(root)
    photos = list(filter(is_photo, files))
    top, folders = _unwrapped(root, photos)
    inside = {name: _unwrapped(top / name, paths)[1] for name, paths in folders.items()}
    roles = {name: role for name in folders if (role := _role(name))}
    labelled = [name for name in roles if len(inside[name]) > 1]
    # A class may be called "train", and have folders of its own as the other classes do.
    if labelled and 2 * len(labelled) >= sum(len(found) > 1 for found in inside.values()):
        splits = _labelled_splits(top, folders, roles, labelled)
    elif len(roles) == len(folders) > 1:
        raise CfxError(
            f"{root} has the splits {listed(list(roles))}, but no class folders in them."
        )
    else:
        splits = [folders]
    if len({plain_name(name) for split in splits for name in split}) < 2:
        raise CfxError(f"{root} needs a folder of photos for each class, and 2 classes or more.")
    data = _dataset(root, *(splits if len(splits) == 2 else _divided(splits[0], 0.5)))
    used = {path for split in splits for paths in split.values() for path in paths}
    return replace(data, is_halved=len(splits) == 1, passed_over=_passed_over(top, files, used))


def _role(folder: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder).lower()
    return next((role for role, pattern in SPLITS.items() if pattern.search(words)), None)


def _labelled_splits(
    top: Path, folders: Folders, roles: dict[str, str], labelled: list[str]
) -> list[Folders]:
    """The classes of the training split and of the first held-out one, as far as there are any."""
    found: dict[str, Folders] = {}
    for name in labelled:
        if roles[name] in found:
            raise CfxError(f"{top} has several {roles[name]} splits: {listed(labelled)}. Keep one.")
        found[roles[name]] = _unwrapped(top / name, folders[name])[1]
    for name, role in roles.items():  # a held-out split may hold a single class
        classes = _by_folder(top / name, folders[name])
        if classes and classes.keys() <= found.get("train", {}).keys():
            found.setdefault(role, classes)
    known = set(map(plain_name, found.get("train", {})))
    held_out = [found[role] for role in ("test", "val") if role in found]
    # Folders that name none of the classes, such as batches, are no labels.
    held_out = [split for split in held_out if not known or known & set(map(plain_name, split))]
    return [split for split in (found.get("train"), *held_out[:1]) if split]


def _unwrapped(root: Path, photos: list[Path]) -> tuple[Path, Folders]:
    """The folders under `root`, past any that an archive wrapped around them."""
    while len(folders := _by_folder(root, photos)) == 1:
        [(name, photos)] = folders.items()
        root /= name
    return root, folders


def _by_folder(root: Path, photos: list[Path]) -> Folders:
    folders, depth = defaultdict(list), len(root.parts)
    for path in photos:
        if len(path.parts) > depth + 1:
            folders[path.parts[depth]].append(path)
    return folders


def _passed_over(top: Path, files: list[Path], used: set[Path]) -> tuple[str, ...]:
    def kind(path: Path) -> tuple[str, str]:
        if not is_photo(path):
            return f"{path.suffix.lower() or 'other'} file", ""
        folder = path.relative_to(top).parts[:-1] if path.is_relative_to(top) else ()
        return "photo", f" in {folder[0]}/" if folder else " in no class folder"

    kinds = Counter(kind(path) for path in files if path not in used)
    return tuple(counted(n, thing) + where for (thing, where), n in kinds.most_common())


def load_imagenet(root: Path) -> Dataset:
    """Validation photos with Kaggle's label file. As in CoLa-DCE, 90% serve as references."""
    paths = {path.stem: path for path in files_in(root) if "_val_" in path.stem and is_photo(path)}
    photos = defaultdict(list)
    with (root / IMAGENET_LABELS).open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if not (row.get("ImageId") and row.get("PredictionString")):
                raise CfxError(f"{IMAGENET_LABELS} needs ImageId and PredictionString, got {row}.")
            if path := paths.pop(row["ImageId"].strip(), None):
                photos[row["PredictionString"].split()[0]].append(path)
    if len(photos) < 2:
        raise CfxError(f"{root} lacks the photos that {IMAGENET_LABELS} lists.")
    unlabelled = (f"{counted(len(paths), 'photo')} without a label",) if paths else ()
    return replace(_dataset(root, *_divided(photos, 0.9)), name="ImageNet", passed_over=unlabelled)


def class_names(folders: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Readable names, and WordNet ids if every folder's name starts with one."""
    matches = [match for name in folders if (match := WORDNET_ID.fullmatch(name))]
    if len(matches) < len(folders):
        return tuple(unicodedata.normalize("NFC", name) for name in folders), ()
    return tuple((m[2] or m[1]).replace("_", " ") for m in matches), tuple(m[1] for m in matches)


def drawn_for_training(items: Sequence[T], share: float = 0.5) -> set[T]:
    return set(random.Random(0).sample(items, len(items))[: int(len(items) * share)])


def _divided(folders: Folders, share: float) -> tuple[Folders, Folders]:
    train = {name: drawn_for_training(sorted(paths), share) for name, paths in folders.items()}
    test = {name: sorted(set(paths) - train[name]) for name, paths in folders.items()}
    return {name: sorted(paths) for name, paths in train.items()}, test


def _dataset(root: Path, train: Folders, test: Folders) -> Dataset:
    # `val/cats` is the class of `train/Cats`.
    spelled = {plain_name(name): name for name in train if name not in test}
    test = {n if n in train else spelled.get(plain_name(n), n): paths for n, paths in test.items()}
    folders = sorted(train | test)  # ImageFolder's order
    samples = tuple(
        FileSample(name=path.relative_to(root).as_posix(), label=label, train=in_train, path=path)
        for in_train, photos in ((True, train), (False, test))
        for label, folder in enumerate(folders)
        for path in photos.get(folder, [])
    )
    classes, ids = class_names(folders)
    return Dataset(root.resolve().name, classes, samples, wordnet_ids=ids)
