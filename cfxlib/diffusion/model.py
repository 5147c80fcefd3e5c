"""One face for the diffusion models: class-conditional UNets, DiT and Stable Diffusion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiffusionPipeline, UNet2DModel
from torch import Tensor

from cfxlib.data.geometry import resized
from cfxlib.device import pick_device
from cfxlib.diffusion.autoencoder import DOWNSCALE, SmallAutoencoder
from cfxlib.diffusion.training import CARD, FORMAT, Card
from cfxlib.errors import CfxError, unknown
from cfxlib.files import read_json
from cfxlib.hashing import digest
from cfxlib.method import checked_settings
from cfxlib.method_names import METHODS, built_in
from cfxlib.models.hub import fetching
from cfxlib.words import plain_name, short

TOYBIRDS = Path(__file__).parent / "toybirds"
PROMPT = "a photo of a {}."


@dataclass(eq=False)
class DiffusionModel:
    """A denoiser with its noise schedule, and the autoencoder whose latents it works on."""

    name: str
    denoiser: Any = field(repr=False)
    scheduler: Any = field(repr=False)
    device: torch.device
    vae: Any = field(default=None, repr=False)  # with neither autoencoder, it works on pixels
    small: Any = field(default=None, repr=False)
    text: Any = field(default=None, repr=False)  # Stable Diffusion's pipeline, to encode prompts
    classes: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for network in (self.denoiser, self.vae, self.small, self.text and self.text.text_encoder):
            if network is not None:
                network.to(self.device).eval().requires_grad_(False)

    @property
    def downscale(self) -> int:
        """Pixels along one position of a latent."""
        if self.vae is None:
            return DOWNSCALE if self.small else 1
        return 2 ** (len(self.vae.config.block_out_channels) - 1)

    @property
    def size(self) -> int:
        """The side of its images in pixels, as its configuration states it."""
        return self.denoiser.config.sample_size * self.downscale

    def settings(self, method: str = "cola-dce", **changes: Any) -> SimpleNamespace:
        """A method's function with its settings, as `paint` takes them.

        :param method: `"ldce"`, `"cola-dce"` or `"quickpaint"`.
        :param changes: Its settings, which are checked.
        """
        painters = [name for name, home in METHODS.items() if home.startswith("diffusion.")]
        if method not in painters:
            raise unknown("diffusion method", method, painters)
        function = built_in(method)
        return SimpleNamespace(method=function, **checked_settings(function, changes))

    @cached_property
    def key(self) -> str:
        return digest(self.denoiser, self.vae, self.small, self.scheduler.alphas_cumprod)

    def encode(self, images: Tensor, size: int | None = None) -> Tensor:
        """Latents of images (N, 3, H, W) in [0, 1], resized to `size` or to the model's own."""
        config = self.denoiser.config
        stride = config.get("patch_size") or 2 ** (len(config.block_out_channels) - 1)
        if size and size % (stride * self.downscale):
            raise CfxError(f"size = {size}: it must be a multiple of {stride * self.downscale}.")
        pixels = resized(images.to(self.device), size or self.size) * 2 - 1
        if self.vae is None:
            return pixels if self.small is None else self.small.encoder(pixels)
        mean, config = self.vae.encode(pixels).latent_dist.mean, self.vae.config
        return (mean - (config.shift_factor or 0)) * config.scaling_factor

    def decode(self, latents: Tensor, small: bool = False) -> Tensor:
        """Images near [0, 1]. `small` takes the distilled decoder, where there is one."""
        if self.small is not None and (small or self.vae is None):
            latents = self.small.decoder(latents)
        elif self.vae is not None:
            config = self.vae.config
            latents = self.vae.decode(
                latents / config.scaling_factor + (config.shift_factor or 0)
            ).sample
        return latents / 2 + 0.5

    def conditions(self, classes: Sequence[str], targets: Sequence[int | None]) -> Tensor | None:
        """What the denoiser is told for each of a classifier's classes; None is "no class"."""
        if self.text is not None:
            prompts = ["" if t is None else PROMPT.format(short(classes[t])) for t in targets]
            return self.text.encode_prompt(prompts, self.device, 1, False)[0]
        config = self.denoiser.config
        # The class after the last real one is "no class".
        count = config.get("num_embeds_ada_norm") or (config.get("num_class_embeds") or 1) - 1
        if not count and all(target is None for target in targets):
            return None
        names = [plain_name(name) for name in self.classes]
        labels = []
        for target in targets:
            if target is not None and plain_name(classes[target]) in names:
                target = names.index(plain_name(classes[target]))
            elif target is not None and (names or count != len(classes)):
                raise CfxError(
                    f"The diffusion model {self.name} does not know the class {classes[target]!r}. "
                    "Name one that was trained on the classifier's classes (--diffusion)."
                )
            labels.append(count if target is None else target)
        return torch.tensor(labels, device=self.device)

    def noise(self, latents: Tensor, time: int, condition: Tensor | None) -> Tensor:
        """The noise that the model sees in `latents`, whatever it was trained to predict."""
        times = torch.full((len(latents),), time, device=self.device)
        keyword = "class_labels" if self.text is None else "encoder_hidden_states"
        # DiT appends a variance to its prediction.
        output = self.denoiser(latents, times, **{keyword: condition}).sample[:, : latents.shape[1]]
        signal, kind = self.signal(time), self.scheduler.config.prediction_type
        if kind == "v_prediction":
            return signal**0.5 * output + (1 - signal) ** 0.5 * latents
        if kind == "sample":
            return (latents - signal**0.5 * output) / (1 - signal) ** 0.5
        return output

    def signal(self, time: int) -> float:
        """The cumulative alpha: the share of variance that is still the image's. -1 is the end."""
        schedule = self.scheduler
        return float(schedule.alphas_cumprod[time] if time >= 0 else schedule.final_alpha_cumprod)


