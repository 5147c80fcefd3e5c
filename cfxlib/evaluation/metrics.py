"""Scores of one counterfactual, and their averages over a run."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from cfxlib.data.dataset import View
from cfxlib.data.photos import Geometry, cell_of
from cfxlib.data.toybirds import Toybird

Record = dict[str, Any]

VISIBLE_CHANGE, FOUND_SHARE = 0.1, 0.25


def parts_in(view: View, cell: int, grid: tuple[int, int]) -> set[int]:
    assert view.keypoints is not None
    inside = cell_of(view.keypoints, view.image.shape[-1], grid) == cell
    return set(view.keypoints[inside, 2].long().tolist())


def keypoint_scores(replaced: set[int], donated: set[int]) -> dict[str, float]:
    """Near-KP gives a half for each cell with a keypoint; Same-KP gives 1 for a shared part."""
    near = (bool(replaced) + bool(donated)) / 2
    return {"near_kp": near, "same_kp": float(bool(replaced & donated))}


def true_parts(bird: Toybird, label: int, geometry: Geometry) -> list[Tensor]:
    """A mask for each part that differs from that species: where it is, or would be."""
    now, then = bird.view(geometry), bird.as_species(label).view(geometry)
    return [now.part_masks[part] | then.part_masks[part] for part in bird.differing_parts(label)]


def truth_scores(original: Tensor, changed: Tensor, parts: list[Tensor]) -> dict[str, float]:
    """The share of the pixel change that is in the `parts`, and the share of them that changed."""
    change = (changed - original).abs().mean(0)
    if not parts or not change.any():
        return {}
    inside = sum(parts[1:], parts[0]).bool()
    found = [(change[part] > VISIBLE_CHANGE).float().mean() >= FOUND_SHARE for part in parts]
    share = float(change[inside].sum() / change.sum())
    return {"truth_share": share, "truth_found": float(np.mean(found))}


def _field(name: str, flipped_only: bool = False) -> Callable[[Record], list[float]]:
    return lambda r: [r[name]] if name in r and (r["flipped"] or not flipped_only) else []


def _all_edits(name: str) -> Callable[[Record], list[float]]:
    return lambda r: [edit[name] for edit in r.get("edits", []) if r["flipped"] and name in edit]


def _first_edit(name: str) -> Callable[[Record], list[float]]:
    return lambda r: [edit[name] for edit in r.get("edits", [])[:1] if name in edit]


# A metric is the mean of the values that its function takes from each record.
METRICS: dict[str, Callable[[Record], list[float]]] = {
    "flip_rate": _field("flipped"),
    "seconds": _field("seconds"),
    "near_kp": _all_edits("near_kp"),
    "same_kp": _all_edits("same_kp"),
    "single_near_kp": _first_edit("near_kp"),
    "single_same_kp": _first_edit("same_kp"),
    "edits": lambda r: [len(r["edits"])] if r["flipped"] and "edits" in r else [],
    "apd": _field("apd", flipped_only=True),
    "probability": _field("probability", flipped_only=True),
    "pairs": _field("pairs"),
    "candidates": _field("candidates"),
    "pixel_flip_rate": _field("pixel_flip", flipped_only=True),
    "confidence": lambda r: [r["probability"]] if "l1" in r else [],
    "judge_rate": _field("judge_agrees"),
    "l1": _field("l1"),
    "truth_share": _field("truth_share"),
    "truth_found": _field("truth_found"),
}


def summarise(records: Iterable[Record]) -> dict[str, Any]:
    """Counts, the reasons for failure, and every metric that the records allow, in one pass."""
    outcomes: Counter[str | None] = Counter()
    totals = {name: np.zeros(2) for name in METRICS}
    for record in records:
        outcomes[record["reason"]] += 1
        for name, read in METRICS.items():
            values = read(record)
            totals[name] += sum(values), len(values)
    means = {name: float(total / count) for name, (total, count) in totals.items() if count}
    attempted, flipped = outcomes.total(), outcomes.pop(None, 0)
    return {"attempted": attempted, "flipped": flipped, **means, "reasons": dict(outcomes)}


def interval(records: Iterable[Record], metric: str, draws: int = 2000) -> tuple[float, float]:
    """A bootstrap 95% interval. Whole queries are drawn, since one query's edits go together."""
    totals = np.array([(sum(values), len(values)) for values in map(METRICS[metric], records)])
    rng = np.random.default_rng(0)
    drawn = np.array([rng.choice(totals, len(totals)).sum(0) for _ in range(draws)])
    drawn = drawn[drawn[:, 1] > 0]
    low, high = np.percentile(drawn[:, 0] / drawn[:, 1], [2.5, 97.5])
    return float(low), float(high)
