"""Turning executed chapters into pages, and laying out a copy of the course."""

import itertools
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from cfxlib.course.chapters import Chapter, course_root, packaged_course
from cfxlib.errors import CfxError
from cfxlib.files import refuse_to_overwrite

COURSE = ("book", "chapters", "data_scripts", "_config.yml", "_toc.yml")
MATHJAX = "sphinx-mathjax-offline/static/mathjax/tex-svg-full.js"


def build_book(profile: str = "demo", data: str = "", html: Path | None = None) -> Path:
    """Build the whole book, by default in `_build/html`, and return its first page."""
    root = course_root()
    import nbformat

    from cfxlib.course.notebooks import as_page, part, repository, standalone
    from cfxlib.course.settings_page import settings_tables
    from cfxlib.course.tables import results_html

    repository()  # a wrong address is refused before the chapters run
    pages, downloads, glossary = {}, {}, root / "book" / "glossary.md"
    for chapter in Chapter.all():
        print(chapter.path.stem, flush=True)  # with no terminal there is no progress bar
        solved = chapter.run({"profile": profile, "data": data}, solved=True)
        own, solutions = (f"chapters/{folder}{chapter.path.stem}" for folder in ("", "solutions/"))
        for name, shown in ((own, part(solved, False)), (solutions, part(solved, True))):
            if shown.cells:  # solutions run only after their chapter, so their download has both
                pages[name] = as_page(shown, name, glossary)
                downloads[name] = standalone(shown if name == own else solved, own)
    html = html or root / "_build" / "html"
    with tempfile.TemporaryDirectory() as folder:
        source = _stage(root, Path(folder), pages)
        shutil.copytree(root / "book", source / "book", dirs_exist_ok=True)
        shutil.copy(root / "_toc.yml", source)
        (source / "book" / "reference" / "settings.txt").write_text(settings_tables(), "utf-8")
        for table in (root / "book" / "results").glob("*.csv"):
            (source / "book" / "results" / f"{table.stem}.html").write_text(
                results_html(table.stem), "utf-8"
            )
        built = _sphinx(source, "-W", "-n", "--keep-going")
        for name, notebook in downloads.items():
            nbformat.write(notebook, built / "_sources" / f"{name}.ipynb")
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
    import nbformat

    from cfxlib.course.notebooks import as_page

    with tempfile.TemporaryDirectory() as folder:
        source = _stage(root, Path(folder), {name: as_page(notebook, f"chapters/{name}")})
        out.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, out / f"{name}.ipynb")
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
        (source / name).parent.mkdir(parents=True, exist_ok=True)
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
    origin = packaged_course()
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
