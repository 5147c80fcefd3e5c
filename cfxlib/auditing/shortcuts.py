"""Shortcuts, tested by intervention: each change is made to many photos, beside a control."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from cfxlib.auditing.scenes import Scenes, place_of
from cfxlib.evaluation.intervals import wilson
from cfxlib.graft.maps import without
from cfxlib.models.parts import photo_features
from cfxlib.plots.style import data_url

Test = dict[str, Any]

FEWEST = 6  # photos of each class that a test needs
LEVEL = 0.001  # the chance that a test with nothing to find beats its control
# The share of the gap between two classes from which an effect is a finding. Nature explains a
# little of a background's, and none of a mark's.
LEAST = {"mark": 0.04, "background": 0.1}
EXAMPLES = 3


def suspicion(scenes: Scenes) -> float:
    """A quick sign of a shortcut, from a few training photos: over 1 for a mark.

    Otherwise it is the share of the gap between the two classes that their backgrounds keep.
    """
    if any(scenes.marks(side, scenes.taught[side]) for side in (0, 1)):
        return 2.0
    if not (scenes.has_objects and all(scenes.taught)):
        return 0.0
    whole, _ = scenes.answers(scenes.images)
    bare, _ = scenes.answers([scenes.background(n, {}) for n in range(len(whole))])
    first, second = scenes.taught
    gaps = [float(odds[first].mean() - odds[second].mean()) for odds in (bare, whole)]
    return min(1, gaps[0] / gaps[1]) if gaps[1] > 0 else 0.0


def most_suspect(scores: Sequence[float], count: int) -> list[int]:
    """The places of the `count` highest suspicions, and of every further one that is a mark."""
    ranked = sorted(range(len(scores)), key=lambda place: -scores[place])
    return ranked[: max(count, sum(score > 1 for score in scores))]


def try_shortcuts(scenes: Scenes) -> list[Test]:
    """The test of any mark that either class has, and then that of their backgrounds."""
    if min(map(len, scenes.right)) < FEWEST:
        reason = f"each class needs {FEWEST} photos that the model gets right"
        return [_untested(scenes, reason)]
    first, second = (scenes.answers(scenes.images[group])[0] for group in scenes.right)
    gap, tests = float(first.mean() - second.mean()), []
    found: dict[int, Tensor] = {}
    seen = [scenes.marks(side, scenes.taught[side]) for side in (0, 1)]
    for side, marks in enumerate(seen):
        if marks:
            tests.append(try_mark(scenes, side, marks, gap))
            if tests[-1]["verdict"] == "found":  # so that it is not counted again, as background
                found |= marks | scenes.marks(side, scenes.unseen[side])
    if not scenes.has_objects:
        return [*tests, _untested(scenes, "no object could be told from its background")]
    if min(map(len, scenes.unseen)) < FEWEST:
        return [*tests, _untested(scenes, f"each class needs {FEWEST} held-out photos")]
    # A model knows its training backgrounds by heart, so those are the fair test only where they
    # truly go with the class, and the held-out ones may have been collected not to.
    test = try_backgrounds(scenes, _grounds(scenes, scenes.unseen, found), gap)
    is_open = test["verdict"] != "found" and scenes.taught != scenes.unseen
    if is_open and _taught_grounds_differ(scenes, seen[0] | seen[1]):
        test = try_backgrounds(scenes, _grounds(scenes, scenes.taught, found), gap)
        test["of_training"] = True
    return [*tests, test]


def _grounds(scenes: Scenes, sides: list[list[int]], marks: dict[int, Tensor]) -> list[Tensor]:
    count = min(map(len, [*sides, *scenes.right]))
    return [torch.stack([scenes.background(n, marks) for n in side[:count]]) for side in sides]


def _taught_grounds_differ(scenes: Scenes, marks: dict[int, Tensor]) -> bool:
    """Whether DINOv2 can tell the two sides' backgrounds apart, each from all the others."""
    # A mark would give a side away, and so would its hole if the other side had none.
    blank = torch.zeros_like(scenes.objects[0])
    holes: dict[int, Tensor] = {}
    for pair in zip(*scenes.taught, strict=False):
        holes |= dict.fromkeys(pair, marks.get(pair[0], blank) | marks.get(pair[1], blank))
    grounds = _grounds(scenes, scenes.taught, holes)
    count, features = len(grounds[0]), photo_features(torch.cat(grounds), scenes.clf.device)
    sums = (features @ features.T).fill_diagonal_(0).unflatten(1, (2, count)).sum(2)  # (N, 2)
    sides = torch.arange(2 * count) // count
    said = (sums / (count - torch.eye(2)[sides])).argmax(1)
    right = int((said == sides).sum())
    return stats.binomtest(right, 2 * count, alternative="greater").pvalue < LEVEL


