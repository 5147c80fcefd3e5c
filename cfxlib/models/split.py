"""Cutting a network into a trunk that gives a grid of cells and a head that classifies them."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from cfxlib.errors import CfxError


class ResidualHead(nn.Module):
    """Residual blocks that keep the grid (perhaps none), average pooling and a linear layer."""

    def __init__(self, blocks: list[nn.Module], linear: nn.Linear) -> None:
        super().__init__()
        self.blocks, self.linear = nn.Sequential(*blocks), linear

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

    def forward(self, cells: Tensor) -> Tensor:
        return self.last(self.second(self.first(cells.flatten(1)).relu()).relu())


def split_network(
    network: Any, layer: str | None, probe: Tensor
) -> tuple[str, nn.Module, nn.Module]:
    """The layer's name, the trunk and the head. `probe` is two different inputs to check with."""
    from torchvision.models import VGG, ResNet

    with torch.no_grad():
        # Hooks of the owner's would be lost in a head that is put together from the layers.
        hooked = any(m._forward_hooks or m._forward_pre_hooks for m in network.modules())
        if (
            type(network) is ResNet
            and re.fullmatch(r"layer4(\.\d)?", layer or "layer4")
            and not hooked
        ):
            cut = len(network.layer4) if layer == "layer4" else int((layer or "0")[-1]) + 1
            stem = [network.conv1, network.bn1, network.relu, network.maxpool]
            stages = [network.layer1, network.layer2, network.layer3, *network.layer4[:cut]]
            head: nn.Module = ResidualHead(list(network.layer4[cut:]), network.fc)
            parts: tuple[nn.Module, nn.Module] = nn.Sequential(*stem, *stages), head
            if _reproduces(*parts, network(probe), probe):
                return layer or "layer4.0", *parts
        if type(network) is VGG and layer in (None, "avgpool") and not hooked:
            dense = [module for module in network.classifier if isinstance(module, nn.Linear)]
            if len(dense) == 3:
                parts = nn.Sequential(network.features, network.avgpool), DenseHead(*dense)
                if _reproduces(*parts, network(probe), probe):
                    return "avgpool", *parts
        working = _working_splits(network, probe, layer)
        if found := next(working, None):
            return found
        names = [name for name, *_ in islice(_working_splits(network, probe, None), 12)][::-1]
    problem = f"The network cannot be split at {layer!r}" if layer else "No layer gives a grid"
    raise CfxError(
        f"{problem}: all of its output must pass through one layer's grid of cells. "
        f"The last layers that work: {', '.join(names) or 'none'}."
    )


def _reproduces(trunk: nn.Module, head: nn.Module, expected: Tensor, probe: Tensor) -> bool:
    logits = head(trunk(probe))
    tolerance = 1e-4 * float(expected.abs().max()) * (100 if probe.is_cuda else 1)  # TF32
    return logits.shape == expected.shape and torch.allclose(logits, expected, 0, tolerance)


