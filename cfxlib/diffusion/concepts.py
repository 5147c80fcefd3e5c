"""CoLa-DCE's concepts: channels of one layer, to which the classifier's gradient is confined."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cfxlib.errors import CfxError, unknown
from cfxlib.models.classifier import Classifier
from cfxlib.models.split import as_cells


@dataclass(frozen=True, eq=False)
class Concepts:
    """The concepts that may change in each image of a batch, the strongest first."""

    layer: str
    channels: Tensor  # (N, k)
    gradients: Tensor  # (N, k): the target's logit rises with a concept where this is positive
    places: Tensor  # (N, k, h, w): each one's |gradient| where it may act, with a peak of 1
    mask: Tensor  # (N, C, h, w) bool


def concept_layer(clf: Classifier, layer: str = "") -> str:
    """`layer` once checked or, if it is empty, the paper's choice for this kind of network."""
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


def run_through(network: nn.Module, layer: str, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's output and the logits, joined by autograd."""
    seen = []

    def keep(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        seen.append(output if output.requires_grad else output.detach().requires_grad_())
        return seen[-1].clone()  # an in-place ReLU would overwrite what was kept

    with torch.enable_grad(), network.get_submodule(layer).register_forward_hook(keep):
        logits = network(inputs)
    if len(seen) != 1:
        raise CfxError(
            f"The layer {layer!r} runs {len(seen)} times; concepts need one that runs once."
        )
    return seen[0], logits


def as_maps(output: Tensor) -> Tensor:
    """A view (N, C, h, w) of a layer's output, or of its class token if it has one."""
    if output.ndim == 4:
        return as_cells(output)
    if output.ndim == 3 and (side := math.isqrt(output.shape[1])) ** 2 == output.shape[1]:
        return output.mT.unflatten(2, (side, side))
    return (output[:, 0] if output.ndim == 3 else output)[..., None, None]


def masked(gradient: Tensor, mask: Tensor) -> Tensor:
    kept = torch.zeros_like(gradient)
    as_maps(kept).copy_(as_maps(gradient) * mask)
    return kept


def select_concepts(
    clf: Classifier,
    images: Tensor,
    targets: Tensor,
    k: int = 20,
    spatial: float = 0.0,
    layer: str = "",
    channels: Sequence[int] = (),
) -> Concepts:
    """The `k` channels that the target's logit depends on most, or else the given `channels`."""
    layer = concept_layer(clf, layer)
    output, logits = run_through(clf.network, layer, clf.normalise(images))
    chosen = nn.functional.one_hot(targets.to(clf.device), logits.shape[1]).to(logits)
    gradient = as_maps(torch.autograd.grad(logits, output, chosen)[0])
    summed, count = gradient.sum((2, 3)), gradient.shape[1]
    strength = summed.abs()
    if channels:
        if not all(0 <= channel < count for channel in channels):
            raise CfxError(
                f"The concepts of {layer} run from 0 to {count - 1}, not {list(channels)}."
            )
        others = [channel for channel in range(count) if channel not in channels]
        strength[:, others], k = -1, count - len(others)
    top = strength.topk(min(k, count)).indices
    relative = gradient.abs() / gradient.abs().amax((2, 3), keepdim=True).clamp(min=1e-30)
    is_chosen = torch.zeros_like(summed, dtype=torch.bool).scatter(1, top, True)
    mask = is_chosen[..., None, None] & (relative >= spatial)
    places = (relative * mask).take_along_dim(top[..., None, None], 1)
    return Concepts(layer, top, summed.gather(1, top), places, mask)


def class_gradient(
    clf: Classifier, images: Tensor, targets: Tensor, concepts: Concepts | None = None
) -> tuple[Tensor, Tensor]:
    """The gradient in the images of the target's log probability, and that probability."""
    with torch.enable_grad():
        leaf = images.detach().requires_grad_()
        inputs = clf.normalise(leaf)
        # With nothing masked there is no constraint, so paths around the layer count too.
        if concepts is None or concepts.mask.all():
            logits, concepts = clf.network(inputs), None
        else:
            output, logits = run_through(clf.network, concepts.layer, inputs)
        # The log odds have the same gradient up to a factor for each image, which the sampler
        # divides out, and unlike the log probability they never round to zero.
        logits = logits.float()
        is_target = nn.functional.one_hot(targets, logits.shape[1]).bool()
        odds = logits[is_target] - logits.masked_fill(is_target, -torch.inf).logsumexp(1)
        if concepts is None:
            return torch.autograd.grad(odds.sum(), leaf)[0], odds.detach().sigmoid()
        # Going on from this tensor alone leaves no way for a skip connection to leak.
        at_layer = masked(torch.autograd.grad(odds.sum(), output)[0], concepts.mask)
        return torch.autograd.grad(output, leaf, at_layer)[0], odds.detach().sigmoid()
