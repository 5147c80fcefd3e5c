import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import cfxlib
from cfxlib import CfxError, target_choice
from cfxlib.cli import main
from cfxlib.plots.style import png
from cfxlib.plots.swaps import swap_player
from cfxlib.words import short


@pytest.fixture(scope="module")
def saved(bird_clf, tmp_path_factory):
    return str(bird_clf.save(tmp_path_factory.mktemp("model")))


def test_the_target_is_what_the_model_takes_the_distractors_for(colour_clf, swatch):
    distractors = [
        swatch(f"{n}.png", colour) for n, colour in enumerate(["red", "lime", "blue", "navy"])
    ]
    result = cfxlib.explain(colour_clf, swatch("query.png", "red"), distractors, method="goyal")
    assert (result.source, result.target, result.flipped, result.pixel_flip) == (
        "red",
        "blue",
        True,
        True,
    )
    assert len(result.edits) == 25  # more than half of the 49 cells
    assert {edit.distractor for edit in result.edits} == {2}  # its place among those given
    assert "2 of 4 distractors were left out" in result.notes[0]


def test_paths_images_and_tensors_agree(bird_clf, bird_folders):
    paths = [min((bird_folders / name).iterdir()) for name in ("Ruby Finch", "Azure Jay")]
    forms = [
        paths,
        [Image.open(path).copy() for path in paths],
        [np.asarray(Image.open(path)) for path in paths],
        [bird_clf.geometry.image(p)[None] for p in paths],
    ]
    first, *others = (
        cfxlib.explain(bird_clf, *form, method="goyal", shortlist=8).edits for form in forms
    )
    assert first and others == [first] * 3


def test_the_callers_inference_mode_does_not_matter(colour_network, swatch):
    with torch.inference_mode():
        photos = swatch("a.png", "red"), swatch("b.png", "blue")
        assert cfxlib.explain(colour_network, *photos, method="goyal", shortlist=4).flipped


def test_a_folder_for_each_class_picks_target_and_distractors(colour_clf, swatch, tmp_path):
    for name, colour in {"Red": "red", "green": "lime", "BLUE": "blue"}.items():
        swatch(f"{name}/0.png", colour)
    purplish, mistaken = swatch("Red/1.png", (200, 0, 150)), swatch("green/1.png", (200, 100, 150))
    assert cfxlib.explain(colour_clf, purplish, tmp_path, method="goyal").target == "blue"
    error = cfxlib.explain(colour_clf, mistaken, data=tmp_path, method="goyal")
    assert (error.source, error.target, error.flipped) == ("red", "green", True)
    assert "true class" in error.notes[0]


def test_requests_that_make_no_sense_are_explained(colour_clf, swatch, monkeypatch):
    red, blue = swatch("red.png", "red"), swatch("blue.png", "blue")
    monkeypatch.setattr(target_choice, "MAX_DISTRACTORS", 2)
    for distractors, target, message in (
        (blue, "RED", "already takes the photo for the target"),
        (red, None, "every distractor for 'red'"),
        (blue, "green", "takes no distractor for 'green'. It sees: blue"),
        (blue, "bleu", "Did you mean: blue"),
        (None, "blue", "Give distractors"),
        ([blue] * 3, None, "over the limit of 2"),
        (torch.zeros(2, 224, 224, 3), None, "shape"),
    ):
        with pytest.raises(CfxError, match=message):
            cfxlib.explain(colour_clf, red, distractors, target, method="goyal")


def test_names_stay_text(colour_network, swatch):
    names = [r"_$\frac$", "b", '<script>"&']
    clf = cfxlib.load_classifier(colour_network, classes=names)
    result = cfxlib.explain(
        clf, swatch("a.png", (140, 0, 90)), swatch("b.png", "blue"), method="goyal"
    )
    figure = result.figure()
    assert png(figure).startswith(b"\x89PNG")  # as a formula, the first name would raise
    assert [text.get_text() for text in figure.axes[-1].get_legend().get_texts()] == names[::2]
    assert "<script>" not in swap_player(result.details, names)


@pytest.mark.parametrize("method", ["graft", "goyal", "wsae", "cola-dce"])
def test_cfx_explain_on_photos_without_annotations(saved, bird_folders, tmp_path, method, capsys):
    photo, others = (
        min((bird_folders / "Ruby Finch").iterdir()),
        sorted((bird_folders / "Azure Jay").iterdir()),
    )
    command = ["explain", str(photo), "--distractors", *map(str, others[:3]), "--model", saved]
    command += ["--method", method, "--out", str(tmp_path), *["-s", "t", "1"] * (method == "wsae")]
    assert main(command) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["source"], result["target"]) == ("Ruby Finch", "Azure Jay")
    assert len(result["concepts"]) == 20 if method == "cola-dce" else result["flipped"]
    assert Image.open(tmp_path / "explanation.png").width > 900
    assert main(command) == 1 and "exists already" in capsys.readouterr().err


