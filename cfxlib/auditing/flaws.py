"""Flaws of the data: photos that are in both splits, and labels that are likely wrong."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress

import torch
from torch import Tensor

from cfxlib.auditing.census import CHUNK, Census, Mistake
from cfxlib.auditing.jobs import in_turn
from cfxlib.cache import batched
from cfxlib.data.dataset import Sample
from cfxlib.data.geometry import Geometry, blurred, resized
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import photo_features
from cfxlib.models.predicting import per_sample

WHOLE = Geometry((64, 64))  # all of a photo, whatever the model sees of it
SURE = 0.7  # the probability from which a mistake may be the label's
NEIGHBOURS, REFERENCES = 3, 20


def duplicates(clf: Classifier, train: Sequence[Sample], test: Sequence[Sample]) -> dict[str, str]:
    """Each test photo that is a training photo too, by name: resized, saved again or mirrored."""

    def shrunk(images: Tensor) -> Tensor:
        return (255 * resized(images, 8)).round().byte()

    def thumbnails(samples: Sequence[Sample], split: str) -> Tensor:
        read = partial(per_sample, clf, kind="thumbnail", compute=shrunk, geometry=WHOLE)
        step = f"looking for copies in the {split} split"
        return torch.cat(list(in_turn(step, list(batched(samples, CHUNK)), read)))

    known, found = thumbnails(train, "training"), {}
    for chunk, small in enumerate(thumbnails(test, "test").split(CHUNK)):
        for row, column in _near(small, known):
            one, other = test[CHUNK * chunk + row], train[column]
            if one.name not in found and _is_copy(one.image(WHOLE), other.image(WHOLE)):
                found[one.name] = other.name
    return found


def _near(small: Tensor, known: Tensor) -> Iterator[tuple[int, int]]:
    """For thumbnails (N, 3, 8, 8), the nearest of each block of `known` if it is within 3%."""
    both = torch.cat([small, small.flip(3)]).flatten(1).float()
    for block, rows in enumerate(known.flatten(1).split(4096)):
        distances, nearest = torch.cdist(both, rows.float()).min(1)
        for row in (distances < 0.03 * 255 * rows.shape[1] ** 0.5).nonzero()[:, 0].tolist():
            yield row % len(small), 4096 * block + int(nearest[row])


def _is_copy(image: Tensor, other: Tensor) -> bool:
    """Whether two pictures differ by far less than their own detail, and nowhere by much.

    Two blue skies fail the first test, and a fixed camera's frames of two things the second.
    """
    detail = (image - blurred(image, 2)).norm()
    return any(
        gap.norm() <= 0.35 * detail + 1e-3 and blurred(gap, 1).abs().max() < 0.12
        for gap in (image - other, image - other.flip(2))
    )


def doubted_labels(census: Census) -> list[Mistake]:
    """The sure mistakes on which DINOv2, which knows neither model nor labels, takes its side."""
    clf = census.clf

    def features(samples: Sequence[Sample]) -> Tensor:
        return photo_features((sample.image(clf.geometry) for sample in samples), clf.device)

    @lru_cache(64)
    def references(label: int) -> Tensor:
        return features(census.photos(label, REFERENCES, held_out=False))

    def likeness(photos: Tensor, label: int) -> Tensor:
        cosines = photos @ references(label).T
        cosines = cosines.masked_fill(cosines > 0.9999, 0)  # a photo is no evidence for itself
        return cosines.topk(min(NEIGHBOURS, cosines.shape[1])).values.mean(1)

    def is_doubted(mistake: Mistake) -> bool:
        """A hard photo lies between two classes, and a mislabelled one well inside the other."""
        photos = torch.cat([features([mistake.sample]), references(mistake.said)])
        leads = likeness(photos, mistake.said) - likeness(photos, mistake.label)
        return bool(leads[0] > max(0.01, 0.5 * float(leads[1:].median())))

    present = {census.labels[sample.label] for sample in census.data.samples}
    sure = [one for one in census.mistakes if one.probability >= SURE and one.said in present]
    sure.sort(key=lambda one: one.label)  # so that a class's references are read once
    return list(compress(sure, in_turn("checking labels", sure, is_doubted)))
