"""CoLa-DCE (Motzkus and Schmid, 2025): LDCE, whose push must pass through a few concepts."""

import random
from dataclasses import replace
from typing import Annotated, Any, Literal, Unpack

import torch
from pydantic import BeforeValidator, NonNegativeInt, PositiveInt
from torch import Tensor

from cfxlib.concepts.channels import concept_layer, layer_gradient, masked, watching
from cfxlib.concepts.tracing import trace_concepts
from cfxlib.diffusion.ldce import Guidance, Sampler, Targets, consensus, defaults, steer
from cfxlib.diffusion.model import DiffusionModel
from cfxlib.diffusion.sampler import Painting, Step
from cfxlib.errors import CfxError
from cfxlib.method import Share
from cfxlib.models.classifier import Classifier

Channels = Annotated[tuple[int, ...], BeforeValidator(lambda x: [x] if isinstance(x, int) else x)]
ADDED = {"paper": {"distance_weight": 0.01}, "fast": {"distance_weight": 0.0}}


def cola_dce(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    diffusion: DiffusionModel,
    seed: int = 0,
    sampler: Sampler = "fast",  # "fast" takes shortcuts that save time, and "paper" takes none
    targets: Targets = "attribution",  # how a target is chosen, given data and none asked for
    layer: str = "",  # where concepts are read; empty is the paper's choice for the network
    k: PositiveInt = 20,  # the number of concepts
    concepts: Channels | Literal["random"] = (),  # your own channels, or k drawn as a control
    spatial: Share = 0.4,  # a concept acts where its gradient reaches this share of its peak
    lift_below: NonNegativeInt = 0,  # the timestep under which the push is LDCE's again
    **changes: Unpack[Guidance],
) -> Painting:
    """Denoise the photo while the classifier pushes it through `k` concepts alone."""
    layer = concept_layer(clf, layer)
    settings: dict[str, Any] = defaults(diffusion, sampler) | ADDED[sampler] | {**changes}
    gradient = layer_gradient(clf, photo, target, layer)  # (C, h, w), taken once
    if concepts == "random":
        channels = random.Random(seed).sample(range(len(gradient)), min(k, len(gradient)))
    else:
        channels = list(dict.fromkeys(concepts)) or select_concepts(gradient, k)
    mask = concept_mask(gradient, channels, spatial)

    def agreed(step: Step) -> Tensor:
        with watching(clf.network, layer) as seen:
            score = step.log_odds(step.guess)
        if step.time >= lift_below:
            score = conditioned(score, seen[0], mask)
        return consensus(-step.gradient(score), step.delta, settings["angle"])

    painting = steer(clf, photo, target, agreed, settings, diffusion=diffusion, seed=seed)
    traced = trace_concepts(clf, photo, painting.image, target, layer=layer, channels=channels)
    return replace(painting, concepts=traced, settings=painting.settings | {"layer": layer})


def near_miss(encoding: Tensor, source: int, encodings: Tensor, predictions: Tensor) -> int:
    """Section 3.1, Eq. 1: the prediction for the nearest reference that is predicted otherwise."""
    if (predictions == source).all():
        raise CfxError("A near miss needs reference photos that are predicted as another class.")
    distances = (encodings - encoding).norm(dim=1).masked_fill(predictions == source, torch.inf)
    return int(predictions[distances.argmin()])


def select_concepts(gradient: Tensor, k: int) -> list[int]:
    """Section 3.2: the channels whose gradient (C, h, w) has the largest absolute sum."""
    return gradient.sum((1, 2)).abs().topk(min(k, len(gradient))).indices.tolist()


def conditioned(score: Tensor, output: Tensor, mask: Tensor) -> Tensor:
    """Section 3.3, Eq. 3: a number whose gradient is the part of `score`'s that passes `mask`."""
    at_layer = masked(torch.autograd.grad(score, output)[0], mask)
    return (at_layer * output).sum()  # from this tensor alone, so no skip connection can leak


def concept_mask(gradient: Tensor, channels: list[int], spatial: float) -> Tensor:
    """Section 3.4: (C, h, w), true for the `channels` wherever their gradient is strong."""
    if not all(0 <= channel < len(gradient) for channel in channels):
        raise CfxError(f"This layer's concepts run from 0 to {len(gradient) - 1}, not {channels}.")
    is_chosen = torch.tensor([n in channels for n in range(len(gradient))], device=gradient.device)
    is_strong = gradient.abs() >= spatial * gradient.abs().amax((1, 2), keepdim=True)
    return is_chosen[:, None, None] & is_strong
