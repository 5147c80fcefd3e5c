"""The one greedy search. A method is a choice of allowed cell pairs and a bonus for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cfxlib.cache import progress
from cfxlib.device import full_precision
from cfxlib.errors import CfxError
from cfxlib.swap.scoring import Head, project, scorer_for
from cfxlib.words import counted


@dataclass(frozen=True)
class Edit:
    """One swap of a cell."""

    query_cell: int  #: The cell that was replaced, counted row by row from 0.
    distractor: int  #: Which distractor gave the new one.
    distractor_cell: int  #: Its place there.
    source_probability: float  #: After this edit.
    target_probability: float  #: After this edit.


@dataclass(frozen=True)
class Search:
    """What `search_edits` found."""

    flipped: bool  #: Whether the head says the target after the last edit.
    edits: list[Edit]  #: In the order that they were made.
    source: int  #: The class that the head gave the query.
    target: int  #: The class that was asked for.
    source_probability: float  #: Before any edit.
    target_probability: float  #: Before any edit.
    candidates: int  #: How many swaps went through the head.
    reason: str | None = None  #: Why it did not flip.


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def search_edits(
    head: Head,
    query: Tensor,
    distractors: Tensor,
    target: int,
    *,
    allowed: Tensor | None = None,
    bonus: Tensor | None = None,
    finish: float = 0.0,
    shortlist: int | None = None,
    max_edits: int | None = None,
) -> Search:
    """Swap cells of the distractors into the query, greedily, until the target wins.

    Each edit is the pair with the highest log probability of the target plus its bonus, and uses
    up both its cells.

    :param head: A function from cells (M, C, h, w) to logits.
    :param query: The query's cells (C, h, w).
    :param distractors: The distractors' cells (N, C, h, w).
    :param target: The number of the class to reach.
    :param allowed: (h*w, N*h*w), query cell by distractor cell: true for the pairs that may be
        used. By default, all.
    :param bonus: The same shape: what is added to each pair's score.
    :param finish: What is added to the score of an edit that flips the class.
    :param shortlist: How many pairs a gradient picks to be scored for each edit. By default, all.
    :param max_edits: The edits after which it gives up. By default there is no limit.
    """
    if query.ndim != 3 or distractors.shape[1:] != query.shape or not len(distractors):
        raise CfxError(
            "The query's cells must be (C, h, w) and the distractors' (N, C, h, w) with N >= 1, "
            f"not {tuple(query.shape)} and {tuple(distractors.shape)}."
        )
    donors = distractors.flatten(2).mT.flatten(0, 1)  # (N*h*w, C)
    pairs = (query[0].numel(), len(donors))
    for name, given in {"allowed": allowed, "bonus": bonus}.items():
        if given is not None and given.shape != pairs:
            raise CfxError(f"`{name}` must have the shape {pairs}, not {tuple(given.shape)}.")
    # Minus infinity marks the pairs that cannot be used.
    prior = query.new_zeros(pairs) if bonus is None else bonus.to(query, copy=True)
    if allowed is not None:
        prior.masked_fill_(~allowed.to(query.device, torch.bool), -torch.inf)

    cells, target = query.contiguous().clone(), int(target)
    start = now = head(cells[None].clone())[0].softmax(0)
    if not 0 <= target < len(start):
        raise CfxError(f"The target must be a class from 0 to {len(start) - 1}, not {target}.")
    if not (start.isfinite().all() and donors.isfinite().all() and (prior < torch.inf).all()):
        raise CfxError("The cells, the bonus or the head's logits are not finite.")
    source, scored = int(start.argmax()), 0
    edits: list[Edit] = []
    reason = "the query is already of the target class" if source == target else None
    while reason is None and now.argmax() != target:
        if max_edits and len(edits) == max_edits:
            reason = f"the limit of {counted(len(edits), 'edit')} was reached"
        elif prior.isneginf().all():
            reason = "every allowed pair of cells was used" if edits else "no pair is allowed"
        else:
            open_pairs = (
                prior
                if not shortlist
                else _shortlisted(head, cells, donors, target, prior, shortlist)
            )
            cell, donor, tried = _best_pair(head, cells, donors, target, open_pairs, finish)
            cells.flatten(1)[:, cell] = donors[donor]
            prior[cell], prior[:, donor] = -torch.inf, -torch.inf
            now, scored = head(cells[None].clone())[0].softmax(0), scored + tried
            edits.append(
                Edit(cell, *divmod(donor, pairs[0]), float(now[source]), float(now[target]))
            )
    if reason and edits and not (head(distractors.clone()).argmax(1) == target).any():
        reason += ", and the model takes no distractor for the target"
    before = float(start[source]), float(start[target])
    return Search(reason is None, edits, source, target, *before, scored, reason)


def _best_pair(
    head: Head, cells: Tensor, donors: Tensor, target: int, prior: Tensor, finish: float
) -> tuple[int, int, int]:
    """The best query cell and donor, and how many pairs had to be scored to be sure of them."""
    scorer = scorer_for(head, cells)
    best, pair, scored = -torch.inf, (0, 0), 0
    for cell in progress(prior.amax(1).argsort(descending=True, stable=True).tolist(), "searching"):
        # A log probability is never positive, so a pair whose bonus is below the best cannot win.
        hopeful = (prior[cell] + finish > best).nonzero()[:, 0]
        if not len(hopeful):
            break
        # Doubles keep probabilities close to 1 apart.
        logits = scorer(cell, donors[hopeful]).cpu().double()
        scores = logits.log_softmax(1)[:, target] + prior[cell, hopeful].cpu()
        scores += finish * (logits.argmax(1) == target)
        scored += len(hopeful)
        if scores.isnan().any():
            raise CfxError("The head's logits are not finite after a swap.")
        if scores.max() > best:
            best, pair = float(scores.max()), (cell, int(hopeful[int(scores.argmax())]))
    if best == -torch.inf:
        raise CfxError("The head's logits or their gradient are not finite after a swap.")
    return *pair, scored


def _shortlisted(
    head: Head, cells: Tensor, donors: Tensor, target: int, prior: Tensor, size: int
) -> Tensor:
    """`prior` with only the pairs that look best to a linear estimate of the head."""
    with torch.enable_grad():
        leaf = cells.clone().requires_grad_()
        logits = head(leaf[None].clone())[0]
        # The log odds stay close to linear where the probability levels off.
        odds = logits[target] - torch.cat([logits[:target], logits[target + 1 :]]).logsumexp(0)
        slope = torch.autograd.grad(odds, leaf)[0].flatten(1)  # (C, h*w)
    gain = project(donors, slope).T - (slope * cells.flatten(1)).sum(0)[:, None]
    estimate = torch.nn.functional.logsigmoid(odds + gain) + prior
    best = estimate.flatten().topk(min(size, estimate.numel())).indices
    is_best = torch.zeros_like(prior, dtype=torch.bool).flatten().index_fill(0, best, True)
    return prior.masked_fill(~is_best.view_as(prior), -torch.inf)
