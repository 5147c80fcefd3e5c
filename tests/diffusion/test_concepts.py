from dataclasses import replace

import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import cfxlib
from cfxlib import Geometry
from cfxlib.data.dataset import FileSample
from cfxlib.diffusion.concepts import class_gradient, concept_layer, select_concepts
from cfxlib.diffusion.relevance import References, Relevance
from cfxlib.diffusion.targets import choose_target, near_miss, neighbours, path_length

TARGET = torch.tensor([3])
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
    concepts = select_concepts(clf, image, TARGET, k=20)
    assert concepts.mask.any((2, 3)).sum() == 20

    def gradient(mask):
        return class_gradient(clf, image, TARGET, replace(concepts, mask=mask))[0].flatten()

    leaf = image.clone().requires_grad_()
    plain = torch.autograd.grad(clf(leaf).log_softmax(1)[0, 3], leaf)[0].flatten()
    assert not gradient(concepts.mask & False).any()
    assert gradient(concepts.mask).any()
    assert torch.dist(*(g / g.norm() for g in (gradient(concepts.mask | True), plain))) < 1e-3
    if name != "resnet18":  # nothing goes around these layers, so the concepts add up to it all
        both = gradient(concepts.mask) + gradient(~concepts.mask)
        assert torch.dist(both / both.norm(), plain / plain.norm()) < 1e-3


def test_selection_and_spatial_masks_by_hand():
    network = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    # The gradient of class 1: 3 channels at 4 places, with sums of 1, -6 and 3.
    network[2].weight.data[1] = torch.tensor([9.0, -8, 0, 0, -4, -1, -1, 0, 1, 1, 0.7, 0.3])
    clf = cfxlib.load_classifier(network, geometry=Geometry(4, 4), device="cpu")
    image, target = torch.rand(1, 3, 4, 4), torch.tensor([1])
    concepts = select_concepts(clf, image, target, k=2, spatial=0.4)
    assert (concepts.channels.tolist(), concepts.gradients.tolist()) == ([[1, 2]], [[-6, 3]])
    assert concepts.mask.flatten().int().tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 0]
    assert select_concepts(clf, image, target, channels=[0, 2]).channels.tolist() == [[2, 0]]
    with pytest.raises(cfxlib.CfxError, match="from 0 to 2"):
        select_concepts(clf, image, target, channels=[3])


@pytest.mark.parametrize("shape", [(2, 2, 3), (4, 3)], ids=["channels last", "tokens"])
def test_concepts_are_channels_in_any_layout(shape):
    class Layout(nn.Module):
        def forward(self, maps):
            return maps.permute(0, 2, 3, 1).reshape(-1, *shape)

    network = nn.Sequential(nn.AvgPool2d(2), Layout(), nn.Flatten(), nn.Linear(12, 2))
    network[3].weight.data[1] = torch.tensor([0.0, 0, 1, 0, -2, 1, 0, -2, 1, 0, -2, 1])
    clf = cfxlib.load_classifier(network, split="0", geometry=Geometry(4, 4), device="cpu")
    concepts = select_concepts(clf, torch.rand(1, 3, 4, 4), torch.tensor([1]), 2, 0.4, "1")
    assert (concepts.channels.tolist(), concepts.gradients.tolist()) == ([[1, 2]], [[-6, 4]])
    assert concepts.places[0, 0].tolist() == [[0, 1], [1, 1]]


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
    assert relevance.heatmaps(image).sum() == pytest.approx(logit, rel=0.05)
    concept = int(relevance.encode(image)[0][0, 1].argmax())
    share = float(relevance.encode(image)[0][0, 1, concept])
    assert relevance.heatmaps(image, concept).sum() == pytest.approx(share, rel=0.05)


def test_near_miss_skips_the_own_class():
    encodings, predictions = torch.tensor([[0.1], [5], [2], [-3]]), torch.tensor([7, 1, 2, 3])
    assert near_miss(torch.zeros(1), 7, encodings, predictions) == 2


def test_wordnet_neighbours(resnet18, bird_clf, birds):
    assert path_length("n01530575", "n01531178") == 2  # brambling, finch, goldfinch
    assert path_length("n02099601", "n02099712") == 2  # golden, retriever, Labrador
    found = neighbours(resnet18, None, resnet18.class_index("golden retriever"))
    assert len(found) == 4 and all("retriever" in resnet18.classes[label] for label in found)
    assert neighbours(bird_clf, birds, 3) == [4, 5]


@pytest.mark.parametrize("kind", ["activation", "attribution"])
def test_the_near_miss_of_a_purplish_red_is_blue(colour_clf, swatch, kind):
    colours = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (100, 0, 130)}
    paths = {name: swatch(f"{name}.png", colour) for name, colour in colours.items()}
    samples = [FileSample(name=name, label=0, train=True, path=p) for name, p in paths.items()]
    image = colour_clf.geometry.image(swatch("query.png", (160, 0, 120)))
    assert choose_target(kind, colour_clf, image, References(colour_clf, samples), None, 0) == 2


def test_a_concepts_picture_is_cropped_to_its_evidence(colour_clf, swatch):
    paths = [swatch(f"{n}.png", "black") for n in range(2)]
    with Image.open(paths[1]) as photo:
        photo.paste("lime", (170, 40, 230, 100))
        photo.save(paths[1])
    samples = [FileSample(name=path.name, label=0, train=True, path=path) for path in paths]
    [picture] = References(colour_clf, samples).pictures(channel=1, count=1)
    assert picture[1].mean() > 0.35  # the patch is 7% of the photo
