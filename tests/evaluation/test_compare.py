import json

import numpy as np
import pandas as pd
import pytest
import scipy
import torch
from layouts import write_cub

import cfxlib
from cfxlib.cli import main
from cfxlib.evaluation.intervals import difference, interval


def whole(clf, photo, distractors, target):
    return distractors[0]


def nothing(clf, photo, distractors, target):
    return photo


def test_a_readers_methods_and_metric_stand_beside_the_papers(bird_clf, birds):
    def is_sure(result):
        return result.probability > 0.5 if result.flipped else None

    methods = [nothing, whole, "scout", ("goyal", {"max_edits": 30})]
    options = {"limit": 6, "judge": False, "metrics": [is_sure], "shortlist": 8}
    table = cfxlib.compare(birds, methods, bird_clf, **options)
    assert isinstance(table, pd.DataFrame)
    assert list(table.index) == ["nothing", "whole", "scout", "goyal, max_edits = 30"]
    assert list(table.flip_rate[["nothing", "whole"]]) == [0, 1] and table.area["nothing"] == 0
    assert table.loc["whole", "flip_rate_low"] == pytest.approx(6 / (6 + 1.96**2), abs=1e-3)
    assert (
        table.loc["whole", "flip_rate_gain"] == 1 and table.loc["whole", "flip_rate_gain_low"] > 0
    )
    assert len({tuple((r["query"], r["target"]) for r in run) for run in table.runs.values()}) == 1
    flips = round(6 * table.flip_rate["scout"])
    assert (
        0 < flips < 6
        and table.loc["scout", "same_kp_n"] == table.loc["scout", "is_sure_n"] == flips
    )
    assert f"n = {flips}" in repr(table) and f"n = {flips}" in table._repr_html_()
    assert next(iter(table.runs["scout"]))["settings"]["shortlist"] == 8
    with pytest.raises(cfxlib.CfxError, match="Unknown setting 'shortlst'"):
        cfxlib.compare(birds, methods, bird_clf, shortlst=8)


def test_a_row_is_run_again_only_when_its_code_or_what_it_reads_changes(bird_clf, birds, tmp_path):
    def fade(clf, photo, distractors, target):
        calls.append(target)
        return photo.lerp(distractors[0], share)

    def l1(method):
        table = cfxlib.compare(
            birds, {"mine": method}, bird_clf, limit=2, out=tmp_path, judge=False
        )
        return table.l1["mine"], table.runs["mine"].log.stat().st_mtime_ns

    share, calls = 0.2, []
    first = l1(fade)
    assert l1(fade) == first and len(calls) == 2
    share = 0.4
    assert l1(fade)[0] == pytest.approx(2 * first[0], rel=0.05)


def test_cfx_compare_shows_the_published_values_where_they_exist(tmp_path, birds, capsys):
    command = ["compare", "--data", str(write_cub(tmp_path / "cub", birds)), "--limit", "2"]
    assert (
        main(
            [
                *command,
                "--method",
                "goyal",
                "partswap",
                "-s",
                "shortlist",
                "4",
                "--out",
                str(tmp_path),
            ]
        )
        == 0
    )
    table = pd.read_csv(tmp_path / "comparison.csv", index_col="method")
    assert table.same_kp_published["goyal"] == pytest.approx(0.07, abs=0.005)
    assert np.isnan(table.same_kp_published["partswap"]) and "paper 0.07" in capsys.readouterr().out
    summary = json.loads(next(tmp_path.glob("goyal-*/summary.json")).read_text())
    assert "resize to 256, crop 224" in summary["about"][0] and summary["accuracy"] > 0.5


def test_intervals_by_hand_and_by_scipy():
    assert interval([[True]] * 10) == pytest.approx((0.7225, 1), abs=1e-4)
    assert interval([[1.0, 1.0], [], [1.0]], is_rate=True)[0] == pytest.approx(2 / 5.8415, abs=1e-4)
    assert interval([[1], [1], [1]]) == (1, 1)  # one edit each is no rate
    values = np.random.default_rng(1).exponential(size=80)
    theirs = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=1)
    assert interval(values[:, None].tolist()) == pytest.approx(theirs.confidence_interval, rel=0.03)


@pytest.mark.parametrize("kind", [bool, float])
def test_a_paired_interval_covers_the_truth_and_beats_an_unpaired_one(kind):
    rng, covered, widths = torch.Generator().manual_seed(0), [], []
    for _ in range(60):
        hardness = torch.rand(40, generator=rng)
        first, second = (hardness < 0.5, hardness < 0.65)
        if kind is float:
            first, second = hardness, hardness + 0.3 * torch.rand(40, generator=rng)
        low, high = difference(first[:, None].tolist(), second[:, None].tolist())
        covered.append(low <= 0.15 <= high)
        widths.append(high - low)
    assert np.mean(covered) > 0.85 and np.mean(widths) < (0.3 if kind is bool else 0.08)


def test_a_shared_setting_may_be_one_that_has_no_default(bird_clf, birds):
    def fade(clf, photo, distractors, target, *, share):
        return photo.lerp(distractors[0], share)

    rows = {"all": fade, "none": (fade, {"share": 0.0})}
    table = cfxlib.compare(birds, rows, bird_clf, limit=2, judge=False, share=1.0)
    assert table.flip_rate.tolist() == [1, 0]
