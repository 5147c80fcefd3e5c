"""A small autoencoder that works at an eighth of the resolution, and so runs fast on a CPU."""

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

DOWNSCALE = 8


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), _conv(width, width), nn.SiLU(), _conv(width, width))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class SmallAutoencoder(ModelMixin, ConfigMixin):
    """Images in [-1, 1] to latents and back. Without an encoder it mimics another's decoder."""

    @register_to_config
    def __init__(self, latent_channels: int = 8, width: int = 96, encodes: bool = True) -> None:
        super().__init__()
        half = width // 2
        self.encoder = None
        if encodes:
            self.encoder = nn.Sequential(
                nn.PixelUnshuffle(4),
                _conv(48, half),
                Residual(half),
                nn.Conv2d(half, width, 4, stride=2, padding=1),
                Residual(width),
                _conv(width, latent_channels),
                # Diffusion expects latents of unit variance.
                nn.BatchNorm2d(latent_channels, affine=False),
            )
        self.decoder = nn.Sequential(
            _conv(latent_channels, width),
            Residual(width),
            Residual(width),
            nn.Upsample(scale_factor=2),
            _conv(width, half),
            Residual(half),
            Residual(half),
            nn.Upsample(scale_factor=2),
            _conv(half, half // 2),
            nn.SiLU(),
            _conv(half // 2, 12),
            nn.PixelShuffle(2),
        )
        self.to(memory_format=torch.channels_last)


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)
