import copy
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from layouts import write, write_cub
from PIL import Image

import cfxlib
from cfxlib.evaluation.metrics import summarise
from cfxlib.evaluation.protocol import make_queries
from cfxlib.evaluation.store import Run
from cfxlib.evaluation.tables import measure


def timeless(run):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in run]


def test_the_protocol(tmp_path, swatch, colour_clf):
    # Red is mistaken for blue twice and for green once; green for red; blue never.
    looks = {
        "red": ["red", "red", "blue", "blue", "lime"],
        "green": ["lime", "red"],
        "blue": ["blue"] * 3,
    }
    for name, colours in looks.items():
        swatch(f"train/{name}/0.png", colours[0])
        for number, colour in enumerate(colours):
            swatch(f"test/{name}/{number}.png", colour)
    data = cfxlib.load_dataset(tmp_path)
    queries = make_queries(colour_clf, data)
    found = {q.sample.name: (colour_clf.classes[q.target], len(q.distractors(20))) for q in queries}
    assert found == {
        "test/red/0.png": ("blue", 3),
        "test/red/1.png": ("blue", 3),
        "test/green/0.png": ("red", 2),
    }
    assert make_queries(colour_clf, data, limit=2) == queries[:2]
    everyone = {q.sample.name: q.target for q in make_queries(colour_clf, data, skip=False)}
    assert len(everyone) == 6 and all(everyone[q.sample.name] == q.target for q in queries)
    assert queries[0].distractors(1) == queries[0].distractors(3)[:1]


def test_a_run_cut_anywhere_ends_the_same(tmp_path, bird_clf, birds):
    def evaluate(out, **changes):
        return cfxlib.evaluate(
            birds, "goyal", bird_clf, limit=3, out=tmp_path / out, **{"shortlist": 8} | changes
        )

    whole = evaluate("whole")
    log = whole.log.read_bytes()
    first = next(iter(whole))
    assert (first["format"], first["seed"], first["settings"]["shortlist"]) == (1, 0, 8)
    assert first["versions"]["torch"] in torch.__version__
    for cut in (0, 10, log.index(b"\n"), log.index(b"\n") + 1, len(log) - 1, len(log)):
        (tmp_path / str(cut)).mkdir()
        shutil.copy(tmp_path / "whole/run.json", tmp_path / str(cut))
        (tmp_path / str(cut) / "records.jsonl").write_bytes(log[:cut])
        resumed = evaluate(str(cut))
        assert timeless(resumed) == timeless(whole)
        assert resumed.summary["same_kp"] == whole.summary["same_kp"]
    for change in ({"shortlist": 9}, {"seed": 1}):
        with pytest.raises(cfxlib.CfxError, match=f"other settings.*{next(iter(change))}"):
            evaluate("whole", **change)
    with pytest.raises(cfxlib.CfxError, match="holds other files"):
        evaluate("")
    assert whole.log.read_bytes() == log


def test_a_killed_run_and_two_processes_give_the_records_of_one(tmp_path, birds):
    data = write_cub(tmp_path / "cub", birds)
    command = [
        "-m",
        "cfxlib.cli",
        "evaluate",
        "--data",
        data,
        "--method",
        "goyal",
        "--model",
        "resnet18",
    ]
    command += ["--limit", "7", "--device", "cpu", "--out", tmp_path / "shared"]
    command += ["--set", "max_edits", "1"]
    alone = cfxlib.evaluate(data, "goyal", "resnet18", limit=7, max_edits=1)
    with subprocess.Popen([sys.executable, *command]) as process:
        while process.poll() is None and not list(Run(tmp_path / "shared")):
            time.sleep(0.01)
        process.kill()
    assert 0 < len(list(Run(tmp_path / "shared"))) < 7
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    subprocess.run([*torchrun, *command], check=True, timeout=300)
    shared = Run(tmp_path / "shared")
    for ours, theirs in zip(timeless(shared), timeless(alone), strict=True):
        # The threads differ, so a probability's last decimal may round the other way.
        assert (
            json.loads(json.dumps(ours), parse_float=lambda t: pytest.approx(float(t), abs=2e-4))
            == theirs
        )
    assert shared.summary["attempted"] == 7


def test_one_command_started_twice_records_each_query_once(tmp_path, bird_clf, birds):
    with ThreadPoolExecutor(2) as pool:
        both = pool.map(
            lambda _: cfxlib.evaluate(birds, "scout", bird_clf, limit=2, out=tmp_path), "ab"
        )
        assert [[record["index"] for record in run] for run in list(both)] == [[0, 1]] * 2


