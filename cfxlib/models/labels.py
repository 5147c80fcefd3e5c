"""Matching a classifier's outputs to a data set's classes, with the user's weights untouched."""

import random
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from torch import Tensor

from cfxlib.data.dataset import Dataset, Sample
from cfxlib.data.loading import load_dataset
from cfxlib.data.torch_datasets import own_preprocessing
from cfxlib.errors import CfxError
from cfxlib.models.classifier import Classifier
from cfxlib.models.fitting import fit_head
from cfxlib.models.loading import Model, load_classifier
from cfxlib.models.predicting import predict
from cfxlib.words import counted, listed

MOST_CHECKED = 500  # photos behind an accuracy
MOST_RECOLOURED = 0.03  # of white: what a colour profile, which only we apply, can account for


def as_classifier(model: Model) -> Classifier:
    return model if isinstance(model, Classifier) else load_classifier(model)


def _loaded(model: Model, source: Any) -> tuple[Classifier, Dataset]:
    """A module or a function is fed as a torchvision-style data set would feed it."""
    has_items = hasattr(source, "__getitem__") and not isinstance(source, str)
    if isinstance(model, Classifier) or not (callable(model) and has_items):
        return as_classifier(model), load_dataset(source)
    clf, data = load_classifier(model, **own_preprocessing(source)), load_dataset(source)
    places = range(0, len(source), len(source) // 8 + 1)
    if median(_gap(clf, data.samples[n], source[n][0]) for n in places) > MOST_RECOLOURED:
        raise CfxError(
            "The data set does more than its transform to a photo. Give all that it does to an "
            "RGB Pillow image: load_classifier(module, transform=...)."
        )
    return clf, data


def _gap(clf: Classifier, sample: Sample, theirs: object) -> float:
    """How far our input to the network is from a data set's item, if that is an input."""
    if not (isinstance(theirs, Tensor) and theirs.is_floating_point()):
        return 0.0
    ours = clf.normalise(sample.image(clf.geometry)[None])[0]
    if ours.numel() != theirs.numel():
        return 1.0
    # Each channel is sorted, since only ours is turned upright.
    first, second = (x.cpu().reshape(len(ours), -1).sort().values for x in (ours, theirs))
    return float((first - second).abs().mean()) * fmean(map(abs, clf.std))


def matched(model: Model, source: Any) -> tuple[Classifier, Dataset]:
    """The classifier with names for its outputs, and the data's classes that it knows.

    Only a stock model, which knows none or few of them, is given a new last layer.
    """
    clf, data = _loaded(model, source)
    if clf.origin == "headless":
        return fit_head(clf, data), data
    if not clf.is_named and clf.origin == "own":
        trained = sorted({sample.label for sample in data.train})
        if len(trained) == len(clf.classes) and not data.is_halved:
            data = _only(data, trained)
        if len(data.classes) != len(clf.classes):
            raise CfxError(
                f"The model has {counted(len(clf.classes), 'class')}, but {data} Give the model's "
                "class names (--classes, or classes=), or remove the folders that are not its own."
            )
        return replace(clf, classes=data.classes, wordnet_ids=data.wordnet_ids, is_named=True), data
    labels = _labels(clf, data)
    known = [n for n, label in enumerate(labels) if label is not None and labels.count(label) == 1]
    if clf.origin == "stock" and (len(known) < 2 or 2 * len(known) <= len(labels)):
        return fit_head(clf, data), data
    if len(known) < 2:
        raise CfxError(
            f"The model's classes ({listed(clf.classes)}) are not the folders of {data.name} "
            f"({listed(data.classes)}). Give their names (--classes, or classes=), or call "
            "fit_head for a new last layer."
        )
    return clf, _only(data, known)


def _only(data: Dataset, labels: list[int]) -> Dataset:
    others = [name for label, name in enumerate(data.classes) if label not in labels]
    notes = tuple(f"{name}, which is no class of the model" for name in others)
    kept = data.subset(labels, data.name) if others else data
    return replace(kept, passed_over=(*notes, *data.passed_over))


def _labels(clf: Classifier, data: Dataset) -> list[int | None]:
    if tuple(clf.classes) == data.classes:
        return list(range(len(data.classes)))
    names = data.wordnet_ids if clf.wordnet_ids and data.wordnet_ids else data.classes
    return [found[0] if len(found) == 1 else None for found in map(clf.classes_named, names)]


def known_labels(clf: Classifier, data: Dataset) -> list[int]:
    """The classifier's number for each class of the data, or nothing if it lacks one."""
    labels = [label for label in _labels(clf, data) if label is not None]
    return labels if len(set(labels)) == len(data.classes) else []


def held_out(clf: Classifier, data: Dataset) -> list[Sample]:
    """The photos to check a model on. Halves that we drew matter only to a head that we fitted."""
    return list(data.samples) if data.is_halved and not clf.fitted_on else data.test or data.train


def accuracy(clf: Classifier, data: Dataset, most: int | None = MOST_CHECKED) -> dict[str, Any]:
    """How many held-out photos the model gets `right` `of` those checked, and its `mistakes`."""
    pool = held_out(clf, data)
    samples = random.Random(0).sample(pool, most) if most and len(pool) > most else pool
    labels, said = known_labels(clf, data), predict(clf, samples).argmax(1).tolist()
    wrong = [s.name for s, one in zip(samples, said, strict=True) if one != labels[s.label]]
    counts = {"right": len(samples) - len(wrong), "of": len(samples), "drawn_from": len(pool)}
    return {"value": counts["right"] / len(samples), **counts, "mistakes": wrong}


def report(clf: Classifier, data: Dataset | None, scored: dict[str, Any] | None) -> list[str]:
    """The lines by which an owner can see that it is their model, on their photos."""
    lines = [f"The model is {clf}. It sees: {clf.preprocessing}."]
    if data and scored:
        drawn = f", drawn from {scored['drawn_from']:,}" * (scored["of"] < scored["drawn_from"])
        right = f"{scored['right']} of {counted(scored['of'], 'photo')}{drawn}"
        lines += [str(data), f"The model's accuracy on it is {scored['value']:.1%} ({right})."]
    return lines
