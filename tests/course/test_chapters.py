import ast
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from expectations import EXPECTED, checked_cells

from cfxlib.cli import main
from cfxlib.course import lab
from cfxlib.course.chapters import Chapter
from cfxlib.course.lab import Lab
from cfxlib.course.showing import curves
from cfxlib.evaluation.tables import write_csv

ROOT = Path(__file__).parents[2]
CHAPTERS = [Chapter(path) for path in sorted(ROOT.glob("chapters/*.py"))]
each_chapter = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.path.stem)
TINY = """# %% [markdown]
# # Tiny

# %% tags=["parameters"]
profile = "demo"  # the profile [demo|photos|paper]
data = ""  # a folder
size = 2  # how large, where a = b [1..9]

# %%
import uuid

print("square:", size**2, uuid.uuid4())
"""


@pytest.fixture(autouse=True)
def in_the_course(monkeypatch):
    monkeypatch.chdir(ROOT)


@each_chapter
def test_it_runs_under_papermill(chapter):
    cells = chapter.run({}, solved=True).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    figures = [output for output in outputs if "image/png" in output.get("data", {})]
    assert len(figures) >= 3 and all(figure.metadata["image/png"]["alt"] for figure in figures)
    assert all(len(output.get("text", "").splitlines()) <= 8 for output in outputs)
    starter, solved = (str(cell.outputs) for cell in cells if "check" in cell.metadata.tags)
    assert "Not yet: " in starter and "Right: " not in starter
    assert "Right: " in solved and "Not yet: " not in solved


@each_chapter
def test_nbval_checks_the_chapters_own_code(chapter):
    expected = nbformat.read(EXPECTED / f"{chapter.path.stem}.ipynb", 4)
    assert [cell.source for cell in expected.cells] == [
        c.source for c in checked_cells(chapter.notebook())
    ]
    conclusion = expected.cells[-1].outputs[0].text
    assert "True" in conclusion and "False" not in conclusion


@each_chapter
def test_every_parameter_is_explained_and_read(chapter):
    names = [
        node for node in ast.walk(ast.parse(chapter.path.read_text())) if isinstance(node, ast.Name)
    ]
    for name, parameter in chapter.parameters().items():
        assert parameter.meaning and parameter.checked(parameter.default) == parameter.default
        assert any(node.id == name and isinstance(node.ctx, ast.Load) for node in names)
        assert sum(node.id == name and isinstance(node.ctx, ast.Store) for node in names) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["baselin"], "Did you mean: 01_baseline"),
        (["3", "-p", "exampel", "1"], "Did you mean: example"),
        (["3", "-p", "t", "1.5"], "t must be a number from 0.01 to 1"),
        (["3", "-p", "seed", "0.5"], "seed must be a whole number"),
        (["9", "-p", "method", "ldce"], "method must be graft or"),
        (["1", "--data", "gone"], "does not exist"),
    ],
)
def test_bad_parameters_are_refused_before_starting(capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_rerun_in_a_fresh_course_shows_its_values(tmp_path, monkeypatch, capsys):
    assert main(["init", str(tmp_path)]) == 0 and main(["init", str(tmp_path)]) == 1
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "chapters/11_tiny.py").write_text(TINY)
    assert main(["run", "tiny", "-p", "size", "7", "--out", "mine"]) == 0
    assert "how large, where a = b" in capsys.readouterr().out
    notebook = nbformat.read("mine/11_tiny.ipynb", 4)
    assert notebook.metadata.papermill.parameters["size"] == 7
    assert (
        "square: 49" in Path("mine/11_tiny.html").read_text() and not Path("_build/html").exists()
    )
    assert main(["run", "tiny", "--out", "mine"]) == 1

    # New prose is joined to the saved run. New code is run again.
    for old, new, is_same in (("# Tiny", "# Small", True), ("square:", "squared:", False)):
        path.write_text(TINY.replace(old, new))
        again = Chapter(path).run({"size": 7})
        assert (again.cells[-1].outputs == notebook.cells[-1].outputs) == is_same
        assert new in nbformat.writes(again)


def test_chapters_share_a_run_until_its_settings_or_data_change(
    tmp_path, monkeypatch, swatch, colour_clf
):
    monkeypatch.setattr(lab, "runs_folder", lambda: tmp_path)
    monkeypatch.setattr(Lab, "classifier", lambda *_: colour_clf)
    for number in range(4):
        swatch(f"photos/red/{number}.png", (140, 0, 130))
        swatch(f"photos/blue/{number}.png", (130, 0, 140))

    def written(**changes):
        table = Lab(data=str(tmp_path / "photos")).compare(
            ["goyal"], limit=4, shortlist=1, **changes
        )
        return table.runs["goyal"].log.stat().st_mtime_ns

    first = written()
    assert first == written() == written(max_edits=0) != written(max_edits=1)
    for number in range(4):
        swatch(f"photos/red/{number}.png", (150, 0, 130))
    assert written() != first


def test_a_metric_that_a_small_run_lacks_gets_no_panel():
    lines = pd.DataFrame({"row": ["2", "20"], "metric": "l1", "value": 1, "low": 0, "high": 2})
    lines["model"] = "resnet18"
    assert [ax.get_ylabel() for ax in curves(lines, ["l1", "fid"], "k", log=True).axes] == ["L1"]


def test_the_wheel_holds_the_course_and_the_models(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sizes = {member.filename: member.file_size for member in wheel.infolist()}
    assert {
        "cfxlib/course/files/chapters/01_baseline.py",
        "cfxlib/diffusion/hypernyms.txt",
        "cfxlib/evaluation/published.csv",
        "cfxlib/__init__.pyi",
        "cfxlib/auditing/report.html",
    } <= sizes.keys()
    assert 1e6 < sum(size for name, size in sizes.items() if name.endswith("safetensors")) < 15e6


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    write_csv(pd.DataFrame({"data": ["=1+1", "birds"], "value": [-1.5, 2]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "data,value\n'=1+1,-1.5\nbirds,2\n"
