"""Audit models with a planted shortcut and with none, and write book/results/audit*.csv."""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from planted import PLANTS, write_planted

import cfxlib
from cfxlib.auditing.audit import Audit
from cfxlib.console import guarded
from cfxlib.course.chapters import results_folder
from cfxlib.data.dataset import Dataset
from cfxlib.data.photos import open_photo
from cfxlib.data.toybirds import load_toybirds
from cfxlib.evaluation.tables import write_csv
from cfxlib.models.classifier import Classifier

SPECIES = ("Black billed Cuckoo", "Yellow billed Cuckoo")  # thresholds were set on two blackbirds
RUNS = [(kind, share) for kind in list(PLANTS)[:4] for share in (1.0, 0.8)]
RUNS += [(kind, 0.8) for kind in list(PLANTS)[4:]]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", choices=["planted", "clean"])
parser.add_argument("--data", help="CUB's folder, for the planted shortcuts")
args = parser.parse_args()


def audited(data: Dataset, geometry: cfxlib.Geometry) -> tuple[Classifier, Audit]:
    clf = cfxlib.fit_head(cfxlib.load_classifier("resnet18", geometry=geometry), data)
    return clf, cfxlib.audit(clf, data, grafts=0, surveyed=0)


def described(tests: list[dict[str, Any]]) -> str:
    """Each test's cue, and its share of the gap between the classes."""
    names = (f"a mark {t['place']}" if t["kind"] == "mark" else "backgrounds" for t in tests)
    shares = (f"{t['share']:z.0%} ({t['low']:z.0%} to {t['high']:z.0%})" for t in tests)
    return "\n".join(map(": ".join, zip(names, shares, strict=True))) or "nothing"


def planted() -> Iterator[dict[str, str]]:
    birds = cfxlib.load_dataset(args.data)
    pair = birds.subset([birds.classes.index(name) for name in SPECIES])
    rivals = [sample for sample in pair.test if sample.label == 1]
    for kind, share in [("tag", 0.0), *RUNS]:
        with tempfile.TemporaryDirectory() as folder:
            data = cfxlib.load_dataset(write_planted(pair, kind, share, Path(folder)))
            clf, found = audited(data, cfxlib.Geometry(224))
        # The truth, which the audit cannot know: what the very same plant does to the rival.
        before = torch.stack([sample.view().image for sample in rivals])
        marked = map(
            PLANTS[kind], map(open_photo, before), rivals, [random.Random(1)] * len(rivals)
        )
        after = torch.stack(list(map(clf.geometry.image, marked)))
        right = clf(before).argmax(1) == 1
        turned = f"{int((clf(after).argmax(1) == 0)[right].sum())} of {int(right.sum())}"
        yield {
            "planted": f"{kind}, on {share:.0%}" if share else "nothing",
            "answers that it turns": turned if share else "–",
            "the audit finds": described(found.shortcuts),
        }


def clean() -> Iterator[dict[str, str]]:
    for number in range(10):
        family = [3 * (number % 4) + member for member in range(3)]
        data = load_toybirds(seed=101 + number).subset(family)
        _, found = audited(data, cfxlib.Geometry())
        tests = [test for test in found.to_dict()["tests"] if "share" in test]
        yield {
            "model": f"{data.groups[0]}, seed {101 + number}",
            "accuracy": f"{found.accuracy:.0%}",
            "tests": str(len(tests)),
            "the largest effect": described(sorted(tests, key=lambda test: test["share"])[-1:]),
            "the audit finds": described(found.shortcuts),
        }


def main() -> None:
    rows = []
    for row in planted() if args.table == "planted" else clean():
        rows.append(row)
        print(*row.values(), sep=" | ", flush=True)
    command = f"python data_scripts/measure_audit.py {args.table}" + " --data DATA" * bool(
        args.data
    )
    write_csv(
        pd.DataFrame(rows).assign(measured=command), results_folder() / f"audit_{args.table}.csv"
    )


raise SystemExit(guarded(main))
