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
    audited: int = 24  # photos of each class, in each split, that chapter 9 plants its faults in
    epochs: int = 0  # of fine-tuning; 0 fits the head alone
    settings: dict[str, Any] = field(default_factory=dict)  # for every method that has them
    diffusion: str = ""  # a model's name; without one, a model is trained on the data
    downloads: tuple[str, ...] = ()  # the hub's models that the chapters load, but for that one


EVERYWHERE = (
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "timm/inception_v3.tv_in1k",
    "facebook/dinov2-small",
    "facebook/sam-vit-base",
)
PROFILES = {
    "demo": Profile(10, 4, ("resnet18",), audited=18, diffusion="toybirds", downloads=EVERYWHERE),
    "photos": Profile(
        queries=24,
        paintings=12,
        models=("resnet50", "vgg16"),
        downloads=(*EVERYWHERE, "timm/vgg16.tv_in1k", "stabilityai/sd-vae-ft-mse"),
    ),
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
        downloads=(
            *EVERYWHERE,
            *("timm/vgg16.tv_in1k", "timm/vgg16_bn.tv_in1k", "google/vit-base-patch16-224"),
        ),
    ),
}
