"""Cutting a network into a trunk that gives a grid of cells and a head that classifies them."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from cfxlib.device import full_precision
from cfxlib.errors import CfxError
from cfxlib.hashing import agree

Read = Callable[[Any], Tensor]  # logits from a network's output

MOST_CELLS = 1024


@dataclass(frozen=True)
class Split:
    layer: str
    trunk: nn.Module
    head: nn.Module
    grid: tuple[int, int]


class ResidualHead(nn.Module):
    """Residual blocks that keep the grid (perhaps none), average pooling and a linear layer."""

    def __init__(self, blocks: list[nn.Module], linear: nn.Linear) -> None:
        super().__init__()
        self.blocks, self.linear = nn.Sequential(*blocks), linear

    @full_precision()
    def forward(self, cells: Tensor) -> Tensor:
        return self.linear(self.blocks(cells).mean((2, 3)))


class DenseHead(nn.Module):
    """VGG's three dense layers."""

    def __init__(self, first: nn.Linear, second: nn.Linear, last: nn.Linear) -> None:
        super().__init__()
        self.first, self.second, self.last = first, second, last
        # Stored input by input, the weights that one cell touches can be read without the rest.
        for layer in (first, second, last):
            layer.weight.data = layer.weight.data.T.contiguous().T

    @full_precision()
    def forward(self, cells: Tensor) -> Tensor:
        return self.last(self.second(self.first(cells.flatten(1)).relu()).relu())


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def split_network(network: nn.Module, read: Read, layer: str | None, probe: Tensor) -> Split:
    """Split at `layer`, or at the last grid. `probe` is two different inputs to check with."""
    expected = read(network(probe))

    def working(name: str | None) -> Iterator[Split]:
        traced = (_hooked(one, read, name, probe) for one in _with_hooks(network))
        for found, trunk, head in chain(_assembled(network, name), chain.from_iterable(traced)):
            with suppress(RuntimeError):  # a path around the layer can end in mismatched shapes
                cells = trunk.eval()(probe)
                if min(cells.shape[2:]) > 1 and agree(expected, head.eval()(cells)):
                    yield Split(found, trunk, head, (cells.shape[2], cells.shape[3]))

    chosen = None
    for split in working(layer):  # a small input's last grid is too coarse to point at anything
        chosen = split if min(split.grid) > 2 else chosen or split
        if min(split.grid) > 2:
            break
    if chosen and math.prod(chosen.grid) <= MOST_CELLS:
        return chosen
    problem = "all of its output must pass through one layer's grid of cells"
    if chosen:
        problem = f"{math.prod(chosen.grid):,} cells are over the limit of {MOST_CELLS:,}"
    usable = (split.layer for split in working(None) if math.prod(split.grid) <= MOST_CELLS)
    names = ", ".join(list(dict.fromkeys(islice(usable, 12)))[::-1])
    advice = f"The last layers that work: {names}" if names else "graft needs no split"
    where = f" at {layer!r}" if layer else ""
    raise CfxError(f"The network cannot be split{where}: {problem}. {advice}.")


def _assembled(network: Any, layer: str | None) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """The papers' splits of ResNet and VGG, whose heads have exact fast scorers."""
    from torchvision.models import VGG, ResNet

    # Hooks of the owner's would be lost in a head that is put together from the layers.
    if any(m._forward_hooks or m._forward_pre_hooks for m in network.modules()):
        return
    if type(network) is ResNet and re.fullmatch(r"layer4(\.\d)?", layer or "layer4"):
        cut = len(network.layer4) if layer == "layer4" else int((layer or "0")[-1]) + 1
        stem = [network.conv1, network.bn1, network.relu, network.maxpool]
        trunk = nn.Sequential(*stem, network.layer1, network.layer2, network.layer3)
        head = ResidualHead(list(network.layer4[cut:]), network.fc)
        yield layer or "layer4.0", trunk.extend(network.layer4[:cut]), head
    if type(network) is VGG and layer in (None, "avgpool"):
        dense = [module for module in network.classifier if isinstance(module, nn.Linear)]
        if len(dense) == 3:
            yield "avgpool", nn.Sequential(network.features, network.avgpool), DenseHead(*dense)


def _with_hooks(network: nn.Module) -> Iterator[nn.Module]:
    """The network or, as TorchScript takes no hooks, guesses at it from its layers in a row."""
    if not any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        yield network
    elif layers := list(network.named_children()):
        for pooling in ([], [nn.Flatten()], [nn.AdaptiveAvgPool2d(1), nn.Flatten()]):
            row = nn.Sequential()
            for name, layer in layers:
                row.add_module(name, nn.Sequential(*pooling * (name == layers[-1][0]), layer))
            yield row


