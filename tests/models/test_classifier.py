from contextlib import nullcontext

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import cfxlib
from cfxlib import CfxError, Geometry, load_classifier
from cfxlib.data.toybirds import load_toybirds
from cfxlib.device import half_precision
from cfxlib.models.fitting import fine_tune, logistic_regression
from cfxlib.models.labels import known_labels
from cfxlib.models.predicting import predict


@pytest.mark.parametrize(
    ("name", "weights", "channels"),
    [("resnet18", "a1_in1k", 512), ("resnet50", "a1_in1k", 2048), ("vgg16", "tv_in1k", 512)],
)
def test_head_of_features_is_timms_whole_network(request, images, name, weights, channels):
    clf = request.getfixturevalue(name)
    cells = clf.features(images[:2])
    assert cells.shape == (2, channels, 7, 7)
    with torch.no_grad():
        expected = timm.create_model(f"{name}.{weights}", pretrained=True).eval()(
            clf.normalise(images[:2])
        )
    assert torch.allclose(clf.head(cells), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "size", "side"),
    [
        ("convnext_atto", 160, 5),
        ("efficientnet_b0", 128, 4),
        ("densenet121", 96, 3),
        ("vit_tiny_patch16_224", 224, 14),
        ("torchvision/mobilenet_v3_small", 256, 8),
    ],
)
def test_other_architectures_load_from_a_checkpoint_and_split(tmp_path, birds, name, size, side):
    torch.manual_seed(0)
    source, _, short = name.rpartition("/")
    network = (torchvision.models.get_model if source else timm.create_model)(short, num_classes=5)
    geometry = Geometry(size, size)
    images = torch.stack([sample.view(geometry).image for sample in birds.test[:2]])
    for module in network.modules():  # untrained statistics would squash every input to one output
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    network(images)
    torch.save({"state_dict": network.eval().state_dict(), "epoch": 3}, tmp_path / "own.pt")
    clf = load_classifier(
        name,
        checkpoint=tmp_path / "own.pt",
        geometry=geometry,
        mean=[0] * 3,
        std=[1] * 3,
        device="cpu",
    )
    cells = clf.features(images)
    assert cells.shape[2:] == (side, side)
    assert torch.allclose(clf.head(cells), network(images), atol=1e-4)
    edited = cells[:1].clone()
    edited[..., 1, 1] = cells[1, :, 2, 2]
    assert not torch.equal(clf.head(edited), clf.head(cells[:1]))


def test_a_transformers_folder_loads_with_its_classes_and_survives_saving(tmp_path, images):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}
    config = transformers.ResNetConfig(**sizes, id2label={0: "cat", 1: "dog"})
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(tmp_path / "own")
    transformers.ViTImageProcessor(image_mean=[0] * 3, image_std=[1] * 3).save_pretrained(
        tmp_path / "own"
    )
    clf = load_classifier(tmp_path / "own", device="cpu")
    assert clf.classes == ("cat", "dog")
    saved = load_classifier(clf.save(tmp_path / "saved"), device="cpu")
    weights = tmp_path / "own/model.safetensors"
    for one in (clf, saved, load_classifier(tmp_path / "own", checkpoint=weights, device="cpu")):
        assert torch.allclose(one(images), network(images).logits, atol=1e-5)


def test_a_split_with_a_path_around_it_is_refused_with_those_that_work():
    network = timm.create_model("resnet10t", num_classes=3)
    with pytest.raises(
        CfxError, match=r"cannot be split at 'layer4.0.conv1'.*layer3, .*layer4.0, layer4"
    ):
        load_classifier(network, split="layer4.0.conv1", geometry=Geometry(64, 64))


def test_the_users_module_comes_back_as_it_was(colour_network, swatch):
    colour_network.train()[3].register_forward_hook(lambda *_: None)
    colour_network[3].weight.grad = torch.ones(3, 3)
    before = [(m.training, len(m._forward_hooks), set(vars(m))) for m in colour_network.modules()]
    assert cfxlib.explain(
        colour_network, swatch("a.png", "red"), swatch("b.png", "blue"), method="goyal"
    ).flipped
    assert before == [
        (m.training, len(m._forward_hooks), set(vars(m))) for m in colour_network.modules()
    ]
    assert colour_network[3].weight.requires_grad and colour_network[3].weight.grad.eq(1).all()


