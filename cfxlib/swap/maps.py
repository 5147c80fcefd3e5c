"""Maps over cells and pairs of cells: WSAE-Net's equations, and SCOUT's and Dervakos's choices."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from cfxlib.data.dataset import Attributes
from cfxlib.swap.scoring import Head, project


def gradient(head: Head, cells: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
    """The gradient (N, C, h, w) of each image's score, which is made from its logits."""
    with torch.enable_grad():
        leaf = cells.detach().clone().requires_grad_()
        return torch.autograd.grad(score(head(leaf.clone())).sum(), leaf)[0]


def layer_cam(head: Head, cells: Tensor, label: int) -> Tensor:
    """Eq. 3: how much each cell speaks for a class, (N, h*w)."""
    slope = gradient(head, cells, lambda logits: logits[:, label])
    return (slope.relu() * cells).sum(1).relu().flatten(1)


def weighted_semantic_map(attribution: Tensor, on_object: Tensor) -> Tensor:
    """Eq. 4, scaled to a peak of 1 so that Eq. 6 does not depend on the size of the logits."""
    weights = attribution * on_object
    return weights / weights.amax(-1, keepdim=True).clamp(min=1e-30)


def allowed_pairs(query_cells: Tensor, distractor_cells: Tensor) -> Tensor:
    """Eq. 5: every chosen query cell (h*w) with every chosen distractor cell (N, h*w)."""
    return query_cells[:, None] & distractor_cells.flatten()


def cell_weights(semantic_map: Tensor) -> Tensor:
    """Eq. 6: a softmax over the cells that are not zero."""
    return semantic_map.masked_fill(semantic_map == 0, -torch.inf).softmax(-1).nan_to_num()


def editing_sequence(weights: Tensor, t: float, selection: bool = True) -> Tensor:
    """Eq. 7 to 9: the fewest cells, heaviest first, whose weights reach `t`.

    Without Eq. 9's `selection` function, Eq. 8 stops short of `t`, and may keep no cell at all.
    """
    ranked, order = weights.sort(descending=True, stable=True)
    total = ranked.cumsum(0)
    short_of_t = (total - ranked if selection else total) < t - 1e-6
    return order[(short_of_t | (t >= 1)) & (ranked > 0)]


def cosines(features: Tensor, grid: tuple[int, int]) -> Tensor:
    """(h*w, N*h*w) between the first feature map's cells and those of the N others."""
    unit = normalize(adaptive_avg_pool2d(features.cpu(), grid), dim=1).flatten(2).mT
    return (unit[0] @ unit[1:].flatten(0, 1).T).to(features.device)


def similarity_score(cosine: Tensor, temperature: float) -> Tensor:
    """Eq. 10 and 11: the log probability that a distractor cell is a query cell's counterpart."""
    return (cosine / temperature).log_softmax(1)


def most_similar(cosine: Tensor, allowed: Tensor, u: float) -> Tensor:
    """The share `u` of the allowed pairs with the highest cosine, and at least one."""
    count = max(1, round(u * int(allowed.sum())))
    best = cosine.masked_fill(~allowed, -torch.inf).flatten().topk(count).indices
    return allowed & torch.zeros_like(allowed).flatten().index_fill(0, best, True).view_as(allowed)


def part_matches(
    patches: Tensor, on_object: Tensor, grid: tuple[int, int], temperature: float
) -> Tensor:
    """partswap: the log of how many patches two cells have that choose each other.

    A softmax each way is a soft mutual nearest neighbour. It is high for a beak or an eye, which
    has one counterpart, and low for plain feathers, which have many. (h*w, N*h*w).
    """
    unit, inside = normalize(patches.flatten(2), dim=1), on_object.flatten(1)
    one_patch = torch.eye(unit.shape[2]).unflatten(1, patches.shape[2:])
    in_cell = normalize(adaptive_avg_pool2d(one_patch, grid).flatten(1), p=1).to(unit)  # (P, h*w)
    own, counts = in_cell * inside[0, :, None], []
    for theirs, their_object in zip(unit[1:], inside[1:], strict=True):
        logits = project(unit[0].T.contiguous(), theirs / temperature)  # (P, P)
        mutual = logits.softmax(0) * logits.softmax(1)
        counts.append(own.T @ mutual @ (in_cell * their_object[:, None]))
    return (torch.cat(counts, 1) + 1e-3).log()


def salience(attention: Tensor, grid: tuple[int, int]) -> Tensor:
    """partswap: the log of the attention that both cells of a pair draw, (h*w, N*h*w)."""
    drawn = adaptive_avg_pool2d(attention.cpu(), grid).flatten(1).log().to(attention.device)
    return drawn[0, :, None] + drawn[1:].flatten()


def discriminant_map(head: Head, cells: Tensor, label: int, rival: int) -> Tensor:
    """SCOUT: cells that speak for `label`, not for `rival`, and make the model sure; (N, h*w)."""

    def attribution(score: Callable[[Tensor], Tensor]) -> Tensor:
        return (gradient(head, cells, score) * cells).sum(1).relu().flatten(1)

    def confidence(logits: Tensor) -> Tensor:
        # The log odds have the probability's gradient up to a factor, and never round to zero.
        ranked = logits.sort(descending=True).values
        return ranked[:, 0] - ranked[:, 1:].logsumexp(1)

    against = attribution(lambda logits: logits[:, rival])
    absent = against.amax(1, keepdim=True) - against
    return attribution(lambda logits: logits[:, label]) * absent * attribution(confidence)


def attribute_edits(first: Attributes, second: Attributes) -> int:
    """Dervakos: the insertions, deletions and replacements between two descriptions."""
    lost, gained = (Counter(what for what, _ in only) for only in (first - second, second - first))
    return (lost | gained).total()
