"""WSAE-Net, in the order of its paper and with its equations' numbers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from cfxlib.data.dataset import View
from cfxlib.data.geometry import cell_cover
from cfxlib.errors import CfxError
from cfxlib.method import PositiveShare, Share, Temperature, Weight
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import objectness, patch_features
from cfxlib.models.segmenter import Segmenter
from cfxlib.swap.cells import Count, Swap, best_share, cells_of, gradient, part_cosines, swap_cells

Masks = Literal["sam", "sam-auto", "dino", "true", "none"]

# Table 3 adds this paper's parts to the two baselines, which are WSAE-Net with these settings.
PLAIN: dict[str, Any] = {"mask": "none", "weighted_map": False, "sequence": False, "weight": 0.4}
PLAIN |= {"filter_by": "cosine"}
BASELINES = {"goyal": PLAIN | {"similarity": "none", "max_distractors": 1}, "vandenhende": PLAIN}


def layer_cam(clf: Classifier, cells: Tensor, label: int) -> Tensor:
    """Eq. 3: how much each cell speaks for a class, (N, h*w)."""
    slope = gradient(clf, cells, lambda logits: logits[:, label])
    return (slope.relu() * cells).sum(1).relu().flatten(1)


def segment(views: Sequence[View], kind: str, sam: Segmenter, device: torch.device) -> Tensor:
    """The masks S of Eq. 4 and 5, (N, H, W), at whatever resolution their source has."""
    if kind == "none":
        return torch.ones(len(views), 1, 1)
    if kind == "dino":
        return objectness(*patch_features([view.image for view in views], device)).cpu()
    if kind != "true":
        return sam.masks(views, device, keypoints=kind == "sam")
    given = [view.mask for view in views if view.mask is not None]
    if len(given) < len(views):
        raise CfxError("mask='true' needs a data set with masks; these photos have none.")
    return torch.stack(given)


def on_grid(masks: Tensor, grid: tuple[int, int], needed: float) -> Tensor:
    """The cells (N, h*w) that a mask covers that far. An empty mask rules out nothing."""
    cover = cell_cover(masks, grid)
    most = cover.amax(1, keepdim=True)  # a small object may fill no cell that far
    return (cover >= most.clamp(max=needed)) & ((cover > 0) | (most == 0))


def weighted_semantic_map(attribution: Tensor, on_object: Tensor) -> Tensor:
    """Eq. 4."""
    return attribution * on_object


def allowed_pairs(query_cells: Tensor, distractor_cells: Tensor) -> Tensor:
    """Eq. 5: every chosen query cell (h*w) with every chosen distractor cell (N, h*w)."""
    return query_cells[:, None] & distractor_cells.flatten()


def cell_weights(semantic_map: Tensor, scaled: bool = False) -> Tensor:
    """Eq. 6: a softmax over the cells that are not zero, once `scaled` to a peak of 1 if asked."""
    if scaled:
        semantic_map = semantic_map / semantic_map.amax(-1, keepdim=True).clamp(min=1e-30)
    return semantic_map.masked_fill(semantic_map == 0, -torch.inf).softmax(-1).nan_to_num()


def editing_sequence(weights: Tensor, t: float, selection: bool = True) -> Tensor:
    """Eq. 7 to 9: true for the fewest cells, heaviest first, whose weights reach `t`.

    Without Eq. 9's `selection` function, Eq. 8 stops short of `t`, and may keep no cell at all.
    """
    ranked, order = weights.sort(descending=True, stable=True)
    total = ranked.cumsum(-1)
    short_of_t = (total - ranked if selection else total) < t - 1e-6
    return ((short_of_t | (t >= 1)) & (ranked > 0)).gather(-1, order.argsort())


def similarity_score(cosine: Tensor, temperature: float) -> Tensor:
    """Eq. 10 and 11: the log probability that a distractor cell is a query cell's counterpart."""
    return (cosine / temperature).log_softmax(1)


