"""Exercises, downloaded notebooks, JupyterLab, the lock, and the pages made from the source."""

import importlib
import inspect
import os
import re
import shutil
import site
import socket
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import nbformat
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from cfxlib import CfxError
from cfxlib.cli import build_parser, main
from cfxlib.course.chapters import Chapter
from cfxlib.course.exercises import fault
from cfxlib.course.notebooks import as_page, standalone
from cfxlib.course.settings_page import settings_tables
from cfxlib.method_names import METHODS

ROOT = Path(__file__).parents[2]


def tagged_notebook(name):
    notebook = Chapter(ROOT / "chapters" / f"{name}.py").notebook()
    for cell in notebook.cells:
        cell.metadata.setdefault("tags", [])
    return notebook


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda side, reach: None, "returns nothing"),
        (lambda side, reach: 1 / 0, "raises ZeroDivisionError"),
        (lambda side, reach: torch.eye(side), r"the shape \(2, 2\), not \(4, 4\)"),
        (lambda side, reach: torch.eye(side**2), "A diagonal neighbour"),
    ],
)
def test_a_check_says_what_is_wrong(attempt, message):
    attempt.__name__ = "nearby_pairs"
    assert re.search(message, fault(attempt))


def test_chapters_hold_only_markdown_that_jupyter_shows():
    for path in ROOT.glob("chapters/**/*.py"):
        assert not re.search(r"\{(cite|eq|term|ref|admonition)\b|\$\$ \(", path.read_text()), path


def test_a_bold_term_is_linked_in_any_case_and_across_lines():
    cell = nbformat.v4.new_markdown_cell("# T\n**Adversarial\nchanges** and **no term**.")
    cell.metadata["tags"] = []
    page = as_page(nbformat.v4.new_notebook(cells=[cell]), "one", ROOT / "book/glossary.md")
    linked = "**{term}`Adversarial changes <adversarial change>`** and **no term**."
    assert page.cells[0].source.endswith(linked)


def test_one_setting_gives_the_install_address_and_colab(monkeypatch):
    name, notebook = "chapters/06_evaluation", tagged_notebook("06_evaluation")
    monkeypatch.setenv("CFX_REPOSITORY", "https://github.com/some/fork.git")
    alone = nbformat.writes(standalone(notebook, name))
    assert "git+https://github.com/some/fork" in alone
    assert "(https://github.com/some/fork/blob/main/book/reference/claims.md)" in alone
    page = as_page(notebook, name, ROOT / "book/glossary.md")
    assert f"google.com/github/some/fork/blob/built-notebooks/{name}.ipynb" in page.cells[0].source
    assert any("{term}`Same-KP" in cell.source for cell in page.cells)

    monkeypatch.delenv("CFX_REPOSITORY")
    assert ".md" not in nbformat.writes(standalone(notebook, name))
    monkeypatch.setenv("CFX_REPOSITORY", "https://me:secret@github.com/some/fork")
    with pytest.raises(CfxError, match="no login"):
        standalone(notebook, name)


@pytest.mark.skipif(os.name == "nt" or not shutil.which("git"), reason="needs git and a POSIX venv")
def test_a_downloaded_notebook_installs_the_library_and_runs_alone(tmp_path, monkeypatch):
    repository, home = tmp_path / "repository", tmp_path / "home"
    wanted = ["cfxlib", "book", "chapters", "data_scripts"]
    for name in wanted:
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__py*"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "_config.yml", "_toc.yml"):
        shutil.copy(ROOT / name, repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "The course"]):
        subprocess.run(["git", *step], cwd=repository, check=True, capture_output=True)
    monkeypatch.setenv("CFX_REPOSITORY", f"file://localhost{repository}")
    notebook = standalone(tagged_notebook("03_auto_adaptive_sequence"), "chapters/03")
    [parameters] = [
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])
    ]
    parameters.source += "\nqueries = 2"
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {str(home)!r} in cfxlib.__file__"))

    # Like Colab, it has the large libraries and no cfxlib, whose editable install is not followed.
    venv.create(home)
    (next(home.glob("lib/*/site-packages")) / "shared.pth").write_text(site.getsitepackages()[0])
    nbformat.write(notebook, home / "chapter.ipynb")
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # 0 means no isolation
    python = home / "bin/python"
    for command, is_fine in (
        (["-c", "import cfxlib.cli"], False),
        (["-m", "ipykernel", "install", "--sys-prefix"], True),
        (["-m", "papermill", "chapter.ipynb", "done.ipynb"], True),
    ):
        done = subprocess.run([python, *command], cwd=home, env=environment, capture_output=True)
        assert (done.returncode == 0) == is_fine, done.stderr.decode()[-3000:]
    assert "Ours allows the library's pairs" in (home / "done.ipynb").read_text()


def test_jupyterlab_opens_a_chapter_as_a_notebook(tmp_path, browser):
    assert main(["init", str(tmp_path)]) == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    options += ["--IdentityProvider.token=test", "--LabApp.news_url=", "--ServerApp.port_retries=0"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = os.environ | {"JUPYTERLAB_WORKSPACES_DIR": str(tmp_path / "workspaces")}
    command = [sys.executable, "-m", "cfxlib.cli", "lab", "--", *options]
    server = subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    )
    try:
        assert any("is running at" in line for line in server.stderr)
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{port}/?token=test")
        page.locator(".jp-Notebook h1").get_by_text("The baseline").wait_for(timeout=90_000)
        page.locator(".jp-Notebook blockquote").get_by_text("Goals").wait_for()
        page.request.post(f"http://127.0.0.1:{port}/api/shutdown?token=test")
        server.communicate(timeout=60)
    finally:
        server.terminate()


def test_the_lock_pins_every_dependency_and_names_no_address():
    text = (ROOT / "requirements.lock").read_text()
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    assert "://" not in text and all(str(pin.specifier).startswith("==") for pin in pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in sum(project["optional-dependencies"].values(), project["dependencies"]):
        if (wanted := Requirement(line)).name != "cfxlib":
            locked = [
                p for p in pins if canonicalize_name(p.name) == canonicalize_name(wanted.name)
            ]
            assert locked and all(str(p.specifier)[2:] in wanted.specifier for p in locked), line


def test_every_argument_has_its_meaning():
    page = (ROOT / "book/reference/api.md").read_text()
    for path in re.findall(r"^\.\. auto(?:function|class):: ([\w.]+)$", page, re.M):
        module, _, name = path.rpartition(".")
        documented = getattr(importlib.import_module(module), name)
        explained = re.findall(r":param (\w+):", documented.__doc__)
        assert sorted(explained) == sorted(inspect.signature(documented).parameters), path
    tables = settings_tables()
    assert re.findall(r"^## (.*)", tables, re.M) == list(METHODS)
    assert "| `steps` | `20`; paper: `191` | the number of DDIM steps (over 0) |" in tables
    assert "| `t` | `0.5` | the share of the map's weight" in tables
    assert all(
        re.search(r"\w", row.split("|")[3]) for row in tables.splitlines() if row[:3] == "| `"
    )
    audit = build_parser()._subparsers._group_actions[0].choices["audit"].format_help()
    assert "get a picture; by default, 100" in " ".join(audit.split())


def test_fetch_says_each_models_size(capsys):
    assert main(["fetch"]) == 0
    *models, total = (int(line.split()[0]) for line in capsys.readouterr().out.splitlines())
    assert total == pytest.approx(sum(models), abs=3)
    assert f"{total / 1000:.1f} GB" in (ROOT / "book/teaching.md").read_text()
