"""Downloading, verifying and unpacking the public data sets."""

import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cfxlib.errors import CfxError, unknown


@dataclass(frozen=True)
class Archive:
    url: str
    sha256: str


CALTECH, STANFORD = (
    "https://data.caltech.edu/records",
    "http://vision.stanford.edu/aditya86/ImageNetDogs",
)
ARCHIVES = {
    "cub": (
        Archive(
            f"{CALTECH}/65de6-vp158/files/CUB_200_2011.tgz?download=1",
            "0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
        ),
        Archive(
            f"{CALTECH}/w9d68-gec53/files/segmentations.tgz?download=1",
            "dc77f6cffea0cbe2e41d4201115c8f29a6320ecb04fffd2444f51b8066e4b84f",
        ),
    ),
    "dogs": (
        Archive(
            f"{STANFORD}/images.tar",
            "a443fc2f9a851aa1a7b8e4fa4af94b8459fce2c9f5a2f4dd4669cf9673a4ec58",
        ),
        Archive(
            f"{STANFORD}/lists.tar",
            "34b47cacd9a98b5d150e084f24d29391c084c55272295ec65c85651bc35f4d6c",
        ),
    ),
}


def download(name: str, folder: Path, archives: Sequence[Archive] = ()) -> Path:
    """Put the data set in `folder`, which appears only when all is verified and unpacked."""
    import pooch

    if not archives and name not in ARCHIVES:
        raise unknown("data set", name, ARCHIVES)
    archives, marker = archives or ARCHIVES[name], f".{name}-complete"
    if (folder / marker).exists():
        return folder
    if folder.is_file() or any(folder.glob("*")):
        raise CfxError(f"{folder} holds other files: choose a new folder.")
    kept = folder.with_name(f".{folder.name}-archives")  # verified ones outlive a later failure
    kept.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept) as scratch:
        draft = Path(scratch, "data")
        for archive in archives:
            try:
                fetch = pooch.HTTPDownloader(progressbar=True)
                path = pooch.retrieve(
                    archive.url, f"sha256:{archive.sha256}", path=kept, downloader=fetch
                )
                with tarfile.open(path) as packed:
                    packed.extractall(draft, filter="data")  # refuses what reaches outside
            except (OSError, ValueError, tarfile.TarError) as error:
                raise CfxError(f"Cannot get {archive.url}: {error}") from error
        (draft / marker).touch()
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)
    shutil.rmtree(kept)
    return folder
