"""Fit a classifier's head to a data set, or fine-tune all of it, and save it as safetensors."""

import argparse
from pathlib import Path

from cfxlib import fit_head, load_classifier, load_dataset
from cfxlib.console import guarded
from cfxlib.evaluation.protocol import confusion, with_papers_geometry
from cfxlib.files import refuse_to_overwrite
from cfxlib.models.cards import CARD, WEIGHTS
from cfxlib.models.fitting import fine_tune
from cfxlib.models.labels import as_classifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="toybirds")
parser.add_argument("--model", default="resnet50")
parser.add_argument("--epochs", type=int, default=0, help="of fine-tuning; 0 fits the head alone")
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--device")
parser.add_argument("--out", type=Path, required=True)
args = parser.parse_args()


def main() -> None:
    refuse_to_overwrite(args.out, (CARD, WEIGHTS))
    data, clf = load_dataset(args.data), load_classifier(args.model, device=args.device)
    clf = as_classifier(with_papers_geometry(clf, is_asked=True))
    clf = (
        fine_tune(clf, data, args.epochs, args.learning_rate)
        if args.epochs
        else fit_head(clf, data)
    )
    print(data)
    print("Saved", clf.save(args.out))
    print(f"Top-1 on the test photos: {confusion(clf, data).trace() / len(data.test):.3f}")


raise SystemExit(guarded(main))
