"""What nbval holds the chapters to. Run this to write tests/expected/ anew, then read the diff.

An expectation is a chapter's code up to its last checked cell, without the cells that only draw.
"""

from pathlib import Path

import nbformat

from cfxlib.course.chapters import Chapter

EXPECTED = Path(__file__).parents[1] / "expected"
CHECKED, DRAWING = "nbval-check-output", {"remove-input", "hide-input", "solution"}


def checked_cells(notebook):
    cells = [
        c
        for c in notebook.cells
        if c.cell_type == "code" and not DRAWING & {*c.metadata.get("tags", [])}
    ]
    last = max(n for n, cell in enumerate(cells) if CHECKED in cell.metadata.get("tags", []))
    return cells[: last + 1]


if __name__ == "__main__":
    for chapter in Chapter.all():
        notebook = nbformat.v4.new_notebook(
            metadata={"kernelspec": chapter.notebook().metadata.kernelspec}
        )
        for number, cell in enumerate(checked_cells(chapter.run({}, solved=True))):
            tags = [tag for tag in cell.metadata.tags if tag == CHECKED]
            printed = [output for output in cell.outputs if tags and output.get("name") == "stdout"]
            kept = nbformat.v4.new_code_cell(cell.source, metadata={"tags": tags}, outputs=printed)
            kept.id, kept.execution_count = str(number), number + 1
            notebook.cells.append(kept)
        nbformat.write(notebook, EXPECTED / f"{chapter.path.stem}.ipynb")
