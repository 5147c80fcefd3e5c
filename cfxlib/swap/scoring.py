"""The head's logits after a swap, for many donor cells at once, without running all of the head.

A swap changes one cell. The fast scorers push only that change through the head's layers, and
skip the channels that it leaves at zero. They give the head's own logits, up to rounding.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from cfxlib.device import product
from cfxlib.models.split import DenseHead, ResidualHead, weights_stamp

Head = Callable[[Tensor], Tensor]
Window = tuple[slice, slice]


class Scorer:
    """Scores swaps into `cells` (C, h, w) by running the head, whatever it is, in batches."""

    def __init__(self, head: Head, cells: Tensor) -> None:
        self.head, self.cells = head, cells
        self.batch_size = max(1, min(64, 2**23 // cells.numel()))

    def __call__(self, cell: int, donors: Tensor) -> Tensor:
        """Logits (M, classes) with each of `donors` (M, C) in turn in the place of `cell`."""
        batches = donors.tensor_split(-(-len(donors) // self.batch_size))
        return torch.cat([self.logits(cell, batch) for batch in batches])

    def logits(self, cell: int, donors: Tensor) -> Tensor:
        row, column = divmod(cell, self.cells.shape[2])
        edited = self.cells.repeat(len(donors), 1, 1, 1)
        edited[:, :, row, column] = donors
        return self.head(edited)


class DenseScorer(Scorer):
    """VGG: a swap touches one 49th of the first layer's weights."""

    def __init__(self, head: DenseHead, cells: Tensor) -> None:
        super().__init__(head, cells)
        self.dense, self.batch_size = head, 512
        self.hidden = head.first(cells.flatten())

    def logits(self, cell: int, donors: Tensor) -> Tensor:
        first, second, last = self.dense.first, self.dense.second, self.dense.last
        weights = first.weight.T.unflatten(0, (len(self.cells), -1))[:, cell]  # (C, hidden)
        hidden = project(donors - self.cells.flatten(1)[:, cell], weights).add_(self.hidden)
        hidden = project(hidden.relu_(), second.weight.T).add_(second.bias)
        return project(hidden.relu_(), last.weight.T).add_(last.bias)


class ResidualScorer(Scorer):
    """ResNet: each 3x3 convolution spreads the change by one cell, and no further."""

    def __init__(self, head: ResidualHead, cells: Tensor) -> None:
        super().__init__(head, cells)
        self.linear, self.batch_size = head.linear, 50 if cells.is_cpu else 1024
        self.blocks = []  # each layer's weights, and how far below and above 0 its output lay
        grid = cells.permute(1, 2, 0)[None]  # (1, h, w, C)
        whole = (slice(0, grid.shape[1]), slice(0, grid.shape[2]))
        for block in _fused_blocks(head):
            shortcut, layers = grid, []
            for weights, bias in block:
                before = self.convolve(grid, whole, weights)[0] + bias
                if weights is block[-1][0]:
                    before += shortcut
                grid = before.relu()
                layers.append((weights, before[0].clamp(max=0), -grid[0]))
            self.blocks.append(layers)
        self.total = grid.sum((1, 2))

    def logits(self, cell: int, donors: Tensor) -> Tensor:
        row, column = divmod(cell, self.cells.shape[2])
        window = (slice(row, row + 1), slice(column, column + 1))
        change = (donors - self.cells[:, row, column])[:, None, None]  # (M, rows, columns, C)
        for layers in self.blocks:
            shortcut, source = change, window
            for weights, below, floor in layers:
                change, window = self.convolve(change, window, weights)
                if weights is layers[-1][0]:
                    change[:, *_within(source, window)] += shortcut
                change.add_(below[window]).clamp_(min=floor[window])  # what ReLU makes of it
        pooled = (self.total + change.sum((1, 2))) / self.cells[0].numel()
        return self.linear(pooled)

    def convolve(self, change: Tensor, window: Window, weights: Tensor) -> tuple[Tensor, Window]:
        """Convolve a map that is zero outside `window`; `weights` is (in, k, k, out)."""
        taps = project(change, weights.flatten(1))
        if weights.shape[1] == 1:
            return taps, window
        taps = taps.unflatten(3, weights.shape[1:])  # (M, rows, columns, 3, 3, out)
        count, rows, columns = change.shape[:3]
        spread = taps.new_zeros(count, rows + 2, columns + 2, weights.shape[3])
        for y in range(3):
            for x in range(3):
                spread[:, y : y + rows, x : x + columns] += taps[:, :, :, 2 - y, 2 - x]
        ys, xs = (slice(side.start - 1, side.stop + 1) for side in window)
        _, height, width = self.cells.shape
        kept = (
            slice(max(ys.start, 0), min(ys.stop, height)),
            slice(max(xs.start, 0), min(xs.stop, width)),
        )
        return spread[:, *_within(kept, (ys, xs))].contiguous(), kept


