"""The one guided sampler. CoLa-DCE is LDCE with a mask on the classifier's gradient."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from cfxlib.cache import progress
from cfxlib.data.photos import check_images
from cfxlib.device import half_precision
from cfxlib.diffusion.concepts import Concepts, class_gradient, select_concepts
from cfxlib.diffusion.model import DiffusionModel
from cfxlib.diffusion.rendering import jittered, object_region, renderer
from cfxlib.diffusion.settings import DiffusionSettings
from cfxlib.models.classifier import Classifier

Predictor = Callable[[Tensor, int], Tensor]  # the noise in these latents at this time

NOT_FLIPPED = "the class did not change to the target"


@dataclass(frozen=True, eq=False)
class Painted:
    """A batch of counterfactuals, on the CPU."""

    originals: Tensor  # (N, 3, S, S)
    images: Tensor  # (N, 3, S, S), in the 256 levels that a PNG holds
    targets: Tensor  # (N,)
    before: Tensor  # (N, classes) probabilities
    after: Tensor
    concepts: Concepts | None
    frames: list[tuple[Tensor, Tensor]]  # each step's guess, and the target's probability
    seconds: float

    @property
    def flipped(self) -> Tensor:
        return self.after.argmax(1) == self.targets


def timesteps(model: DiffusionModel, signal: float, steps: int) -> list[int]:
    """Evenly spaced times, from where `signal` is left down to -1, the clean image."""
    span = max(1, int((model.scheduler.alphas_cumprod >= signal).sum()))
    offset, last = model.scheduler.config.steps_offset, len(model.scheduler.alphas_cumprod) - 1
    times = {min(step * span // steps + offset, last) for step in range(steps)}
    return [*sorted(times, reverse=True), -1]


def clean_estimate(model: DiffusionModel, latents: Tensor, noise: Tensor, time: int) -> Tensor:
    signal, config = model.signal(time), model.scheduler.config
    clean = (latents - (1 - signal) ** 0.5 * noise) / signal**0.5
    return (
        clean.clamp(-config.clip_sample_range, config.clip_sample_range)
        if config.clip_sample
        else clean
    )


def with_noise(model: DiffusionModel, clean: Tensor, noise: Tensor, time: int) -> Tensor:
    return model.signal(time) ** 0.5 * clean + (1 - model.signal(time)) ** 0.5 * noise


@torch.no_grad()
def ddim(
    model: DiffusionModel, latents: Tensor, times: Sequence[int], predict: Predictor
) -> Tensor:
    """Deterministic DDIM along `times`: falling times denoise, rising ones invert."""
    for now, then in progress(list(pairwise(times)), "denoising"):
        noise = predict(latents, max(now, 0))
        latents = with_noise(model, clean_estimate(model, latents, noise, now), noise, then)
    return latents


def consensus(push: Tensor, delta: Tensor, angle: float) -> Tensor:
    """Zero `push` at each position where its angle to `delta`, across channels, is too wide."""
    # Gradients can be too small for `cosine_similarity`'s epsilon.
    agrees = cosine_similarity(unit(push), unit(delta), dim=1) >= math.cos(math.radians(angle))
    return push if angle >= 180 else push * agrees[:, None]


def focused(push: Tensor, delta: Tensor, focus: float, lean: float) -> Tensor:
    """`push`, stronger where `delta` is, and closer to its projection on `delta` by `lean`."""
    delta = unit(delta)
    strength = delta.norm(dim=1, keepdim=True)
    direction = delta / strength.clamp(min=1e-30)
    along = (push * direction).sum(1, keepdim=True) * direction
    return push.lerp(along, lean) * strength**focus


def norm(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch, dim=(1, 2, 3), keepdim=True)


def unit(batch: Tensor) -> Tensor:
    return batch / norm(batch).clamp(min=1e-30)


def seeded_noise(shape: Sequence[int], seeds: Sequence[int]) -> Tensor:
    """One draw for each seed, so that an image's result does not depend on its batch."""
    return torch.stack(
        [torch.randn(*shape, generator=torch.Generator().manual_seed(s)) for s in seeds]
    )


