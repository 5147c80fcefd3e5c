"""Object masks from Segment Anything."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, max_pool2d

from cfxlib.cache import cached_images, cached_rows
from cfxlib.data.dataset import View
from cfxlib.data.geometry import resized
from cfxlib.device import half_precision
from cfxlib.errors import CfxError
from cfxlib.models.checkpoints import read_checkpoint
from cfxlib.models.hub import hub_weights
from cfxlib.models.parts import SIDE, objectness, patch_features

SIZES = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}  # by the encoder's width
HUB_TO_OFFICIAL = [
    (r"^vision_encoder\.layers", "image_encoder.blocks"),
    (r"^vision_encoder", "image_encoder"),
    (r"patch_embed\.projection", "patch_embed.proj"),
    (r"(neck|mask_embed)\.conv1", r"\1.0"),
    (r"(neck|mask_embed)\.layer_norm1", r"\1.1"),
    (r"neck\.conv2", "neck.2"),
    (r"neck\.layer_norm2", "neck.3"),
    (r"mask_embed\.conv2", "mask_embed.3"),
    (r"mask_embed\.layer_norm2", "mask_embed.4"),
    (r"mask_embed\.conv3", "mask_embed.6"),
    (r"\.mask_embed\.", ".mask_downscaling."),
    (r"\.point_embed\.", ".point_embeddings."),
    (r"(head|mlps\.\d)\.layers\.0", r"\1.layers.1"),
    (r"(head|mlps\.\d)\.proj_in", r"\1.layers.0"),
    (r"(head|mlps\.\d)\.proj_out", r"\1.layers.2"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"layer_norm", "norm"),
    (r".*positional_embedding", "prompt_encoder.pe_layer.positional_encoding_gaussian_matrix"),
]


@dataclass(frozen=True)
class Segmenter:
    """SAM from a hub name or an official checkpoint, run at `size` pixels (it knows 1024)."""

    weights: str = "facebook/sam-vit-base"
    size: int = 224  # one attention window of 14 x 14 patches, so nothing is padded

    def __post_init__(self) -> None:
        if self.size % 16 or not 128 <= self.size <= 1024:
            raise CfxError(f"SAM's size is a multiple of 16 from 128 to 1024, not {self.size}.")

    def masks(self, views: Iterable[View], device: torch.device, keypoints: bool = True) -> Tensor:
        """Cached masks (N, S, S), prompted by keypoints or else by points found in the image."""
        version = self._version()

        def prompted(view: View) -> tuple[Tensor, Tensor]:
            if keypoints and view.keypoints is not None and len(view.keypoints):
                return view.image, view.keypoints[:, :2]
            return view.image, points_on_object(view.image, device)

        def compute(batch: list[tuple[Tensor, Tensor]]) -> Tensor:
            sam = _load_sam(self, version, device)
            return torch.stack([_segment(sam, image, points) for image, points in batch])

        items = map(prompted, views)
        rows = cached_rows("masks", f"{version} {self.size}", items, list, compute, batch_size=1)
        return torch.stack(list(rows))

    @torch.no_grad()
    def outline(self, image: Tensor, rough: Tensor, device: torch.device) -> Tensor:
        """Logits (size / 4, size / 4) of the mask that is most like a `rough` map of the object."""
        sam = _load_sam(self, self._version(), device).model

        def embed(images: Tensor) -> Tensor:
            with half_precision(device):
                pixels = sam.preprocess(255 * resized(images, self.size).to(device))
                return sam.image_encoder(pixels).float()

        key = f"{self._version()} {self.size}"
        embedding = cached_images("outlines", key, [image], embed).to(device)
        points = _spread(rough, 12)[None].to(device) * self.size / len(rough)
        prompt = sam.prompt_encoder((points, torch.ones_like(points[..., 0])), None, None)
        positions = sam.prompt_encoder.get_dense_pe()
        logits = sam.mask_decoder.predict_masks(embedding, positions, *prompt)[0][0].cpu()
        near = max_pool2d(rough[None], 3, 1, 1)[0]
        wanted, near = resized(torch.stack([rough, near])[None], logits.shape[1:])[0]
        masks = logits.sigmoid()
        overlap = masks.minimum(wanted).sum((1, 2)) / masks.maximum(wanted).sum((1, 2))
        # At this size SAM often wavers over a beak or a twig, which the rough map then settles.
        return logits[overlap.argmax()] + 1.5 * wanted - 2.5 * (1 - near)

    def _version(self) -> object:
        path = Path(self.weights).expanduser()
        return (path.resolve(), path.stat().st_mtime_ns) if path.is_file() else self.weights


def points_on_object(image: Tensor, device: torch.device, count: int = 6) -> Tensor:
    """Points (count, 2) spread over the inside of what DINOv2 takes for the object."""
    inside = objectness(*patch_features([image], device)).cpu()
    return _spread(inside[0], count) * torch.tensor(image.shape[:0:-1]) / SIDE


def _spread(inside: Tensor, count: int) -> Tensor:
    depth = torch.nn.functional.avg_pool2d(inside[None], 3, 1, 1)[0] * inside
    sure = (depth >= 0.7 * depth.max()).nonzero().float()  # (K, 2) as row, column
    chosen = sure[[int((sure - sure.mean(0)).norm(dim=1).argmin())]]
    while len(chosen) < min(count, len(sure)):
        farthest = torch.cdist(sure, chosen).amin(1).argmax()
        chosen = torch.cat([chosen, sure[farthest, None]])
    return chosen.flip(1) + 0.5


def _segment(predictor: Any, image: Tensor, points: Tensor) -> Tensor:
    predictor.set_image(image.mul(255).round().byte().permute(1, 2, 0).numpy())
    masks, _, _ = predictor.predict(
        points.numpy(), torch.ones(len(points)).numpy(), multimask_output=False
    )
    return torch.from_numpy(masks[0])


@cache
def _load_sam(segmenter: Segmenter, version: object, device: torch.device) -> Any:
    from segment_anything import SamPredictor, sam_model_registry

    if isinstance(version, tuple) or segmenter.weights.endswith((".pth", ".pt", ".safetensors")):
        state = read_checkpoint(segmenter.weights).state
    else:
        state = {_official(key): value for key, value in hub_weights(segmenter.weights).items()}
    positions = state.get("image_encoder.pos_embed")  # (1, 64, 64, width)
    if positions is None or positions.shape[-1] not in SIZES:
        raise CfxError(f"{segmenter.weights} does not hold the weights of SAM.")
    with torch.device("meta"):  # drawing random weights would take a second
        sam = sam_model_registry[SIZES[positions.shape[-1]]]()
    sam.load_state_dict(state, assign=True)
    size, side = segmenter.size, segmenter.size // 16
    shrunk = interpolate(positions.permute(0, 3, 1, 2), side, mode="bicubic")
    sam.image_encoder.pos_embed = torch.nn.Parameter(shrunk.permute(0, 2, 3, 1))
    sam.image_encoder.img_size = size
    sam.prompt_encoder.input_image_size = (size, size)
    sam.prompt_encoder.image_embedding_size = (side, side)
    return SamPredictor(sam.to(device).eval())


def _official(key: str) -> str:
    for pattern, replacement in HUB_TO_OFFICIAL:
        key = re.sub(pattern, replacement, key)
    return key
