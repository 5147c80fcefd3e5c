"""Running a method on queries, and scoring what comes out."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cfxlib.cache import atomic, digest
from cfxlib.data.dataset import Dataset
from cfxlib.data.photos import open_photo, resized
from cfxlib.data.toybirds import SPECIES, Toybird
from cfxlib.diffusion.relevance import References
from cfxlib.diffusion.settings import DiffusionSettings
from cfxlib.diffusion.targets import choose_target
from cfxlib.evaluation.metrics import Record, keypoint_scores, parts_in, true_parts, truth_scores
from cfxlib.evaluation.pairs import Query
from cfxlib.models.classifier import Classifier
from cfxlib.swap.methods import Swap, swap
from cfxlib.swap.settings import SwapSettings
from cfxlib.words import plain_name

if TYPE_CHECKING:
    from cfxlib.diffusion.model import DiffusionModel


def swap_query(clf: Classifier, query: Query, settings: SwapSettings) -> Swap:
    distractors = [s.view(clf.geometry) for s in query.distractors(settings.max_distractors)]
    return swap(clf, query.sample.view(clf.geometry), distractors, query.target, settings)


def swap_record(clf: Classifier, query: Query, settings: SwapSettings) -> Record:
    made = swap_query(clf, query, settings)
    search, edits, composite = made.search, [], made.composite()
    for edit in search.edits:
        donor, scores = made.distractors[edit.distractor], {}
        if made.query.keypoints is not None and donor.keypoints is not None:
            replaced = parts_in(made.query, edit.query_cell, made.grid)
            scores = keypoint_scores(replaced, parts_in(donor, edit.distractor_cell, made.grid))
        edits.append(asdict(edit) | scores)
    probability = search.edits[-1].target_probability if edits else search.target_probability
    return {
        **_outcome(clf, query, query.target, made.query.image, composite, search.reason),
        "distractors": [sample.name for sample in query.distractors(settings.max_distractors)],
        "edits": edits,
        "start_probability": search.target_probability,
        "probability": probability,
        "apd": (probability - search.target_probability) / max(1, len(edits)),  # Eq. 13
        "pairs": int(made.allowed.sum()),
        "candidates": search.candidates,
        "pixel_flip": int(clf(composite[None]).argmax()) == query.target,
        "notes": made.notes,
        "seconds": made.seconds,
    }


def diffusion_records(
    model: "DiffusionModel",
    references: References,
    judge: Classifier,
    data: Dataset,
    queries: list[Query],
    settings: DiffusionSettings,
    paths: list[Path],
) -> Iterator[Record]:
    """Paint one batch, saving the pictures to `paths`. The judge sees only the finished ones."""
    from cfxlib.diffusion.sampler import NOT_FLIPPED, paint

    clf = references.clf
    images = torch.stack([query.sample.view(clf.geometry).image for query in queries])
    seeds = [int(digest(query.seed, query.sample.name)[:12], 16) for query in queries]
    targets = [
        query.target
        if settings.targets == "given"
        else choose_target(settings.targets, clf, image, references, data, seed)
        for query, image, seed in zip(queries, images, seeds, strict=True)
    ]
    painted = paint(model, clf, images, targets, settings, seeds)
    verdicts = judge(resized(painted.images, judge.geometry.crop)).argmax(1).tolist()
    for row, (query, target, image) in enumerate(
        zip(queries, targets, painted.images, strict=True)
    ):
        with atomic(paths[row]) as draft:
            open_photo(image).save(draft)
        reason = None if painted.flipped[row] else NOT_FLIPPED
        yield {
            **_outcome(clf, query, target, images[row], image, reason),
            "probability": float(painted.after[row, target]),
            "judge_agrees": plain_name(judge.classes[verdicts[row]])
            == plain_name(clf.classes[target]),
            "l1": float((image - images[row]).abs().mean()),
            "concepts": painted.concepts.channels[row].tolist() if painted.concepts else [],
            "seconds": painted.seconds / len(queries),
        }


def _outcome(
    clf: Classifier,
    query: Query,
    target: int,
    original: Tensor,
    changed: Tensor,
    reason: str | None,
) -> Record:
    sample, truth = query.sample, {}
    if isinstance(sample, Toybird) and clf.classes[target] in SPECIES:
        label = list(SPECIES).index(clf.classes[target])
        truth = truth_scores(original, changed, true_parts(sample, label, clf.geometry))
    names = {"source": clf.classes[query.source], "target": clf.classes[target]}
    return {"query": sample.name, **names, "flipped": reason is None, "reason": reason, **truth}
