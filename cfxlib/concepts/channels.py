"""A concept is a channel of one layer: choosing the layer, and reading its output."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from cfxlib.errors import CfxError, unknown
from cfxlib.models.classifier import Classifier
from cfxlib.models.split import as_cells


def concept_layer(clf: Classifier, layer: str = "") -> str:
    """`layer` once checked or, if it is empty, CoLa-DCE's choice for this kind of network."""
    modules = dict(clf.network.named_modules())
    if layer:
        if layer not in modules:
            raise unknown("layer", layer, modules)
        return layer
    kind = type(clf.network).__name__
    if kind == "ResNet":
        return [name for name in modules if name.endswith(".conv1")][-1]
    if kind == "VGG":
        return [name for name, module in modules.items() if isinstance(module, nn.Conv2d)][-1]
    if any(name.endswith(("cls_token", "class_token")) for name in clf.network.state_dict()):
        return [name for name, module in modules.items() if isinstance(module, nn.LayerNorm)][-1]
    return clf.split


@contextmanager
def watching(network: nn.Module, layer: str) -> Iterator[list[Tensor]]:
    """A list that receives the layer's output, joined by autograd to what the network returns."""
    seen: list[Tensor] = []

    def keep(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        if not isinstance(output, Tensor):
            raise CfxError(f"The layer {layer!r} gives no single tensor: name another.")
        seen.append(output if output.requires_grad else output.detach().requires_grad_())
        return seen[-1].clone()  # an in-place ReLU would overwrite what was kept

    with torch.enable_grad(), network.get_submodule(layer).register_forward_hook(keep):
        yield seen
    if len(seen) != 1:
        raise CfxError(f"The layer {layer!r} runs {len(seen)} times: name one that runs once.")


@torch.enable_grad()
def layer_gradient(clf: Classifier, photo: Tensor, target: int, layer: str) -> Tensor:
    """(C, h, w): the gradient of the target's logit in the layer's output."""
    with watching(clf.network, layer) as seen:
        logits = clf(photo[None])
    return as_maps(torch.autograd.grad(logits[0, target], seen)[0])[0]


def log_odds(logits: Tensor, target: int) -> Tensor:
    """(N,). They rise with the target's probability, but their gradient never rounds to zero."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == target
    return logits[:, target] - logits.masked_fill(is_target, -torch.inf).logsumexp(1)


def as_maps(output: Tensor) -> Tensor:
    """A view (N, C, h, w) of a layer's output, or of its class token if it has one."""
    if output.ndim == 4:
        return as_cells(output)
    if output.ndim == 3 and (side := math.isqrt(output.shape[1])) ** 2 == output.shape[1]:
        return output.mT.unflatten(2, (side, side))
    return (output[:, 0] if output.ndim == 3 else output)[..., None, None]


def masked(output: Tensor, mask: Tensor) -> Tensor:
    """`output` in its own layout, and zero but where its maps meet `mask` (C, h, w)."""
    kept = torch.zeros_like(output)
    as_maps(kept).copy_(as_maps(output) * mask)
    return kept
