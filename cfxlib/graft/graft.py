"""Graft: real parts of the target's photos, warped onto the query until the model flips."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from cfxlib.data.dataset import View
from cfxlib.graft.donors import choose_donors
from cfxlib.graft.framing import Within
from cfxlib.graft.job import Job
from cfxlib.graft.result import Graft
from cfxlib.graft.search import Search
from cfxlib.graft.stages import offer
from cfxlib.graft.subjects import Finder
from cfxlib.hashing import digest
from cfxlib.method import PositiveShare
from cfxlib.models.classifier import Classifier, keys_held

SURE = 3.6  # a margin of 37 to 1; past it, more change hardly makes a picture more convincing


@torch.no_grad()
@keys_held()
def graft(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    views: Sequence[View],
    seed: int = 0,
    max_distractors: PositiveInt = 20,  # how many of the distractors are used
    donors: PositiveInt = 5,  # how many of them are outlined and tried
    confidence: PositiveShare = 1.0,  # lower aims for a smaller lead, and so changes less
    within: Within = None,  # what may change: (left, top, right, bottom) in the photo, or a mask
    answers: PositiveInt = 1,  # how many different grafts to look for
) -> Graft:
    """Graft parts of the distractors on the photo, using nothing of the model but its logits."""
    order = sorted(range(len(distractors[:max_distractors])), key=lambda n: digest(distractors[n]))
    job = Job(clf, [views[0], *(views[1 + n] for n in order)], order, target, within)
    finder = Finder(torch.cat([photo[None], distractors[order]]), clf.device)
    chosen = choose_donors(finder, job.photos_margins, donors, seed)
    canvas = job.canvas(finder, chosen.layout)
    # Logits have no natural scale, so the goal is set by the margins of real photos.
    # Between look-alikes those are slim, and a change that only equals them shows too little.
    usual = max(chosen.usual_margin, -0.35 * job.margin)
    goal = confidence * min(1.4 * usual, math.sqrt(usual * SURE))
    goal *= 1 if chosen.layout == "posed" else 0.8  # a whole thing convinces sooner than a hybrid

    found: list[Graft] = []
    taken = torch.zeros_like(canvas.allowed)
    for _ in range(answers):
        search = Search(
            canvas,
            job.rough_margins,
            goal,
            least=0.15 * goal,
            surcharge=20 * taken,
            handicaps=chosen.handicaps,
            margins={(): job.margin},
        )
        sources = {part.distractor for made in found for part in made.parts}
        used = {number for number, place in enumerate(order, 1) if place in sources}
        made = job.first_true_flip(search, offer(search, job, finder, chosen, donors, used, seed))
        if found and (made.reason or any(made.image.equal(other.image) for other in found)):
            break
        found.append(made)
        taken = taken.maximum(canvas.cover(search.best()))
    notes = [f"Found {len(found)} of {answers} different answers."] * (len(found) < answers)
    return replace(found[0], others=found[1:], notes=notes)
