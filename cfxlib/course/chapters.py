"""Finding a chapter, checking its parameters, and running it once."""

import ast
import copy
import io
import os
import tokenize
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cfxlib.course.profiles import PROFILES
from cfxlib.errors import CfxError, unknown
from cfxlib.words import literal

PACKAGE = Path(__file__).parents[1]
INPUTS = ("data", "folder", "checkpoint")  # the parameters that name files
KERNEL = {"name": "python3", "language": "python", "display_name": "Python 3"}


def _course_here() -> Path | None:
    folders = (Path.cwd(), *Path.cwd().parents)
    return next(
        (f for f in folders if (f / "_toc.yml").exists() and (f / "chapters").is_dir()), None
    )


def course_root() -> Path:
    """The course that the working folder is in."""
    for module in ("jupyter_book", "jupytext", "papermill"):
        if find_spec(module) is None:
            raise CfxError(
                "The course needs the book's tools: install cfxlib with its [book] extra."
            )
    if root := _course_here():
        return root
    raise CfxError("This folder holds no course. Make one with `cfx init DIR`, and go there.")


def packaged_course() -> Path:
    """The course's sources that came with the library: in its wheel, or else its checkout."""
    packaged = PACKAGE / "course" / "files"
    return packaged if packaged.is_dir() else PACKAGE.parent


def results_folder() -> Path:
    """The stored results. A notebook that runs on its own reads the library's."""
    return (_course_here() or packaged_course()) / "book" / "results"


@dataclass(frozen=True)
class Parameter:
    """A line `name = default  # meaning [limits]`, the limits being `low..high` or `a|b|c`."""

    name: str
    default: Any
    meaning: str

    def checked(self, given: Any) -> Any:
        kind = type(self.default)
        value = literal(given) if isinstance(given, str) and kind is not str else given
        value = float(value) if kind is float and type(value) is int else value
        limits = self.meaning.rpartition(" [")[2][:-1] if self.meaning.endswith("]") else ""
        low, is_range, high = limits.partition("..")
        fits = type(value) is kind
        if fits and limits:
            fits = float(low) <= value <= float(high) if is_range else value in limits.split("|")
        if not fits:
            words = {int: "a whole number", float: "a number", bool: "true or false"}.get(
                kind, "text"
            )
            wanted = (
                f"{words} from {low} to {high}"
                if is_range
                else limits.replace("|", " or ") or words
            )
            raise CfxError(f"{self.name} must be {wanted}, not {given!r}.")
        return value


