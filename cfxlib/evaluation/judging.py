"""A second classifier, which no method consults, and which says what it sees in the result."""

from pathlib import Path

import torch

from cfxlib.data.dataset import Dataset
from cfxlib.data.toybirds import SPECIES
from cfxlib.errors import CfxError
from cfxlib.evaluation.protocol import with_papers_geometry
from cfxlib.explanation import Explanation
from cfxlib.models.classifier import Classifier
from cfxlib.models.labels import known_labels, matched
from cfxlib.models.loading import Model

TOYBIRDS_JUDGE = Path(__file__).with_name("toybirds_judge")


class Judge:
    def __init__(self, model: Model | None, clf: Classifier, data: Dataset) -> None:
        if model is None and data.classes == tuple(SPECIES):
            model = TOYBIRDS_JUDGE  # frozen ResNets confuse the look-alikes
        elif model is None:
            model = "resnet18" if "resnet50" in clf.name else "resnet50"
        self.clf, known = matched(with_papers_geometry(model), data)
        if known.classes != data.classes:
            raise CfxError(f"The judge knows only some classes of {data.name}: name another.")
        first = [next(one.network.parameters(), None) for one in (clf, self.clf)]
        if self.clf is clf or (None not in first and torch.equal(*(w.cpu() for w in first))):  # type: ignore[union-attr]
            raise CfxError("The judge must be another network than the one explained.")
        self.labels = dict(zip(known_labels(clf, data), known_labels(self.clf, data), strict=True))

    def agrees(self, result: Explanation) -> bool:
        """Whether it takes the saved picture for the target, through its own preprocessing."""
        said = int(self.clf(self.clf.geometry.image(result.photo)[None]).argmax())
        if result.target_index in self.labels:
            return said == self.labels[result.target_index]
        return said in self.clf.classes_named(result.target)
