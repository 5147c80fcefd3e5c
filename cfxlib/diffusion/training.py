"""Training a small class-conditional latent diffusion model on any labelled data set."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DModel
from torch import Tensor
from torch.nn.functional import l1_loss, mse_loss

from cfxlib.cache import cached_images, progress
from cfxlib.data.dataset import Dataset
from cfxlib.data.geometry import Geometry
from cfxlib.device import half_precision, pick_device
from cfxlib.diffusion.autoencoder import DOWNSCALE, SmallAutoencoder
from cfxlib.diffusion.optimiser import optimise
from cfxlib.errors import CfxError
from cfxlib.files import write_json
from cfxlib.hashing import digest

CARD = "cfxlib.json"
FORMAT = 1
MARGIN = 16  # pixels beyond the model's size, from which training crops are drawn
LABEL_DROPOUT = 0.3  # high, because the sampler steps with the unconditional prediction


@dataclass(frozen=True)
class Recipe:
    """How to train a diffusion model.

    :param size: The side of its pictures in pixels: 64 or more, and a multiple of 32.
    :param autoencoder: One to load by name. With None, a small one is trained first.
    :param autoencoder_steps: For that small one, or else for a fast copy of the decoder.
    :param steps: For the denoiser. Raise them later, and the training goes on.
    :param batch_size: Latents in each of the denoiser's steps.
    :param width: The channels of the denoiser's first layer: a multiple of 32.
    """

    size: int = 128
    autoencoder: str | None = "stabilityai/sd-vae-ft-mse"
    autoencoder_steps: int = 4000
    steps: int = 4500
    batch_size: int = 32
    width: int = 64


TOYBIRDS_RECIPE = Recipe(size=96, autoencoder=None, autoencoder_steps=6000, steps=6000)


@dataclass(frozen=True)
class Card:
    """What a trained model's folder says about it."""

    format: int
    data: str
    classes: tuple[str, ...]
    recipe: Recipe


