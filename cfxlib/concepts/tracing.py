"""How much of a change each concept carried, measured by copying it into the unchanged photo."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cfxlib.concepts.channels import as_maps, concept_layer, log_odds, masked, watching
from cfxlib.data.geometry import blurred
from cfxlib.models.classifier import Classifier

LEAST_GAIN = 1.0  # in log odds: a photo on the verge would make any share huge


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

    def where(self, channel: int) -> tuple[int, Tensor]:
        """Which of the two pictures has more of a concept, and the pixels (H, W) that make it so.

        This is the concept's gradient, averaged from one picture to the other, times their
        difference. LRP of either picture would also light up what they have in common.

        :param channel: The concept.
        """
        before, after = self.pictures
        with watching(self.clf.network, self.layer) as seen:
            path = torch.stack([before.lerp(after, n / 6) for n in (1, 3, 5)]).requires_grad_()
            self.clf(path)
            [slope] = torch.autograd.grad(as_maps(seen[0])[:, channel].sum(), path)
        moved = (slope.mean(0) * (after - before)).sum(0)
        richer = int(moved.sum() > 0)
        return richer, blurred(moved if richer else -moved, min(moved.shape) / 56).clamp(min=0)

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
    """Find the concepts that carried a change, whichever method made it.

    :param clf: The classifier.
    :param photo: (3, H, W), as the model sees it.
    :param changed: The same after the change.
    :param target: The number of the class whose gain is traced.
    :param k: How many concepts to measure: those that a gradient finds likeliest.
    :param layer: Where they are read. By default, where CoLa-DCE reads them.
    :param channels: The concepts to measure in place of those `k`.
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
    shares = gains.cpu() / max(whole, LEAST_GAIN)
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