def wsae(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    views: Sequence[View],
    mask: Masks = "sam",  # "sam" is prompted by keypoints if there are any; "sam-auto" never is
    sam_weights: str = "facebook/sam-vit-base",  # a hub name or an official checkpoint
    sam_size: int = 224,  # the side of SAM's input, in pixels
    cover: Share = 0.0,  # the share of a query cell that the mask must cover; 0 is any overlap
    distractor_cover: Share = 0.0,  # the same for a distractor's cell
    weighted_map: bool = True,  # edit only the cells of the weighted semantic map (Eq. 3 and 4)
    sequence: bool = True,  # and of those, only the weightiest (Eq. 6 to 8)
    scaled: bool = False,  # whether the map is scaled to a peak of 1 before Eq. 6
    selection: bool = True,  # reach t, as in Eq. 9; Eq. 8 alone stops short of it
    t: PositiveShare = 0.5,  # the share of the map's weight that the sequence keeps
    distractor_mask: bool = True,  # take only a distractor's cells on its mask (Eq. 5)
    distractor_map: bool = False,  # and only those of its map for the target (Table 5)
    distractor_sequence: bool = False,  # and only that map's weightiest (Table 5)
    similarity: Literal["dino", "own", "none"] = "dino",  # whose features Eq. 10 compares
    temperature: Temperature = 0.1,  # of the similarity's softmax: tau in Eq. 10
    u: PositiveShare = 0.2,  # the share of the allowed pairs, the most similar, that is kept
    filter_by: Literal["loss", "cosine"] = "loss",  # what u ranks by: Eq. 11, or the cosine
    weight: Weight = 0.1,  # of the similarity in the score: lambda in Eq. 12
    max_distractors: PositiveInt = 20,
    shortlist: Count = 0,
    max_edits: Count = 0,
) -> Swap:
    """Search only the object's cells that matter most, and only against cells like them."""
    distractors, views = distractors[:max_distractors], views[: 1 + max_distractors]
    cells = cells_of(clf, photo, distractors)  # (1 + N, C, h, w)
    source = int(clf.head(cells[:1].clone()).argmax())

    def weighty(cells: Tensor, label: int, on_object: Tensor, is_cut: bool) -> Tensor:
        semantic = weighted_semantic_map(layer_cam(clf, cells, label), on_object)
        weights = cell_weights(semantic, scaled)
        return editing_sequence(weights, t, selection) if is_cut else semantic > 0

    # Section 3.3 and 3.4.1: the weighted semantic map, and the editing sequence.
    masks = segment(views, mask, Segmenter(sam_weights, sam_size), clf.device)
    own = on_grid(masks[:1], clf.grid, cover).to(clf.device)
    theirs = on_grid(masks[1:], clf.grid, distractor_cover).to(clf.device) | (not distractor_mask)
    if weighted_map or sequence:
        own = weighty(cells[:1], source, own, sequence)
    if distractor_map or distractor_sequence:
        theirs = weighty(cells[1:], target, theirs, distractor_sequence)
    allowed, bonus = allowed_pairs(own[0], theirs), None

    # Section 3.4.2: keep the most similar pairs, and add their similarity to the score (Eq. 12).
    if similarity != "none":
        cosine = part_cosines(clf, photo, distractors, similarity)
        score = similarity_score(cosine, temperature)
        allowed = best_share(score if filter_by == "loss" else cosine, u, allowed)
        bonus = weight * score

    limits = {"shortlist": shortlist, "max_edits": max_edits}
    made = swap_cells(clf, photo, distractors, target, allowed=allowed, bonus=bonus, **limits)
    empty = [
        f"distractor {n - 1}" if n else "the query" for n, m in enumerate(masks) if not m.any()
    ]
    notes = [f"The mask of {name} is empty, so all of its cells were allowed." for name in empty]
    return replace(made, notes=notes)
