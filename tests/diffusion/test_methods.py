import json

import pytest
import torch
from torch.nn.functional import cosine_similarity

from cfxlib.data.geometry import resized
from cfxlib.diffusion.cola_dce import cola_dce
from cfxlib.diffusion.ldce import consensus, ldce, suited_angle
from cfxlib.diffusion.quickpaint import confined, focused, jittered, quickpaint
from cfxlib.diffusion.sampler import seeded_noise, timesteps


@pytest.fixture
def run(painter, bird_clf, images):
    def run(method, target=1, bird=0, **settings):
        return method(bird_clf, images[bird], images[:0], target, diffusion=painter, **settings)

    return run


def by_the_papers(painter, photo, class_gradient, distance_weight):
    """Two steps of LDCE towards class 5, written out."""
    first, second, _ = timesteps(painter, 0.26, 2)
    noise = seeded_noise((1, 8, 12, 12), 0)
    latents = painter.scheduler.add_noise(painter.encode(photo), noise, torch.tensor([first]))
    for time, then in ((first, painter.signal(second)), (second, 1.0)):
        z, now = latents.detach().requires_grad_(), painter.signal(time)
        free = painter.noise(z, time, torch.tensor([12]))
        delta = painter.noise(z, time, torch.tensor([5])) - free
        guess = resized(painter.decode((z - (1 - now) ** 0.5 * free) / now**0.5), 224).clamp(0, 1)
        g_c = class_gradient(guess, z)
        [g_d] = torch.autograd.grad((guess - photo).abs().sum(), z)
        u = -g_c * (cosine_similarity(-g_c, delta, eps=1e-20).acos().rad2deg() <= suited_angle(8))
        noise = free + 3 * delta.norm() * (2.3 * u / u.norm() + distance_weight * g_d / g_d.norm())
        latents = then**0.5 * (z - (1 - now) ** 0.5 * noise) / now**0.5 + (1 - then) ** 0.5 * noise
    return resized(painter.decode(latents), 224).clamp(0, 1)[0]


def test_ldce_is_the_papers_formula(run, painter, bird_clf, images):
    def gradient(guess, z):
        return torch.autograd.grad(bird_clf(guess).log_softmax(1)[0, 5], z, retain_graph=True)[0]

    expected = by_the_papers(painter, images[:1], gradient, 0.3)
    assert (run(ldce, 5, sampler="paper", steps=2).image - expected).abs().mean() < 2e-3


def test_cola_dce_is_the_papers_formula_to_the_last_step(run, painter, bird_clf, images):
    def through(picture):
        seen, layer = [], bird_clf.network.layer4[1].conv1
        with layer.register_forward_hook(lambda _m, _i, output: seen.append(output)):
            logits = bird_clf(picture)[0]
        return logits, seen[0]

    logits, output = through(images[:1].clone().requires_grad_())
    [slope] = torch.autograd.grad(logits[5], output)
    theta = slope.abs() >= 0.4 * slope.abs().amax((2, 3), keepdim=True)
    theta[:, slope[0].sum((1, 2)).abs().argsort(descending=True)[20:]] = False

    def gradient(guess, z):
        logits, output = through(guess)
        [at_layer] = torch.autograd.grad(logits.log_softmax(0)[5], output)
        return torch.autograd.grad(output, z, theta * at_layer, retain_graph=True)[0]

    expected = by_the_papers(painter, images[:1], gradient, 0.01)
    made = run(cola_dce, 5, sampler="paper", steps=2)
    assert (made.image - expected).abs().mean() < 2e-3
    assert set(made.concepts.channels.tolist()) == set(theta.nonzero()[:, 1].tolist())


def test_with_every_concept_free_cola_dce_is_ldce(run):
    shared = {"steps": 2, "half_precision": False, "class_weight": 5, "distance_weight": 0.3}
    plain = run(ldce, **shared).image

    def gap(**settings):  # at a whole block, which no skip connection goes around
        made = run(cola_dce, layer="layer4.0", spatial=0, **shared, **settings)
        return (made.image - plain).abs().mean()

    assert max(gap(k=512), gap(k=5, lift_below=1000)) < 1e-4 < 2e-3 < gap(k=5)


@pytest.mark.parametrize("method", [ldce, cola_dce, quickpaint])
def test_each_method_flips_toybirds(run, bird_clf, images, method):
    made = [run(method, target, bird) for bird, target in ((0, 1), (3, 4))]
    assert bird_clf(images[[0, 3]]).argmax(1).tolist() == [0, 3]
    assert bird_clf(torch.stack([one.image for one in made])).argmax(1).tolist() == [1, 4]
    assert (made[0].image - images[0]).abs().mean() < 0.05
    record = json.loads(json.dumps(made[0].record() | made[0].settings))
    assert record["scale"] == 3 and ("concepts" in record) == (method is cola_dce)
    if method is cola_dce:
        control = run(method, concepts="random")
        assert record["carried"] > 0.55 > control.concepts.carried
        odds = bird_clf(torch.stack([made[0].image, control.image])).log_softmax(1)[:, 1]
        assert odds[0] > odds[1]


def test_your_own_concepts_are_the_only_ones(run, painter):
    assert painter.settings(concepts=7).concepts == (7,)
    assert sorted(run(cola_dce, concepts=(9, 4, 9), steps=1).concepts.channels.tolist()) == [4, 9]


def test_consensus_keeps_positions_within_the_angle():
    push = torch.tensor([[1.0, 1, 0, -1], [0.9, 1.1, 1, 0]]).view(1, 2, 1, 4)
    delta = torch.tensor([1.0, 0]).view(1, 2, 1, 1).expand(1, 2, 1, 4)
    assert consensus(1e-12 * push, delta, 45).any(1).flatten().int().tolist() == [1, 0, 0, 0]
    assert torch.equal(consensus(push, delta, 180), push)


@pytest.mark.parametrize("channels", [3, 4, 8, 16])
def test_the_suited_angle_passes_the_papers_share_of_random_pushes(channels):
    push, delta = seeded_noise((2, 1, channels, 200, 200), 0)
    passed = consensus(push, delta, suited_angle(channels)).any(1).float().mean()
    assert passed == pytest.approx(0.146, abs=0.012) and suited_angle(3) == 45


def test_focus_and_lean_by_hand():
    push = torch.tensor([[1.0, 1], [1, 1]]).view(1, 2, 1, 2)
    delta = torch.tensor([[3.0, 0], [0, 4]]).view(1, 2, 1, 2)  # lengths 0.6 and 0.8 of the whole
    assert torch.equal(focused(push, delta, 0, 0), push)
    assert focused(push, delta, 1, 0.5).flatten().tolist() == pytest.approx([0.6, 0.4, 0.3, 0.8])


def test_jitter_moves_the_picture_as_asked():
    image = seeded_noise((1, 3, 8, 8), 0)
    shifted = jittered(image, torch.tensor([0, 0, 2 / 8, 0]))  # by a pixel
    turned = jittered(image, torch.tensor([0, torch.pi / 2, 0, 0]))
    assert torch.allclose(shifted[..., :-1], image[..., 1:], atol=1e-5)
    assert torch.allclose(turned, image.rot90(1, (2, 3)), atol=1e-5)


def test_confining_undoes_only_the_faint_change():
    change = torch.full((1, 3, 56, 84), 0.01)
    change[..., :28] = 0.5
    kept = confined(change, 0.15)
    assert torch.equal(kept[..., :28], change[..., :28]) and not kept[..., 40:].any()
