"""Put a classifier's accuracy, and the queries that it leaves, in book/results/classifiers.csv."""

import argparse

import pandas as pd

from cfxlib.console import guarded
from cfxlib.course.tables import store
from cfxlib.evaluation.intervals import wilson
from cfxlib.evaluation.protocol import make_queries, with_papers_geometry
from cfxlib.models.labels import accuracy, matched

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", required=True)
parser.add_argument("--model", nargs="+", default=["resnet50", "vgg16"])
args = parser.parse_args()


def main() -> None:
    lines = []
    for model in args.model:
        clf, data = matched(with_papers_geometry(model), args.data)
        scored = accuracy(clf, data, most=None)
        line = {"data": data.name, "model": model, "row": model, "n": scored["of"]}
        low, high = wilson(scored["right"], scored["of"])
        lines.append(
            line | {"metric": "accuracy", "value": scored["value"], "low": low, "high": high}
        )
        lines.append(line | {"metric": "queries", "value": len(make_queries(clf, data))})
    command = "python data_scripts/measure_classifier.py --data DATA"
    store("classifiers", pd.DataFrame(lines).assign(counted=None), args.model, command)


raise SystemExit(guarded(main))
