"""Downloading, verifying and unpacking the public data sets."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from cfxlib.errors import CfxError, unknown


@dataclass(frozen=True)
class Archive:
    url: str
    sha256: str
    mirror: str = ""  # tried if `url` fails, and held to the same checksum
    strays: str = ""  # a pattern for files in it that belong to no class


CALTECH, WAYBACK = "https://data.caltech.edu/records", "https://web.archive.org/web"
STANFORD = "http://vision.stanford.edu/aditya86/ImageNetDogs"
ARCHIVES = {
    "ants-bees": (
        Archive(
            "https://download.pytorch.org/tutorial/hymenoptera_data.zip",
            "fbc41b31d544714d18dd1230b1e2b455e1557766e13e67f9f5a7a23af7c02209",
            strays="*/*/*/imageNotFound.gif",
        ),
    ),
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
            f"{WAYBACK}/20250724000413id_/{STANFORD}/images.tar",
        ),
        Archive(
            f"{STANFORD}/lists.tar",
            "34b47cacd9a98b5d150e084f24d29391c084c55272295ec65c85651bc35f4d6c",
            f"{WAYBACK}/20241221112710id_/{STANFORD}/lists.tar",
        ),
    ),
}


def download(name: str, folder: Path, archives: Sequence[Archive] = ()) -> Path:
    """Put the data set in `folder`, which appears only when all is verified and unpacked."""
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
                # Neither kind of archive may write outside the folder.
                kind: dict = {"format": "tar", "filter": "data"}
                kind = {"format": "zip"} if ".zip" in archive.url else kind
                shutil.unpack_archive(_fetched(archive, kept), draft, **kind)
            except (OSError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
                raise CfxError(f"Cannot get {archive.url}: {error}") from error
            for stray in list(draft.glob(archive.strays)) if archive.strays else ():
                stray.unlink()
        (draft / marker).touch()
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)
    shutil.rmtree(kept)
    return folder


def _fetched(archive: Archive, folder: Path) -> str:
    import pooch

    checksum, fetch = f"sha256:{archive.sha256}", pooch.HTTPDownloader(progressbar=True)
    with suppress(OSError, ValueError) if archive.mirror else nullcontext():
        return pooch.retrieve(archive.url, checksum, archive.sha256, folder, downloader=fetch)
    return pooch.retrieve(archive.mirror, checksum, archive.sha256, folder, downloader=fetch)
