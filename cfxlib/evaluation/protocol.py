"""The papers' protocol: which photos are explained, against which class, with which distractors."""

import random
from dataclasses import dataclass, replace

import torch

from cfxlib.data.dataset import Dataset, Sample
from cfxlib.data.geometry import Geometry
from cfxlib.errors import CfxError
from cfxlib.models.classifier import Classifier
from cfxlib.models.labels import known_labels
from cfxlib.models.loading import Model, load_classifier
from cfxlib.models.predicting import predict

PAPERS_GEOMETRY = Geometry(256, 224, in_one_pass=True)


@dataclass(frozen=True)
class Query:
    """A photo to explain. `source` and `target` are the classifier's class numbers."""

    sample: Sample
    source: int
    target: int
    pool: list[Sample]  # the target's photos, shared by all queries
    seed: int

    def distractors(self, count: int) -> list[Sample]:
        """A random draw. A longer draw starts with the shorter ones."""
        rng = random.Random(f"{self.seed} {self.sample.name}")
        return rng.sample(self.pool, len(self.pool))[:count]


def with_papers_geometry(model: Model, is_asked: bool = False) -> Model:
    """A stock model's name as a classifier with the papers' resize to 256 and crop of 224."""
    clf = load_classifier(model) if isinstance(model, str) else model
    if isinstance(clf, Classifier) and (is_asked or clf is not model):
        is_papers = clf.origin != "own" and clf.geometry.shape == PAPERS_GEOMETRY.shape
        return replace(clf, geometry=PAPERS_GEOMETRY) if is_papers else clf
    return model


def confusion(clf: Classifier, data: Dataset) -> torch.Tensor:
    """Test photos counted by true class (rows) and predicted class, among the data's classes."""
    labels = torch.tensor(known_labels(clf, data))
    is_predicted = predict(clf, data.test).argmax(1)[:, None] == labels
    truth = torch.tensor([sample.label for sample in data.test])
    return torch.zeros(len(labels), len(labels)).index_add(0, truth, is_predicted.float()).long()


def make_queries(
    clf: Classifier, data: Dataset, limit: int | None = None, seed: int = 0, skip: bool = True
) -> list[Query]:
    """Correctly classified test photos in a seeded order, each against its class's rival.

    The rival is the class that it is most often mistaken for, and a class that is never mistaken
    is skipped. Without `skip`, or when no class is ever mistaken, its likeliest other stands in.
    """
    labels = known_labels(clf, data)
    if not labels or not data.test:
        raise CfxError(f"{data.name} has no test photos, or classes that the model does not know.")
    probabilities = predict(clf, data.test)
    correct: dict[int, list[Sample]] = {label: [] for label in range(len(labels))}
    for sample, predicted in zip(data.test, probabilities.argmax(1).tolist(), strict=True):
        if predicted == labels[sample.label]:
            correct[sample.label].append(sample)

    mistakes = confusion(clf, data).fill_diagonal_(0).double()
    if not (skip and mistakes.any()):
        truth = torch.tensor([sample.label for sample in data.test])
        doubts = mistakes.index_add(0, truth, probabilities[:, labels].double()).fill_diagonal_(0)
        mistakes = mistakes.where(mistakes.any(1, keepdim=True), doubts)
    queries = [
        Query(sample, labels[label], labels[rival], correct[rival], seed)
        for label, rival in enumerate(mistakes.argmax(1).tolist())
        if mistakes[label, rival] > 0 and correct[rival]
        for sample in correct[label]
    ]
    if not queries:
        raise CfxError(f"The model gets too few test photos of {data.name} right to form a pair.")
    random.Random(seed).shuffle(queries)
    return queries[:limit]
