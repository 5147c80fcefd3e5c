"""Measure grafts and their rivals, and put the lines in book/results/TABLE.csv.

Runs are kept in --runs, so this can be stopped and started again.
"""

import argparse
import io
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
import torch
from experiments import GRAFT_TABLES, PLACED, command, peaks_in_true_part
from PIL import Image

import cfxlib
from cfxlib.console import guarded
from cfxlib.course.tables import store
from cfxlib.data.tags import tagged, tagged_pair
from cfxlib.data.toybirds import Toybird
from cfxlib.evaluation.metrics import truth_scores
from cfxlib.evaluation.protocol import make_queries
from cfxlib.evaluation.runs import Evaluation, under_protocol
from cfxlib.evaluation.tables import measure, wide
from cfxlib.explanation import Explanation
from cfxlib.methods import resolve_all
from cfxlib.models.predicting import predict

JUDGE = "swin_tiny_patch4_window7_224"  # no setting may ever be chosen by what it says

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", choices=GRAFT_TABLES)
parser.add_argument("--data", default="toybirds", help="a folder, toybirds, or tagged-jays")
parser.add_argument("--model", default="resnet50")
parser.add_argument("--limit", type=int, required=True)
parser.add_argument("--rows", nargs="+", help="by default, all")
parser.add_argument("--diffusion", default="toybirds")
parser.add_argument("--runs", type=Path, default=Path("runs/results"))
args = parser.parse_args()


def survives_jpeg(result: Explanation) -> bool | None:
    saved = io.BytesIO()
    result.photo.save(saved, "JPEG", quality=90)
    said = result.clf(result.clf.geometry.image(Image.open(saved))[None]).argmax()
    return int(said) == result.target_index if result.pixel_flip else None


def own_metrics(trial: Evaluation) -> dict[str, Any]:
    clf, photos = trial.clf, {sample.name: sample for sample in trial.data.test}

    def judges_accuracy(result: Explanation) -> float:
        real = [s for s in photos.values() if s.label == photos[targets[result.name]].label]
        said = predict(trial.judge.clf, real).argmax(1)
        return float((said == trial.judge.labels[result.target_index]).float().mean())

    def same_keypoint(result: Explanation, is_warped: bool = True) -> float | None:
        """Of the keypoints under parts, the share whose source is nearest to the same keypoint."""
        hits, own = [], result.original.keypoints
        for part in getattr(result.details, "parts", []) if own is not None else []:
            theirs = photos[str(result.distractors[part.distractor])].view(clf.geometry).keypoints
            for x, y, kind in own.long().tolist() if own is not None else []:
                if part.mask[y, x] and theirs is not None and len(theirs):
                    source = part.points[y, x] if is_warped else complex(x, y)
                    nearest = (torch.complex(theirs[:, 0], theirs[:, 1]) - source).abs().argmin()
                    hits.append(bool(theirs[nearest, 2] == kind))
        return sum(hits) / len(hits) if hits else None

    def is_the_tag(result: Explanation) -> bool:
        place = tagged(photos[str(result.name)]).view(clf.geometry).part_masks["tag"]
        scores = truth_scores(result.original.image, result.image, [place])
        return scores.get("truth_share", 0) > 0.5

    def is_placed(result: Explanation, rank: int = 0) -> bool:
        bird, target = photos[str(result.name)], result.target_index
        assert isinstance(bird, Toybird)
        concepts = cfxlib.trace_concepts(clf, result.original.image, result.image, target)
        return peaks_in_true_part(concepts, int(concepts.channels[rank]), bird, target)

    targets: dict[Any, str] = {query.sample.name: query.pool[0].name for query in trial.queries}
    metrics: dict[str, Any] = {"saved file flips": lambda result: result.pixel_flip}
    metrics |= {"survives JPEG": survives_jpeg, "same keypoint": same_keypoint}
    metrics |= {"same keypoint, unwarped": lambda result: same_keypoint(result, False)}
    metrics |= {"judge on real photos": judges_accuracy} if trial.judge_model else {}
    if args.data == "toybirds":  # the control: any map is drawn to where the pixels changed
        metrics |= {PLACED: is_placed, "20th concept in a true part": lambda r: is_placed(r, -1)}
    return metrics | ({"mostly the tag": is_the_tag} if args.data == "tagged-jays" else {})


def main() -> None:
    is_toy, table = args.data in ("toybirds", "tagged-jays"), GRAFT_TABLES[args.table]
    data = cfxlib.load_dataset("toybirds" if is_toy else args.data)
    if args.data == "tagged-jays":
        jays = tagged_pair(data, "Scarlet Jay", "Azure Jay")
        data = replace(jays, name="toybirds, tagged jays")
    judge: Any = not is_toy and JUDGE
    trial = Evaluation(data, args.model, args.limit, 0, args.diffusion, judge, True, ())
    if len(trial.queries) < args.limit:  # too few classes are ever mistaken
        trial.queries = make_queries(trial.clf, trial.data, args.limit, skip=False)
    trial.metrics = own_metrics(trial)
    rows = resolve_all({name: table[name] for name in args.rows or table}, {})
    made = trial.run([under_protocol(row) for row in rows.values()], args.runs, in_subfolders=True)
    runs = dict(zip(rows, made, strict=True))

    lines = measure(runs)
    medians = lines[lines["metric"] == "area"].assign(metric="median share changed")
    medians["value"] = [median(record["area"] for record in runs[row]) for row in medians["row"]]
    lines = pd.concat([lines, medians.assign(low=None, high=None)])
    print(wide(lines, list(dict.fromkeys(lines["metric"]))).T.to_string())
    store(args.table, lines, list(table), command(__file__, args))


raise SystemExit(guarded(main))
