import hashlib
import io
import shutil
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from layouts import write_cub, write_dogs

from cfxlib import CfxError, load_dataset
from cfxlib.data.downloads import ARCHIVES, Archive, download


@pytest.fixture
def serve(tmp_path):
    """Packs members into an archive on a loopback server."""
    (served := tmp_path / "served").mkdir()
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def address(name):
        checksum = hashlib.sha256((served / name).read_bytes()).hexdigest()
        return Archive(f"http://127.0.0.1:{server.server_port}/{name}?download=1", checksum)

    def pack(name, *members):
        if name.endswith(".zip"):
            [folder] = members
            shutil.make_archive(
                served / name.removesuffix(".zip"), "zip", folder.parent, folder.name
            )
            return address(name)
        with tarfile.open(served / name, "w:gz" if name.endswith("gz") else "w") as archive:
            for member in members:
                if isinstance(member, tarfile.TarInfo):
                    archive.addfile(member, io.BytesIO())
                else:
                    archive.add(member, member.name)
        return address(name)

    yield pack
    server.shutdown()
    server.server_close()


def test_cub_arrives_whole_and_only_once(tmp_path, birds, serve):
    source = write_cub(tmp_path / "source", birds)
    main = serve("CUB_200_2011.tgz", source / "CUB_200_2011", source / "attributes.txt")
    archives = [main, serve("segmentations.tgz", source / "segmentations")]
    view = load_dataset(download("cub", tmp_path / "cub", archives)).test[0].view()
    assert view.mask.any() and view.attributes
    (tmp_path / "served/CUB_200_2011.tgz").unlink()
    assert download("cub", tmp_path / "cub", archives) == tmp_path / "cub"


def test_dogs_arrive_from_a_mirror_when_their_address_is_dead(tmp_path, birds, serve):
    source = write_dogs(tmp_path / "source", birds)
    archives = [serve("images.tar", source / "Images"), serve("lists.tar", *source.glob("*.mat"))]
    archives[0] = replace(
        archives[0], url=archives[0].url.replace("images", "gone"), mirror=archives[0].url
    )
    assert len(load_dataset(download("dogs", tmp_path / "dogs", archives)).test) == 12


def test_ants_and_bees_arrive_by_name(tmp_path, swatch, serve, empty_cache, monkeypatch):
    for name in ("train/ants", "train/bees", "val/ants", "val/bees"):
        swatch(f"hymenoptera_data/{name}/1.jpg", "red")
    swatch("hymenoptera_data/train/ants/imageNotFound.gif", "white")
    archive = serve("hymenoptera_data.zip", tmp_path / "hymenoptera_data")
    [real] = ARCHIVES["ants-bees"]
    monkeypatch.setitem(ARCHIVES, "ants-bees", [replace(archive, strays=real.strays)])
    assert str(load_dataset("ants-bees")) == (
        "ants-bees has 2 classes (ants; bees) and 2 training and 2 test photos."
    )


@pytest.mark.parametrize("fault", ["cut short", "missing", "parent path", "link"])
def test_a_bad_archive_leaves_nothing(tmp_path, serve, fault):
    member = tarfile.TarInfo("../../../escaped" if fault == "parent path" else "second")
    if fault == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    archives = [serve("good.tar", tarfile.TarInfo("first")), serve("bad.tar", member)]
    if fault == "cut short":
        (tmp_path / "served/bad.tar").write_bytes(b"\0" * 100)
    if fault == "missing":
        (tmp_path / "served/bad.tar").unlink()
    with pytest.raises(CfxError, match=r"bad\.tar"):
        download("cub", tmp_path / "cub", archives)
    assert not (tmp_path / "cub").exists()
    assert not list(tmp_path.rglob("escaped"))


def test_a_users_folder_is_refused(tmp_path, serve):
    with pytest.raises(CfxError, match="holds other files"):
        download("cub", tmp_path, [serve("a.tar")])