def test_a_checkpoint_is_never_run_as_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(CfxError, match="could run code"):
        load_classifier("resnet18", checkpoint=tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


def test_classes_by_any_name(resnet18):
    for name in ("golden retriever", "GOLDEN_Retriever", "n02099601-golden_retriever", "207", 207):
        assert resnet18.class_index(name) == 207
    assert resnet18.class_index("maltese") == 153
    for name, message in {
        "golden retreiver": "Did you mean: golden retriever",
        "crane": "134.*517",
        1000: "0 to 999",
    }.items():
        with pytest.raises(CfxError, match=message):
            resnet18.class_index(name)


def test_a_wrong_model_name_gets_a_suggestion():
    with pytest.raises(CfxError, match="Did you mean: resnet50"):
        load_classifier("resnt50")


@pytest.mark.parametrize("classes", [2, 3])
def test_the_regression_minimises_its_stated_loss(classes):
    torch.manual_seed(0)
    labels = torch.arange(60) % classes
    inputs = 3 * torch.randn(60, 8) + labels[:, None] + 5
    fitted = logistic_regression(inputs, labels, penalty=2.0).requires_grad_()
    error = nn.functional.cross_entropy(
        inputs @ fitted[:, :-1].T + fitted[:, -1], labels, reduction="sum"
    )
    mean_square = inputs.var(0, correction=0).mean()
    (error + 2.0 * mean_square * fitted[:, :-1].square().sum() / 2).backward()
    assert fitted.grad.abs().max() < 0.02


def test_a_fitted_head_learns_and_survives_saving(resnet18, bird_clf, birds, images, tmp_path):
    labels = torch.tensor([sample.label for sample in birds.test])
    assert (
        predict(bird_clf, birds.test).argmax(1) == labels
    ).float().mean() > 0.5  # chance is 1/12
    assert resnet18(images).shape[1] == 1000 and not known_labels(resnet18, birds)
    loaded = load_classifier(bird_clf.save(tmp_path), device="cpu")
    assert loaded.classes == birds.classes
    assert torch.allclose(loaded(images), bird_clf(images), atol=1e-4)
    with pytest.raises(CfxError, match="holds a model already"):
        bird_clf.save(tmp_path)


def test_fine_tuning_trains_the_trunk_of_a_copy():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    clf, data = (
        load_classifier(network, geometry=Geometry(32, 32), device="cpu"),
        load_toybirds(4, 0),
    )
    labels = torch.tensor([sample.label for sample in data.train])
    tuned = fine_tune(clf, data, epochs=20, learning_rate=3e-3, batch_size=48)
    assert torch.equal(clf.network[0].weight, network[0].weight)
    assert not torch.equal(tuned.network[0].weight, network[0].weight)
    assert (predict(tuned, data.train).argmax(1) == labels).float().mean() > 0.25


def test_a_network_inside_wrappers_is_split_at_its_last_grid():
    layers = [nn.Conv2d(3, 4, 8, 8), nn.Sequential(nn.Conv2d(4, 4, 4, 4), nn.ReLU())]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    for _ in range(5):
        network = nn.Sequential(network)
    assert load_classifier(network).split == "0.0.0.0.0.1"


def test_rounding_once_gives_what_autocast_gives(bird_clf):
    with half_precision(bird_clf.device):
        expected = bird_clf(bird_clf.probe)
    torch.testing.assert_close(bird_clf.rounded()(bird_clf.probe), expected, atol=0, rtol=0)
    assert {weight.dtype for weight in bird_clf.network.parameters()} == {torch.float32}


@pytest.mark.parametrize("is_head_exact", [False, True])
def test_rounding_bears_tied_weights_and_a_layer_kept_in_32_bits(is_head_exact):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
            self.last.weight = self.first.weight

        def forward(self, images):
            hidden = self.first(images.mean((2, 3)))
            with torch.autocast("cpu", enabled=False) if is_head_exact else nullcontext():
                return self.last(hidden.float())

    clf = cfxlib.load_classifier(Own(), device="cpu")
    torch.testing.assert_close(clf.rounded()(clf.probe), clf(clf.probe), atol=0.05, rtol=0)
