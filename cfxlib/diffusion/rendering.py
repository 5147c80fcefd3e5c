"""From latents to the picture that the classifier sees."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample, max_pool2d

from cfxlib.data.photos import resized
from cfxlib.diffusion.model import DiffusionModel
from cfxlib.diffusion.settings import DiffusionSettings
from cfxlib.models.parts import objectness, patch_features


def renderer(
    model: DiffusionModel,
    images: Tensor,
    original: Tensor,
    region: Tensor | int,
    settings: DiffusionSettings,
) -> Callable[[Tensor], Tensor]:
    """A differentiable decoder for changed versions of `original`, the latents of `images`."""

    def decode(latents: Tensor) -> Tensor:
        return resized(model.decode(latents, settings.small_decoder), images.shape[-1])

    unchanged = decode(original) if settings.keep_detail else images

    def render(latents: Tensor) -> Tensor:
        change = (decode(latents) - unchanged) * region
        if settings.confine:
            level = resized(change.detach().abs().mean(1, keepdim=True), 28)
            level = resized(level, change.shape[-1])  # how much changed around each pixel
            level /= level.amax((2, 3), keepdim=True).clamp(min=1e-30)
            kept = (2 * level / settings.confine - 1).clamp(0, 1)
            # The gradient ignores the cut, so that the push can still reach new places.
            change = change - (change * (1 - kept)).detach()
        return (images + change).clamp(0, 1)

    return render


def jittered(images: Tensor, moves: Tensor) -> Tensor:
    """Each image zoomed, turned and shifted by its row of `moves` (N, 4), which are near 0."""
    zoom, turn, x, y = moves.unbind(1)
    cos, sin = (1 + zoom) * turn.cos(), (1 + zoom) * turn.sin()
    matrices = torch.stack([cos, -sin, x, sin, cos, y], 1).view(-1, 2, 3)
    grid = affine_grid(matrices, list(images.shape), align_corners=False)
    # On the CPU, where this gradient exists and is the same every time.
    return grid_sample(images.cpu(), grid, "bilinear", "reflection", False).to(images.device)


def object_region(images: Tensor) -> Tensor:
    """(N, 1, S, S) in [0, 1]: the object and a soft margin, into which a part may grow."""
    inside = objectness(*patch_features(images.cpu(), images.device))[:, None]
    grown = max_pool2d(resized(inside, 2 * inside.shape[-1]), 3, 1, 1)
    return resized(avg_pool2d(grown, 3, 1, 1, count_include_pad=False), images.shape[-1])
