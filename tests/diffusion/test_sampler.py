import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler
from torch.nn.functional import cosine_similarity

import cfxlib
from cfxlib.data.photos import resized
from cfxlib.diffusion.rendering import jittered, renderer
from cfxlib.diffusion.sampler import (
    consensus,
    ddim,
    focused,
    generate,
    paint,
    seeded_noise,
    timesteps,
)
from cfxlib.evaluation.runs import default_judge
from cfxlib.methods import method_settings


def test_without_guidance_it_is_diffusers_ddim_on_real_weights(bird_clf, images):
    model = cfxlib.load_diffusion("google/ddpm-cifar10-32", "cpu")
    pipeline = DDIMPipeline(model.denoiser, DDIMScheduler.from_config(model.scheduler.config))
    theirs = pipeline(
        generator=torch.Generator().manual_seed(3), num_inference_steps=8, output_type="np"
    ).images
    ours = ddim(
        model,
        seeded_noise((3, 32, 32), [3]),
        timesteps(model, 0, 8),
        lambda z, t: model.noise(z, t, None),
    )
    assert model.decode(ours).clamp(0, 1).permute(0, 2, 3, 1).numpy() == pytest.approx(
        theirs, abs=1e-3
    )

    # The same from a noised photo, through the whole sampler: the last 3 of 10 steps.
    pipeline.scheduler.set_timesteps(10)
    latents = pipeline.scheduler.add_noise(
        model.encode(images[:1]), seeded_noise((3, 32, 32), [3]), torch.tensor([200])
    )
    for time in pipeline.scheduler.timesteps[-3:]:
        latents = pipeline.scheduler.step(
            model.denoiser(latents, time).sample, time, latents
        ).prev_sample
    settings = method_settings("ldce", sampler="paper", scale=0, steps=3, signal=model.signal(299))
    painted = paint(model, bird_clf, images[:1], [1], settings, [3])
    assert torch.allclose(painted.images, resized(latents / 2 + 0.5, 224).clamp(0, 1), atol=1 / 255)


def test_guided_steps_are_the_papers_formula(painter, bird_clf, images):
    settings, image = method_settings("ldce", sampler="paper", steps=2, angle=70), images[:1]
    scheduler, (first, second, _) = painter.scheduler, timesteps(painter, 0.26, 2)
    latents = scheduler.add_noise(
        painter.encode(image), seeded_noise((8, 12, 12), [0]), torch.tensor([first])
    )
    for time, then in ((first, painter.signal(second)), (second, 1.0)):
        z, now = latents.detach().requires_grad_(), painter.signal(time)
        free = painter.noise(z, time, torch.tensor([12]))
        delta = painter.noise(z, time, torch.tensor([5])) - free
        guess = resized(painter.decode((z - (1 - now) ** 0.5 * free) / now**0.5), 224).clamp(0, 1)
        [g_c] = torch.autograd.grad(bird_clf(guess).log_softmax(1)[0, 5], z, retain_graph=True)
        [g_d] = torch.autograd.grad((guess - image).abs().sum(), z)
        u = -g_c * (cosine_similarity(-g_c, delta, eps=1e-20).acos().rad2deg() <= 70)
        noise = free + 3 * delta.norm() * (2.3 * u / u.norm() + 0.3 * g_d / g_d.norm())
        latents = then**0.5 * (z - (1 - now) ** 0.5 * noise) / now**0.5 + (1 - then) ** 0.5 * noise
    expected = resized(painter.decode(latents), 224).clamp(0, 1)
    assert (paint(painter, bird_clf, image, [5], settings).images - expected).abs().mean() < 2e-3


def test_consensus_keeps_positions_within_the_angle():
    push = torch.tensor([[1.0, 1, 0, -1], [0.9, 1.1, 1, 0]]).view(1, 2, 1, 4)
    delta = torch.tensor([1.0, 0]).view(1, 2, 1, 1).expand(1, 2, 1, 4)
    assert consensus(1e-12 * push, delta, 45).any(1).flatten().tolist() == [
        True,
        False,
        False,
        False,
    ]
    assert torch.equal(consensus(push, delta, 180), push)


