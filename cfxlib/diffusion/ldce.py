"""LDCE (Farid et al., 2023): the classifier pushes wherever the denoiser agrees with it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, Unpack

import torch
from pydantic import Field
from torch import Tensor

from cfxlib.diffusion.model import DiffusionModel
from cfxlib.diffusion.sampler import FAST, Painting, Sampling, Step, guide
from cfxlib.method import Weight
from cfxlib.models.classifier import Classifier

Sampler = Literal["fast", "paper"]
Targets = Literal["given", "wordnet", "activation", "attribution"]


class Guidance(Sampling, total=False):
    scale: Weight  # s, the strength of all guidance
    class_weight: Weight  # λ_c, of the push towards the target
    distance_weight: Weight  # λ_d, of the pull back to the photo
    angle: Annotated[float, Field(gt=0, le=180)]  # γ, of the consensus filter, in degrees


PAPER: dict[str, Any] = {"steps": 191, "signal": 0.26, "start": "noise", "through_denoiser": True}
PAPER |= {"half_precision": False, "small_decoder": False, "keep_detail": False}
PAPER |= {"scale": 3.0, "class_weight": 2.3, "distance_weight": 0.3}
PAPER_TEXT = {"signal": 0.45, "class_weight": 3.95, "distance_weight": 1.2, "angle": 50.0}
SHORTCUTS = FAST | {"steps": 20, "class_weight": 7.0}  # few steps must each push harder


def ldce(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    diffusion: DiffusionModel,
    seed: int = 0,
    sampler: Sampler = "fast",  # "fast" takes shortcuts that save time, and "paper" takes none
    targets: Targets = "given",  # how a target is chosen when none is asked for
    layer: str = "",  # where a near miss is looked for; empty suits the network
    **changes: Unpack[Guidance],
) -> Painting:
    """Denoise the photo while the classifier's gradient pushes it towards the target."""
    settings: dict[str, Any] = defaults(diffusion, sampler) | {**changes}

    def agreed(step: Step) -> Tensor:
        towards = step.gradient(step.log_odds(step.guess))
        return consensus(-towards, step.delta, settings["angle"])

    return steer(clf, photo, target, agreed, settings, diffusion=diffusion, seed=seed)


def consensus(push: Tensor, delta: Tensor, angle: float) -> Tensor:
    """Zero `push` at each position where its angle to `delta`, across channels, is too wide.

    `delta` is the denoiser's own, implicit classifier (Eq. 2 of CoLa-DCE).
    """
    # Gradients can be too small for `cosine_similarity`'s epsilon.
    cosines = torch.cosine_similarity(unit(push), unit(delta), dim=1)
    return push if angle >= 180 else push * (cosines >= math.cos(math.radians(angle)))[:, None]


def steer(
    clf: Classifier,
    photo: Tensor,
    target: int,
    agreed: Callable[[Step], Tensor],
    settings: dict[str, Any],
    **options: Any,
) -> Painting:
    """Step with ε_u + s ‖Δ‖ (λ_c u / ‖u‖ + λ_d g_d / ‖g_d‖), where u is what was `agreed`."""

    def rule(step: Step) -> Tensor:
        push = settings["class_weight"] * unit(agreed(step))
        if settings["distance_weight"]:
            away = step.gradient((step.guess - step.photo).abs().sum())
            push += settings["distance_weight"] * unit(away)
        return settings["scale"] * step.delta.norm() * push

    sampling = {name: settings[name] for name in settings.keys() & Sampling.__annotations__}
    painting = guide(clf, photo, target, rule, **options, **sampling)
    return replace(painting, settings=painting.settings | settings)


def defaults(diffusion: DiffusionModel, sampler: Sampler) -> dict[str, Any]:
    """The paper's settings for this kind of model, with the shortcuts of the fast sampler."""
    angle = {"angle": suited_angle(diffusion.denoiser.config.in_channels)}
    paper = PAPER | (PAPER_TEXT if diffusion.text else angle)
    return paper if sampler == "paper" else paper | SHORTCUTS


def suited_angle(channels: int) -> float:
    """The angle that lets as many random directions pass as the paper's 45° does in 3 channels."""
    degrees = torch.arange(0.05, 180, 0.1)
    within = (degrees.deg2rad().sin() ** (channels - 2)).cumsum(0)  # a sphere's area up to each
    return round(float(degrees[within / within[-1] >= (1 - 0.5**0.5) / 2][0]), 0)


def unit(vector: Tensor) -> Tensor:
    return vector / vector.norm().clamp(min=1e-30)