@torch.no_grad()
def paint(
    model: DiffusionModel,
    clf: Classifier,
    images: Tensor,
    targets: Sequence[int],
    settings: DiffusionSettings,
    seeds: Sequence[int] | None = None,
    keep_frames: bool = False,
) -> Painted:
    """Change `images` (N, 3, S, S) in [0, 1] until the classifier sees the `targets`."""
    check_images(images)
    no_class = model.conditions(clf.classes, [None] * len(images))
    wanted = model.conditions(clf.classes, list(targets)) if settings.scale else no_class
    images, labels = images.to(model.device), torch.tensor(targets, device=clf.device)
    region = object_region(images) if settings.keep_background else 1
    seeds = seeds or range(len(images))

    started = time.perf_counter()
    concepts = None
    frames: list[tuple[Tensor, Tensor]] = []
    if settings.k or settings.concepts:
        choice = (settings.k, settings.spatial, settings.layer, settings.concepts)
        concepts = select_concepts(clf, images, labels, *choice)
    original = model.encode(images)
    render = renderer(model, images, original, region, settings)
    times = timesteps(model, settings.signal, settings.steps)
    moves = settings.jitter * (seeded_noise((len(times), 4), seeds) / 2**0.5).erf()  # uniform

    def guided(latents: Tensor, now: int) -> Tensor:
        if not settings.scale:
            return model.noise(latents, now, no_class)
        left = now / max(1, times[0])  # the share of the steps that is still to come
        latents = latents.detach().requires_grad_()
        with torch.set_grad_enabled(settings.through_denoiser):
            free = model.noise(latents, now, no_class)
        with torch.enable_grad():
            seen = guess = render(clean_estimate(model, latents, free, now))
            if settings.jitter:  # it dies down, so that the picture itself flips in the end
                seen = jittered(guess, moves[:, times.index(now)] * min(1, 8 * left))
        with half_precision(clf.device) if settings.half_precision else nullcontext():
            limits = concepts if now >= settings.lift_below else None
            in_pixels, probability = class_gradient(clf, seen, labels, limits)
        towards = torch.autograd.grad(seen, latents, in_pixels, retain_graph=True)[0]
        delta = model.noise(latents, now, wanted) - free
        # The denoiser's say fades, so that the last steps are the classifier's alone.
        say = min(1.0, left / settings.fade)
        agreed = consensus(-towards, delta, settings.angle + (1 - say) * settings.widen)
        agreed = focused(agreed, delta, say * settings.focus, say * settings.lean)
        push = settings.class_weight * unit(agreed)
        if settings.distance_weight:
            away = torch.autograd.grad(guess, latents, (guess - images).sign())[0]
            push += settings.distance_weight * unit(away)
        if keep_frames:
            frames.append((guess.detach().cpu(), probability.cpu()))
        return free + settings.scale * norm(delta) * push

    if settings.start == "inversion":
        noisy = ddim(model, original, times[::-1], lambda z, now: model.noise(z, now, no_class))
    else:
        noise = seeded_noise(original.shape[1:], seeds)
        noisy = with_noise(model, original, noise.to(original), times[0])
    result = render(ddim(model, noisy, times, guided)).mul(255).round() / 255
    before, after = (clf(batch).softmax(1).cpu() for batch in (images, result))
    seconds = time.perf_counter() - started
    return Painted(
        images.cpu(), result.cpu(), labels.cpu(), before, after, concepts, frames, seconds
    )


@torch.no_grad()
def generate(
    model: DiffusionModel,
    labels: Sequence[int],
    steps: int = 30,
    guidance: float = 3.0,
    seed: int = 0,
) -> Tensor:
    """New images of a trained model's own classes, by classifier-free guidance from pure noise."""
    wanted, no_class = (model.conditions(model.classes, c) for c in (labels, [None] * len(labels)))

    def predict(latents: Tensor, now: int) -> Tensor:
        return model.noise(latents, now, no_class).lerp(model.noise(latents, now, wanted), guidance)

    config = model.denoiser.config
    shape = (config.in_channels, config.sample_size, config.sample_size)
    noise = seeded_noise(shape, range(seed, seed + len(labels))).to(model.device)
    return (
        model.decode(ddim(model, noise, timesteps(model, 0.004, steps), predict)).clamp(0, 1).cpu()
    )