def _working_splits(
    network: nn.Module, probe: Tensor, only: str | None
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Splits that reproduce the output, the last first. Unasked, inner layers are not tried."""
    finished: list[tuple[str, Any]] = []
    with ExitStack() as hooks:
        for name, module in network.named_modules():
            hooks.enter_context(
                module.register_forward_hook(lambda _m, _i, out, n=name: finished.append((n, out)))
            )
        network(torch.zeros_like(probe[:1]))
    expected = network(probe)
    names = [name for name, _ in finished]
    # Depth counts from the outermost grid, since a network may lie inside any number of wrappers.
    top = min((name.count(".") for name, output in finished if _is_grid(output)), default=0)
    for index, (name, output) in reversed(list(enumerate(finished))):
        wanted = name == only if only else name.count(".") <= max(3, top + 2)
        if not wanted or names.count(name) > 1 or not _is_grid(output):
            continue
        earlier = {n: out for n, out in finished[:index] if n not in names[index:]}
        trunk, head = _Trunk(network, name), _Head(network, name, output, earlier, probe)
        with suppress(RuntimeError):  # a path around the layer can end in mismatched shapes
            if _reproduces(trunk, head, expected, probe) and head.reads_patches(trunk(probe)):
                yield name, trunk, head


def _is_grid(output: object) -> bool:
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return False
    return min(as_cells(output).shape[2:]) > 1


def _is_channels_last(output: Tensor) -> bool:
    return output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]


def as_cells(output: Tensor) -> Tensor:
    """A layer's output as (N, C, h, w). Every patch token carries a copy of the class tokens."""
    if output.ndim == 4:
        return output.permute(0, 3, 1, 2) if _is_channels_last(output) else output
    side = math.isqrt(output.shape[1])
    shared = output[:, : -side * side].flatten(1)[:, None].expand(-1, side * side, -1)
    return torch.cat([output[:, -side * side :], shared], 2).mT.unflatten(2, (side, side))


class _Reached(Exception):
    """Ends a forward pass early, carrying a layer's output."""


class _Trunk(nn.Module):
    def __init__(self, network: nn.Module, layer: str) -> None:
        super().__init__()
        self.network, self.layer = network, layer

    def forward(self, images: Tensor) -> Tensor:
        def stop(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            raise _Reached(output)

        with self.network.get_submodule(self.layer).register_forward_hook(stop):
            try:
                self.network(images)
            except _Reached as reached:
                return as_cells(reached.args[0])
        raise CfxError(f"The network did not run its layer {self.layer!r}.")


class _Head(nn.Module):
    """Runs the network's own `forward`, in which the layers up to the split do no work."""

    def __init__(
        self, network: nn.Module, layer: str, like: Tensor, earlier: dict[str, Any], probe: Tensor
    ) -> None:
        super().__init__()
        self.network, self.layer, self.like = network, layer, like
        self.blank = torch.zeros_like(probe[:1])
        tensors = {name: out for name, out in earlier.items() if isinstance(out, Tensor)}
        self.earlier = {n: out for n, out in tensors.items() if n.rpartition(".")[0] not in tensors}

    def forward(self, cells: Tensor) -> Tensor:
        def replay(output: Tensor) -> Callable[..., Tensor]:
            return lambda *_a, **_k: output.repeat(len(cells), *[1] * (output.ndim - 1))

        stand_ins = {name: replay(output) for name, output in self.earlier.items()}
        stand_ins[self.layer] = lambda *_a, **_k: self._as_output(cells).clone()
        with ExitStack() as stack:
            for name, stand_in in stand_ins.items():
                stack.enter_context(_replaced(self.network.get_submodule(name), stand_in))
            return self.network(self.blank.expand(len(cells), -1, -1, -1))

    def _as_output(self, cells: Tensor) -> Tensor:
        if self.like.ndim == 4:
            return cells.permute(0, 2, 3, 1) if _is_channels_last(self.like) else cells
        tokens, width = cells.flatten(2).mT, self.like.shape[2]
        shared = tokens[..., width:].mean(1).reshape(len(cells), -1, width)
        return torch.cat([shared, tokens[..., :width]], 1)

    def reads_patches(self, cells: Tensor) -> bool:
        """False past a transformer's last attention, where only the class token counts."""
        if self.like.ndim == 4:
            return True
        mixed = cells.clone()
        mixed[:, : self.like.shape[2]] = cells.flip(0)[:, : self.like.shape[2]]
        return not torch.equal(self(mixed), self(cells))


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Tensor]) -> Iterator[None]:
    hooks = module._forward_hooks
    module.forward, module._forward_hooks = forward, type(hooks)()  # they have acted already
    try:
        yield
    finally:
        del module.forward
        module._forward_hooks = hooks


def sharing_weights(network: nn.Module) -> Any:
    """A copy whose layers can be replaced, with no copy of the weights."""
    return copy.deepcopy(
        network, {id(t): t for t in chain(network.parameters(), network.buffers())}
    )


def last_linear(network: nn.Module) -> str:
    """The name of the layer that gives the logits."""
    names = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    if not names:
        raise CfxError("The network has no linear layer to fit.")
    return names[-1]


def weights_stamp(network: nn.Module) -> tuple:
    """A cheap value that changes when a weight is replaced or written to."""
    return tuple((t.data_ptr(), t._version) for t in chain(network.parameters(), network.buffers()))
