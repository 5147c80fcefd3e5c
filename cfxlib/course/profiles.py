"""A profile sets a chapter's data, models and sizes, and nothing else."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Profile:
    queries: int  # for a row of a table; sweeps and ablations take half as many
    paintings: int  # for a row of a diffusion table
    models: tuple[str, ...]  # for swaps; the first serves wherever one is enough
    painting_models: tuple[str, ...] = ("resnet18",)
    shortlist: int = 64  # in sweeps and ablations; 0 keeps them exact
    every_setting: bool = False  # whether sweeps visit all ten of the paper's values
    epochs: int = 0  # of fine-tuning; 0 fits the head alone
    settings: dict[str, Any] = field(default_factory=dict)  # for every method that has them
    diffusion: str = ""  # a model's name; without one, a model is trained on the data


PROFILES = {
    "demo": Profile(10, 4, ("resnet18",), diffusion="toybirds"),
    "photos": Profile(50, 24, ("resnet50", "vgg16")),
    "paper": Profile(
        queries=20_000,
        paintings=1000,
        models=("resnet50", "vgg16"),
        painting_models=("vgg16_bn", "resnet18", "google/vit-base-patch16-224"),
        shortlist=0,
        every_setting=True,
        epochs=30,
        settings={"sam_size": 1024, "sampler": "paper", "size": 256},
        diffusion="lambdalabs/miniSD-diffusers",
    ),
}
