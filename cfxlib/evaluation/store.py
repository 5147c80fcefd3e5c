"""A run's folder, which survives a kill at any moment and which several processes can share."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from cfxlib.cache import atomic
from cfxlib.errors import CfxError
from cfxlib.evaluation.metrics import Record
from cfxlib.settings import Settings

FORMAT = 1


class Run:
    """The records and summary in a folder that `evaluate` wrote."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.log = self.folder / "records.jsonl"
        self.lock = FileLock(self.folder / ".lock")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self._lines())

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.folder / "summary.json").read_text(encoding="utf-8"))

    def image_path(self, index: int) -> Path:
        """Where a diffusion run keeps a query's counterfactual."""
        return self.folder / "images" / f"{index:05}.png"

    def claim(self, identity: dict[str, Any], settings: Settings) -> None:
        """Make the folder this run's, or refuse it if it holds anything else."""
        identity = {"format": FORMAT, **identity, "settings": asdict(settings)}
        path = self.folder / "run.json"
        if self.folder.is_file() or (
            any(not entry.name.startswith(".") for entry in self.folder.glob("*"))
            and not path.exists()
        ):
            raise CfxError(f"{self.folder} holds other files: choose a new folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.lock:
            if not path.exists():
                self.write("run.json", identity)
        stored = json.loads(path.read_bytes())
        # A setting that the stored run predates had the value that its class defaults to.
        stored["settings"] = asdict(type(settings)()) | stored["settings"]
        stored, asked = _flat(stored), _flat(identity)
        if changed := [key for key in stored if stored[key] != asked.get(key)]:
            details = "; ".join(
                f"{key} was {stored[key]}, is {asked.get(key)}" for key in changed[:3]
            )
            raise CfxError(
                f"{self.folder} holds a run with other settings ({details}): choose a new folder."
            )

    def done(self) -> set[int]:
        with self.lock:
            return {record["index"] for record in self}

    def append(self, record: Record) -> None:
        with self.lock, self.log.open("a+b") as file:
            end = file.tell()
            while end and file.seek(end - 1) >= 0 and file.read(1) != b"\n":
                end -= 1
            file.truncate(end)  # drops the half line that a kill may have left
            file.write(json.dumps({"format": FORMAT, **record}).encode() + b"\n")

    def sort(self) -> None:
        """Put the records in the order of their queries, whoever wrote them when."""
        offsets = {record["index"]: offset for offset, record in self._lines()}
        with atomic(self.log) as draft, self.log.open("rb") as old, draft.open("wb") as new:
            for index in sorted(offsets):
                old.seek(offsets[index])
                new.write(old.readline())

    def write(self, name: str, content: dict[str, Any]) -> None:
        with atomic(self.folder / name) as draft:
            draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _lines(self) -> Iterator[tuple[int, Record]]:
        if not self.log.exists():
            return
        with self.log.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and line.strip():
                    try:
                        record = json.loads(line)
                    except ValueError:
                        raise CfxError(
                            f"{self.log}, line {number}, is damaged: delete it."
                        ) from None
                    if record["format"] > FORMAT:
                        raise CfxError(f"{self.log} was written by a newer cfxlib: upgrade.")
                    yield offset, record
                offset += len(line)


def _flat(identity: dict[str, Any]) -> dict[str, Any]:
    plain = json.loads(json.dumps(identity))  # tuples become lists
    return plain.pop("settings") | plain