def test_focus_and_lean_by_hand():
    push = torch.tensor([[1.0, 1], [1, 1]]).view(1, 2, 1, 2)
    delta = torch.tensor([[3.0, 0], [0, 4]]).view(1, 2, 1, 2)  # lengths 0.6 and 0.8 of the whole
    assert torch.equal(focused(push, delta, 0, 0), push)
    assert focused(push, delta, 1, 0.5).flatten().tolist() == pytest.approx([0.6, 0.4, 0.3, 0.8])


def test_the_papers_grid_is_191_even_steps():
    model = cfxlib.load_diffusion("google/ddpm-cifar10-32", "cpu")
    assert timesteps(model, model.signal(381), 191) == [*range(380, -1, -2), -1]


def test_an_image_depends_on_its_seed_and_not_on_its_batch(painter, bird_clf, images):
    settings = method_settings("cola-dce", sampler="paper", steps=2)
    together = paint(painter, bird_clf, images[:2], [1, 0], settings, [7, 8]).images[1]
    same, other = (
        paint(painter, bird_clf, images[1:2], [0], settings, [s]).images[0] for s in (8, 9)
    )
    assert (same - together).abs().mean() < 1e-3 < (other - together).abs().mean()


def test_inversion_keeps_the_photo_better_than_noise(painter, bird_clf, images):
    changes = {
        start: (
            paint(
                painter, bird_clf, images, [5] * 4, method_settings("ldce", scale=0, start=start)
            ).images
            - images
        )
        .abs()
        .mean()
        for start in ("inversion", "noise")
    }
    assert changes["inversion"] < 0.6 * changes["noise"]


def test_with_every_concept_free_cola_dce_is_ldce(painter, bird_clf, images):
    ldce = method_settings("ldce", steps=2)
    free, masked, plain = (
        paint(painter, bird_clf, images[:1], [1], ldce.changed(**change)).images
        for change in ({"k": 512}, {"k": 5}, {})
    )
    assert torch.equal(free, plain) and not torch.equal(masked, plain)
    assert torch.equal(
        paint(painter, bird_clf, images[:1], [1], ldce.changed(k=5, lift_below=1000)).images, plain
    )


def test_the_shipped_model_draws_the_species_asked_for(painter):
    labels = list(range(12)) * 2
    clf = cfxlib.load_classifier(default_judge(None, cfxlib.load_dataset()))
    seen = clf(resized(generate(painter, labels, steps=12), 224)).argmax(1).cpu()
    assert (seen == torch.tensor(labels)).float().mean() > 0.8


def test_jitter_moves_the_picture_as_asked():
    images = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    moves = torch.tensor([[0, 0, 2 / 8, 0], [0, torch.pi / 2, 0, 0]])  # a pixel; a quarter turn
    shifted, turned = jittered(images, moves)
    assert torch.allclose(shifted[..., :-1], images[0, ..., 1:], atol=1e-5)
    assert torch.allclose(turned, images[1].rot90(1, (1, 2)), atol=1e-5)


def test_only_the_change_is_added_to_the_photo(painter, images):
    photos, latents = images[:1], painter.encode(images[:2])
    decoded = resized(painter.decode(latents), 224)

    def render(which, **changes):
        settings = painter.settings("ldce", **changes)
        return renderer(painter, photos, latents[:1], 1, settings)(latents[which, None])

    assert torch.allclose(render(0), photos, atol=1e-4)
    assert torch.allclose(render(1), (photos + decoded[1] - decoded[0]).clamp(0, 1), atol=1e-4)
    assert torch.allclose(render(1, keep_detail=False), decoded[1].clamp(0, 1), atol=1e-4)


def test_the_fast_samplers_jitter_follows_the_seed_and_not_the_batch(painter, bird_clf, images):
    settings = painter.settings("ldce", steps=3, half_precision=False)
    together = paint(painter, bird_clf, images[:2], [1, 0], settings, [7, 8]).images[1]
    same, other = (
        paint(painter, bird_clf, images[1:2], [0], settings, [s]).images[0] for s in (8, 9)
    )
    assert (same - together).abs().mean() < 1e-3 < (other - together).abs().mean()
