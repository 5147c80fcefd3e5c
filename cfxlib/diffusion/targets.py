"""Choosing the class to turn a photo into: by the taxonomy (LDCE) or by a near miss (CoLa-DCE)."""

import random
from functools import cache
from pathlib import Path

from torch import Tensor

from cfxlib.concepts.relevance import References
from cfxlib.data.dataset import Dataset
from cfxlib.diffusion.cola_dce import near_miss
from cfxlib.errors import CfxError
from cfxlib.models.classifier import Classifier

HYPERNYMS = Path(__file__).with_name("hypernyms.txt")
NEIGHBOURS = 4


def choose_target(
    kind: str,
    clf: Classifier,
    photo: Tensor,
    references: References | None,
    data: Dataset | None,
    seed: int,
) -> int:
    """The target for one photo (3, H, W), by `"wordnet"`, `"activation"` or `"attribution"`."""
    source = int(clf(photo[None]).argmax())
    if kind == "wordnet":
        return random.Random(seed).choice(neighbours(clf, data, source))
    if references is None:
        raise CfxError("A near miss is found among reference photos: give data.")
    row = ["activation", "attribution"].index(kind)
    own, _ = references.relevance.encode(photo[None])
    encodings, predictions = references.encoded
    return near_miss(own[0, row], source, encodings[:, row], predictions)


def neighbours(clf: Classifier, data: Dataset | None, source: int) -> list[int]:
    """The 4 nearest classes in WordNet or, without WordNet ids, the rest of the class's group."""
    others = [label for label in range(len(clf.classes)) if label != source]
    if ids := clf.wordnet_ids:
        # Leacock and Chodorow's similarity falls with the path's length, so lengths rank alike.
        return sorted(others, key=lambda label: path_length(ids[source], ids[label]))[:NEIGHBOURS]
    if data is None or not data.groups or data.classes != clf.classes:
        raise CfxError("WordNet targets need classes with WordNet ids, or a data set with groups.")
    return [label for label in others if data.groups[label] == data.groups[source]] or others


def path_length(first: str, second: str) -> int:
    """Links between two of ImageNet's classes, by way of their nearest shared ancestor."""
    above_first, above_second = _ancestors(first), _ancestors(second)
    return min(above_first[id] + above_second[id] for id in above_first.keys() & above_second)


@cache
def _ancestors(synset: str) -> dict[str, int]:
    if synset not in _parents():
        raise CfxError(f"{synset} is not one of ImageNet's 1,000 classes or their ancestors.")
    distances = {synset: 0}
    for parent in _parents()[synset]:
        for ancestor, links in _ancestors(parent).items():
            distances[ancestor] = min(links + 1, distances.get(ancestor, links + 1))
    return distances


@cache
def _parents() -> dict[str, list[str]]:
    rows = [line.split() for line in HYPERNYMS.read_text().splitlines() if not line.startswith("#")]
    return {synset: parents for synset, *parents in rows}
