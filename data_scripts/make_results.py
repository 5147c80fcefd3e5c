"""Measure one of the book's tables, and put its lines in book/results/TABLE.csv.

Lines of the same data, model and row are replaced. Runs are kept in --runs, so this can be stopped
and started again.
"""

import argparse
import shlex
from pathlib import Path

import pandas as pd

from cfxlib import evaluate, load_dataset, load_diffusion
from cfxlib.hashing import digest
from cfxlib.console import guarded
from cfxlib.course.chapters import course_root
from cfxlib.course.experiments import TABLES, allowed_rows
from cfxlib.evaluation.tables import measure, write_csv
from cfxlib.device import describe_hardware
from cfxlib.diffusion.settings import DIFFUSION_METHODS
from cfxlib.methods import method_settings
from cfxlib.models.fitting import classifier_for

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


def main() -> None:
    data, runs = load_dataset(args.data), {}
    clf, painter = classifier_for(args.model, data), load_diffusion(args.diffusion)
    for row in args.rows or allowed_rows(args.table, data):
        method, changes = TABLES[args.table][row]
        if args.shortlist is not None:
            changes = {"shortlist": args.shortlist} | changes
        # Tables that share a row share its run.
        resolve = painter.settings if method in DIFFUSION_METHODS else method_settings
        setup = (resolve(method, **changes), data.name, clf.key(whole=True), args.limit)
        out = args.runs / f"{method}-{digest(*setup)[:12]}"
        runs[row] = evaluate(
            data, method, clf, limit=args.limit, out=out, diffusion=painter, **changes
        )
        print(
            row,
            {k: round(v, 3) for k, v in runs[row].summary.items() if type(v) is float},
            flush=True,
        )
    lines = measure(runs).assign(command=command(), hardware=describe_hardware(clf.device))
    if args.table in ("painting", "targets", "concepts", "partswap"):  # rows of equal cost
        lines = lines[lines["metric"] != "seconds"]
    path = course_root() / "book" / "results" / f"{args.table}.csv"
    if path.exists():
        old, keys = pd.read_csv(path, dtype={"row": str}), ["data", "model", "row"]
        lines = pd.concat(
            [old[~old.set_index(keys).index.isin(lines.set_index(keys).index)], lines]
        )
    order = lines["row"].map(list(TABLES[args.table]).index)
    write_csv(
        lines.assign(order=order)
        .sort_values(["data", "model", "order"], kind="stable")
        .drop(columns="order"),
        path,
    )


raise SystemExit(guarded(main))