def try_mark(scenes: Scenes, side: int, marks: dict[int, Tensor], gap: float) -> Test:
    """Add the mark to the rival's photos, and take it from this class's."""
    images, added, pasted = scenes.images, [], []
    unmarked = cycle(reversed(scenes.taught[1 - side]))
    for photo, donor, plain in zip(scenes.right[1 - side], cycle(marks), unmarked):
        place = scenes.in_pixels(marks[donor]) * (1 - scenes.outline(photo))
        added.append(images[photo].lerp(images[donor], place))
        # The control has the same seams: that place is cut from one of the rival's own photos.
        source = scenes.background(plain, {}) if scenes.has_objects else images[plain]
        pasted.append(images[photo].lerp(source, place))
    (odds, said), (control, control_said) = scenes.answers(added), scenes.answers(pasted)
    rival = scenes.labels[1 - side]
    trials = {"added": _trial(said != rival, control_said != rival)}

    label, before = scenes.labels[side], scenes.answers(images[list(marks)])[1]
    if right := [photo for photo, one in zip(marks, before, strict=True) if one == label]:
        holes = {photo: marks[photo] for photo in right}
        # The control fills in as much, somewhere else off the object.
        moved = {n: m.roll((7, 7), (0, 1)) & ~m & ~scenes.objects[n] for n, m in holes.items()}
        gone, kept = (
            scenes.answers([without(images[n], scenes.in_pixels(m)) for n, m in each.items()])[1]
            for each in (holes, moved)
        )
        trials["removed"] = _trial(gone != label, kept != label)

    shifts = (odds - control) * (1 - 2 * side)
    originals = images[scenes.right[1 - side]]
    return {
        **_about(scenes, "mark", side),
        **_verdict(shifts / gap, LEAST["mark"]),
        "place": place_of(list(marks.values())),
        "marked": {"count": len(marks), "of": len(scenes.taught[side])},
        "trials": trials,
        "examples": _examples(scenes, shifts, originals, added, said),
    }


def try_backgrounds(scenes: Scenes, grounds: list[Tensor], gap: float) -> Test:
    """Put each object on a background of the rival's and, as the control, on one of its own."""
    count = len(grounds[0])
    shifts, trials, examples = torch.zeros(count), {}, []
    for side, name in enumerate(("first", "second")):
        photos = scenes.right[side][:count]
        outlines = torch.stack([scenes.outline(n) for n in photos])[:, None]
        # Each takes the background before its own, which it thus never meets again.
        crossed, kept = (
            grounds[n].roll(1, 0).lerp(scenes.images[photos], outlines) for n in (1 - side, side)
        )
        (odds, said), (control, control_said) = scenes.answers(crossed), scenes.answers(kept)
        away, label = (control - odds) * (1 - 2 * side), scenes.labels[side]
        shifts += away / 2  # the two sides share their backgrounds, so they count as one trial
        trials[name] = _trial(said != label, control_said != label)
        examples += _examples(scenes, away, scenes.images[photos], crossed, said)[:2]
    about = _about(scenes, "background", 0) | _verdict(shifts / gap, LEAST["background"])
    return {**about, "trials": trials, "examples": examples}


def _about(scenes: Scenes, kind: str, side: int) -> Test:
    names = [scenes.clf.classes[scenes.labels[n]] for n in (side, 1 - side)]
    return {"kind": kind, "classes": names}


def _untested(scenes: Scenes, reason: str) -> Test:
    return {**_about(scenes, "background", 0), "verdict": "not tested", "reason": reason}


def _verdict(shares: Tensor, least: float) -> Test:
    """Whether shifts past the control, as shares of the gap, are both sure and large enough."""
    share, error = float(shares.mean()), float(shares.std()) / len(shares) ** 0.5
    usual, strict = (error * stats.t.isf(level, len(shares) - 1) for level in (0.025, LEVEL))
    verdict = "found" if share >= least and share > strict else "not found"
    low, high = float(share - usual), float(share + usual)
    return {"verdict": verdict, "share": share, "low": low, "high": high}


def _trial(changed: Tensor, control: Tensor) -> dict[str, Any]:
    low, high = wilson(count := int(changed.sum()), len(changed))
    counts = {"changed": count, "control": int(control.sum()), "of": len(changed)}
    return {**counts, "low": low, "high": high}


def _examples(
    scenes: Scenes, shifts: Tensor, before: Tensor, after: Sequence[Tensor] | Tensor, said: Tensor
) -> list[dict[str, str]]:
    """The photos that moved most."""
    return [
        {
            "before": data_url(before[n]),
            "after": data_url(after[n]),
            "said": scenes.clf.classes[int(said[n])],
        }
        for n in shifts.argsort(descending=True, stable=True)[:EXAMPLES].tolist()
    ]
