"""An executed chapter as a page of the book, and as a notebook that runs anywhere."""

import copy
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from nbformat.v4 import new_code_cell, new_markdown_cell

from cfxlib.errors import CfxError
from cfxlib.words import plain_name

FOLDED = {  # a cell's tag: the tag that folds it in the book, and what its button calls it
    "imports": ("hide-cell", "imports"),
    "hide-input": ("hide-input", "code"),
}
BRANCH = "built-notebooks"  # where the workflow puts them, since Colab reads them from GitHub
INSTALL = """# This installs the course's library, unless it is there already.
from importlib.util import find_spec

if not getattr(find_spec("cfxlib"), "origin", None):
    %pip install --quiet {}"""


def repository() -> str:
    """The address of the course's repository, or nothing."""
    address = os.environ.get("CFX_REPOSITORY", "").strip().rstrip("/").removesuffix(".git")
    if address and not re.fullmatch(r"(https?|file)://[\w./:~+-]+", address):
        raise CfxError("CFX_REPOSITORY must be like https://github.com/OWNER/NAME, with no login.")
    return address


def part(notebook: Any, solutions: bool) -> Any:
    """The chapter's own cells, or those of its solutions."""
    kept = copy.deepcopy(notebook)
    kept.cells = [cell for cell in kept.cells if ("solution" in cell.metadata.tags) == solutions]
    return kept


def as_page(notebook: Any, name: str, glossary: Path | None = None) -> Any:
    """For Jupyter Book: with folded cells and alt texts and, given its `glossary`, with links."""
    page, terms = copy.deepcopy(notebook), {}
    if glossary:
        found = re.findall(r"^([^\s`:#].*)\n  \S", glossary.read_text("utf-8"), re.M)
        terms = {plain_name(term + ending): term for term in found for ending in ("", "s")}

    def linked(bold: re.Match[str]) -> str:
        term = terms.get(plain_name(bold[1]))
        return f"**{{term}}`{' '.join(bold[1].split())} <{term}>`**" if term else bold[0]

    for cell in page.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"\*\*([^*]+)\*\*", linked, cell.source)
            if glossary:  # there the solutions are notebooks too
                cell.source = re.sub(r"(\(solutions/\w+)\.py\)", r"\1.ipynb)", cell.source)
        for tag in FOLDED.keys() & cell.metadata.tags:
            cell.metadata["tags"], what = [FOLDED[tag][0]], FOLDED[tag][1]
            cell.metadata["mystnb"] = {
                f"code_prompt_{verb}": f"{verb.title()} the {what}" for verb in ("show", "hide")
            }
        for output in cell.get("outputs", []):
            if alt := output.get("metadata", {}).get("image/png", {}).get("alt"):
                cell.metadata.setdefault("mystnb", {})["image"] = {"alt": alt}
    if not glossary:
        return _with_outside_links(page, name)
    for opening in [cell for cell in page.cells if cell.cell_type == "markdown"][:1]:
        title, _, rest = opening.source.partition("\n")
        opening.source = f"{title}\n\n{_buttons(name)}\n\n{rest}"
    return page


def _buttons(name: str) -> str:
    download = f"{'../' * name.count('/')}_sources/{name}.ipynb"
    links = [f'<a download href="{download}">Download the notebook</a>']
    if (address := repository()).startswith("https://github.com/"):
        colab = address.replace("github.com", "colab.research.google.com/github", 1)
        links.append(f'<a href="{colab}/blob/{BRANCH}/{name}.ipynb">Open in Colab</a>')
    return f'<p class="cfx-buttons">{" ".join(links)}</p>'


def standalone(notebook: Any, name: str) -> Any:
    """Without outputs, and with a cell that installs the library."""
    alone, address = _with_outside_links(copy.deepcopy(notebook), name), repository()
    alone.cells = [cell for cell in alone.cells if "remove-cell" not in cell.metadata.tags]
    for cell in alone.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    source = f'"cfxlib[notebook] @ git+{address}"' if address else '"FOLDER[notebook]"'
    added = [new_code_cell(INSTALL.format(source))]
    if not address:
        added.insert(0, new_markdown_cell("Put the folder of your cfxlib clone for `FOLDER`."))
    alone.cells[1:1], alone.nbformat_minor = added, 5
    return alone


def _with_outside_links(notebook: Any, name: str) -> Any:
    """Links to the course's other files lead to its repository, or else become plain text."""
    address = repository()

    def moved(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(name), link[2]))
        return f"[{link[1]}]({address}/blob/main/{path})" if address.startswith("http") else link[1]

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(
                r"\[([^\]]+)\]\((?!https?:)([^)]+\.(?:md|py)[^)]*)\)", moved, cell.source
            )
    return notebook