@dataclass(frozen=True)
class Chapter:
    path: Path

    @classmethod
    def all(cls) -> list["Chapter"]:
        return [cls(path) for path in sorted((course_root() / "chapters").glob("[0-9]*.py"))]

    @classmethod
    def find(cls, name: str) -> "Chapter":
        """By file, number (`1`) or name (`01_baseline`, `baseline`)."""
        chapters = cls.all()
        if name.endswith(".py") and Path(name).is_file():
            return cls(Path(name).resolve())
        typed = Path(name).stem.lower().replace("-", "_")
        for chapter in chapters:
            if typed.zfill(2) in (chapter.path.stem, *chapter.path.stem.split("_", 1)):
                return chapter
        raise unknown("chapter", name, [chapter.path.stem for chapter in chapters])

    def notebook(self, solved: bool = False) -> Any:
        """If `solved`, its solutions follow as further cells, with the tag "solution".

        There each cell with the tag "answer" is followed by the exercise's own "check".
        """
        import jupytext

        notebook = jupytext.read(self.path)
        solutions = self.path.parent / "solutions" / self.path.name
        checks = (c for c in list(notebook.cells) if "check" in c.metadata.get("tags", []))
        for cell in jupytext.read(solutions).cells if solved and solutions.exists() else []:
            is_answer = "answer" in cell.metadata.get("tags", [])
            for added in [cell, copy.deepcopy(next(checks))] if is_answer else [cell]:
                added.id += "-solved"
                added.metadata["tags"] = [*added.metadata.get("tags", []), "solution"]
                notebook.cells.append(added)
        return notebook

    def parameters(self) -> dict[str, Parameter]:
        cells = [
            c.source for c in self.notebook().cells if "parameters" in c.metadata.get("tags", [])
        ]
        source = "\n".join(cells)
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        comments = {t.start[0]: t.string.lstrip("# ") for t in tokens if t.type == tokenize.COMMENT}
        found = [
            Parameter(
                ast.unparse(line.targets[0]),
                ast.literal_eval(line.value),
                comments.get(line.lineno, ""),
            )
            for line in ast.parse(source).body
            if isinstance(line, ast.Assign)
        ]
        return {parameter.name: parameter for parameter in found}

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value. papermill would only warn about a wrong name."""
        parameters = self.parameters()
        values = {name: parameter.default for name, parameter in parameters.items()}
        for name, value in given.items():
            if name not in parameters:
                raise unknown("parameter", name, parameters)
            values[name] = parameters[name].checked(value)
        if values.get("profile", "demo") not in PROFILES:
            raise unknown("profile", values["profile"], PROFILES)
        for name in filter(values.get, INPUTS):
            if (path := Path(values[name]).expanduser().resolve()).exists():
                values[name] = str(path)
            elif (name, values[name]) != ("folder", "ants-bees"):
                raise CfxError(f"{path} does not exist.")
        return values

    def describe(self, values: dict[str, Any]) -> str:
        rows = [(f"{name} = {values[name]!r}", p.meaning) for name, p in self.parameters().items()]
        return "\n".join(
            [self.path.stem, *(f"  {setting:<28} {meaning}" for setting, meaning in rows)]
        )

    def run(self, given: dict[str, Any], solved: bool = False) -> Any:
        """The executed notebook, with today's prose. It runs only if something it reads changed."""
        import nbformat
        from filelock import FileLock
        from papermill.parameterize import parameterize_notebook

        from cfxlib.cache import cache_dir
        from cfxlib.hashing import digest

        values, notebook, root = self.check(given), self.notebook(solved), course_root()
        notebook.metadata.papermill = {}
        notebook.metadata.kernelspec = dict(KERNEL)
        for cell in notebook.cells:
            cell.metadata.setdefault("tags", [])
        changed = {n: v for n, v in values.items() if v != self.parameters()[n].default}
        if changed:
            notebook = parameterize_notebook(notebook, changed, comment="The values of this run")
        code = [cell for cell in notebook.cells if cell.cell_type == "code"]
        trained = "" if values.get("profile", "demo") == "demo" else cache_dir("models")
        key = digest(
            [cell.source for cell in code],
            os.environ.get("CFX_DEVICE"),
            [path.read_bytes() for path in sorted(root.glob("book/results/*.csv"))],
            fingerprint(*(values.get(name, "") for name in INPUTS), trained),
        )
        saved = runs_folder() / f"{self.path.stem}-{key}.ipynb"
        with FileLock(saved.with_suffix(".lock")):  # a second process waits, and reads this run
            if not saved.exists():
                self._execute(notebook, saved)
        executed = [cell for cell in nbformat.read(saved, 4).cells if cell.cell_type == "code"]
        for cell, ran in zip(code, executed, strict=True):
            cell.outputs, cell.execution_count = ran.outputs, ran.execution_count
        notebook.metadata.pop("jupytext", None)
        notebook.metadata.language_info = {"name": "python"}
        notebook.metadata.papermill = {"parameters": values}
        return notebook

    def _execute(self, notebook: Any, saved: Path) -> None:
        import nbformat
        import papermill

        from cfxlib.files import atomic

        name = self.path.stem
        bar: Any = {"desc": name, "disable": None}
        options = {"progress_bar": bar, "extra_arguments": ["--log-level=CRITICAL"]}
        with atomic(saved) as draft:
            nbformat.write(notebook, draft)
            try:
                papermill.execute_notebook(
                    draft, draft, kernel_name="python3", cwd=course_root(), **options
                )
            except papermill.PapermillExecutionError as error:
                failed = draft.replace(saved.with_name(f"{name}-failed.ipynb"))
                raise CfxError(
                    f"{name} raised {error.ename}: {error.evalue} (see {failed})"
                ) from error


def runs_folder() -> Path:
    """Where the course keeps its executed chapters, and the evaluations that they share."""
    from cfxlib.cache import cache_dir

    folder = root / "_build" / "runs" if (root := _course_here()) else cache_dir("runs")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def fingerprint(*folders: str | Path) -> list[object]:
    """What a run reads: the library by its content, and these files or folders by their listing."""
    from cfxlib.hashing import library_digest

    roots = list(map(Path, filter(None, folders)))
    files = [path for root in roots for path in (root, *root.rglob("*")) if path.is_file()]
    return [library_digest(), *((str(path), path.stat().st_mtime_ns) for path in sorted(files))]