def scorer_for(head: Head, cells: Tensor) -> Scorer:
    """The fastest scorer that is exact for this head."""
    if isinstance(head, nn.Module) and not any(
        module.training or module._forward_hooks or module._forward_pre_hooks
        for module in head.modules()
    ):
        if type(head) is DenseHead:
            return DenseScorer(head, cells)
        if type(head) is ResidualHead and all(map(_is_plain, head.blocks)):
            return ResidualScorer(head, cells)
    return Scorer(head, cells)


def project(inputs: Tensor, weights: Tensor) -> Tensor:
    """`inputs @ weights`, leaving out the channels that are zero throughout, as ReLU makes many."""
    rows = inputs.flatten(0, -2)
    if not rows.is_cpu:
        return inputs @ weights
    is_zero = (rows.amax(0) == 0) & (rows.amin(0) == 0)
    # oneDNN compiles and keeps a kernel for every shape, so both sides go up in coarse steps.
    step = max(1, len(weights) // 16)
    width = -(-int((~is_zero).sum()) // step) * step
    if 0 < width < 0.7 * len(weights):
        live = is_zero.byte().argsort(stable=True)[:width]
        rows, weights = rows.index_select(1, live), weights.index_select(0, live)
    if (count := len(rows)) > 32:
        rows = nn.functional.pad(rows, (0, 0, 0, -count % 32))
    return product(rows, weights)[:count].unflatten(0, inputs.shape[:-1])


def _within(inner: Window, outer: Window) -> Window:
    rows, columns = (
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)
    )
    return rows, columns


def _is_plain(block: nn.Module) -> bool:
    from torchvision.models.resnet import BasicBlock, Bottleneck

    if type(block) not in (BasicBlock, Bottleneck) or block.downsample is not None:
        return False
    return all(
        layer.groups == 1 and layer.stride == layer.dilation == (1, 1)
        if type(layer) is nn.Conv2d
        else type(layer) in (nn.BatchNorm2d, nn.ReLU)
        for layer in block.children()
    )


_FUSED: WeakKeyDictionary = WeakKeyDictionary()


def _fused_blocks(head: ResidualHead) -> list[list[tuple[Tensor, Tensor]]]:
    """Each block's convolutions with their batch norms folded in, made once for each head."""
    stamp = weights_stamp(head.blocks)
    if _FUSED.get(head, [None])[0] != stamp:
        blocks = []
        for block in head.blocks:
            layers: list[Any] = [m for m in block.children() if not isinstance(m, nn.ReLU)]
            pairs = zip(layers[::2], layers[1::2], strict=True)
            fused = [
                fuse_conv_bn_weights(
                    c.weight, c.bias, n.running_mean, n.running_var, n.eps, n.weight, n.bias
                )
                for c, n in pairs
            ]
            blocks.append([(w.data.permute(1, 2, 3, 0).contiguous(), b.data) for w, b in fused])
        _FUSED[head] = stamp, blocks
    return _FUSED[head][1]