def train_diffusion(
    data: Dataset, folder: str | Path, recipe: Recipe = Recipe(), device: str | None = None
) -> Path:
    """Train a small diffusion model that knows the data's classes.

    :param data: A data set from `load_dataset`. Its train split is used.
    :param folder: Where to write. The checkpoints of an earlier call there are gone on from.
    :param recipe: The sizes and the steps.
    :param device: By default the first of CUDA, MPS and the CPU.
    """
    if recipe.size % 32 or recipe.size < 64 or recipe.width % 32:
        raise CfxError("The size (64 or more) and the width must be multiples of 32.")
    folder, where = Path(folder), pick_device(device)
    geometry = Geometry(recipe.size + MARGIN, recipe.size + MARGIN)
    views = (sample.view(geometry).image for sample in progress(data.train, "reading photos"))
    pixels = torch.stack([image.mul(255).round().byte() for image in views])
    labels = torch.tensor([sample.label for sample in data.train])
    _claim(folder, digest(pixels, labels, replace(recipe, steps=0)))
    pixels, labels = torch.cat([pixels, pixels.flip(-1)]), labels.repeat(2)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        own = recipe.autoencoder is None
        small = SmallAutoencoder(8 if own else 4, encodes=own).to(where)
        unet = _denoiser(recipe, small.config.latent_channels, len(data.classes)).to(where)

    latents = None
    if recipe.autoencoder is not None:
        vae = AutoencoderKL.from_pretrained(recipe.autoencoder).to(where)
        vae.to(memory_format=torch.channels_last)
        scale = vae.config.scaling_factor
        latents = _encode(pixels, lambda x: vae.encode(x).latent_dist.mean * scale, vae, where)
    small = _fit_autoencoder(small, pixels, latents, recipe, folder / "checkpoints")
    if latents is None:
        assert small.encoder is not None
        latents = _encode(pixels, small.encoder, small, where)

    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", clip_sample=False
    )

    def denoising_loss(rng: torch.Generator) -> Tensor:
        chosen = torch.randint(len(latents), (recipe.batch_size,), generator=rng)
        clean = latents[chosen][_window(latents, recipe.size // DOWNSCALE, rng)[0]]
        noise = torch.randn(clean.shape, generator=rng)
        # Most steps go to middling noise, where shapes and colours are decided.
        time = (torch.randn(len(clean), generator=rng).add(0.2).sigmoid() * 1000).long()
        dropped = torch.rand(len(clean), generator=rng) < LABEL_DROPOUT
        label = labels[chosen].masked_fill(dropped, len(data.classes))
        noisy = scheduler.add_noise(clean, noise, time)
        predicted = unet(noisy.to(where), time.to(where), label.to(where)).sample
        return mse_loss(predicted.float(), scheduler.get_velocity(clean, noise, time).to(where))

    checkpoint = folder / "checkpoints" / "denoiser.safetensors"
    denoiser = optimise(unet, denoising_loss, recipe.steps, checkpoint)
    (folder / CARD).unlink(missing_ok=True)  # the card marks a folder whose weights are whole
    for name, network in {"unet": denoiser, "autoencoder": small}.items():
        network.to(memory_format=torch.contiguous_format).half().save_pretrained(folder / name)
    scheduler.save_pretrained(folder / "scheduler")
    write_json(folder / CARD, asdict(Card(FORMAT, data.name, data.classes, recipe)))
    return folder


def _claim(folder: Path, key: str) -> None:
    marker = folder / "checkpoints" / key
    if not marker.exists() and any(path.is_file() for path in folder.rglob("*")):
        raise CfxError(f"{folder} holds other files or another training run: choose a new folder.")
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def _denoiser(recipe: Recipe, channels: int, classes: int) -> UNet2DModel:
    return UNet2DModel(
        sample_size=recipe.size // DOWNSCALE,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(recipe.width, 2 * recipe.width, 2 * recipe.width),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=32,
        norm_num_groups=8,
        resnet_time_scale_shift="scale_shift",
        num_class_embeds=classes + 1,  # the last is "no class"
    ).to(memory_format=torch.channels_last)


def _encode(
    pixels: Tensor, encode: Callable[[Tensor], Tensor], owner: torch.nn.Module, where: torch.device
) -> Tensor:
    def compute(batch: Tensor) -> Tensor:
        with half_precision(where):
            return encode(batch.to(where) / 127.5 - 1).float()

    images = progress(list(pixels), "encoding photos")
    return cached_images("latents", digest(owner), images, compute)


def _fit_autoencoder(
    small: SmallAutoencoder, pixels: Tensor, latents: Tensor | None, recipe: Recipe, folder: Path
) -> SmallAutoencoder:
    """Fit the decoder to another encoder's `latents`, or encoder and decoder together."""

    def loss(rng: torch.Generator) -> Tensor:
        chosen = torch.randint(len(pixels), (recipe.batch_size // 2,), generator=rng)
        in_pixels, in_latents = _window(pixels, 64, rng, DOWNSCALE)
        images = pixels[chosen][in_pixels].to(small.device) / 127.5 - 1
        if latents is None:
            assert small.encoder is not None
            codes = small.encoder(images)
        else:
            codes = latents[chosen][in_latents].to(small.device)
        # The decoder will be given a denoiser's guesses, so it learns to bear a little noise.
        decoded = small.decoder(codes + 0.06 * torch.randn(codes.shape, generator=rng).to(codes))
        error = decoded.float() - images
        edges = error.diff(dim=-1).abs().mean() + error.diff(dim=-2).abs().mean()
        return l1_loss(decoded.float(), images) + 2 * error.square().mean() + edges

    return optimise(small, loss, recipe.autoencoder_steps, folder / "autoencoder.safetensors")


def _window(maps: Tensor, size: int, rng: torch.Generator, stride: int = 1) -> tuple[tuple, tuple]:
    """The index of a random square in `maps`, and of the same square in maps `stride` x smaller."""
    y, x = torch.randint((maps.shape[-1] - size) // stride + 1, (2,), generator=rng).tolist()
    fine = (..., slice(y * stride, y * stride + size), slice(x * stride, x * stride + size))
    return fine, (..., slice(y, y + size // stride), slice(x, x + size // stride))
