"""Time CoLa-DCE with the paper's sampler and the fast one on a GPU, and note its memory."""

from functools import partial
from types import SimpleNamespace

import diffusers
import torch
from run import publish, seconds

import cfxlib
from cfxlib.console import quiet_libraries
from cfxlib.data.toybirds import load_toybirds
from cfxlib.diffusion.model import DiffusionModel
from cfxlib.diffusion.sampler import paint
from cfxlib.evaluation.protocol import with_papers_geometry
from cfxlib.models.labels import matched


def shaped_like_minisd(device):
    """Stable Diffusion 1's denoiser and autoencoder at 256 pixels, with random weights."""
    with device:
        denoiser = diffusers.UNet2DConditionModel(sample_size=32, cross_attention_dim=768)
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
        named, empty = torch.randn(2, 1, 77, 768)
    text = SimpleNamespace(
        text_encoder=None, encode_prompt=lambda prompts, *_: [named if prompts[0] else empty]
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False
    )
    return DiffusionModel("miniSD's shapes", denoiser, scheduler, device, vae, text=text)


def time_samplers(model, clf, photo):
    def painted(**settings):
        return paint(model, clf, photo[None], [5], model.settings("cola-dce", **settings)).images

    times = {}
    torch.cuda.reset_peak_memory_stats()
    for sampler, repeats in {"paper": 1, "fast": 3}.items():
        first, second = (painted(sampler=sampler, steps=8) for _ in range(2))  # they warm it up
        assert first.equal(second), f"{model.name} paints two pictures from one seed"
        times[sampler] = seconds(partial(painted, sampler=sampler), repeats)
    return {
        "diffusion": model.name,
        "model": clf.name,
        "paper's sampler": f"{times['paper']:.3g}",
        "fast sampler": f"{times['fast']:.3g}",
        "times faster": f"{times['paper'] / times['fast']:.1f}",
        "peak GB": f"{torch.cuda.max_memory_allocated() / 1e9:.1f}",
    }


def rows(birds):
    for name in ("resnet18", "vgg16_bn"):
        clf = matched(with_papers_geometry(name), birds)[0]
        model = cfxlib.load_diffusion() if name == "resnet18" else shaped_like_minisd(clf.device)
        yield time_samplers(model, clf, birds.test[0].view().image)


if __name__ == "__main__":
    quiet_libraries()
    torch.manual_seed(0)
    publish("samplers", rows(load_toybirds(train=10, test=4)), "Seconds for one painting")
