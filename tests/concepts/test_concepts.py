import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import cfxlib
from cfxlib import Geometry
from cfxlib.concepts.channels import concept_layer, layer_gradient, log_odds, watching
from cfxlib.concepts.relevance import References, Relevance
from cfxlib.concepts.tracing import trace_concepts
from cfxlib.data.dataset import FileSample
from cfxlib.diffusion.cola_dce import concept_mask, conditioned, select_concepts
from cfxlib.plots.diffusion import painting_figure

COLOURS = ((0.0, 0.0, 0.5), (0.6, 0.1, 0.0))
LAYERS = {
    "resnet18": "layer4.1.conv1",
    "vgg16": "features.28",
    "vgg16_bn": "features.40",
    "vit": "norm",
}


@pytest.fixture(scope="module")
def vgg16_bn():
    torch.manual_seed(0)
    network = torchvision.models.vgg16_bn(num_classes=5, init_weights=False)
    return cfxlib.load_classifier(network, geometry=Geometry(64, 64), device="cpu")


@pytest.fixture(scope="module")
def vit():
    torch.manual_seed(0)
    return cfxlib.load_classifier(timm.create_model("vit_tiny_patch16_224", depth=2), device="cpu")


@pytest.mark.parametrize("name", LAYERS)
def test_masks_neither_leak_nor_distort(request, birds, name):
    clf = request.getfixturevalue(name)
    image = birds.test[0].view(clf.geometry).image[None]
    assert concept_layer(clf) == LAYERS[name]
    slope = layer_gradient(clf, image[0], 3, LAYERS[name])
    mask, leaf = concept_mask(slope, select_concepts(slope, 20), 0), image.clone().requires_grad_()
    assert mask.any((1, 2)).sum() == 20
    [plain] = torch.autograd.grad(clf(leaf).log_softmax(1)[0, 3], leaf)

    def gradient(mask):
        with watching(clf.network, LAYERS[name]) as seen:
            score = log_odds(clf(leaf), 3)[0]
        return torch.autograd.grad(conditioned(score, seen[0], mask), leaf)[0]

    assert not gradient(mask & False).any()
    through = gradient(mask)
    both = through + gradient(~mask)
    # Only in the ResNet does a path go around the layer; elsewhere the concepts add up to it all.
    gap = torch.dist(both / both.norm(), plain / plain.norm())
    assert through.any() and (gap > 0.1 if name == "resnet18" else gap < 1e-3)


def test_selection_and_spatial_masks_by_hand():
    network = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    # The gradient of class 1: 3 channels at 4 places, with sums of 1, -6 and 3.
    network[2].weight.data[1] = torch.tensor([9.0, -8, 0, 0, -4, -1, -1, 0, 1, 1, 0.7, 0.3])
    clf = cfxlib.load_classifier(network, geometry=Geometry(4, 4), device="cpu")
    slope = layer_gradient(clf, torch.zeros(3, 4, 4), 1, "0")
    assert select_concepts(slope, 2) == [1, 2]
    mask = concept_mask(slope, [1, 2], 0.4)
    assert mask.flatten().int().tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 0]
    with pytest.raises(cfxlib.CfxError, match="from 0 to 2"):
        concept_mask(slope, [3], 0.4)


@pytest.mark.parametrize("branches", [True, False], ids=["any batch", "batch size remembered"])
def test_carried_shares_by_hand(colour_network, branches):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool, self.last = colour_network[:2], colour_network[3]

        def forward(self, images):
            return self.last(self.pool(images).view(len(images), 3))

    # The log odds of class 1 are red + 4 green - 2 blue, as the other two logits are constant.
    colour_network[3].weight.data = torch.tensor([[0.0, 0, 0], [1, 4, -2], [0, 0, 0]])
    network, layer = (colour_network, "0") if branches else (Remembering(), "pool.0")
    clf = cfxlib.load_classifier(network, mean=(0, 0, 0), std=(1, 1, 1), device="cpu")
    photo, changed = (torch.tensor(c)[:, None, None].repeat(1, 224, 224) for c in COLOURS)
    traced = trace_concepts(clf, photo, changed, 1, k=2, layer=layer)
    assert traced.channels.tolist() == [2, 0]  # green has the steepest gradient, but moved least
    assert traced.shares.tolist() == pytest.approx([0.5, 0.3], abs=1e-3)
    assert traced.record()["carried"] == pytest.approx(0.8, abs=1e-3)
    assert traced.record()["concepts"][0]["gradient"] == pytest.approx(-2, abs=1e-3)
    assert trace_concepts(clf, photo, changed, 1, 2, layer, [1, 0]).channels.tolist() == [0, 1]
    assert trace_concepts(clf, photo, photo, 1, layer=layer).carried == 0
    # A photo on the verge of flipping, and a change that takes it further away.
    colour_network[3].bias.data = torch.tensor([0.0, -0.01, -99])
    clf = cfxlib.load_classifier(network, mean=(0, 0, 0), std=(1, 1, 1), device="cpu")
    worse = torch.tensor([0.3, 0, 0.5])[:, None, None].repeat(1, 224, 224)
    assert trace_concepts(clf, 0 * worse, worse, 1, 1, layer).carried == pytest.approx(
        0.3, abs=1e-3
    )