def test_failures_are_counted_and_exceptions_are_not_swallowed(bird_clf, birds):
    summary = cfxlib.evaluate(birds, "scout", bird_clf, limit=8).summary
    assert summary["reasons"] == {"the limit of 1 edit was reached": 8 - summary["flipped"]}
    with pytest.raises(ZeroDivisionError):
        cfxlib.evaluate(birds, lambda clf, photo, others, target: 1 / 0, bird_clf, judge=False)


@pytest.mark.parametrize("change", ["keypoints", "distractor", "geometry", "attribute", "cut file"])
def test_a_folder_is_refused_once_anything_that_it_read_has_changed(
    tmp_path, birds, bird_clf, change
):
    cub, clf = (
        write_cub(tmp_path / "cub", birds) / "CUB_200_2011",
        replace(bird_clf, network=copy.deepcopy(bird_clf.network)),
    )

    def evaluate():
        return cfxlib.evaluate(cub, "scout", clf, limit=1, out=tmp_path / "out")

    [record] = evaluate()
    assert list(evaluate()) == [record]
    cause = "a photo or its annotations changed"
    if change == "keypoints":
        rows = [line.split() for line in (cub / "parts/part_locs.txt").read_text().splitlines()]
        write(cub / "parts/part_locs.txt", [(n, part, y, x, seen) for n, part, x, y, seen in rows])
    elif change == "distractor":
        with Image.open(path := cub / "images" / record["distractors"][0]) as photo:
            photo.putpixel((100, 100), (1, 2, 3))
            photo.save(path, "PNG")
    elif change == "geometry":
        clf, cause = replace(clf, geometry=cfxlib.Geometry(250)), "resize to 256.*resize to 250"
    elif change == "attribute":
        clf.network.bn1.eps, cause = 1e-3, "the model answers differently"
    else:
        (tmp_path / "out/run.json").write_text('{"format": 1, "meth')
        cause = r"run\.json is damaged"
    with pytest.raises(cfxlib.CfxError, match=cause):
        evaluate()


def test_the_judge_never_guides_and_the_queries_are_the_swaps(bird_clf, birds):
    torch.manual_seed(0)
    tiny = torch.nn.Sequential(torch.nn.AvgPool2d(32), torch.nn.Flatten(), torch.nn.Linear(147, 12))
    other = cfxlib.load_classifier(tiny, classes=birds.classes, device="cpu")
    first, second = (
        cfxlib.evaluate(birds, "cola-dce", bird_clf, limit=2, steps=3, judge=judge)
        for judge in (None, other)
    )
    assert first.image_path(1).read_bytes() == second.image_path(1).read_bytes()
    image = cfxlib.Geometry().image(second.image_path(0))[None]
    record = next(iter(second))
    assert record["judge_agrees"] == (birds.classes[other(image).argmax()] == record["target"])
    assert record["flipped"] == (birds.classes[bird_clf(image).argmax()] == record["target"])
    swaps = cfxlib.evaluate(birds, "scout", bird_clf, limit=2)
    assert [(r["query"], r["target"]) for r in swaps] == [(r["query"], r["target"]) for r in first]
    with pytest.raises(cfxlib.CfxError, match="another network"):
        cfxlib.evaluate(birds, "ldce", bird_clf, limit=1, judge=bird_clf)


def test_a_run_of_format_1_opens():
    run = Run(Path(__file__).with_name("format_1"))
    assert summarise(run).items() <= run.summary.items() and run.summary["attempted"] == 2


def test_a_run_that_does_not_say_all_it_read_is_left_as_it_is(tmp_path, bird_clf, birds):
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    with pytest.raises(cfxlib.CfxError, match="can be opened, but not added to"):
        cfxlib.evaluate(birds, "goyal", bird_clf, limit=2, out=folder, shortlist=8)
    assert list(Run(folder)) == list(Run(Path(__file__).with_name("format_1")))
    assert measure({"goyal": Run(folder)}).set_index("metric").value["near_kp"] == 0.75


def test_stored_records_still_come_out_of_todays_code():
    stored = list(Run(Path(__file__).with_name("format_1")))
    fresh = cfxlib.evaluate("toybirds", "goyal", "resnet18", limit=2, shortlist=8)
    for old, new in zip(stored, fresh, strict=True):
        for key in ("query", "target", "distractors", "flipped", "pixel_flip", "candidates"):
            assert new[key] == old[key]
        assert new["edits"] == [pytest.approx(edit, abs=5e-3) for edit in old["edits"]]
