"""Finding a chapter, checking its parameters, and running it once."""

import ast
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
KERNEL = {"name": "python3", "language": "python", "display_name": "Python 3"}


def course_root() -> Path:
    """The course that the working folder is in."""
    for module in ("jupyter_book", "jupytext", "papermill"):
        if find_spec(module) is None:
            raise CfxError(
                "The course needs the book's tools: install cfxlib with its [book] extra."
            )
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "_toc.yml").exists() and (folder / "chapters").is_dir():
            return folder
    raise CfxError("This folder holds no course. Make one with `cfx init DIR`, and go there.")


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

    def notebook(self) -> Any:
        import jupytext

        return jupytext.read(self.path)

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
        for name in ("data", "folder"):
            if values.get(name):
                values[name] = str(Path(values[name]).expanduser().resolve())
                if not Path(values[name]).is_dir():
                    raise CfxError(f"The folder {values[name]} does not exist.")
        return values

    def describe(self, values: dict[str, Any]) -> str:
        rows = [(f"{name} = {values[name]!r}", p.meaning) for name, p in self.parameters().items()]
        return "\n".join(
            [self.path.stem, *(f"  {setting:<28} {meaning}" for setting, meaning in rows)]
        )

    def run(self, given: dict[str, Any]) -> Any:
        """The executed notebook, with today's prose. It runs only if something it reads changed."""
        import nbformat
        from filelock import FileLock
        from papermill.parameterize import parameterize_notebook

        from cfxlib.cache import cache_dir
        from cfxlib.hashing import digest

        values, notebook, root = self.check(given), self.notebook(), course_root()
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
            fingerprint(values.get("data", ""), values.get("folder", ""), trained),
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
    folder = course_root() / "_build" / "runs"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def fingerprint(*folders: str | Path) -> list[object]:
    """What a run reads: the library by its content, and these folders by their listing."""
    sources = [p for p in PACKAGE.rglob("*") if p.suffix in (".py", ".safetensors", ".txt", ".csv")]
    files = [p for folder in filter(None, folders) for p in Path(folder).rglob("*") if p.is_file()]
    return [
        *(path.read_bytes() for path in sorted(sources)),
        *((str(path), path.stat().st_mtime_ns) for path in sorted(files)),
    ]
