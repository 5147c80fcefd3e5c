"""The GPU gives what the CPU does. No assertion needs trained weights but the package's own."""

import copy
import os
from dataclasses import replace

import pytest
import torch

import cfxlib
from cfxlib.concepts.relevance import Relevance
from cfxlib.data.geometry import resized
from cfxlib.device import full_precision, half_precision
from cfxlib.diffusion.sampler import paint, seeded_noise
from cfxlib.diffusion.training import Recipe, train_diffusion
from cfxlib.evaluation.judging import TOYBIRDS_JUDGE
from cfxlib.method_names import METHODS

GPU = os.environ.get("CFX_DEVICE", "cuda")  # "cpu" rehearses these tests
IS_PRESENT = torch.cuda.is_available() or "CFX_DEVICE" in os.environ
pytestmark = pytest.mark.skipif(not IS_PRESENT, reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def bird_clf():
    return cfxlib.load_classifier(TOYBIRDS_JUDGE, device="cpu")


def on_gpu(clf):
    return replace(clf, network=copy.deepcopy(clf.network), device=torch.device(GPU))


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vgg16"])
def test_cpu_and_gpu_give_the_same_edits(request, images, name):
    clf, found = request.getfixturevalue(name), []
    target = int(clf(images[:1]).argmin())  # far off, so that every step has an edit to find
    for one in (clf, on_gpu(clf)):
        cells = one.features(images)
        edits = cfxlib.search_edits(one.head, cells[0], cells[3:], target, max_edits=2).edits
        found.append([(edit.query_cell, edit.distractor_cell) for edit in edits])
    assert found[0] and found[0] == found[1]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_from_an_empty_cache_and_repeats(bird_clf, birds, method, empty_cache):
    clf, few = on_gpu(bird_clf), birds.subset([3, 4, 5])
    gpu, again = (cfxlib.explain(clf, data=few, method=method) for _ in range(2))
    assert gpu.image.equal(again.image)
    assert gpu.after[gpu.target_index] > gpu.before[gpu.target_index] or gpu.edits
    assert gpu._repr_png_() and gpu.to_dict()
    assert torch.allclose(bird_clf(gpu.image[None]).softmax(1)[0], gpu.after, atol=1e-3)


def test_a_users_module_is_fitted_compared_and_surveyed_on_the_gpu(bird_clf, birds, empty_cache):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = copy.deepcopy(bird_clf.network)

        def forward(self, images):
            return {"probabilities": self.body(images).softmax(1)}

    def fade(clf, photo, distractors, target):
        return photo.lerp(distractors[0], 0.9)

    clf = cfxlib.fit_head(cfxlib.load_classifier(Own(), device=GPU), birds)
    table = cfxlib.compare(birds, ["goyal", fade], clf, limit=4, judge="resnet18")
    assert table.flip_rate["goyal"] == 1 and table.fid["fade"] > 0
    assert cfxlib.survey(clf, birds.train[0::12][:3], birds.train[6::12]).heat.sum() > 0.99


def test_the_users_choice_of_tf32_changes_no_answer(bird_clf, images):
    clf = on_gpu(bird_clf)
    torch.set_float32_matmul_precision("high")
    try:
        assert torch.allclose(clf.head(clf.features(images)).cpu(), bird_clf(images), atol=2e-4)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_sampler_agrees_with_the_cpu(bird_clf, images):
    painted = []
    for clf in (bird_clf, on_gpu(bird_clf)):
        model = cfxlib.load_diffusion(device=clf.device)
        settings = model.settings("cola-dce", steps=3, half_precision=False)
        with full_precision():  # else the denoiser rounds to TF32
            painted.append(paint(model, clf, images, [5] * 4, settings).images)
    # On any device, a last digit can tip the consensus filter and so alter one picture.
    gap, change = ((painted[0] - other).abs().mean((1, 2, 3)) for other in (painted[1], images))
    assert (gap < change / 100).sum() >= 3


@pytest.mark.parametrize("size", [(224, 224), (40, 56), (100, 30)])
def test_a_resize_and_its_gradient_are_the_cpus(size):
    images, weights = (seeded_noise((2, 3, *shape), 0) for shape in ((64, 80), size))
    found = []
    for leaf in (images.to(device, copy=True).requires_grad_() for device in ("cpu", GPU)):
        output = resized(leaf, size).cpu()
        found.append([output, torch.autograd.grad(output, leaf, weights)[0].cpu()])
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_relevance_agrees_with_the_cpu(resnet18, images):
    cpu, gpu = (Relevance(clf).encode(images)[0] for clf in (resnet18, on_gpu(resnet18)))
    assert ((cpu - gpu).norm(dim=2) < 0.01 * cpu.norm(dim=2)).all()


def test_half_precision_is_safe_for_encoding_and_training(birds, images, tmp_path):
    recipe = Recipe(64, None, autoencoder_steps=150, steps=5, width=32)
    model = cfxlib.load_diffusion(train_diffusion(birds, tmp_path, recipe, GPU), GPU)
    with half_precision(model.device):
        half = model.decode(model.encode(images)).float()
    assert (half - model.decode(model.encode(images))).abs().mean() < 0.01
