"""The programs on the reference pages run, and do what the pages say."""

import re
import shutil
from pathlib import Path

import pytest

PAGES = Path(__file__).parents[1] / "book/reference"


def run(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (PAGES / page).read_text(), re.S):
        exec(code, names)
    return names


def test_a_readers_method_score_rule_and_metric_use_only_public_names():
    names = run("extending.md")
    assert names["result"].flipped and names["result"].settings == {"share": 0.9}
    assert (names["table"].flip_rate[["fade", "nearby", "unfiltered"]] > 0.6).all()
    assert names["table"].brightening.abs().max() == pytest.approx(0, abs=0.2)


def test_the_first_example_of_the_api(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    birds = real_data / "cub20/CUB_200_2011/images"
    shutil.copy(min(birds.glob("*Goldfinch/*")), "bird.jpg")
    Path("buntings").mkdir()
    for path in sorted(birds.glob("*Indigo_Bunting/*"))[:3]:
        shutil.copy(path, "buntings")
    assert run("api.md")["result"].outcome.startswith("goldfinch became indigo bunting")
    assert Path("why/counterfactual.png").exists()
