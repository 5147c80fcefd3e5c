"""What the model says of every held-out photo, counted without keeping a photo or its logits."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from cfxlib.auditing.jobs import in_turn
from cfxlib.cache import batched
from cfxlib.data.dataset import Dataset, Sample
from cfxlib.evaluation.intervals import wilson
from cfxlib.models.classifier import Classifier
from cfxlib.models.labels import held_out, known_labels
from cfxlib.models.predicting import predict
from cfxlib.target_choice import lot

CHUNK = 128  # photos whose logits are in memory at once
CANDIDATES = 200  # photos of a class among which examples are drawn


@dataclass(frozen=True, eq=False)
class Mistake:
    """A held-out photo that the model gets wrong. Classes have the classifier's numbers."""

    sample: Sample
    label: int
    said: int
    probability: float  # of what it said
    true_probability: float


class Census:
    """The model's answers on the data. Classes have the classifier's numbers throughout."""

    def __init__(self, clf: Classifier, data: Dataset, seed: int) -> None:
        self.clf, self.data, self.seed = clf, data, seed
        self.labels, self.checked = known_labels(clf, data), held_out(clf, data)
        self.counts: Counter[tuple[int, int]] = Counter()  # by label, and what the model said
        self.mistakes: list[Mistake] = []
        self._doubts = torch.zeros(len(self.labels), len(self.labels), dtype=torch.double)
        self._photos: dict[tuple[int, bool], list[Sample]] = defaultdict(list)
        is_checked = set(self.checked)
        for sample in data.samples:
            self._photos[self.labels[sample.label], sample in is_checked].append(sample)

        chunks = list(batched(self.checked, CHUNK))
        answers = chain.from_iterable(in_turn("classifying", chunks, partial(predict, clf)))
        for sample, beliefs in zip(self.checked, answers, strict=True):
            label, said = self.labels[sample.label], int(beliefs.argmax())
            self.counts[label, said] += 1
            self._doubts[sample.label] += beliefs[self.labels]
            if said != label:
                chances = beliefs[[said, label]].tolist()
                self.mistakes.append(Mistake(sample, label, said, *chances))
        self.mistakes.sort(key=lambda one: (-one.probability, one.sample.name))

    def photos(self, label: int, count: int, held_out: bool, right: bool = False) -> list[Sample]:
        """A seeded draw from a class's photos in one split or, if it has none, in the other.

        With `right`, only those that the model gets right, and from both splits if need be.
        """
        is_enough = not right and self._photos[label, held_out]

        def drawn() -> Iterator[Sample]:
            for split in (held_out,) if is_enough else (held_out, not held_out):
                samples = self._photos[label, split]
                spread = samples[:: -(-len(samples) // CANDIDATES) or 1]
                for batch in batched(sorted(spread, key=lambda one: lot(one, self.seed))):
                    said = predict(self.clf, batch).argmax(1) if right else [label] * len(batch)
                    yield from (s for s, one in zip(batch, said, strict=True) if one == label)

        return list(islice(drawn(), count))

    def rival_pairs(self) -> list[tuple[int, int]]:
        """Each class with its nearest rival, the most confused pair first."""
        known, closeness = {label: n for n, label in enumerate(self.labels)}, self._doubts.clone()
        closeness /= 1 + 2 * closeness.max()  # the model's doubts only break ties between counts
        for (label, said), count in self.counts.items():
            if said in known:
                closeness[known[label], known[said]] += count
        closeness = (closeness + closeness.T).fill_diagonal_(-1)
        pairs = {(min(pair), max(pair)) for pair in enumerate(closeness.argmax(1).tolist())}
        ranked = sorted(pairs, key=lambda pair: (-float(closeness[pair]), pair))
        return [(self.labels[first], self.labels[second]) for first, second in ranked]

    def record(self) -> dict[str, Any]:
        """The accuracy, overall and by class, and every confusion."""
        names, sizes = self.clf.classes, Counter(self.labels[s.label] for s in self.checked)
        right, total = len(self.checked) - len(self.mistakes), len(self.checked)
        classes = [
            {"name": names[label], **_rate(self.counts[label, label], sizes[label])}
            for label in filter(sizes.get, self.labels)
        ]
        confusions = [
            {"label": names[label], "said": names[said], "count": count, "of": sizes[label]}
            for (label, said), count in sorted(self.counts.items(), key=lambda c: (-c[1], c[0]))
            if label != said
        ]
        classes.sort(key=lambda one: one["accuracy"])
        return {**_rate(right, total), "classes": classes, "confusions": confusions}


def _rate(right: int, total: int) -> dict[str, Any]:
    low, high = wilson(right, total)
    return {"accuracy": right / total, "low": low, "high": high, "right": right, "of": total}


def contents(*groups: Sequence[Sample]) -> list[list[str]]:
    """A key for work on these photos."""
    return [[lot(sample, 0) for sample in group] for group in groups]
