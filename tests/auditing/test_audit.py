"""A whole audit, of a model that was fitted with a tag on one class."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix
from torchvision import transforms

import cfxlib
from cfxlib.auditing import audit as auditing
from cfxlib.cli import main
from cfxlib.data.tags import tagged_pair
from cfxlib.data.toybirds import load_toybirds

NAMES = ["<img src=x onerror=alert(1)> & 'ruby'", '{{ 7 * 7 }} "sooty"']  # as folders, sorted
QUICK = {"grafts": 0, "surveyed": 0}


@pytest.fixture(scope="module")
def finches():
    return load_toybirds(train=10, test=10)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, finches):
    """Each class has a test photo of the other in its folder, and one photo is in both splits."""
    root, pair = tmp_path_factory.mktemp("finches"), tagged_pair(finches, *finches.classes[:2])
    for number, sample in enumerate(pair.samples):
        label = sample.label ^ (number >= len(pair.samples) - 2)
        path = root / ("train" if sample.train else "val") / str(label) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        sample.load().photo.save(path)
    Image.open(root / "val/1/21.png").resize((180, 180)).save(root / "train/1/small.jpg")
    return root


@pytest.fixture(scope="module")
def cheat(resnet18, folder):
    return cfxlib.fit_head(resnet18, replace(cfxlib.load_dataset(folder), classes=tuple(NAMES)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, cheat, folder):
    data = replace(cfxlib.load_dataset(folder), classes=tuple(NAMES))
    return cfxlib.audit(cheat, data, grafts=1, surveyed=1).save(tmp_path_factory.mktemp("audit"))


@pytest.fixture(scope="module")
def found(saved):
    return json.loads((saved / "audit.json").read_text())


def test_the_counts_are_those_of_the_users_own_code(found, cheat, folder):
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    own = transforms.Compose([*steps, transforms.Normalize(cheat.mean, cheat.std)])
    paths = sorted(folder.glob("val/*/*"))
    said = cheat.network(torch.stack([own(Image.open(path)) for path in paths])).argmax(1).tolist()
    truth = [int(path.parent.name) for path in paths]
    counts = confusion_matrix(truth, said)
    assert found["accuracy"] == pytest.approx(counts.trace() / len(paths))
    wrong = {
        p.relative_to(folder).as_posix()
        for p, s in zip(paths, said, strict=True)
        if str(s) != p.parent.name
    }
    assert {mistake["photo"] for mistake in found["mistakes"]} == wrong and len(wrong) >= 2
    confusions = {NAMES.index(one["label"]): one["count"] for one in found["confusions"]}
    assert confusions == {0: counts[0, 1], 1: counts[1, 0]}
    sureness = [mistake["probability"] for mistake in found["mistakes"]]
    assert sureness == sorted(sureness, reverse=True)


def test_the_tag_the_wrong_labels_and_the_copy_are_found(found):
    [mark] = found["shortcuts"]
    assert (mark["kind"], mark["classes"], mark["place"]) == ("mark", NAMES, "at the top left")
    assert mark["trials"]["added"]["changed"] > mark["trials"]["added"]["control"] + 2
    assert found["findings"][0]["text"].startswith("Shortcut")
    doubted = {mistake["photo"] for mistake in found["mistakes"] if mistake["label_in_doubt"]}
    assert doubted == {"val/1/38.png", "val/0/39.png"}
    assert found["duplicates"] == [{"test": "val/1/21.png", "train": "train/1/small.jpg"}]
    assert found["mistakes"][0]["graft"]["flipped"] and found["mistakes"][1]["graft"] is None
    assert "data:image" not in json.dumps(found)


def test_a_tag_that_the_model_cannot_see_is_no_shortcut(resnet18, finches, folder):
    honest = cfxlib.fit_head(resnet18, finches.subset([0, 1]))

    def blind(inputs):  # to the tag's corner
        inputs = inputs.clone()
        inputs[:, :, :80, :80] = 0
        return honest.network(inputs)

    clf = cfxlib.load_classifier(
        blind, geometry=cfxlib.Geometry(), mean=honest.mean, std=honest.std
    )
    report = cfxlib.audit(clf, folder, **QUICK)
    assert report.shortcuts == [] and any("not shown to use it" in text for text in report.findings)


def test_a_second_call_repeats_no_work(saved, found, cheat, folder, monkeypatch):
    for name in ("explain", "survey", "try_shortcuts"):
        monkeypatch.setattr(auditing, name, None)
    data = replace(cfxlib.load_dataset(folder), classes=tuple(NAMES))
    again = cfxlib.audit(cheat, data, grafts=1, surveyed=1)
    assert again.to_dict() == found
    with pytest.raises(cfxlib.CfxError, match="exists already"):
        again.save(saved)


def test_pictures_with_no_object_are_not_tested(tmp_path, colour_network, capsys):
    noise = torch.Generator().manual_seed(0)
    for number in range(24):
        pixels = 60 * torch.rand(128, 128, 3, generator=noise)
        pixels[..., number % 3] += 120
        (path := tmp_path / f"data/{number % 3}/{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels.byte().numpy()).save(path)
    shutil.move(tmp_path / "data/0/0.png", tmp_path / "data/1")
    torch.jit.script(colour_network).save(tmp_path / "model.pt")
    command = ["audit", "--data", tmp_path / "data", "--model", tmp_path / "model.pt"]
    command += ["--size", 224, 224, "--mean", 0, "--std", 1, "--surveyed", 1]
    assert main([*map(str, command), "--out", str(tmp_path / "out")]) == 0
    report, printed = json.loads((tmp_path / "out/audit.json").read_text()), capsys.readouterr().out
    assert {test["verdict"] for test in report["tests"]} == {"not tested"}
    assert "was not tested" in printed and "No shortcut" not in printed
    assert (report["right"], report["of"], report["duplicates"]) == (23, 24, None)


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_works_offline_and_keeps_names_as_text(saved, found, browser, width):
    page = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page()
    problems = []
    for event in ("requestfailed", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.goto((saved / "report.html").as_uri())
    assert all(name in page.locator("#findings").inner_text() for name in NAMES)
    assert page.evaluate("[...document.images].every(i => i.src.startsWith('data:'))")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    shown = page.locator(".mistake:visible")
    assert shown.count() == len(found["mistakes"])
    first, last = found["confusions"]
    option = f"{first['label']} taken for {first['said']} ({first['count']})"
    page.locator("#filter").select_option(label=option)
    assert shown.locator("b").all_inner_texts() == [first["label"], first["said"]] * first["count"]
    page.locator("[data-show]").last.click()
    assert shown.locator("b").all_inner_texts() == [last["label"], last["said"]] * last["count"]
    page.locator("#filter").select_option("all")

    small = page.locator(".mistake img").first
    small.click()
    large = page.locator("dialog[open] img").first
    assert large.bounding_box()["width"] > 1.5 * small.bounding_box()["width"]
    large.click()
    assert not page.locator("dialog[open]").count() and not problems
