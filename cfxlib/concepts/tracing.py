"""How much of a change each concept carried, measured by copying it into the unchanged photo."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cfxlib.concepts.channels import as_maps, concept_layer, log_odds, masked, watching
from cfxlib.models.classifier import Classifier


@dataclass(frozen=True, eq=False)
class Concepts:
    """The concepts behind a change, those that carried most of it first."""

    clf: Classifier
    pictures: Tensor  #: (2, 3, H, W): the photo, and the changed one.
    layer: str  #: Where the concepts are read.
    channels: Tensor  #: (k,)
    gradients: Tensor  #: (k,): positive where the target's logit rises with the concept.
    shares: Tensor  #: (k,): the share of the gain in the target's log odds that each brings alone.
    carried: float  #: The share that they bring together.

    def record(self) -> dict[str, Any]:
        rows = zip(*(t.tolist() for t in (self.channels, self.gradients, self.shares)), strict=True)
        concepts = [dict(zip(("channel", "gradient", "carried"), r, strict=True)) for r in rows]
        return {"concepts": concepts, "carried": self.carried}


@torch.no_grad()
def trace_concepts(
    clf: Classifier,
    photo: Tensor,
    changed: Tensor,
    target: int,
    k: int = 20,
    layer: str = "",
    channels: Sequence[int] = (),
) -> Concepts:
    """The `k` concepts, or else the given `channels`, by what they did for `target` in `changed`.

    Both pictures are (3, H, W) in [0, 1]. `layer` is by default the one that CoLa-DCE reads.
    """
    layer, pictures = concept_layer(clf, layer), torch.stack([photo, changed])
    with watching(clf.network, layer) as seen:
        logits = clf(pictures)
        gradient = as_maps(torch.autograd.grad(logits[0, target], seen)[0])[0]  # (C, h, w)
    (before, after), (start, end) = seen[0].detach().split(1), log_odds(logits, target)
    likely = (as_maps(after - before)[0] * gradient).sum((1, 2))  # to first order
    chosen = list(channels) or likely.topk(min(k, len(likely))).indices.tolist()

    alone = torch.eye(len(likely), device=likely.device)[chosen, :, None, None]  # (k, C, 1, 1)
    mixed = torch.cat([before + masked(after - before, mask) for mask in (*alone, alone.sum(0))])
    gains = log_odds(_logits_with(clf, photo, layer, mixed), target) - start
    # A failed change may gain next to nothing, so it is measured against reaching even odds.
    whole = float(end if logits[1].argmax() == target else 0) - float(start)
    shares = gains.cpu() / (whole if whole > 0 else torch.inf)
    order = shares[:-1].argsort(descending=True, stable=True)
    ranked = torch.tensor(chosen)[order]
    summed = gradient.sum((1, 2)).cpu()[ranked]
    return Concepts(clf, pictures, layer, ranked, summed, shares[order], float(shares[-1]))


def _logits_with(clf: Classifier, photo: Tensor, layer: str, outputs: Tensor) -> Tensor:
    """The photo's logits, with each of `outputs` in place of the layer's own."""
    module = clf.network.get_submodule(layer)
    # Most networks let one photo branch into many at the layer, which saves the layers before it.
    with suppress(RuntimeError, ValueError), module.register_forward_hook(lambda *_: outputs + 0):
        if len(logits := clf(photo[None])) == len(outputs):
            return logits
    rows = iter(outputs.split(1))
    with module.register_forward_hook(lambda *_: next(rows)):
        return torch.cat([clf(photo[None]) for _ in outputs])