def test_any_pair_of_pictures_gets_a_concept_figure(bird_clf, images):
    target = int(bird_clf(images[1:2]).argmax())
    traced = trace_concepts(bird_clf, images[0], images[1], target, k=512, layer="layer4.0")
    assert traced.carried == pytest.approx(1, abs=1e-3)  # nothing goes around a whole block
    figure = painting_figure(bird_clf, images[0], images[1], target, traced, shown=1)
    assert f"of concept {int(traced.channels[0])}" in figure.axes[3].texts[0].get_text()


@pytest.mark.parametrize("shape", [(2, 2, 3), (4, 3)], ids=["channels last", "tokens"])
def test_concepts_are_channels_in_any_layout(shape):
    class Layout(nn.Module):
        def forward(self, maps):
            return maps.permute(0, 2, 3, 1).reshape(-1, *shape)

    network = nn.Sequential(nn.AvgPool2d(2), Layout(), nn.Flatten(), nn.Linear(12, 2))
    network[3].weight.data[1] = torch.tensor([0.0, 0, 1, 0, -2, 1, 0, -2, 1, 0, -2, 1])
    clf = cfxlib.load_classifier(network, split="0", geometry=Geometry(4, 4), device="cpu")
    slope = layer_gradient(clf, torch.zeros(3, 4, 4), 1, "1")
    assert slope.sum((1, 2)).tolist() == [0, -6, 4]
    assert slope[1].tolist() == [[0, -2], [-2, -2]]


@pytest.mark.parametrize("name", ["resnet18", "vgg11"])
def test_lrp_conserves_the_logit(images, name):
    torch.manual_seed(0)
    network = torchvision.models.get_model(
        name, num_classes=20, **{"init_weights": False} if "vgg" in name else {}
    )
    for parameter_name, parameter in network.named_parameters():
        if parameter_name.endswith("bias"):  # biases absorb relevance
            parameter.data.zero_()
        elif parameter.ndim == 4 or "classifier" in parameter_name:
            parameter.data *= 2.4 if "vgg" in name else 1
    clf = cfxlib.load_classifier(network, geometry=Geometry(64, 64), device="cpu")
    image = images[:1, :, 80:144, 80:144]
    relevance, logit = (
        Relevance(clf, "layer4.0" if name == "resnet18" else ""),
        float(clf(image).max()),
    )
    assert relevance.encode(image)[0][0, 1].sum() == pytest.approx(logit, rel=0.05)
    with torch.no_grad(), watching(clf.network, relevance.layer) as seen:
        clf(image)
    activations = seen[0][0].detach().clamp(min=0).sum((1, 2))
    heat = relevance.heatmaps(image, int(activations.argmax()))
    assert heat.sum() == pytest.approx(float(activations.max()), rel=0.05)


def test_where_shows_the_surplus_in_the_picture_that_has_it(colour_clf):
    pictures = torch.zeros(2, 3, 224, 224)
    pictures[:, 1, :64, :64] = 1  # green that both have
    pictures[0, 1, 160:192, 96:128] = 0.5
    pictures[1, 0, :32, 192:] = 1  # a larger change, of another concept
    richer, heat = cfxlib.trace_concepts(colour_clf, *pictures, 0).where(1)
    assert richer == 0 and heat[176, 112] == pytest.approx(heat.max()) and heat[:100].max() < 1e-9
    assert heat.sum() == pytest.approx(0.5, rel=0.01)  # all of that one cell's surplus


def test_a_concepts_picture_is_cropped_to_its_evidence(colour_clf, swatch):
    paths = [swatch(f"{n}.png", "black") for n in range(2)]
    with Image.open(paths[1]) as photo:
        photo.paste("lime", (170, 40, 230, 100))
        photo.paste("#d00", (20, 160, 80, 220))  # fainter, so that the class stays green
        photo.save(paths[1])
    samples = [FileSample(name=path.name, label=0, train=True, path=path) for path in paths]
    for channel, among in ((1, samples), (0, samples[1:])):
        [picture] = References(colour_clf, among).pictures(channel, count=1)
        assert picture[channel].mean() > 0.35  # the patch is 7% of the photo
