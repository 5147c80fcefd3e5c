"""From what a user gives to a target, and to distractors that the model takes for it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from cfxlib.data.dataset import Dataset, FileSample, HeldSample, Sample
from cfxlib.data.folders import load_folders
from cfxlib.data.photos import Photo, list_photos
from cfxlib.errors import CfxError
from cfxlib.hashing import digest
from cfxlib.models.classifier import Classifier
from cfxlib.models.labels import known_labels
from cfxlib.models.predicting import predict
from cfxlib.words import listed, short

Subject = Photo | Sample

MAX_DISTRACTORS = 1000


def as_samples(photos: Subject | Iterable[Subject]) -> list[Sample]:
    """The photos of a folder, a batch or a list, none of which is decoded yet."""
    if isinstance(photos, Sample):
        return [photos]
    if not isinstance(photos, Photo):
        if not isinstance(photos, Iterable) or isinstance(photos, bytes):
            kind = type(photos).__name__
            raise CfxError(f"A photo is a path, a Pillow image, an array or a tensor, not {kind}.")
        return [sample for item in photos for sample in as_samples(item)]
    return [
        FileSample(name=str(photo), path=Path(photo).expanduser())
        if isinstance(photo, str | Path)
        else HeldSample(name="", get=lambda photo=photo: photo)  # type: ignore[misc]
        for photo in list_photos(photos)
    ]


def class_folders(clf: Classifier, distractors: Any) -> Dataset | None:
    """The data set that `distractors` is, if it holds a folder for each of some known classes."""
    if isinstance(distractors, list | tuple) and len(distractors) == 1:
        distractors = distractors[0]
    if isinstance(distractors, str | Path) and Path(distractors).expanduser().is_dir():
        with suppress(CfxError):  # then it is one folder of distractors
            data = load_folders(Path(distractors).expanduser())
            return data if clf.is_named and known_labels(clf, data) else None
    return None


def true_class(clf: Classifier, query: Sample, data: Dataset) -> int | None:
    """The classifier's number for the photo's label, if it is one of the data's photos."""

    def is_query(sample: Sample) -> bool:
        if isinstance(sample, FileSample) and isinstance(query, FileSample):
            return sample.path.name == query.path.name and sample.path.samefile(query.path)
        return sample.name == query.name and sample.content() == query.content()

    return next((known_labels(clf, data)[s.label] for s in filter(is_query, data.samples)), None)


def next_guess(beliefs: Tensor, among: Sequence[int]) -> int:
    """The likeliest of these classes, other than the one that the model says."""
    return max((n for n in among if n != beliefs.argmax()), key=beliefs.tolist().__getitem__)


def voted_target(clf: Classifier, source: int, distractors: Sequence[Sample]) -> int:
    """The class that the model gives most of the distractors, other than the photo's own."""
    confidence, seen = predict(clf, distractors).max(1)
    if (seen == source).all():
        raise CfxError(
            f"The model takes the photo and every distractor for {clf.classes[source]!r}: "
            "give distractors of another class."
        )
    # Confidence only breaks a tie.
    return int(seen.bincount((1 + confidence.double() / len(seen)) * (seen != source)).argmax())


def usable(clf: Classifier, distractors: Sequence[Sample], target: int) -> list[int]:
    """The places of the distractors that the model takes for the target."""
    seen = predict(clf, distractors).argmax(1).tolist()
    if target not in seen:
        instead = listed([short(clf.classes[label]) for label in dict.fromkeys(seen)], 3)
        raise CfxError(
            f"The model takes no distractor for {clf.classes[target]!r}. It sees: {instead}."
        )
    return [place for place, label in enumerate(seen) if label == target]


def lot(sample: Sample, seed: int) -> str:
    """A key that shuffles photos by their content, whatever their names and order."""
    return digest(seed, sample.content())