def load_diffusion(
    name: str | Path | DiffusionModel = "toybirds", device: str | torch.device | None = None
) -> DiffusionModel:
    """Load a diffusion model.

    :param name: `"toybirds"`, a folder from `train_diffusion`, or a diffusers folder or hub name.
    :param device: By default the first of CUDA, MPS and the CPU.
    """
    if isinstance(name, DiffusionModel):
        return name
    folder, where = TOYBIRDS if name == "toybirds" else Path(name).expanduser(), pick_device(device)
    # diffusers prefers safetensors, and reads `.bin` files as tensors only, never as code.
    options: dict[str, Any] = {"torch_dtype": torch.float32}
    with fetching(name):
        if not (folder / CARD).exists():
            pipeline = DiffusionPipeline.from_pretrained(
                folder if folder.is_dir() else name, **options
            )
            parts = pipeline.components
            if "text_encoder_2" in parts or "vqvae" in parts:
                raise CfxError(f"{name} is a {type(pipeline).__name__}, which is not supported.")
            # Other schedulers have no such setting, and DDIM's default would clip their latents.
            clips = bool(pipeline.scheduler.config.get("clip_sample")) and "vae" not in parts
            scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=clips)
            denoiser = parts.get("unet") or parts["transformer"]
            text = pipeline if "text_encoder" in parts else None
            return DiffusionModel(
                str(name), denoiser, scheduler, where, parts.get("vae"), text=text
            )
        card = read_json(folder / CARD, Card, FORMAT)
        vae = card.recipe.autoencoder
        return DiffusionModel(
            str(name),
            UNet2DModel.from_pretrained(folder / "unet", **options),
            DDIMScheduler.from_pretrained(folder / "scheduler"),
            where,
            vae
            and AutoencoderKL.from_pretrained(vae, **options).to(memory_format=torch.channels_last),
            SmallAutoencoder.from_pretrained(folder / "autoencoder", **options),
            classes=card.classes,
        )
