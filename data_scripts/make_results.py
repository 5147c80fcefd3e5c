"""Measure one of the book's tables, and put its lines in book/results/TABLE.csv.

Lines of the same data, model and row are replaced. Runs are kept in --runs, so this can be stopped
and started again.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
from colour_attributes import described
from experiments import PLACED, TABLES, command, peaks_in_true_part

import cfxlib
from cfxlib.comparing import Comparison
from cfxlib.console import guarded
from cfxlib.course.tables import store
from cfxlib.data.dataset import Dataset
from cfxlib.data.toybirds import Toybird
from cfxlib.evaluation.intervals import wilson
from cfxlib.evaluation.judging import Judge
from cfxlib.evaluation.protocol import with_papers_geometry
from cfxlib.explanation import Explanation
from cfxlib.models.labels import matched

PAINTED = ("painting", "layers", "targets", "concepts", "samplers")
SECOND_JUDGE = "resnet50"  # no setting may ever be chosen by what it says
JUDGED = "second judge agrees"
VERDICTS = {"if accepted": True, "if rejected": False}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", choices=TABLES)
parser.add_argument("--data", default="toybirds")
parser.add_argument("--model", default="resnet50")
parser.add_argument("--limit", type=int, required=True)
parser.add_argument("--rows", nargs="+", help="by default, all that the annotations allow")
parser.add_argument("--shortlist", type=int, help="by default, each method's own")
parser.add_argument("--diffusion", default="toybirds")
parser.add_argument("--runs", type=Path, default=Path("runs/results"))
args = parser.parse_args()


def is_possible(data: Dataset, method: str, changes: dict[str, Any]) -> bool:
    return changes.get("mask") != "true" or data.test[0].view().mask is not None


def toybird_metrics(data: Dataset) -> dict[str, Any]:
    """A judge that tuning never saw and, for the layers' table, where the first concept points."""
    clf, birds = matched(with_papers_geometry(args.model), data)[0], {s.name: s for s in data.test}

    def is_placed(result: Explanation) -> bool | None:
        concepts, bird = result.details.concepts, birds[str(result.name)]
        if not concepts or result.settings["concepts"] == "random" or not isinstance(bird, Toybird):
            return None
        return peaks_in_true_part(concepts, int(concepts.channels[0]), bird, result.target_index)

    placed = {PLACED: is_placed}
    judged = {JUDGED: Judge(SECOND_JUDGE, clf, data).agrees}
    return judged | placed if args.table == "layers" else {**judged}


def by_verdict(measured: Comparison) -> Iterator[pd.DataFrame]:
    """The first concept's score apart, for the pictures that the second judge accepts or not."""
    for (row, run), (verdict, agrees) in product(measured.runs.items(), VERDICTS.items()):
        own = [record["metrics"] for record in run]
        hits = [one[PLACED] for one in own if one[JUDGED] == agrees]
        low, high = wilson(sum(hits), len(hits))
        line = measured.lines[(measured.lines["row"] == row) & (measured.lines["metric"] == PLACED)]
        counts = {"value": sum(hits) / len(hits), "low": low, "high": high, "counted": len(hits)}
        yield line.assign(metric=f"{PLACED}, {verdict}", **counts)


def main() -> None:
    data, table = cfxlib.load_dataset(args.data), TABLES[args.table]
    names = args.rows or [name for name, row in table.items() if is_possible(data, *row)]
    if data.test[0].attributes is None and any(table[name][0] == "dervakos" for name in names):
        data = described(data)
    options = {"limit": args.limit, "out": args.runs, "diffusion": args.diffusion}
    options |= {} if args.shortlist is None else {"shortlist": args.shortlist}
    if args.table in PAINTED and args.data == "toybirds":
        options["metrics"] = toybird_metrics(data)
    measured = cfxlib.compare(data, {name: table[name] for name in names}, args.model, **options)
    print(measured)

    lines = measured.lines
    if args.table == "layers":
        lines = pd.concat([lines, *by_verdict(measured)])
    if args.table != "samplers":  # other rows may be measured days apart, so count their pairs
        lines = lines[lines["metric"] != "seconds"]
    store(args.table, lines, list(table), command(__file__, args))


raise SystemExit(guarded(main))
