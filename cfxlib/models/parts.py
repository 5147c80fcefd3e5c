"""Self-supervised patch features: which patches show the same part, and which show the object."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cfxlib.cache import cached_images
from cfxlib.data.geometry import resized
from cfxlib.device import linear
from cfxlib.models.classifier import IMAGENET_MEAN, IMAGENET_STD
from cfxlib.models.hub import from_transformers

DINO = "facebook/dinov2-small"
PATCH = 14  # pixels along a patch
SIDE, FINE_SIDE = 14, 21  # patches along an image: 2 and 3 to each of 7 cells


def patch_features(
    images: Iterable[Tensor], device: torch.device, side: int = SIDE
) -> tuple[Tensor, Tensor]:
    """DINOv2's patches (N, D, side, side), and the class token's attention to each."""

    def compute(batch: Tensor) -> Tensor:
        output = _dino(device)(_inputs(batch, side).to(device), output_attentions=True)
        attention = output.attentions[-1][:, :, 0, 1:].mean(1)
        patches = torch.cat([output.last_hidden_state[:, 1:], attention[..., None]], 2)
        return patches.mT.unflatten(2, (side, side))

    # One image's attention maps fit in a CPU's cache, and a batch's do not.
    batch_size = 1 if device.type == "cpu" else 8
    rows = cached_images("patches", f"{DINO} {side}", images, compute, batch_size)
    return rows[:, :-1].to(device), rows[:, -1].to(device)


def photo_features(images: Iterable[Tensor], device: torch.device) -> Tensor:
    """DINOv2's class token (N, D) for each whole image, of unit length and on the CPU."""

    def compute(batch: Tensor) -> Tensor:
        return normalize(_dino(device)(_inputs(batch, SIDE).to(device)).pooler_output, dim=1)

    return cached_images("tokens", DINO, images, compute)


def _inputs(images: Tensor, side: int) -> Tensor:
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    return (resized(images, side * PATCH) - mean) / std


@cache
def _dino(device: torch.device) -> Any:
    model = from_transformers("Dinov2Model", DINO, attn_implementation="eager").to(device).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]
    return model


def objectness(patches: Tensor, attention: Tensor) -> Tensor:
    """How likely each patch is to show the object, (N, side, side), with no prompt and no fitting.

    Two clusters in each photo: one starts from the patches that the class token attends to,
    the other from the rest of the border.
    """
    side, unit = patches.shape[-1], normalize(patches.flatten(2), dim=1)  # (N, D, patches)
    # A few patches draw far more attention than their content earns; ranks are blind to that.
    rank = attention.flatten(1).argsort(1).argsort(1) / side**2
    border = torch.nn.functional.pad(rank.new_zeros(side - 2, side - 2), (1, 1, 1, 1), value=1)
    inside, outside = (rank > 0.85).float(), border.flatten() * (rank < 0.6)
    for _ in range(3):
        centres = normalize(unit @ torch.stack([inside, outside], 2), dim=1)  # (N, D, 2)
        inside, outside = (unit.mT @ centres / 0.05).softmax(2).unbind(2)
    return inside.unflatten(1, (side, side))


def shared_object(patches: Tensor, attention: Tensor, alone: Tensor) -> Tensor:
    """A direction (D + 1,) that scores the kind of thing which all the photos show.

    A photo's `objectness` `alone` cannot tell its bee from its flower. The bee is what finds a
    match in most of the others and in the first one, which is of another class.
    """
    unit = normalize(patches.flatten(2), dim=1).mT  # (N, patches, D)
    rows = torch.nn.functional.pad(unit.flatten(0, 1), (0, 1), value=1)
    ridge = linear(rows.T.contiguous(), rows.T.contiguous()) + len(unit) * torch.eye(rows.shape[1])
    lean = 0.7 + 0.3 * alone.flatten(1)
    score, direction = attention.flatten(1), torch.zeros(rows.shape[1])
    for _ in range(2):  # more rounds would narrow it to one part
        seeds = unit.take_along_dim(score.topk(20).indices[..., None], 1).flatten(0, 1)
        cosines = (linear(some, seeds) for some in unit.split(32))  # an audit has many photos
        matches = torch.cat([c.unflatten(2, (len(unit), -1)).amax(3) for c in cosines])  # (N, P, N)
        usual = matches.quantile(0.3, dim=2)
        common = (usual + usual.minimum(matches[..., 0])) * lean
        labels = common > common.quantile(0.8, dim=1, keepdim=True)
        direction += torch.linalg.solve(ridge, rows.T @ labels.flatten().float())
        score, lean = (rows @ direction).view_as(score), lean.sqrt()
    return direction


def shared_objectness(patches: Tensor, direction: Tensor) -> Tensor:
    """How likely each of a photo's patches (D, side, side) is to show that kind of thing."""
    unit = normalize(patches, dim=0)
    score = torch.einsum("d,dhw->hw", direction[:-1], unit) + direction[-1]
    level = score / score.flatten().topk(4).values[-1].clamp(min=1e-6)
    return grown_from(unit, level > 0.65, level <= level.quantile(0.1).clamp(min=0.2))


def grown_from(unit: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """How likely each unit patch (D, h, w) is to go with the seeds `inside` and not `outside`."""
    return nearer_first(unit, centres_of(unit, inside, outside))


def centres_of(unit: Tensor, *groups: Tensor) -> Tensor:
    """The mean direction (groups, D) of the unit patches (D, h, w) under each map (h, w)."""
    return normalize(torch.einsum("khw,dhw->kd", torch.stack(groups).float(), unit), dim=1)


def nearer_first(unit: Tensor, centres: Tensor) -> Tensor:
    """How likely each unit patch (D, h, w) is to go with the first of some centres."""
    return (torch.einsum("kd,dhw->khw", centres, unit) / 0.05).softmax(0)[0]