def test_cfx_explain_flips_the_stock_resnet_on_real_dogs(real_data, tmp_path):
    photo, others = (
        real_data / "dog-breeds/n02085936-Maltese_dog/n02085936_10073.jpg",
        real_data / "dog-breeds/n02098413-Lhasa",
    )
    assert main(["explain", str(photo), "--distractors", str(others), "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["flipped"] and result["target"].startswith("Lhasa")
    network, saved = (
        timm.create_model("resnet50.a1_in1k", pretrained=True).eval(),
        Image.open(tmp_path / "counterfactual.png"),
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert network(transform(saved)[None]).argmax() == 204 and saved.size == Image.open(photo).size
    assert result["distractors"][result["parts"][0]["distractor"]].startswith(str(others))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.jpg"], "gone.jpg does not exist"),
        (["--method", "wsea"], "Did you mean: wsae"),
        (["--method", "goyal", "-s", "shortlst", "3"], "Did you mean: shortlist"),
        (["--model", "./gone"], "not a saved classifier"),
        (["--model", "resnet18", "--checkpoint", "gone.pt"], "Cannot read the checkpoint"),
        (["--device", "abacus"], "No device"),
        (["-s", "method", "goyal"], "Unknown setting 'method'"),
        (["--method", "wsae", "-s", "temperature", "1e-60"], "temperature = 1e-60"),
        (["--size", "224"], "--size 224 224 for Resize"),
        (["--size", "200", "--crop", "224"], "does not fit"),
        (["--mean", "0.5", "0.5"], "--mean takes 1 or 3 numbers"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, arguments, cause):
    assert main(["explain", *arguments, "--out", str(tmp_path / "out")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "out").exists()


def test_no_network_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-m", "cfxlib.cli", "explain"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "check its name and the network" in line


def test_a_hub_that_stalls_gets_one_line(tmp_path, monkeypatch):
    class Stalling(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {
                "ETag": "a" * 64,
                "X-Repo-Commit": "b" * 40,
                "Content-Length": 9,
            }.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            time.sleep(1.5)

    with ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
        hasty = (
            "import sys, time, cfxlib.cli; time.sleep = id; sys.exit(cfxlib.cli.main(['explain']))"
        )
        done = subprocess.run(
            [sys.executable, "-c", hasty], capture_output=True, text=True, cwd=tmp_path
        )
        server.shutdown()
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "timed out" in line


def test_names_keep_their_commas_and_their_letters(colour_network, swatch, recwarn):
    clf = cfxlib.load_classifier(
        colour_network, classes=["Warbler, Yellow", "黄莺", "Warbler, Pine"]
    )
    red = swatch("a.png", "red")
    said = [cfxlib.explain(clf, red, swatch("b.png", c), method="scout") for c in ("blue", "lime")]
    assert said[0].outcome.startswith("Warbler, Yellow did not become Warbler, Pine")
    headline = said[1].figure().get_suptitle()
    assert ("黄莺" in headline or "HuangYing" in headline) and said[1]._repr_png_()
    assert not [warning for warning in recwarn if "lyph" in str(warning.message)]
    assert short("Lhasa, Lhasa apso") == "Lhasa"


def test_help_imports_no_torch():
    code = "import sys, cfxlib.cli; cfxlib.cli.build_parser(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_fine_grid_gets_a_short_shortlist_unless_one_is_asked_for(colour_network, swatch):
    photos = swatch("a.png", "red"), swatch("b.png", "blue")
    photos += (None, "partswap")
    assert cfxlib.explain(colour_network, *photos, max_edits=1).settings["shortlist"] == 64
    colour_network[0] = torch.nn.AvgPool2d(16)
    assert cfxlib.explain(colour_network, *photos, max_edits=1).details.search.candidates <= 4
    asked = cfxlib.explain(colour_network, *photos, max_edits=1, shortlist=64)
    assert asked.settings["shortlist"] == 64


@pytest.mark.parametrize("method", ["graft", "goyal"])
@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_code_that_loads_grey_files_as_they_are_reads_the_counterfactual(tmp_path, depth, method):
    def load(path):
        return torch.from_numpy(np.asarray(Image.open(path)) / white).float()[None, None]

    white, rng = np.iinfo(depth).max, np.random.default_rng(0)
    for name, level in {"dark": 0.35, "bright": 0.9}.items():
        grain = rng.uniform(-0.05, 0.05, (64, 64))
        Image.fromarray((white * (level + grain)).astype(depth)).save(tmp_path / f"{name}.png")
    layers = [torch.nn.AvgPool2d(16), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    network = torch.nn.Sequential(*layers, torch.nn.Linear(1, 2))
    scores = {"weight": torch.tensor([[0.0], [20]]), "bias": torch.tensor([8.0, 0])}
    network[3].load_state_dict(scores)
    clf = cfxlib.load_classifier(network, geometry=cfxlib.Geometry((64, 64)), mean=0, std=1)

    result = cfxlib.explain(clf, tmp_path / "dark.png", tmp_path / "bright.png", method=method)
    before, after = load(tmp_path / "dark.png"), load(result.save(tmp_path) / "counterfactual.png")
    assert (network(before).argmax(), network(after).argmax()) == (0, 1)
    assert torch.allclose(network(after).softmax(1)[0], result.after, atol=0.01)
    assert (before == after).float().mean() > 0.2  # to the last of the 16 bits


def test_a_grey_photo_that_gains_colour_is_saved_in_colour(colour_clf, swatch, tmp_path):
    Image.new("L", (256, 256), 90).save(tmp_path / "grey.png")
    cfxlib.explain(colour_clf, tmp_path / "grey.png", swatch("b.png", "blue")).save(tmp_path)
    assert (
        colour_clf(colour_clf.geometry.image(tmp_path / "counterfactual.png")[None]).argmax() == 2
    )
