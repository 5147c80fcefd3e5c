import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from torchvision.transforms import v2

from cfxlib import CfxError, Geometry
from cfxlib.data import photos
from cfxlib.data.geometry import cell_box, cell_of
from cfxlib.data.photos import list_photos, open_photo


@pytest.fixture(scope="module")
def plain(birds):
    return birds.test[0].load().photo.crop((0, 20, 256, 220))


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (256, 256), (120, 90), (1001, 257)])
def test_the_crop_is_torchvisions(plain, size):
    photo = plain.resize(size)
    theirs = v2.Compose([v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()])(photo) / 255
    assert torch.equal(Geometry().image(photo), theirs)
    assert (Geometry(in_one_pass=True).image(photo) - theirs).abs().max() <= 2.01 / 255


@given(st.integers(200, 900), st.integers(200, 900), st.floats(-0.4, 0.4), st.floats(-0.4, 0.4))
def test_points_masks_and_pixels_land_together(width, height, across, down):
    x, y = (
        round(width / 2 + across * min(width, height)),
        round(height / 2 + down * min(width, height)),
    )
    mask = np.zeros((height, width), bool)
    mask[y - 5 : y + 5, x - 5 : x + 5] = True
    [point] = Geometry().points(np.array([[x, y, 0]]), (width, height))
    for blob in (Geometry().mask(mask), Geometry().image(Image.fromarray(mask))[0] > 0.5):
        assert torch.dist(blob.nonzero().float().mean(0).flip(0) + 0.5, point[:2]) < 1


def test_points_outside_the_crop_are_dropped():
    kept = Geometry().points(np.array([[5, 128, 0], [128, 128, 1]]), (256, 256))
    assert kept.tolist() == [[112, 112, 1]]


def test_cells_are_row_major():
    assert cell_of(
        torch.tensor([[33.0, 0], [0, 33], [223.9, 223.9]]), (224, 224), (7, 7)
    ).tolist() == [
        1,
        7,
        48,
    ]
    assert cell_box(9, (112, 224), (7, 7)) == (64, 16, 32, 16)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_phone_photo_is_turned_upright(plain, tmp_path, orientation):
    turn = Image.Transpose
    stored = {
        2: turn.FLIP_LEFT_RIGHT,
        3: turn.ROTATE_180,
        4: turn.FLIP_TOP_BOTTOM,
        5: turn.TRANSPOSE,
    }
    stored |= {6: turn.ROTATE_90, 7: turn.TRANSVERSE, 8: turn.ROTATE_270}
    exif = Image.Exif()
    exif[0x0112] = orientation
    (plain.transpose(stored[orientation]) if orientation > 1 else plain).save(
        tmp_path / "a.png", exif=exif
    )
    assert open_photo(tmp_path / "a.png").tobytes() == plain.tobytes()


def test_every_kind_of_file_gives_the_plain_picture(plain, tmp_path):
    grey, palette = ImageOps.grayscale(plain), plain.quantize(200)
    kinds = {
        "grey.png": (grey, grey, {}),
        "16 bit.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "cmyk.tif": (plain.convert("CMYK"), plain, {}),
        "palette.gif": (palette, palette, {}),
        "opaque.png": (plain.convert("RGBA"), plain, {}),
        "clear.png": (Image.new("RGBA", (9, 9)), Image.new("RGB", (9, 9), "white"), {}),
        "mésange à l'aube.WEBP": (plain, plain, {"lossless": True}),
        "really a png.JPG": (plain, plain, {"format": "PNG"}),
    }
    for name, (stored, expected, options) in kinds.items():
        stored.save(tmp_path / name, **options)
        assert open_photo(tmp_path / name).tobytes() == expected.convert("RGB").tobytes(), name
    for junk in ("notes.txt", "._grey.png", ".thumbnails/a.png"):
        (tmp_path / junk).parent.mkdir(exist_ok=True)
        (tmp_path / junk).write_text("not a photo")
    assert [path.name for path in list_photos(tmp_path)] == sorted(kinds)


def test_arrays_and_tensors_are_photos(plain):
    pixels, grey = np.asarray(plain), ImageOps.grayscale(plain)
    first = pixels.transpose(2, 0, 1)
    for held in (
        pixels,
        pixels / 255,
        first,
        torch.tensor(first),
        np.asarray(plain.convert("RGBA")),
    ):
        assert open_photo(held).tobytes() == plain.tobytes()
    assert open_photo(np.asarray(grey)).tobytes() == grey.convert("RGB").tobytes()


def test_the_awkward_files(real_data):
    def read(name):
        return np.asarray(open_photo(real_data / "awkward" / name)).astype(float)

    for name, (clean, error) in {
        "IMG_0001.HEIC": ("clean.png", 4),
        "icc_prophoto.jpg": ("clean.png", 4),
        "photoshop_xmp.png": ("clean.png", 0),
        "g16_miniswhite.tif": ("clean_grey.png", 0),
        "gfloat01.tif": ("clean_grey.png", 0),
    }.items():
        assert np.abs(read(name) - read(clean)).mean() <= error, name
    with pytest.raises(CfxError, match=r"g12in16\.png.*0 to 4080.*unclear which is white"):
        read("g12in16.png")


def test_a_colour_profile_is_applied_once(plain, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile under another name, with its red and blue primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for mode, profile, order in (("RGB", swapped, -1), ("RGBA", swapped, -1), ("RGB", b"junk", 1)):
        plain.convert(mode).save(tmp_path / "a.png", icc_profile=profile)
        shown = np.asarray(open_photo(open_photo(tmp_path / "a.png"))).astype(int)
        assert np.abs(shown - np.asarray(plain)[..., ::order]).max() <= 2


def test_bad_files_are_named(plain, tmp_path, monkeypatch):
    with pytest.raises(CfxError, match="holds no photos"):
        list_photos(tmp_path)
    plain.save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:2000])
    (tmp_path / "text.jpg").write_text("hello")
    for name, cause in {
        "cut.jpg": "truncated",
        "text.jpg": "not a picture",
        "no.jpg": "No such",
    }.items():
        with pytest.raises(CfxError, match=f"{name}.*{cause}"):
            open_photo(tmp_path / name)
    monkeypatch.setattr(photos, "MAX_PIXELS", 100)
    with pytest.raises(CfxError, match="over the limit"):
        open_photo(tmp_path / "whole.jpg")


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (torch.zeros(224, 224, 3), "shape"),
        (torch.full((3, 224, 224), 255.0), r"\[0, 1\]"),
        (torch.full((3, 224, 224), -1.0), r"\[0, 1\]"),
        (torch.ones(3, 224, 224, dtype=torch.int64), "floats"),
        (torch.full((3, 224, 224), torch.nan), "nan"),
    ],
)
def test_a_wrong_tensor_is_refused(tensor, cause):
    with pytest.raises(CfxError, match=cause):
        Geometry().image(tensor)
