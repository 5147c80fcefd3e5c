"""`load_dataset`: any supported layout from its folder."""

from pathlib import Path
from typing import Any

from cfxlib.cache import cache_dir
from cfxlib.data.cub import load_cub
from cfxlib.data.dataset import Dataset
from cfxlib.data.dogs import load_dogs
from cfxlib.data.downloads import download
from cfxlib.data.folders import IMAGENET_LABELS, load_folders, load_imagenet
from cfxlib.data.torch_datasets import load_torch_dataset
from cfxlib.data.toybirds import load_toybirds
from cfxlib.errors import CfxError


def load_dataset(source: Any = "toybirds") -> Dataset:
    """Load a data set. Printing it says which classes and how many photos were found.

    :param source: `"toybirds"`; `"ants-bees"`, which downloads 45 MB; a folder of CUB, Stanford
        Dogs or ImageNet's validation set; a folder with a folder for each class; or a
        torchvision-style `Dataset`.
    """
    if isinstance(source, Dataset):
        return source
    if not isinstance(source, str | Path):
        return load_torch_dataset(source)
    if source == "toybirds":
        return load_toybirds()
    root = Path(source).expanduser()
    if source == "ants-bees" and not root.exists():
        root = download("ants-bees", cache_dir("data", "ants-bees"))
    if not root.is_dir():
        raise CfxError(f"The data folder {source} does not exist.")
    for cub in (root, root / "CUB_200_2011"):
        if (cub / "images.txt").exists():
            return load_cub(cub)
    if (root / "train_list.mat").exists() or any(root.glob("StanfordExtra*.json")):
        return load_dogs(root)
    if (root / IMAGENET_LABELS).exists():
        return load_imagenet(root)
    return load_folders(root)
