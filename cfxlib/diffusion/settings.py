"""LDCE and CoLa-DCE as settings of the one sampler."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from cfxlib.errors import CfxError, unknown
from cfxlib.settings import Settings


@dataclass(frozen=True)
class DiffusionSettings(Settings):
    """The defaults are LDCE's for its class-conditional model."""

    steps: int = 191
    signal: float = 0.26  # the cumulative alpha to start from: lower forgets more of the photo
    start: Literal["noise", "inversion"] = "noise"
    scale: float = 3.0  # the strength of all guidance
    class_weight: float = 2.3  # of the push towards the target
    distance_weight: float = 0.3  # of the pull back to the photo
    angle: float = 45.0  # of the consensus filter, in degrees
    focus: float = 0.0  # weights each position by this power of the denoiser's own class signal
    lean: float = 0.0  # the share of the gradient's part across that signal that is dropped
    fade: float = 0.5  # the last share of the steps, over which focus and lean fall to 0
    widen: float = 0.0  # degrees that the angle grows by meanwhile
    jitter: float = 0.0  # the classifier sees each guess moved, turned and zoomed by up to this
    through_denoiser: bool = True  # false takes its prediction for a constant in the gradient
    half_precision: bool = False  # for the classifier's gradient, where the hardware has bfloat16
    k: int = 0  # concepts that may change; 0 leaves all of them free
    concepts: tuple[int, ...] = ()  # the user's own channels, in place of the top k
    layer: str = ""  # where concepts are read; empty is the paper's choice for the network
    spatial: float = 0.0  # a concept acts where its gradient reaches this share of its peak
    confine: float = 0.0  # changes under this share of the strongest are undone
    lift_below: int = 0  # the timestep under which every concept is free again
    targets: Literal["given", "wordnet", "activation", "attribution"] = "given"
    small_decoder: bool = False  # the distilled one, if the model has one
    keep_detail: bool = False  # add the change to the photo, so the autoencoder blurs nothing
    keep_background: bool = False  # change only what DINOv2 takes for the object

    SHARES = ("signal", "lean", "fade", "jitter", "confine", "spatial")
    POSITIVE = ("steps", "angle", "fade")

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = self.concepts if hasattr(self.concepts, "__iter__") else [self.concepts]
        if not all(hasattr(channel, "__index__") for channel in listed):
            raise CfxError(f"concepts must be channel numbers, not {self.concepts!r}.")
        object.__setattr__(self, "concepts", tuple(map(int, listed)))  # type: ignore[arg-type]


DIFFUSION_METHODS = ("ldce", "cola-dce")
LDCE = DiffusionSettings()
TEXT = {"signal": 0.45, "class_weight": 3.95, "distance_weight": 1.2, "angle": 50.0}
FAST = replace(
    LDCE,
    steps=16,
    signal=0.4,
    start="inversion",
    class_weight=7.0,
    distance_weight=0.0,
    angle=90.0,
    focus=1.0,
    lean=0.95,
    widen=90.0,
    jitter=0.1,
    through_denoiser=False,
    half_precision=True,
    small_decoder=True,
    keep_detail=True,
    keep_background=True,
)
# A model that `train_diffusion` made of photos: its steps are cheap and its denoiser is unsure.
PHOTOS = {"steps": 64, "signal": 0.5, "class_weight": 11, "lean": 0.3, "fade": 1, "jitter": 0.15}
FOR_MODEL = {("paper", "text"): TEXT, ("fast", "photos"): PHOTOS}
COLA_DCE = {  # what CoLa-DCE adds to LDCE under each sampler
    "paper": {"k": 20, "spatial": 0.4, "lift_below": 50, "distance_weight": 0.01},
    "fast": {"k": 20, "spatial": 0.4, "lift_below": 150, "confine": 0.15},
}


def diffusion_settings(
    method: str, model_kind: str = "", /, sampler: str = "fast", **changes: Any
) -> DiffusionSettings:
    """A method's settings with the `"fast"` sampler or the `"paper"` one, and with `changes`."""
    if sampler not in COLA_DCE:
        raise unknown("sampler", sampler, COLA_DCE)
    added = COLA_DCE[sampler] if method == "cola-dce" else {}
    settings = FAST if sampler == "fast" else LDCE
    return settings.changed(**FOR_MODEL.get((sampler, model_kind), {}) | added | changes)
