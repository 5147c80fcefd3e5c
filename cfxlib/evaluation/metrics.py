"""Scores of one counterfactual, and what a run's records make of them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from cfxlib.data.dataset import View
from cfxlib.data.geometry import Geometry, cell_of
from cfxlib.data.toybirds import Toybird

Record = dict[str, Any]
Read = Callable[[Record], list[float]]

VISIBLE_CHANGE, FOUND_SHARE = 0.1, 0.25


def parts_in(view: View, cell: int, grid: tuple[int, int]) -> set[int]:
    assert view.keypoints is not None
    inside = cell_of(view.keypoints, view.image.shape[1:], grid) == cell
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


@dataclass(frozen=True)
class Metric:
    """The mean of the values that `read` takes from each record, or else a value of a whole run."""

    heading: str
    read: Read = lambda _: []
    spec: str = ".2f"
    is_rate: bool = False


def _field(name: str, flipped_only: bool = False) -> Read:
    return lambda r: [r[name]] if name in r and (r["flipped"] or not flipped_only) else []


def _all_edits(name: str) -> Read:
    return lambda r: [edit[name] for edit in r.get("edits", []) if r["flipped"] and name in edit]


def _first_edit(name: str) -> Read:
    return lambda r: [edit[name] for edit in r.get("edits", [])[:1] if name in edit]


def _edit_count(record: Record) -> list[float]:
    return [len(record["edits"])] if record["flipped"] and "edits" in record else []


def _pasted_flip(record: Record) -> list[float]:
    return [record["pixel_flip"]] if _edit_count(record) and "pixel_flip" in record else []


METRICS = {
    "flip_rate": Metric("flipped", _field("flipped"), is_rate=True),
    "near_kp": Metric("Near-KP", _all_edits("near_kp"), is_rate=True),
    "same_kp": Metric("Same-KP", _all_edits("same_kp"), is_rate=True),
    "single_near_kp": Metric("Near-KP, first edit", _first_edit("near_kp"), is_rate=True),
    "single_same_kp": Metric("Same-KP, first edit", _first_edit("same_kp"), is_rate=True),
    "edits": Metric("edits", _edit_count, ".1f"),
    "apd": Metric("APD", _field("apd", flipped_only=True)),
    "probability": Metric("final probability", _field("probability", flipped_only=True)),
    "pairs": Metric("pairs allowed", _field("pairs"), ",.0f"),
    "candidates": Metric("pairs scored", _field("candidates"), ",.0f"),
    "seconds": Metric("seconds", _field("seconds")),
    "pixel_flip_rate": Metric("pixels flip too", _pasted_flip, is_rate=True),
    "confidence": Metric("confidence", lambda r: [] if "edits" in r else [r["probability"]]),
    "judge_rate": Metric("judge agrees", _field("judge_agrees"), is_rate=True),
    "carried": Metric("carried by the concepts", _field("carried")),
    "area": Metric("share changed", _field("area")),
    "l1": Metric("L1", _field("l1"), ".3f"),
    "truth_share": Metric("change in true parts", _field("truth_share")),
    "truth_found": Metric("true parts found", _field("truth_found")),
    "fid": Metric("FID", spec=".1f"),
    "sfid": Metric("sFID", spec=".1f"),
    "kid": Metric("KID", spec=".3f"),
}


def metric_named(name: str) -> Metric:
    """A built-in metric, or a reader's own, whose values the records keep under `metrics`."""
    own = Metric(name, lambda r: [v for v in [r.get("metrics", {}).get(name)] if v is not None])
    return METRICS.get(name, own)


def summarise(records: Iterable[Record]) -> dict[str, Any]:
    """Counts, the reasons for failure, and every metric that the records allow, in one pass."""
    outcomes: Counter[str | None] = Counter()
    totals: dict[str, np.ndarray] = {}
    for record in records:
        outcomes[record["reason"]] += 1
        for name in [*METRICS, *record.get("metrics", ())]:
            values = metric_named(name).read(record)
            totals[name] = totals.get(name, 0) + np.array([sum(values), len(values)], float)
    means = {name: float(total / count) for name, (total, count) in totals.items() if count}
    attempted, flipped = outcomes.total(), outcomes.pop(None, 0)
    return {"attempted": attempted, "flipped": flipped, **means, "reasons": dict(outcomes)}