def _hooked(
    network: nn.Module, read: Read, only: str | None, probe: Tensor
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """A split at each layer that gives a grid, the last first. Unasked, inner ones are skipped."""
    finished: list[tuple[str, Any]] = []
    with ExitStack() as hooks, suppress(RuntimeError):
        for name, module in network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                keep = lambda _m, _i, output, name=name: finished.append((name, output))  # noqa: E731
                hooks.enter_context(module.register_forward_hook(keep))
        network(torch.zeros_like(probe[:1]))
    names, aspect = [name for name, _ in finished], probe.shape[2] / probe.shape[3]
    grids = {name for name, output in finished if _is_grid(output, aspect)}
    # Depth counts from the outermost grid, since a network may lie inside any number of wrappers.
    top = min((name.count(".") for name in grids), default=0)
    for index, (name, output) in reversed(list(enumerate(finished))):
        wanted = name == only if only else name.count(".") <= max(3, top + 2)
        if wanted and name in grids and names.count(name) == 1 and "" in names:
            earlier = {n: out for n, out in finished[:index] if n not in names[index:]}
            trunk = _Trunk(network, name, aspect)
            head = _Head(trunk, read, output, earlier, probe)
            if output.ndim == 4 or head.reads_patches(trunk(probe)):
                yield name, trunk, head


def _is_grid(output: object, aspect: float) -> bool:
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return False
    with suppress(RuntimeError):  # tokens that fill no grid
        return min(as_cells(output, aspect).shape[2:]) > 1
    return False


def _is_channels_last(output: Tensor, aspect: float) -> bool:
    _, first, second, third = output.shape
    return abs(math.log(first / second / aspect)) < abs(math.log(second / third / aspect))


def as_cells(output: Tensor, aspect: float = 1.0) -> Tensor:
    """A layer's output as (N, C, h, w), for an input of this height over width.

    Every patch token carries a copy of the class tokens.
    """
    if output.ndim == 4:
        return output.permute(0, 3, 1, 2) if _is_channels_last(output, aspect) else output
    rows = max(1, int(math.sqrt(output.shape[1] * aspect) + 1e-6))
    patches = rows * round(rows / aspect)
    shared = output[:, :-patches].flatten(1)[:, None].expand(-1, patches, -1)
    return torch.cat([output[:, -patches:], shared], 2).mT.unflatten(2, (rows, -1))


class _Reached(Exception):
    """Ends a forward pass early, carrying a layer's output."""


class _Trunk(nn.Module):
    def __init__(self, network: nn.Module, layer: str, aspect: float) -> None:
        super().__init__()
        self.network, self.layer, self.aspect = network, layer, aspect

    def forward(self, images: Tensor) -> Tensor:
        def stop(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            raise _Reached(output)

        with self.network.get_submodule(self.layer).register_forward_hook(stop):
            try:
                self.network(images)
            except _Reached as reached:
                return as_cells(reached.args[0], self.aspect)
        raise CfxError(f"The network did not run its layer {self.layer!r}.")


class _Head(nn.Module):
    """Runs the network's own `forward`, in which the layers up to the split do no work."""

    def __init__(
        self, trunk: _Trunk, read: Read, like: Tensor, earlier: dict[str, Any], probe: Tensor
    ) -> None:
        super().__init__()
        self.trunk, self.read, self.like, self.blank = trunk, read, like, 0 * probe[:1]
        tensors = {name: out for name, out in earlier.items() if isinstance(out, Tensor)}
        self.earlier = {n: out for n, out in tensors.items() if n.rpartition(".")[0] not in tensors}

    @full_precision()
    def forward(self, cells: Tensor) -> Tensor:
        def replay(output: Tensor) -> Callable[..., Tensor]:
            return lambda *_a, **_k: output.repeat(len(cells), *[1] * (output.ndim - 1))

        network = self.trunk.network
        stand_ins = {name: replay(output) for name, output in self.earlier.items()}
        stand_ins[self.trunk.layer] = lambda *_a, **_k: self._as_output(cells).clone()
        with ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(_replaced(network.get_submodule(name), stand_in))
            return self.read(network(self.blank.expand(len(cells), -1, -1, -1)))

    def _as_output(self, cells: Tensor) -> Tensor:
        if self.like.ndim == 4:
            is_last = _is_channels_last(self.like, self.trunk.aspect)
            return cells.permute(0, 2, 3, 1) if is_last else cells
        tokens, width = cells.flatten(2).mT, self.like.shape[2]
        shared = tokens[..., width:].mean(1).reshape(len(cells), -1, width)
        return torch.cat([shared, tokens[..., :width]], 1)

    def reads_patches(self, cells: Tensor) -> bool:
        """False past a transformer's last attention, where only the class token counts."""
        mixed = cells.clone()
        mixed[:, : self.like.shape[2]] = cells.flip(0)[:, : self.like.shape[2]]
        with suppress(RuntimeError):
            return not torch.equal(self(mixed), self(cells))
        return False


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    before = {name: vars(module).get(name) for name in ("forward", "_forward_hooks")}
    vars(module).update(forward=forward, _forward_hooks={})  # the hooks have acted already
    try:
        yield
    finally:
        del module.forward
        vars(module).update({name: value for name, value in before.items() if value is not None})


def weights_stamp(network: nn.Module) -> tuple:
    """A cheap value that changes when a weight is replaced or written to."""
    tensors = chain(network.parameters(), network.buffers())
    return tuple((t.data_ptr(), t.is_inference() or t._version) for t in tensors)
