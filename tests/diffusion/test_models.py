"""The loaders, on tiny pipelines of the real classes, and training."""

import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from pipelines import tiny_pipeline, tiny_vae
from safetensors.torch import load_file

import cfxlib
from cfxlib.data.toybirds import load_toybirds
from cfxlib.diffusion.ldce import PAPER_TEXT
from cfxlib.diffusion.optimiser import optimise
from cfxlib.diffusion.sampler import ddim, paint, seeded_noise, timesteps
from cfxlib.diffusion.training import Recipe, train_diffusion
from cfxlib.hashing import digest


@pytest.mark.parametrize("kind", ["unet", "dit", "sd"])
def test_each_kind_steps_as_its_scheduler_does_and_can_be_guided(tmp_path, bird_clf, images, kind):
    pipeline = tiny_pipeline(kind, tmp_path)
    pipeline.save_pretrained(tmp_path / kind, safe_serialization=kind == "unet")  # else .bin
    model = cfxlib.load_diffusion(tmp_path / kind, "cpu")
    assert model.size == 16
    condition = model.conditions(bird_clf.classes, [2])
    start = latents = seeded_noise(model.encode(images[:1]).shape, 0)
    with torch.no_grad():
        if kind == "sd":
            options = {"num_inference_steps": 4, "guidance_scale": 1, "output_type": "latent"}
            latents = pipeline("a photo of a Snowy Finch.", latents=start, **options).images
        else:
            assert model.conditions(bird_clf.classes, [None]).tolist() == [12]
            denoiser = (pipeline.transformer if kind == "dit" else pipeline.unet).eval()
            pipeline.scheduler.set_timesteps(4)
            for time in pipeline.scheduler.timesteps:
                output = denoiser(latents, time[None], class_labels=torch.tensor([2])).sample[:, :4]
                latents = pipeline.scheduler.step(output, time, latents).prev_sample
    ours = ddim(model, start, timesteps(model, 0, 4), lambda z, t: model.noise(z, t, condition))
    assert torch.allclose(ours, latents, atol=1e-3, rtol=1e-3)
    if model.vae is not None:
        round_trip = model.vae(
            torch.nn.functional.interpolate(images, 16, mode="bilinear", antialias=True) * 2 - 1
        ).sample
        assert torch.allclose(model.decode(model.encode(images)), round_trip / 2 + 0.5, atol=1e-4)

    def painted(**changes):
        settings = model.settings("cola-dce", sampler="paper", steps=2, angle=90, **changes)
        return paint(model, bird_clf, images[:1, :, :64, :96], [2], settings).images

    guided = painted()
    assert guided.shape == (1, 3, 64, 96) and guided.isfinite().all()
    assert not torch.equal(guided, painted(scale=0)) and not torch.equal(guided, painted(size=32))
    with pytest.raises(cfxlib.CfxError, match="must be a multiple of"):
        painted(size=33)


def test_the_text_settings_start_where_the_paper_does():
    schedule = diffusers.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
    )
    assert schedule.alphas_cumprod[381] == pytest.approx(PAPER_TEXT["signal"], abs=0.01)


def test_a_model_of_other_classes_is_refused(painter, resnet18):
    with pytest.raises(cfxlib.CfxError, match="does not know the class 'cock'"):
        painter.conditions(resnet18.classes, [7])


@pytest.mark.parametrize("own_autoencoder", [True, False])
def test_training_goes_on_as_if_it_had_not_stopped(tmp_path, own_autoencoder):
    tiny_vae(blocks=4).save_pretrained(tmp_path / "vae")
    data, vae = load_toybirds(1, 0), None if own_autoencoder else str(tmp_path / "vae")
    recipe = Recipe(size=64, autoencoder=vae, autoencoder_steps=2, steps=4, batch_size=4, width=32)
    train_diffusion(data, tmp_path / "whole", recipe, "cpu")
    weights = []
    for steps in (2, 4):
        train_diffusion(data, tmp_path / "parts", replace(recipe, steps=steps), "cpu")
        weights.append(load_file(tmp_path / "parts/checkpoints/denoiser.safetensors"))
    whole = load_file(tmp_path / "whole/checkpoints/denoiser.safetensors")
    assert all(torch.equal(whole[key], weights[1][key]) for key in whole)
    assert not torch.equal(*(state["average.conv_in.weight"] for state in weights))
    model = cfxlib.load_diffusion(tmp_path / "parts", "cpu")
    assert (model.size, model.classes) == (64, data.classes)
    with pytest.raises(cfxlib.CfxError, match="another training run"):
        train_diffusion(data, tmp_path / "parts", replace(recipe, width=64), "cpu")
    (tmp_path / "parts/cfxlib.json").write_text('{"format": 1, "da')
    with pytest.raises(cfxlib.CfxError, match=r"cfxlib\.json"):
        cfxlib.load_diffusion(tmp_path / "parts", "cpu")


def train_layer(checkpoint, steps):
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 24)

    def loss(rng):
        return layer(torch.randn(8, 24, generator=rng)).float().square().mean()

    return optimise(layer, loss, steps, checkpoint)


@pytest.mark.parametrize("bfloat16", [True, False])
def test_a_checkpoint_of_0_2_0_goes_on(tmp_path, monkeypatch, bfloat16):
    monkeypatch.setattr("cfxlib.diffusion.optimiser.has_bfloat16", lambda _: bfloat16)
    stored = Path(__file__).with_name("format_1") / "checkpoint.safetensors"  # at step 30
    checkpoint = Path(shutil.copy(stored, tmp_path))
    assert torch.equal(train_layer(checkpoint, 30).weight, load_file(stored)["average.weight"])
    # Where 0.2.0 itself arrives, and the name by which it knows its own training folders.
    bias = train_layer(checkpoint, 40).bias[:3].tolist()
    assert bias == pytest.approx([-0.0653, -0.1794, 0.0781], abs=3e-4)
    assert digest(torch.arange(3), Recipe(steps=0)) == "a093faf6953e91081d83ef80cc5b9bb7"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    with pytest.raises(cfxlib.CfxError, match="is damaged"):
        train_layer(checkpoint, 50)
