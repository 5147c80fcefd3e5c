"""FID, sFID and KID from torchmetrics, on timm's Inception-v3 (not the standard FID weights)."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor, nn

from cfxlib.cache import cached_images
from cfxlib.data.geometry import resized
from cfxlib.models.hub import fetching

INCEPTION = "inception_v3.tv_in1k"


def inception_features(images: Iterable[Tensor], device: torch.device) -> Tensor:
    """(N, 2048) for images (3, S, S) in [0, 1]."""

    def compute(batch: Tensor) -> Tensor:
        return _inception(device)(resized(batch.to(device), 299) * 2 - 1)

    return cached_images("inception", INCEPTION, images, compute)


@cache
def _inception(device: torch.device) -> nn.Module:
    import timm

    with fetching(INCEPTION):
        return timm.create_model(INCEPTION, pretrained=True, num_classes=0).to(device).eval()


class _Given(nn.Identity):
    """Lets torchmetrics take features in place of images."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_features = width


def fid(real: Tensor, made: Tensor) -> float:
    """The Fréchet distance between two sets of features."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    # A rotation leaves the distance as it is, and a few hundred points need only as many axes.
    rotated = torch.linalg.qr(torch.cat([real, made]).double().T, mode="r").R.T
    metric = FrechetInceptionDistance(_Given(rotated.shape[1]))
    metric.update(rotated[: len(real)], real=True)
    metric.update(rotated[len(real) :], real=False)
    return float(metric.compute())


def kid(real: Tensor, made: Tensor) -> float:
    """The kernel distance, whose estimate is unbiased only if the two sets are independent."""
    from torchmetrics.image.kid import KernelInceptionDistance

    count = min(len(real), len(made))
    metric = KernelInceptionDistance(_Given(made.shape[1]), subsets=1, subset_size=count)
    metric.update(real[:count].double(), real=True)
    metric.update(made[:count].double(), real=False)
    with torch.random.fork_rng([]):  # it shuffles
        return float(metric.compute()[0])


def realism(originals: Tensor, edited: Tensor) -> dict[str, float]:
    """FID of edits against their originals; sFID and KID against the other half's originals."""
    halves = [(originals[half::2], edited[1 - half :: 2]) for half in (0, 1)]
    sfid, crossed = (sum(distance(*pair) for pair in halves) / 2 for distance in (fid, kid))
    return {"fid": fid(originals, edited), "sfid": sfid, "kid": crossed}
