"""quickpaint, ours: LDCE in which the denoiser shapes the push, for pictures that convince.

The change is no longer the classifier's alone, so it names no concepts as its cause.
"""

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample, max_pool2d

from cfxlib.data.geometry import resized
from cfxlib.diffusion.ldce import Guidance, Targets, consensus, steer, unit
from cfxlib.diffusion.model import DiffusionModel
from cfxlib.diffusion.sampler import Painting, Step, seeded_noise
from cfxlib.method import PositiveShare, Share, Weight
from cfxlib.models.classifier import Classifier
from cfxlib.models.parts import objectness, patch_features


class Shaping(Guidance, total=False):
    lean: Share  # the share of the push's part across the denoiser's class signal that is dropped
    fade: PositiveShare  # the last share of the steps, over which focus and lean fall to 0
    jitter: Share  # the classifier sees each guess moved, turned and zoomed by up to this


TUNED: dict[str, Any] = {"steps": 16, "scale": 3.0, "class_weight": 7.0, "distance_weight": 0.0}
TUNED |= {"angle": 90.0, "lean": 0.95, "fade": 0.5, "jitter": 0.1}
# A model that `train_diffusion` made of photos: its steps are cheap and its denoiser is unsure.
PHOTOS = {"steps": 64, "signal": 0.5, "class_weight": 11, "lean": 0.3, "fade": 1, "jitter": 0.15}


def quickpaint(
    clf: Classifier,
    photo: Tensor,
    distractors: Tensor,
    target: int,
    *,
    diffusion: DiffusionModel,
    seed: int = 0,
    targets: Targets = "given",  # how a target is chosen when none is asked for
    layer: str = "",  # where a near miss is looked for; empty suits the network
    focus: Weight = 1.0,  # weights each position by this power of the denoiser's class signal
    widen: Weight = 90.0,  # degrees that the angle grows by while focus and lean fade
    confine: Share = 0.0,  # changes under this share of the strongest are undone
    keep_background: bool = True,  # change only what DINOv2 takes for the object
    **changes: Unpack[Shaping],
) -> Painting:
    """Paint the target onto the object, in a few steps."""
    settings: dict[str, Any] = (
        TUNED | (PHOTOS if diffusion.vae and diffusion.small else {}) | {**changes}
    )
    region = object_region(photo, diffusion.device) if keep_background else 1
    uniform = (seeded_noise((settings["steps"] + 1, 4), seed) / 2**0.5).erf()

    def agreed(step: Step) -> Tensor:
        # Jitter and the denoiser's say die down, so that the picture itself flips in the end.
        move = settings["jitter"] * uniform[step.number] * min(1, 8 * step.left)
        seen = jittered(step.guess, move) if settings["jitter"] else step.guess
        towards, say = step.gradient(step.log_odds(seen)), min(1.0, step.left / settings["fade"])
        push = consensus(-towards, step.delta, settings["angle"] + (1 - say) * widen)
        return focused(push, step.delta, say * focus, say * settings["lean"])

    def limit(change: Tensor) -> Tensor:
        return confined(change * region, confine) if confine else change * region

    return steer(clf, photo, target, agreed, settings, diffusion=diffusion, seed=seed, limit=limit)


def jittered(image: Tensor, move: Tensor) -> Tensor:
    """`image` (1, 3, H, W) zoomed, turned and shifted by the four numbers of `move`, near 0."""
    zoom, turn, x, y = move
    cos, sin = (1 + zoom) * turn.cos(), (1 + zoom) * turn.sin()
    matrix = torch.stack([cos, -sin, x, sin, cos, y]).view(1, 2, 3)
    grid = affine_grid(matrix, list(image.shape), align_corners=False)
    # On the CPU, where this gradient exists and is the same every time.
    return grid_sample(image.cpu(), grid, "bilinear", "reflection", False).to(image.device)


def focused(push: Tensor, delta: Tensor, focus: float, lean: float) -> Tensor:
    """`push`, stronger where `delta` is, and closer to its projection on `delta` by `lean`."""
    strength = unit(delta).norm(dim=1, keepdim=True)
    direction = unit(delta) / strength.clamp(min=1e-30)
    along = (push * direction).sum(1, keepdim=True) * direction
    return push.lerp(along, lean) * strength**focus


def object_region(photo: Tensor, device: torch.device) -> Tensor:
    """(1, 1, H, W) in [0, 1]: the object and a soft margin, into which a part may grow."""
    inside = objectness(*patch_features(photo[None], device))[:, None]
    grown = max_pool2d(resized(inside, 2 * inside.shape[-1]), 3, 1, 1)
    return resized(avg_pool2d(grown, 3, 1, 1, count_include_pad=False), photo.shape[1:])


def confined(change: Tensor, share: float) -> Tensor:
    """`change`, undone wherever it is weaker than `share` of its strongest."""
    level = resized(resized(change.detach().abs().mean(1, keepdim=True), 28), change.shape[2:])
    kept = (2 * level / level.max().clamp(min=1e-30) / share - 1).clamp(0, 1)
    # The gradient ignores the cut, so that the push can still reach new places.
    return change - (change * (1 - kept)).detach()
