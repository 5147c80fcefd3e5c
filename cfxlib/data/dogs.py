"""Stanford Dogs, with StanfordExtra's keypoints and masks where its JSON file is present."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cfxlib.data.dataset import Annotated, Dataset, FileSample
from cfxlib.data.folders import class_names
from cfxlib.data.photos import open_photo
from cfxlib.files import read_json

LEGS = [f"{end} {joint}" for end in ("front", "rear") for joint in ("paw", "knee", "leg top")]
# StanfordExtra's 24 joints in their order, with left and right merged.
JOINTS = [*LEGS, *LEGS, "tail start", "tail end", "ear base", "ear base", "nose", "chin"]
JOINTS += ["ear tip", "ear tip", "eye", "eye", "withers", "throat"]
PARTS = tuple(dict.fromkeys(JOINTS))


@dataclass(frozen=True, eq=False, kw_only=True)
class DogSample(FileSample):
    outline: str | None = None  # COCO's compressed run lengths

    def annotations(self) -> Sequence[object]:
        return [*super().annotations(), self.outline]

    def load(self) -> Annotated:
        from pycocotools.mask import decode

        photo, mask = open_photo(self.path), None
        if self.outline:
            mask = decode({"size": [photo.height, photo.width], "counts": self.outline}) > 0
        return Annotated(photo, self.keypoints, mask)


@dataclass
class Note:
    """What StanfordExtra says of a photo."""

    img_path: str
    joints: list[tuple[float, float, float]]  # x, y, and whether it is visible
    seg: str | None = None


def load_dogs(root: Path) -> Dataset:
    """Load the folder that holds `Images/`. Without the official lists, all is test data."""
    notes: dict[str, Note] = {}
    for path in sorted(root.glob("StanfordExtra*.json")):
        notes |= {note.img_path: note for note in read_json(path, list[Note])}
    in_train = dict.fromkeys(notes, False)
    if (root / "train_list.mat").exists():
        from scipy.io import loadmat

        lists = {split: loadmat(root / f"{split}_list.mat") for split in ("train", "test")}
        in_train = {
            str(row[0][0]): split == "train" for split in lists for row in lists[split]["file_list"]
        }
    folders = sorted({name.split("/")[0] for name in in_train})
    samples = []
    for name, train in in_train.items():
        note, keypoints = notes.get(name), None
        if note:
            joints = [
                (x, y, PARTS.index(JOINTS[i]))
                for i, (x, y, seen) in enumerate(note.joints)
                if seen > 0
            ]
            keypoints = np.array(joints).reshape(-1, 3)
        label, path = folders.index(name.split("/")[0]), root / "Images" / name
        samples.append(
            DogSample(
                name=name,
                label=label,
                train=train,
                path=path,
                keypoints=keypoints,
                outline=note.seg if note else None,
            )
        )
    classes, ids = class_names(folders)
    parts = PARTS if notes else ()
    return Dataset(f"Stanford Dogs, {len(classes)} breeds", classes, tuple(samples), parts, (), ids)
