"""Toybirds written in the official layouts of the public data sets."""

import json

import numpy as np
from PIL import Image
from pycocotools.mask import encode
from scipy.io import savemat

SPECIES = (0, 1, 6)
SYNSETS = {0: "n01530575", 1: "n01531178", 6: "n01580077"}


def chosen(birds):
    return [(number, s) for number, s in enumerate(birds.samples, 1) if s.label in SPECIES]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, "PNG")


def write_cub(root, birds):
    cub, listed = root / "CUB_200_2011", chosen(birds)
    folder = {k: f"{k + 1:03}.{birds.classes[k].replace(' ', '_')}" for k in SPECIES}
    write(cub / "classes.txt", [(k + 1, folder[k]) for k in SPECIES])
    write(cub / "images.txt", [(n, f"{folder[s.label]}/{n}.jpg") for n, s in listed])
    write(cub / "image_class_labels.txt", [(n, s.label + 1) for n, s in listed])
    write(cub / "train_test_split.txt", [(n, int(s.train)) for n, s in listed])
    write(cub / "parts/parts.txt", [*enumerate(birds.parts, 1), (99, "left wing")])
    points = [(n, int(k) + 1, x, y, 1) for n, s in listed for x, y, k in s.load().keypoints]
    write(cub / "parts/part_locs.txt", points + [(n, 99, 0.0, 0.0, 0) for n, _ in listed])
    known = list(enumerate(sorted({a for _, s in listed for a in s.attributes}), 1))
    write(root / "attributes.txt", [(k, "::".join(a)) for k, a in known])
    labels = [(n, k, int(a in s.attributes), 3, 1.5) for n, s in listed for k, a in known]
    write(cub / "attributes/image_attribute_labels.txt", labels)
    for n, s in listed:
        save(s.load().photo, cub / "images" / folder[s.label] / f"{n}.jpg")
        mask = Image.fromarray(s.load().mask).convert("LA")
        save(mask, root / "segmentations" / folder[s.label] / f"{n}.png")
    return root


def write_dogs(root, birds):
    names, notes = {True: [], False: []}, []
    for n, s in chosen(birds):
        name, drawn = f"{SYNSETS[s.label]}-breed_{s.label}/{n}.jpg", s.load()
        save(drawn.photo, root / "Images" / name)
        names[s.train].append(name)
        joints = [[x, y, 1] for x, y, _ in drawn.keypoints] + [[50, 50, 0]] * 13
        outline = encode(np.asfortranarray(drawn.mask.astype(np.uint8)))["counts"].decode()
        notes.append({"img_path": name, "joints": joints, "seg": outline})
    for train, split in ((True, "train"), (False, "test")):
        savemat(root / f"{split}_list.mat", {"file_list": np.array(names[train], object)[:, None]})
    (root / "StanfordExtra_v12.json").write_text(json.dumps(notes))
    return root


def write_imagenet(root, birds):
    rows = [("ImageId,PredictionString",)]
    for n, s in chosen(birds):
        save(s.load().photo, root / "ILSVRC/Data/CLS-LOC/val" / f"ILSVRC2012_val_{n:08}.JPEG")
        rows.append((f"ILSVRC2012_val_{n:08},{SYNSETS[s.label]} 1 2 3 4",))
    write(root / "LOC_val_solution.csv", rows)
    return root
