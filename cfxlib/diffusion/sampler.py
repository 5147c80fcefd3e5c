"""The one sampler: noise a photo, then denoise it while a guidance rule pushes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from types import SimpleNamespace
from typing import Any, Literal, TypedDict, Unpack

import torch
from pydantic import PositiveInt
from torch import Tensor

from cfxlib.cache import progress
from cfxlib.concepts.channels import log_odds
from cfxlib.concepts.tracing import Concepts
from cfxlib.data.geometry import resized
from cfxlib.data.photos import check_images
from cfxlib.device import repeatable
from cfxlib.diffusion.model import DiffusionModel
from cfxlib.errors import unknown
from cfxlib.method import Change, Share
from cfxlib.models.classifier import Classifier

FRAMES = 16  # guesses that are kept of a long run


class Sampling(TypedDict, total=False):
    size: PositiveInt  # the side at which the model paints, in pixels; by default its own
    steps: PositiveInt  # the number of DDIM steps
    signal: Share  # the cumulative alpha to start from: lower forgets more of the photo
    start: Literal["noise", "inversion"]  # add random noise, or run DDIM backwards
    through_denoiser: bool  # false takes its prediction for a constant in the gradient
    half_precision: bool  # for the classifier's gradient, where the hardware has bfloat16
    small_decoder: bool  # the distilled one, if the model has one
    keep_detail: bool  # add the change to the photo, so the autoencoder blurs nothing


FAST: dict[str, Any] = {"steps": 16, "signal": 0.4, "start": "inversion", "through_denoiser": False}
FAST |= {"half_precision": True, "small_decoder": True, "keep_detail": True}


@dataclass(frozen=True, eq=False)
class Step:
    """What a guidance rule is told. It returns what to add to the denoiser's guess of the noise."""

    number: int  #: From 0.
    time: int  #: It falls to 0.
    left: float  #: The share of the steps that is still to come.
    latents: Tensor  #: (1, C, h, w), noisy.
    delta: Tensor  #: The noise that the denoiser sees with the target, minus that with no class.
    photo: Tensor  #: (1, 3, H, W), unchanged.
    guess: Tensor  #: (1, 3, H, W): the finished picture, as this step foresees it.
    log_odds: Callable[[Tensor], Tensor]  #: The classifier's, for the target in such a picture.

    def gradient(self, score: Tensor) -> Tensor:
        """The gradient in the latents of a number that was computed from `guess`."""
        return torch.autograd.grad(score, self.latents, retain_graph=True)[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Painting(Change):
    """A painted picture."""

    frames: Tensor  #: (T, 3, H, W): guesses on the way.
    concepts: Concepts | None = None  #: Those that the push passed through.

    def record(self) -> dict[str, Any]:
        return self.concepts.record() if self.concepts else {}


@torch.no_grad()
@repeatable()
def guide(
    clf: Classifier,
    photo: Tensor,
    target: int,
    rule: Callable[[Step], Tensor],
    *,
    diffusion: DiffusionModel,
    seed: int = 0,
    limit: Callable[[Tensor], Tensor] = lambda change: change,
    **sampling: Unpack[Sampling],
) -> Painting:
    """Paint a photo anew with the one sampler, while a guidance rule pushes.

    :param clf: The classifier, whose log odds the rule may ask for.
    :param photo: (3, H, W), as the model sees it.
    :param target: The number of the class to reach.
    :param rule: From a `Step` to what is added to the noise that this step removes.
    :param diffusion: A model from `load_diffusion`.
    :param seed: For the noise, if the sampler starts from noise.
    :param limit: It may cut down the change (1, 3, H, W) before the classifier sees it.
    :param sampling: The settings of `ldce` from `size` to `keep_detail`.
    """
    for name in sampling.keys() - Sampling.__annotations__:
        raise unknown("setting", name, Sampling.__annotations__)
    how = SimpleNamespace(**{"size": diffusion.size} | FAST | sampling)
    check_images(image := photo[None].to(diffusion.device))
    no_class, wanted = (diffusion.conditions(clf.classes, [label]) for label in (None, target))
    original, times = diffusion.encode(image, how.size), timesteps(diffusion, how.signal, how.steps)
    frames, logits = [], clf.rounded() if how.half_precision else clf

    def decode(latents: Tensor) -> Tensor:
        return resized(diffusion.decode(latents, how.small_decoder), image.shape[2:])

    unchanged = decode(original) if how.keep_detail else image

    def render(latents: Tensor) -> Tensor:
        return (image + limit(decode(latents) - unchanged)).clamp(0, 1)

    def odds(picture: Tensor) -> Tensor:
        return log_odds(logits(picture), target)[0]

    def guided_noise(latents: Tensor, now: int) -> Tensor:
        latents, number = latents.detach().requires_grad_(), times.index(now)
        with torch.set_grad_enabled(how.through_denoiser):
            free = diffusion.noise(latents, now, no_class)
        delta, left = diffusion.noise(latents, now, wanted) - free, now / max(1, times[0])
        with torch.enable_grad():
            guess = render(clean_estimate(diffusion, latents, free, now))
            push = rule(Step(number, now, left, latents, delta, image, guess, odds))
        if number % max(1, how.steps // FRAMES) == 0:
            frames.append(guess[0].detach().cpu())
        return free + push

    if how.start == "inversion":
        noisy = ddim(diffusion, original, times[::-1], lambda z, t: diffusion.noise(z, t, no_class))
    else:
        noise = seeded_noise(original.shape, seed).to(original)
        noisy = with_noise(diffusion, original, noise, times[0])
    result = render(ddim(diffusion, noisy, times, guided_noise))[0].mul(255).round() / 255
    return Painting(image=result.cpu(), settings=vars(how), frames=torch.stack(frames))


def timesteps(model: DiffusionModel, signal: float, steps: int) -> list[int]:
    """Evenly spaced times, from where `signal` is left down to -1, the clean image."""
    span = max(1, int((model.scheduler.alphas_cumprod >= signal).sum()))
    offset, last = model.scheduler.config.steps_offset, len(model.scheduler.alphas_cumprod) - 1
    times = {min(step * span // steps + offset, last) for step in range(steps)}
    return [*sorted(times, reverse=True), -1]


@torch.no_grad()
def ddim(
    model: DiffusionModel, latents: Tensor, times: list[int], noise: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Deterministic DDIM along `times`: falling times denoise, rising ones invert."""
    for now, then in progress(list(pairwise(times)), "denoising"):
        seen = noise(latents, max(now, 0))
        latents = with_noise(model, clean_estimate(model, latents, seen, now), seen, then)
    return latents


def clean_estimate(model: DiffusionModel, latents: Tensor, noise: Tensor, time: int) -> Tensor:
    signal, bound = model.signal(time), model.scheduler.config.clip_sample_range
    clean = (latents - (1 - signal) ** 0.5 * noise) / signal**0.5
    return clean.clamp(-bound, bound) if model.scheduler.config.clip_sample else clean


def with_noise(model: DiffusionModel, clean: Tensor, noise: Tensor, time: int) -> Tensor:
    return model.signal(time) ** 0.5 * clean + (1 - model.signal(time)) ** 0.5 * noise


def seeded_noise(shape: Sequence[int], seed: int) -> Tensor:
    """Drawn on the CPU, so that every device gets the same."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True, eq=False)
class Painted:
    """A batch of paintings, on the CPU."""

    originals: Tensor  #: (N, 3, H, W)
    images: Tensor  #: (N, 3, H, W), in the 256 levels that a PNG holds.
    targets: Tensor  #: (N,)
    before: Tensor  #: (N, classes) probabilities.
    after: Tensor  #: The same for `images`.
    concepts: list[Concepts]  #: Each image's, if the method names any.
    frames: list[tuple[Tensor, Tensor]]  #: Guesses (N, 3, H, W), and the targets' probabilities.
    seconds: float  #: For the whole batch.

    @property
    def flipped(self) -> Tensor:
        return self.after.argmax(1) == self.targets


@torch.no_grad()
@repeatable()
def paint(
    model: DiffusionModel,
    clf: Classifier,
    images: Tensor,
    targets: Sequence[int],
    settings: SimpleNamespace,
    seeds: Sequence[int] | None = None,
    keep_frames: bool = False,
) -> Painted:
    """Change a batch of images, each towards its target.

    :param model: A model from `load_diffusion`.
    :param clf: The classifier that guides.
    :param images: (N, 3, H, W), as the classifier sees them.
    :param targets: Each image's class to reach, by its number.
    :param settings: What `model.settings` gives.
    :param seeds: Each image's seed. By default they count from 0.
    :param keep_frames: Whether the guesses on the way are kept.
    """
    check_images(images := images.cpu())
    changes, started, labels = vars(settings).copy(), perf_counter(), torch.as_tensor(targets)
    method = changes.pop("method")
    made = [
        method(clf, image, images[:0], int(target), diffusion=model, seed=seed, **changes)
        for image, target, seed in zip(images, labels, seeds or range(len(images)), strict=True)
    ]
    seconds, results = perf_counter() - started, torch.stack([one.image for one in made])
    guesses = torch.stack([one.frames for one in made], 1) if keep_frames else ()
    before, after, *rest = (clf(batch).softmax(1).cpu() for batch in (images, results, *guesses))
    frames = [(g, p[range(len(p)), labels]) for g, p in zip(guesses, rest, strict=True)]
    concepts = [one.concepts for one in made if one.concepts]
    return Painted(images, results, labels, before, after, concepts, frames, seconds)
