"""Measure one of the book's tables, and put its lines in book/results/TABLE.csv.

Lines of the same data, model and row are replaced. Runs are kept in --runs, so this can be stopped
and started again.
"""

import argparse
import shlex
from pathlib import Path
from typing import Any

import pandas as pd
from experiments import TABLES

import cfxlib
from cfxlib.console import guarded
from cfxlib.course.chapters import course_root
from cfxlib.data.dataset import Dataset
from cfxlib.device import describe_hardware, pick_device
from cfxlib.evaluation.tables import write_csv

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


def command() -> str:
    """This call, with the folders of this machine left as placeholders."""
    words = ["python", "data_scripts/make_results.py", args.table, "--model", args.model]
    words += ["--limit", str(args.limit)]
    for name in ("data", "diffusion"):
        words += [f"--{name}", name.upper()] * (getattr(args, name) != "toybirds")
    words += ["--shortlist", str(args.shortlist)] * (args.shortlist is not None)
    return shlex.join(words)


def is_possible(data: Dataset, method: str, changes: dict[str, Any]) -> bool:
    view = data.test[0].view()
    lacks_masks = view.mask is None and changes.get("mask") == "true"
    return not (lacks_masks or (view.attributes is None and method == "dervakos"))


def main() -> None:
    data, table = cfxlib.load_dataset(args.data), TABLES[args.table]
    names = args.rows or [name for name, row in table.items() if is_possible(data, *row)]
    options = {"limit": args.limit, "out": args.runs, "diffusion": args.diffusion}
    options |= {} if args.shortlist is None else {"shortlist": args.shortlist}
    measured = cfxlib.compare(data, {name: table[name] for name in names}, args.model, **options)
    print(measured)

    lines = measured.lines[
        ["data", "model", "row", "metric", "value", "low", "high", "n", "counted"]
    ]
    lines = lines.assign(command=command(), hardware=describe_hardware(pick_device()))
    if args.table in ("painting", "targets", "concepts", "partswap"):  # rows of equal cost
        lines = lines[lines["metric"] != "seconds"]
    path = course_root() / "book" / "results" / f"{args.table}.csv"
    if path.exists():
        old, keys = pd.read_csv(path, dtype={"row": str}), ["data", "model", "row"]
        is_replaced = old.set_index(keys).index.isin(lines.set_index(keys).index)
        lines = pd.concat([old[~is_replaced], lines])
    ordered = lines.assign(order=lines["row"].map(list(table).index))
    ordered = ordered.sort_values(["data", "model", "order"], kind="stable")
    write_csv(ordered.drop(columns="order"), path)


raise SystemExit(guarded(main))
