"""Put a classifier's accuracy, and the queries that it leaves, in book/results/classifiers.csv."""

import argparse

import pandas as pd

from cfxlib.console import guarded
from cfxlib.course.chapters import results_folder
from cfxlib.evaluation.protocol import make_queries, with_papers_geometry
from cfxlib.evaluation.tables import write_csv
from cfxlib.models.labels import accuracy, matched

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True)
parser.add_argument("--model", nargs="+", default=["resnet50", "vgg16"])
args = parser.parse_args()


def main() -> None:
    rows = []
    for model in args.model:
        clf, data = matched(with_papers_geometry(model), args.data)
        right, queries = accuracy(clf, data, most=None)["value"], len(make_queries(clf, data))
        rows.append([data.name, model, f"{right:.1%}", queries])
    table = pd.DataFrame(rows, columns=["data", "model", "accuracy", "queries"])
    command = "python data_scripts/measure_classifier.py --data DATA"
    write_csv(table.assign(measured=command), results_folder() / "classifiers.csv")


raise SystemExit(guarded(main))
