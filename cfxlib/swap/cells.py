"""What the swap methods share: the photos' cells, and the call that swaps them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from cfxlib.data.geometry import cell_box
from cfxlib.device import full_precision
from cfxlib.errors import CfxError
from cfxlib.method import Change
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import patch_features
from cfxlib.swap.search import Search, search_edits

Count = Annotated[int, Field(ge=0)]  # 0 sets no limit

MOST_PAIRS = 50_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class Swap(Change):
    """A search over cells. Its `image` has the swapped cells pasted in as pixels."""

    search: Search  #: The edits, and the probabilities after each.
    query: Tensor  #: (3, H, W).
    distractors: Tensor  #: (N, 3, H, W).
    grid: tuple[int, int]  #: The rows and columns of cells.
    allowed: Tensor  #: (h*w, N*h*w): the pairs that were open to the search.

    def composite(self, edits: int | None = None) -> Tensor:
        """The query with the pixels of the first `edits` swapped cells pasted in, or of all."""
        image = self.query.clone()
        for edit in self.search.edits[:edits]:
            into, source = (self.pixels(cell) for cell in (edit.query_cell, edit.distractor_cell))
            image[:, *into] = self.distractors[edit.distractor][:, *source]
        return image

    def pixels(self, cell: int) -> tuple[slice, slice]:
        left, top, width, height = cell_box(cell, self.query.shape[1:], self.grid)
        return slice(top, top + height), slice(left, left + width)

    def record(self) -> dict[str, Any]:
        search, start = self.search, self.search.target_probability
        gain = search.edits[-1].target_probability - start if search.edits else 0.0
        return {
            "edits": [asdict(edit) for edit in search.edits],
            "apd": gain / max(1, len(search.edits)),  # WSAE-Net's Eq. 13
            "pairs": int(self.allowed.sum()),
            "candidates": search.candidates,
        }


def cells_of(clf: Classifier, photo: Tensor, distractors: Tensor) -> Tensor:
    """The cells (1 + N, C, h, w) of the photo and then of each distractor, through the cache."""
    if (pairs := len(distractors) * (clf.grid[0] * clf.grid[1]) ** 2) > MOST_PAIRS:
        raise CfxError(f"{pairs:,} pairs of cells are over the limit of {MOST_PAIRS:,}.")
    return torch.stack(list(clf.cached_features([photo, *distractors])))


def swap_cells(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    allowed: Tensor | None = None,
    **options: Any,
) -> Swap:
    """Run the one search on photos.

    :param clf: The classifier, which is split into its cells and its head.
    :param photo: The query (3, H, W), as the model sees it.
    :param distractors: (N, 3, H, W).
    :param target: The number of the class to reach.
    :param allowed: As for `search_edits`.
    :param options: The other arguments of `search_edits`, such as `bonus` and `shortlist`.
    """
    cells = cells_of(clf, photo, distractors)
    search = search_edits(clf.head, cells[0], cells[1:], target, allowed=allowed, **options)
    edited, count = cells[0].contiguous(), cells[0, 0].numel()
    for edit in search.edits:
        donor = cells[1 + edit.distractor].flatten(1)[:, edit.distractor_cell]
        edited.flatten(1)[:, edit.query_cell] = donor
    every_pair = torch.ones(count, len(distractors) * count, dtype=torch.bool)
    made = Swap(
        image=photo.clone(),
        cells=edited,
        reason=search.reason,
        search=search,
        query=photo,
        distractors=distractors,
        grid=clf.grid,
        allowed=every_pair if allowed is None else allowed.cpu().bool(),
    )
    made.image.copy_(made.composite())
    return made


@full_precision()
def gradient(clf: Classifier, cells: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
    """The gradient (N, C, h, w) of each image's score, which is made from its logits."""
    with torch.enable_grad():
        leaf = cells.detach().clone().requires_grad_()
        return torch.autograd.grad(score(clf.head(leaf.clone())).sum(), leaf)[0]


def cosines(features: Tensor, grid: tuple[int, int]) -> Tensor:
    """(h*w, N*h*w) between the first feature map's cells and those of the N others."""
    # On the CPU, as MPS pools only by whole numbers.
    unit = normalize(adaptive_avg_pool2d(features.cpu(), grid), dim=1).flatten(2).mT
    return (unit[0] @ unit[1:].flatten(0, 1).T).to(features.device)


def part_cosines(clf: Classifier, photo: Tensor, distractors: Tensor, network: str) -> Tensor:
    """`cosines` in a self-supervised network's features (`"dino"`), or the classifier's `"own"`."""
    if network == "own":
        return cosines(cells_of(clf, photo, distractors), clf.grid)
    return cosines(patch_features([photo, *distractors], clf.device)[0], clf.grid)


def best_share(scores: Tensor, share: float, allowed: Tensor | None = None) -> Tensor:
    """That share of the allowed pairs with the highest scores, and at least one."""
    allowed = torch.ones_like(scores, dtype=torch.bool) if allowed is None else allowed
    count = max(1, round(share * int(allowed.sum())))
    best = scores.masked_fill(~allowed, -torch.inf).flatten().topk(count).indices
    return allowed & torch.zeros_like(allowed).flatten().index_fill(0, best, True).view_as(allowed)
