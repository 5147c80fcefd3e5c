"""A reader's function as a method: the library checks what it claims, on the saved file."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import cfxlib
from cfxlib import CfxError, Change
from cfxlib.data import dataset

USERS = transforms.Compose(
    [transforms.Resize(80), transforms.CenterCrop(64), transforms.ToTensor()]
)


@pytest.fixture
def clf(colour_network):
    return cfxlib.load_classifier(colour_network, transform=USERS, classes=["red", "green", "blue"])


@pytest.fixture
def photos(swatch):
    return swatch("a.png", "red", (600, 400)), swatch("b.png", "blue")


@pytest.mark.parametrize("rows", [20, 44])
def test_the_saved_file_has_the_photos_size_and_is_what_was_judged(
    clf, colour_network, photos, tmp_path, rows
):
    def top(clf, photo, distractors, target):
        photo[:, :rows] = distractors[0, :, :rows]  # in place, which must harm nothing
        return photo

    result = cfxlib.explain(clf, *photos, method=top)
    saved = Image.open(result.save(tmp_path / "out") / "counterfactual.png")
    theirs = colour_network(USERS(saved)[None]).softmax(1)[0]
    assert saved.size == (600, 400) and result.flipped == result.pixel_flip == (rows > 32)
    assert (int(theirs.argmax()) == 2) == result.flipped
    assert result.probability == pytest.approx(theirs[2].item(), abs=1e-5)
    changed = (np.asarray(saved) != (255, 0, 0)).any(2)
    assert changed.sum() == changed[40 : 40 + 5 * rows, 140:460].sum() == 5 * rows * 320
    assert json.loads((tmp_path / "out/result.json").read_text())["area"] == pytest.approx(
        rows / 64, abs=0.02
    )


def test_a_claim_that_the_file_does_not_bear_out_is_not_reported(clf, photos):
    def two_faced(clf, photo, distractors, target):
        return Change(image=distractors[0], photo=Image.open(photos[0]).copy())

    result = cfxlib.explain(clf, *photos, method=two_faced)
    assert not result.flipped and "did not become" in repr(result)


def test_a_method_may_use_gradients_and_needs_no_distractors(clf, photos):
    def climb(clf, photo, distractors, target):
        photo.requires_grad_()
        clf(photo[None]).log_softmax(1)[0, target].backward()
        return (photo + photo.grad.sign()).clamp(0, 1)

    with torch.inference_mode():
        assert cfxlib.explain(clf, photos[0], target="green", method=climb).flipped


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (lambda clf, photo, distractors, target: None, "must return a picture"),
        (lambda clf, photo, distractors, target: 255 * photo, r"\[0, 1\]"),
        (lambda clf, photo, distractors, target: photo[:, :9], "photo's size"),
        (lambda photo: photo, "must take"),
    ],
)
def test_what_is_no_picture_is_refused(clf, photos, method, cause):
    with pytest.raises(CfxError, match=cause):
        cfxlib.explain(clf, *photos, method=method)


def test_a_full_disk_leaves_the_old_explanation_whole(clf, photos, tmp_path, monkeypatch):
    first, second = (
        cfxlib.explain(clf, *photos, method=lambda clf, photo, others, target, n=n: others[0] / n)
        for n in (1, 2)
    )
    folder = first.save(tmp_path / "out")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    def full(path, *_, **__):
        path.write_bytes(b"{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(OSError, match="No space"):
        second.save(folder, overwrite=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_only_the_distractors_that_are_used_are_kept(clf, photos, swatch, monkeypatch):
    others, viewed, view = (
        [swatch(f"b/{n}.png", (0, n, 255)) for n in range(30)],
        [],
        dataset.FileSample.view,
    )
    monkeypatch.setattr(dataset.FileSample, "view", lambda s, g: viewed.append(s) or view(s, g))

    def first(clf, photo, distractors, target, *, seed, max_distractors=3):
        return distractors[0]

    forwards, backwards = (
        cfxlib.explain(clf, photos[0], o, method=first) for o in (others, others[::-1])
    )
    assert len(viewed) == 2 * 4 and torch.equal(forwards.image, backwards.image)
