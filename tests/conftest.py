import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from PIL import Image
from torch import nn

import cfxlib
from cfxlib.data.toybirds import load_toybirds

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


# Chapter 1 fills the cache while other tests run. Short tests then even out the two processes,
# and the book needs every chapter.
ORDER = (
    "papermill[01",
    "tests/d",
    "tests/evaluation",
    "papermill[05",
    "papermill[",
    "",
    "test_book.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_chapter = "papermill[" in item.name
        group = item.callspec.id if is_chapter else item.path.name
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: ORDER.index(next((n for n in ORDER if n and n in item.nodeid), "")))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("CFX_TEST_DATA")
    if not folder:
        pytest.skip("needs real photos: set CFX_TEST_DATA to their folder")
    return Path(folder)


@pytest.fixture(scope="module")
def browser():
    path = (
        os.environ.get("CFX_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    if not path:
        pytest.skip("needs Chromium on the PATH or in CFX_BROWSER")
    from playwright.sync_api import sync_playwright  # `make gpu` runs without it

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CFX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def birds():
    """Part of the default toybirds, so that the chapters and the tests share cached features."""
    return load_toybirds(train=10, test=4)


@pytest.fixture(scope="session")
def resnet18():
    return cfxlib.load_classifier("resnet18", geometry=cfxlib.Geometry(), device="cpu")


@pytest.fixture(scope="session")
def resnet50():
    return cfxlib.load_classifier("resnet50", geometry=cfxlib.Geometry(), device="cpu")


@pytest.fixture(scope="session")
def vgg16():
    return cfxlib.load_classifier("vgg16", geometry=cfxlib.Geometry(), device="cpu")


@pytest.fixture(scope="session")
def bird_clf(resnet18, birds):
    return cfxlib.fit_head(resnet18, birds)


@pytest.fixture(scope="session")
def images(birds):
    return torch.stack([sample.view().image for sample in birds.test[:4]])


@pytest.fixture(scope="session")
def bird_folders(tmp_path_factory, birds):
    """Three species as a user would keep them: a folder of PNG files for each."""
    root = tmp_path_factory.mktemp("birds")
    for number, sample in enumerate(birds.train):
        if sample.label in (0, 3, 6):
            (root / birds.classes[sample.label]).mkdir(exist_ok=True)
            sample.load().photo.save(root / birds.classes[sample.label] / f"{number:03}.png")
    return root


@pytest.fixture
def colour_network():
    """A network whose class is the strongest of red, green and blue."""
    network = nn.Sequential(
        nn.AvgPool2d(32), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3)
    )
    network[3].load_state_dict({"weight": 4 * torch.eye(3), "bias": torch.zeros(3)})
    return network


@pytest.fixture
def colour_clf(colour_network):
    options = {"classes": ["red", "green", "blue"], "mean": (0, 0, 0), "std": (1, 1, 1)}
    return cfxlib.load_classifier(colour_network, device="cpu", **options)


@pytest.fixture
def swatch(tmp_path):
    def write(name, colour, size=(256, 256)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, colour).save(tmp_path / name)
        return tmp_path / name

    return write
