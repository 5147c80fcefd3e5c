"""`explain`: one photo in, one picture out, by any method."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cfxlib import target_choice as choice
from cfxlib.concepts.relevance import References
from cfxlib.data.dataset import Dataset, Sample
from cfxlib.data.toybirds import load_toybirds
from cfxlib.errors import CfxError
from cfxlib.evaluation.protocol import make_queries
from cfxlib.explanation import Explanation
from cfxlib.methods import Method, resolve
from cfxlib.models.classifier import Classifier, keys_held
from cfxlib.models.labels import accuracy, as_classifier, known_labels, matched, report
from cfxlib.models.loading import Model
from cfxlib.models.predicting import predict
from cfxlib.target_choice import Subject

WARBLERS = (3, 4, 5)  # the family of toybirds in the embedded example
POOL = 40  # photos of a data set's class that are looked at


@torch.inference_mode(False)
@torch.no_grad()
@keys_held()
def explain(
    model: Model | None = None,
    photo: Subject | None = None,
    distractors: Subject | Iterable[Subject] | None = None,
    target: str | int | None = None,
    method: str | Callable[..., Any] = "graft",
    *,
    data: Any = None,
    diffusion: Any = "toybirds",
    seed: int = 0,
    **changes: Any,
) -> Explanation:
    """Show what in `photo` would have to change for the model to say `target`.

    :param model: A classifier, or anything that `load_classifier` takes.
    :param photo: A path, Pillow image, array (H, W, 3), tensor (3, H, W) or a data set's sample.
        Without one, a photo is taken from `data` or the toybirds.
    :param distractors: Photos of the target, a folder of them, or a folder for each class.
    :param target: A class's name or number. By default it is what the model takes the distractors
        for or, given `data`, the true class where the model is wrong and else its next guess.
    :param method: A built-in method's name, or a function `(clf, photo, distractors, target)`.
    :param data: Anything that `load_dataset` takes. It gives the distractors, the photo's label
        and the model's accuracy. A stock model that does not know its classes is fitted to them.
    :param diffusion: The model that a diffusion method paints with.
    :param seed: For whatever the method draws at random.
    :param changes: The method's settings.
    """
    chosen = resolve(method, changes)
    given = [] if distractors is None else choice.as_samples(distractors)
    if photo is None and given:
        raise CfxError("Give the photo to explain as well as its distractors.")
    if data is None and photo is None:
        data = load_toybirds(train=20, test=10)  # few, so that a first run is short
        data = data.subset(WARBLERS) if target is None else data
    model = chosen.default_model if model is None else model
    clf, data = (as_classifier(model), None) if data is None else matched(model, data)
    if clf.origin == "headless":
        raise CfxError(f"{clf.name} has no last layer: give data, and one is fitted to it.")
    if data is None and (data := choice.class_folders(clf, distractors)):
        given = []
    if len(given) > choice.MAX_DISTRACTORS:
        raise CfxError(f"{len(given)} distractors are over the limit of {choice.MAX_DISTRACTORS}.")
    if "max_distractors" in chosen.settings and not given and data is None:
        raise CfxError("Give distractors (photos of the target), or data with a folder a class.")

    example = make_queries(clf, data, 1, seed)[0] if photo is None else None
    query, *more = [example.sample] if example else choice.as_samples(photo)  # type: ignore[arg-type]
    if more or (isinstance(photo, str | Path) and Path(photo).expanduser().is_dir()):
        raise CfxError("Give one photo to explain, not a folder or a batch.")
    view, [beliefs] = query.view(clf.geometry), predict(clf, [query])
    source, truth = int(beliefs.argmax()), data and choice.true_class(clf, query, data)
    kind, notes, references = chosen.settings.get("targets", "given"), [], None
    if data:
        references = References(clf, data.train or data.test, chosen.layer)

    if target is not None:
        wanted = clf.class_index(target)
    elif given and "targets" not in changes:
        wanted = choice.voted_target(clf, source, given)
    elif truth not in (None, source) and "targets" not in changes:
        wanted = truth
        notes += [f"The model is wrong, so the target is the true class, {clf.classes[truth]!r}."]
    elif kind != "given" and (data or "targets" in changes):
        from cfxlib.diffusion.targets import choose_target  # diffusers is slow to import

        wanted = choose_target(kind, clf, view.image, references, data, seed)
    elif given:
        wanted = choice.voted_target(clf, source, given)
    else:
        among = known_labels(clf, data) if data else range(len(clf.classes))
        wanted = example.target if example else choice.next_guess(beliefs, among)
    if wanted == source:
        raise CfxError(
            f"The model already takes the photo for the target, {clf.classes[source]!r}."
        )

    given = given or _photos_of(clf, data, wanted, chosen, seed)
    used = _used(clf, given, wanted, chosen, seed, notes)
    views = [view, *(given[place].view(clf.geometry) for place in used)]
    result = chosen.run(clf, views, wanted, seed, chosen.painter(diffusion, clf))
    scored = data and accuracy(clf, data)
    context: dict[str, Any] = {
        "name": query.name or None,
        "label": None if truth is None else clf.classes[truth],
        "distractors": [sample.name or None for sample in given],
        "used": used,
        "accuracy": scored,
        "about": report(clf, data, scored),
        "references": references,
    }
    others = [replace(other, **context) for other in result.others]
    return replace(result, notes=notes + result.notes, others=others, **context)


def _photos_of(
    clf: Classifier, data: Dataset | None, target: int, method: Method, seed: int
) -> list[Sample]:
    if data is None or not method.distractors:
        return []
    labels = known_labels(clf, data)
    photos = [sample for sample in data.test + data.train if labels[sample.label] == target]
    if not photos:
        raise CfxError(f"{data.name} has no photos of {clf.classes[target]!r}.")
    if method.takes("seed"):
        photos.sort(key=lambda sample: choice.lot(sample, seed))
    return photos[: max(POOL, method.distractors)]


def _used(
    clf: Classifier, given: list[Sample], target: int, method: Method, seed: int, notes: list[str]
) -> list[int]:
    """The places of the distractors that the method gets: the first ones, or a seeded draw."""
    if not (given and method.distractors):
        return []
    places, is_drawn = choice.usable(clf, given, target), method.takes("seed")
    if len(places) < len(given):
        left_out = f"{len(given) - len(places)} of {len(given)} distractors were left out"
        notes.append(f"{left_out}: the model does not take them for the target.")
    if len(places) > method.distractors:
        which = "a draw of" if is_drawn else "the first"
        notes.append(
            f"{method.name} used {which} {method.distractors} of {len(places)} distractors; "
            "the setting max_distractors allows more."
        )
    if is_drawn:
        places.sort(key=lambda place: choice.lot(given[place], seed))
    return places[: method.distractors]
