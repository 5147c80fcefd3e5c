import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler

import cfxlib
from cfxlib.data.geometry import resized
from cfxlib.diffusion.sampler import ddim, guide, paint, seeded_noise, timesteps
from cfxlib.evaluation.judging import TOYBIRDS_JUDGE


def no_push(step):
    return 0 * step.delta


def test_it_is_diffusers_ddim_on_real_weights():
    model = cfxlib.load_diffusion("google/ddpm-cifar10-32", "cpu")
    pipeline = DDIMPipeline(model.denoiser, DDIMScheduler.from_config(model.scheduler.config))
    rng = torch.Generator().manual_seed(3)
    theirs = pipeline(generator=rng, num_inference_steps=8, output_type="np").images
    noise, times = seeded_noise((1, 3, 32, 32), 3), timesteps(model, 0, 8)
    ours = model.decode(ddim(model, noise, times, lambda z, t: model.noise(z, t, None)))
    assert ours.clamp(0, 1).permute(0, 2, 3, 1).numpy() == pytest.approx(theirs, abs=1e-3)
    assert timesteps(model, model.signal(381), 191) == [*range(380, -1, -2), -1]  # LDCE's grid


def test_inversion_and_the_photos_own_detail_each_keep_more_of_it(painter, bird_clf, images):
    def lost(**sampling):
        made = guide(bird_clf, images[0], 5, no_push, diffusion=painter, steps=8, **sampling)
        return (made.image - images[0]).abs().mean()

    assert lost() < 0.7 * min(lost(start="noise"), lost(keep_detail=False))
    assert lost(limit=torch.zeros_like) < 1e-6
    with pytest.raises(cfxlib.CfxError, match="Did you mean: signal"):
        lost(signl=0.3)


def test_a_readers_rule_flips_a_bird(painter, bird_clf, images):
    def unfiltered(step):
        towards = step.gradient(step.log_odds(step.guess))
        return -20 * step.delta.norm() * towards / towards.norm()

    made = guide(bird_clf, images[0], 1, unfiltered, diffusion=painter, steps=6)
    assert bird_clf(torch.stack([images[0], made.image])).argmax(1).tolist() == [0, 1]
    assert made.settings["steps"] == len(made.frames) == 6


@pytest.mark.parametrize("method", ["cola-dce", "quickpaint"])
def test_an_image_depends_on_its_seed_and_not_on_its_batch(painter, bird_clf, images, method):
    settings = painter.settings(method, steps=2, start="noise")
    together = paint(painter, bird_clf, images[:2], [1, 0], settings, [7, 8], keep_frames=True)
    same, other = (paint(painter, bird_clf, images[1:2], [0], settings, [s]) for s in (8, 9))
    assert torch.equal(same.images[0], together.images[1])
    assert not torch.equal(other.images[0], together.images[1])
    assert [(len(guess), len(p)) for guess, p in together.frames] == [(2, 2), (2, 2)]
    assert len(together.concepts) == (2 if method == "cola-dce" else 0)


def test_the_shipped_model_draws_the_species_asked_for(painter):
    wanted, no_class = torch.arange(12), torch.full((12,), 12)

    def noise(latents, now):
        return painter.noise(latents, now, no_class).lerp(painter.noise(latents, now, wanted), 3)

    latents = ddim(painter, seeded_noise((12, 8, 12, 12), 0), timesteps(painter, 0.004, 12), noise)
    clf = cfxlib.load_classifier(TOYBIRDS_JUDGE)
    seen = clf(resized(painter.decode(latents).clamp(0, 1), 224)).argmax(1).cpu()
    assert (seen == wanted).sum() >= 10
