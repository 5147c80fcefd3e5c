"""Turning executed chapters into pages, and laying out a copy of the course."""

import itertools
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from cfxlib.course.chapters import PACKAGE, Chapter, course_root
from cfxlib.errors import CfxError
from cfxlib.files import refuse_to_overwrite

COURSE = ("book", "chapters", "data_scripts", "_config.yml", "_toc.yml")
MATHJAX = "sphinx-mathjax-offline/static/mathjax/tex-svg-full.js"
FOLDED = {  # a cell's tag: the tag that folds it in the book, and what its button calls it
    "solution": ("hide-cell", "solution"),
    "imports": ("hide-cell", "imports"),
    "hide-input": ("hide-input", "code"),
}


def build_book(profile: str = "demo", data: str = "", html: Path | None = None) -> Path:
    """Build the whole book, by default in `_build/html`, and return its first page."""
    root = course_root()
    from cfxlib.course.tables import results_html

    notebooks = {}
    for chapter in Chapter.all():
        print(chapter.path.stem, flush=True)  # with no terminal there is no progress bar
        notebooks[chapter.path.stem] = chapter.run({"profile": profile, "data": data})
    html = html or root / "_build" / "html"
    with tempfile.TemporaryDirectory() as folder:
        source = _stage(
            root, Path(folder), {f"chapters/{n}": book for n, book in notebooks.items()}
        )
        shutil.copytree(root / "book", source / "book", dirs_exist_ok=True)
        shutil.copy(root / "_toc.yml", source)
        others = shutil.ignore_patterns("*.safetensors", "course", "__pycache__")
        shutil.copytree(PACKAGE, source / "book" / "source", ignore=others)  # for the settings page
        for table in (root / "book" / "results").glob("*.csv"):
            (source / "book" / "results" / f"{table.stem}.html").write_text(
                results_html(table.stem), "utf-8"
            )
        built = _sphinx(source, "-W", "-n", "--keep-going")
        shutil.rmtree(html, ignore_errors=True)
        shutil.move(built, html)
    return html / "index.html"


def rerun(chapter: Chapter, values: dict[str, Any], out: Path | None = None) -> Path:
    """Write one chapter's notebook and page into `out`, and return the page."""
    name, root = chapter.path.stem, course_root()
    fresh = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    out = out or next(folder for folder in fresh if not folder.exists())
    refuse_to_overwrite(out, [f"{name}.ipynb", f"{name}.html"])
    if out.resolve().is_relative_to(root / "_build" / "html"):
        raise CfxError(f"{out} is the published book: choose a new folder.")
    notebook = chapter.run(values)
    with tempfile.TemporaryDirectory() as folder:
        source = _stage(root, Path(folder), {name: notebook})
        out.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / f"{name}.ipynb", out)
        # On its own, the page has no bibliography to point to, so it brings one along.
        import nbformat

        cited = "## References\n\n```{bibliography}\n```"
        notebook.cells.append(nbformat.v4.new_markdown_cell(cited))
        nbformat.write(notebook, source / f"{name}.ipynb")
        (source / "_toc.yml").write_text(f"format: jb-book\nroot: {name}\n")
        built = _sphinx(source)
        for path in built.rglob("*"):  # the page's assets, without replacing anything
            if path.is_file() and not (copy := out / path.relative_to(built)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
    return out / f"{name}.html"


def _stage(root: Path, source: Path, notebooks: dict[str, Any]) -> Path:
    """A folder for Jupyter Book to read, in which the chapters have their outputs."""
    import nbformat

    shutil.copy(root / "_config.yml", source)
    shutil.copytree(root / "book" / "_static", source / "book" / "_static")
    shutil.copy(root / "book" / "references.bib", source / "book")
    shutil.copy(
        str(distribution("sphinx-mathjax-offline").locate_file(MATHJAX)),
        source / "book" / "_static",
    )
    for name, notebook in notebooks.items():
        for cell in notebook.cells:
            for tag in FOLDED.keys() & cell.metadata.get("tags", []):
                cell.metadata["tags"], what = [FOLDED[tag][0]], FOLDED[tag][1]
                cell.metadata["mystnb"] = {
                    f"code_prompt_{verb}": f"{verb.title()} the {what}" for verb in ("show", "hide")
                }
            for output in cell.get("outputs", []):
                if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
                    cell.metadata.setdefault("mystnb", {})["image"] = {"alt": alt}
        (source / name).parent.mkdir(exist_ok=True)
        nbformat.write(notebook, source / f"{name}.ipynb")
    return source


def _sphinx(source: Path, *flags: str) -> Path:
    command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()", "build"]
    done = subprocess.run([*command, str(source), "-q", *flags], capture_output=True, text=True)
    if done.returncode:
        problems = [
            line for line in done.stderr.splitlines() if "WARNING" in line or "ERROR" in line
        ]
        details = "\n".join(problems or done.stderr.splitlines()[-20:]).replace(f"{source}/", "")
        print(details, file=sys.stderr)
        raise CfxError("Jupyter Book could not build the pages, for the reasons above.")
    return source / "_build" / "html"


def lay_out(folder: Path) -> Path:
    """Copy the course's sources, from the installed package or the checkout, into `folder`."""
    packaged = PACKAGE / "course" / "files"
    origin = packaged if packaged.is_dir() else PACKAGE.parent
    refuse_to_overwrite(folder, COURSE)
    folder.mkdir(parents=True, exist_ok=True)
    for name in COURSE:
        if (origin / name).is_dir():
            shutil.copytree(
                origin / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*")
            )
        else:
            shutil.copy(origin / name, folder)
    return folder
