"""From what a user gives to a query, a target and distractors that the model agrees with."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from cfxlib.cache import batched, cached_rows, progress
from cfxlib.data.dataset import Dataset, FileSample, Sample, View
from cfxlib.data.folders import load_folders
from cfxlib.data.photos import Photo, list_photos, photo_bytes
from cfxlib.errors import CfxError
from cfxlib.models.classifier import Classifier
from cfxlib.models.fitting import known_labels

Subject = Photo | Sample

MAX_DISTRACTORS = 1000
POOL = 40  # photos of a data set's class that are looked at


@dataclass
class Cast:
    """`usable` indexes the `distractors` that the model takes for the target."""

    query: View
    source: int
    target: int
    distractors: Sequence[Subject] = ()
    usable: dict[int, View] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def view_all(clf: Classifier, subjects: Sequence[Subject]) -> list[View]:
    """Each photo as the model sees it. Crops of files are cached: large ones are slow to decode."""

    def crop(paths: list[str | Path]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack(list(pool.map(clf.geometry.image, paths))).mul(255).round().byte()

    files = progress([s for s in subjects if isinstance(s, str | Path)], "reading photos")
    crops = cached_rows("crops", str(clf.geometry), files, lambda path: [photo_bytes(path)], crop)
    return [
        subject.view(clf.geometry)
        if isinstance(subject, Sample)
        else View(
            next(crops) / 255 if isinstance(subject, str | Path) else clf.geometry.image(subject)
        )
        for subject in subjects
    ]


def probabilities(clf: Classifier, views: Sequence[View]) -> Tensor:
    cells = clf.cached_features(view.image for view in progress(views, "classifying"))
    return torch.cat([clf.head(torch.stack(batch)) for batch in batched(cells)]).softmax(1).cpu()


def class_folders(clf: Classifier, distractors: object) -> Dataset | None:
    """The data set that `distractors` is, if it holds a folder for each of some known classes."""
    if isinstance(distractors, list | tuple) and len(distractors) == 1:
        distractors = distractors[0]
    if isinstance(distractors, str | Path) and Path(distractors).expanduser().is_dir():
        with suppress(CfxError):  # then it is one folder of distractors
            data = load_folders(Path(distractors).expanduser())
            return data if known_labels(clf, data) else None
    return None


def cast(
    clf: Classifier,
    photo: Subject,
    distractors: Subject | Iterable[Subject] | None,
    target: str | int | None,
    data: Dataset | None,
    needs_distractors: bool,
) -> Cast:
    """Settle the target, and find distractors for it."""
    wanted = None if target is None else clf.class_index(target)
    if isinstance(photo, Tensor) and photo.ndim == 4 and len(photo) == 1:
        photo = photo[0]
    given = [] if distractors is None else flatten(distractors)
    if len(given) > MAX_DISTRACTORS:
        raise CfxError(f"{len(given)} distractors are over the limit of {MAX_DISTRACTORS}.")
    if needs_distractors and not given and data is None:
        raise CfxError(
            "Give distractors (photos of the target class), or data with a folder for each class."
        )
    [query] = view_all(clf, [photo])
    beliefs = probabilities(clf, [query])[0]
    source, notes = int(beliefs.argmax()), []
    if wanted == source:
        raise CfxError(
            f"The model already takes the photo for the target, {clf.classes[source]!r}."
        )

    if data is not None and not given:
        labels = known_labels(clf, data)
        truth = _true_label(photo, data)
        if wanted is None and truth is not None and labels[truth] != source:
            wanted = labels[truth]
            notes.append(
                f"The model is wrong, so the target is the true class, {clf.classes[wanted]!r}."
            )
        if wanted is None:
            wanted = max(
                (label for label in labels if label != source), key=beliefs.tolist().__getitem__
            )
        if needs_distractors:
            given += [s for s in data.test + data.train if labels[s.label] == wanted][:POOL]
            if not given:
                raise CfxError(f"{data.name} has no photos of {clf.classes[wanted]!r}.")
    if not given:
        return Cast(
            query,
            source,
            int(beliefs.topk(2).indices[1]) if wanted is None else wanted,
            notes=notes,
        )

    views = view_all(clf, given)
    confidence, seen = probabilities(clf, views).max(1)
    if wanted is None:
        if (seen == source).all():
            raise CfxError(
                f"The model takes the photo and every distractor for {clf.classes[source]!r}: "
                "give distractors of another class."
            )
        # The most votes win; confidence only breaks a tie.
        votes = seen.bincount((1 + confidence.double() / len(seen)) * (seen != source))
        wanted = int(votes.argmax())
    usable = {index: view for index, view in enumerate(views) if seen[index] == wanted}
    if not usable:
        instead = "; ".join(list(dict.fromkeys(clf.classes[label] for label in seen))[:3])
        raise CfxError(
            f"The model takes no distractor for {clf.classes[wanted]!r}. It sees: {instead}."
        )
    if len(usable) < len(views):
        left_out = f"{len(views) - len(usable)} of {len(views)}"
        notes.append(
            f"{left_out} distractors were left out: the model does not take them for the target."
        )
    return Cast(query, source, wanted, given, usable, notes)


def name_of(subject: Subject) -> str | None:
    if isinstance(subject, Sample):
        return subject.name
    return str(subject) if isinstance(subject, str | Path) else None


def flatten(distractors: Subject | Iterable[Subject]) -> list[Subject]:
    if isinstance(distractors, Sample):
        return [distractors]
    if isinstance(distractors, Photo):
        return list(list_photos(distractors))
    if hasattr(distractors, "shape"):
        raise CfxError(
            f"Distractors are paths, Pillow images or tensors, not {type(distractors).__name__}."
        )
    return [subject for item in distractors for subject in flatten(item)]


def _true_label(photo: Subject, data: Dataset) -> int | None:
    if isinstance(photo, Sample):
        return photo.label if any(sample.name == photo.name for sample in data.samples) else None
    if isinstance(photo, str | Path):
        path = Path(photo).expanduser()
        for sample in data.samples:
            if (
                isinstance(sample, FileSample)
                and sample.path.name == path.name
                and sample.path.samefile(path)
            ):
                return sample.label
    return None
