"""A run's folder, which survives a kill at any moment and which several processes can share."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from cfxlib.errors import CfxError
from cfxlib.evaluation.metrics import Record
from cfxlib.files import atomic, jsonable, read_json, write_json
from cfxlib.hashing import agree

FORMAT = 1
HASHED = {  # what it means that a hash in run.json has changed
    "inputs": "a photo or its annotations changed",
    "model": "the model's weights or code changed",
    "probe": "the model answers differently",
    "code": "the method, a metric or a file that they read changed",
}


class Run:
    """The records and summary of an evaluation. Iterate over it for the records.

    :param folder: One that `evaluate` wrote.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.log = self.folder / "records.jsonl"
        self.lock = FileLock(self.folder / ".lock")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self._lines())

    @property
    def is_finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    @property
    def summary(self) -> dict[str, Any]:
        """The counts, the reasons for failure, and each metric's mean."""
        return read_json(self.folder / "summary.json", dict)

    def image_path(self, index: int) -> Path:
        """Where a judged run keeps a query's counterfactual."""
        return self.folder / "images" / f"{index:05}.png"

    def claim(self, identity: dict[str, Any]) -> None:
        """Make the folder this run's, or refuse it if it holds anything else."""
        path, asked = self.folder / "run.json", jsonable({"format": FORMAT, **identity})
        is_used = any(not entry.name.startswith(".") for entry in self.folder.glob("*"))
        if self.folder.is_file() or (is_used and not path.exists()):
            raise CfxError(f"{self.folder} holds other files: choose a new folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.lock:
            if not path.exists():
                write_json(path, asked)
        stored = read_json(path, dict, FORMAT)
        if "inputs" not in stored:
            raise CfxError(
                f"{self.folder} was written before cfxlib 0.3.0, and does not say all that it "
                "read. It can be opened, but not added to: choose a new folder."
            )
        if agree(torch.tensor(stored.get("probe", [0.0])), torch.tensor(asked["probe"])):
            stored["probe"] = asked["probe"]
        stored, asked = (one.pop("settings", {}) | one for one in (stored, asked))
        if changed := [key for key in stored | asked if stored.get(key) != asked.get(key)]:
            details = "; ".join(
                HASHED.get(key) or f"{key} was {stored.get(key)}, is {asked.get(key)}"
                for key in changed[:3]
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
        """Put the records in the order of their queries, once each, whoever wrote them when."""
        offsets = {record["index"]: offset for offset, record in self._lines()}
        with atomic(self.log) as draft, self.log.open("rb") as old, draft.open("wb") as new:
            for index in sorted(offsets):
                old.seek(offsets[index])
                new.write(old.readline())

    def _lines(self) -> Iterator[tuple[int, Record]]:
        if not self.log.exists():
            return
        with self.log.open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and line.strip():
                    try:
                        is_newer = (record := json.loads(line))["format"] > FORMAT
                    except (ValueError, KeyError, TypeError):
                        where = f"{self.log}, line {number},"
                        raise CfxError(f"{where} is damaged: delete it.") from None
                    if is_newer:
                        raise CfxError(f"{self.log} was written by a newer cfxlib: upgrade.")
                    yield offset, record
                offset += len(line)
