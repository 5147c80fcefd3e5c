import copy

import pytest
import torch

import cfxlib
from cfxlib.device import half_precision
from cfxlib.diffusion.sampler import paint
from cfxlib.diffusion.training import Recipe, train_diffusion
from cfxlib.methods import METHODS, method_settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def on_gpu(clf):
    return type(clf)(copy.deepcopy(clf.network), device=torch.device("cuda"), **clf.settings())


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vgg16"])
def test_cpu_and_gpu_give_the_same_edits(request, birds, images, name):
    clf = cfxlib.fit_head(request.getfixturevalue(name), birds)
    target, found = int(clf(images[3:]).argmax()), []
    for one in (clf, on_gpu(clf)):
        cells = one.features(images)
        edits = cfxlib.search_edits(one.head, cells[0], cells[3:], target).edits
        found.append([(edit.query_cell, edit.distractor_cell) for edit in edits])
    assert found[0] and found[0] == found[1]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_on_the_gpu(bird_clf, birds, method):
    cpu, gpu = (
        cfxlib.explain(clf, data=birds, method=method) for clf in (bird_clf, on_gpu(bird_clf))
    )
    assert (gpu.target, gpu.flipped) == (cpu.target, cpu.flipped)
    assert gpu._repr_png_()


def test_the_sampler_agrees_with_the_cpu(bird_clf, images):
    settings = method_settings("cola-dce", steps=3, half_precision=False)
    cpu, gpu = (
        paint(cfxlib.load_diffusion(device=clf.device), clf, images, [5] * 4, settings).images
        for clf in (bird_clf, on_gpu(bird_clf))
    )
    assert (cpu - gpu).abs().mean() < 5e-3


def test_half_precision_is_safe_for_encoding_and_training(birds, images, tmp_path):
    recipe = Recipe(64, None, autoencoder_steps=150, steps=5, width=32)
    model = cfxlib.load_diffusion(train_diffusion(birds, tmp_path, recipe, "cuda"), "cuda")
    with half_precision(model.device):
        half = model.decode(model.encode(images)).float()
    assert (half - model.decode(model.encode(images))).abs().mean() < 0.01
