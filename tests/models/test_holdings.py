"""Models as people hold them."""

import argparse
import copy
import json
from collections import defaultdict

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

import cfxlib
from cfxlib import CfxError, Geometry, load_classifier
from cfxlib.models.predicting import predict

RAW = {"geometry": Geometry(64, 64), "mean": 0, "std": 1}


class Net(nn.Module):
    def __init__(self, outputs=3, ending=lambda scores, features: scores, channels=3):
        super().__init__()
        torch.manual_seed(0)
        self.grid = nn.Sequential(nn.Conv2d(channels, 8, 16, 16), nn.ReLU())
        self.last, self.ending = nn.Linear(8, outputs), ending

    def forward(self, images):
        features = self.grid(images).mean((2, 3))
        return self.ending(self.last(features), features)


@pytest.fixture(scope="module")
def small(birds):
    return torch.stack([sample.image(Geometry(64, 64)) for sample in birds.test[:3]])


def check(clf, images, expected):
    assert torch.allclose(clf(images).softmax(1).cpu(), expected, atol=1e-4)
    assert torch.allclose(clf.head(clf.features(images)).softmax(1).cpu(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "ending",
    [
        lambda s, f: s.softmax(1),
        lambda s, f: s.log_softmax(1),
        lambda s, f: (s, f),
        lambda s, f: (f, s),
        lambda s, f: [s.argmax(1), s.softmax(1)],
        lambda s, f: {"features": f, "logits": s},
        lambda s, f: argparse.Namespace(loss=None, logits=s),
        lambda s, f: s[..., None, None],
        lambda s, f: s.squeeze(),
    ],
)
def test_scores_are_found_in_any_output_and_softmaxed_once(small, ending):
    check(load_classifier(Net(3, ending), **RAW), small, Net()(small).softmax(1))


@pytest.mark.parametrize(
    "ending",
    [
        lambda s, f: s,
        lambda s, f: s.squeeze(),
        lambda s, f: s.sigmoid(),
        lambda s, f: s.sigmoid().view(-1),
        lambda s, f: 1 / (1 + (-s).exp()),
    ],
)
def test_one_output_is_the_second_of_two_classes(small, ending):
    plain, network = Net(1), Net(1, ending)
    for one in (plain, network):
        one.last.bias.data += 0.5 - one.last(one.grid(small).mean((2, 3))).mean().item()
    second = plain(small).sigmoid()
    assert 0 < plain(small).min() < plain(small).max() < 1  # logits that look like probabilities
    check(load_classifier(network, **RAW), small, torch.cat([1 - second, second], 1))


def test_an_output_that_is_unclear_is_refused():
    for ending in (lambda s, f: (s[:, :2], f), lambda s, f: s.argmax(1)):
        with pytest.raises(CfxError, match="which of the network's outputs"):
            load_classifier(Net(3, ending), **RAW)


def test_grey_input_is_noticed(small):
    network, grey = Net(channels=1), torchvision.transforms.functional.rgb_to_grayscale(small)
    check(load_classifier(network, **RAW), small, network(grey).softmax(1))


@pytest.mark.parametrize(
    ("name", "options", "shape", "grid"),
    [
        ("resnet18", {}, (32, 32), (4, 4)),
        ("resnet18", {}, (96, 160), (3, 5)),
        ("vit_tiny_patch16_224", {"img_size": (64, 112), "depth": 2}, (64, 112), (4, 7)),
        (
            "swin_tiny_patch4_window7_224",
            {"img_size": (96, 128), "depths": (1,) * 4},
            (96, 128),
            (3, 4),
        ),
    ],
)
def test_small_and_oblong_input_is_split_and_explained(birds, name, options, shape, grid):
    create = torchvision.models.get_model if name == "resnet18" else timm.create_model
    torch.manual_seed(0)
    clf = cfxlib.fit_head(load_classifier(create(name, **options), geometry=Geometry(shape)), birds)
    result = cfxlib.explain(clf, birds.train[0], birds.train[1:12], method="goyal", shortlist=4)
    assert clf.grid == grid and result.flipped and result.photo.size == (256, 256)
    assert result._repr_png_().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_compiled_parallel_and_scripted_networks(small, tmp_path):
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=3).eval()
    expected, inner = network(small).softmax(1), copy.deepcopy(network)
    inner.layer1 = torch.compile(inner.layer1)
    torch.jit.script(network).save(tmp_path / "scripted.pt")
    traced = torch.jit.trace(network, small)
    for held in (
        torch.compile(network),
        inner,
        nn.DataParallel(network),
        traced,
        tmp_path / "scripted.pt",
    ):
        check(load_classifier(held, **RAW), small, expected)
    with pytest.raises(CfxError, match="give it as the model"):
        load_classifier("resnet18", checkpoint=tmp_path / "scripted.pt")


def test_any_function_is_explained_by_a_method_that_only_calls_it(swatch):
    def colours(images):
        return 4 * images.numpy().mean((2, 3))

    clf, photos = load_classifier(colours, **RAW), (swatch("a.png", "red"), swatch("b.png", "blue"))
    assert cfxlib.explain(clf, *photos, method=lambda clf, photo, others, target: others[0]).flipped
    with pytest.raises(CfxError, match=r"cannot be split.*graft needs no split"):
        cfxlib.explain(clf, *photos, method="goyal")
    with pytest.raises(CfxError, match="eval"):
        load_classifier(lambda images: nn.functional.dropout(9 * images.mean(3)[:, 0]), **RAW)


def test_a_function_around_a_network_in_training_mode_leaves_it_unharmed():
    network = nn.Sequential(nn.BatchNorm2d(3), Net())
    with pytest.raises(CfxError, match=r"^The function .*\.eval"):
        load_classifier(lambda images: network(images), **RAW)
    clf = load_classifier(network.eval().forward, **RAW)
    network.train()  # as after one more epoch in a notebook
    with pytest.raises(CfxError, match="eval"):
        clf(torch.ones(2, 3, 64, 64))
    assert network[0].running_mean.eq(0).all() and network[0].running_var.eq(1).all()
    network(torch.ones(2, 3, 64, 64))  # the user's own training goes on as ever
    assert network[0].running_mean.gt(0).all()


@pytest.mark.parametrize("classes", [1, 2, 3])
@pytest.mark.parametrize(
    "as_list",
    [
        lambda scores: scores.tolist(),
        lambda scores: list(scores.numpy()),
        lambda scores: list(scores.split(1)),
        lambda scores: [scores, torch.zeros(len(scores), 7)],
    ],
    ids=["numbers", "rows", "batches of one", "two outputs"],
)
def test_a_function_may_answer_with_a_list(as_list, classes):
    def scores(images):
        return 9 * images.mean((2, 3))[:, :classes] - 2

    options = RAW | {"classes": list("abc")[: max(2, classes)]}
    clf, plain = (load_classifier(f, **options) for f in (lambda x: as_list(scores(x)), scores))
    for count in (1, 2, 3):
        images = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(count))
        torch.testing.assert_close(clf(images), plain(images))


class Options(dict):
    """Like Lightning's `AttributeDict`."""


@pytest.mark.parametrize("kind", ["lightning", "timm", "compiled", "own loop"])
def test_training_checkpoints_give_their_weights(small, tmp_path, kind):
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=3).eval()
    state = network.state_dict()
    arguments = argparse.Namespace(
        crop_pct=1.0, img_size=64, mean=[0] * 3, std=[1] * 3, out=tmp_path
    )
    content = {
        "lightning": {
            "state_dict": {f"model.{k}": v for k, v in state.items()}
            | {"loss.weight": torch.ones(3)},
            "hyper_parameters": Options(lr=0.1, loss=nn.CrossEntropyLoss()),
            "callbacks": {Options: {"best": np.float64(0.9)}},
        },
        "timm": {
            "arch": "resnet18",
            "args": arguments,
            "state_dict": state,
            "metric": np.float32(9),
        },
        "compiled": {f"_orig_mod.module.{k}": v for k, v in state.items()},
        "own loop": {
            "net": state,
            "log": defaultdict(list, a=[1]),
            "class_to_idx": {"b": 1, "a": 0, "c": 2},
        },
    }[kind]
    torch.save(content, tmp_path / "best.ckpt")
    given = {} if kind == "timm" else RAW  # timm's says how it was preprocessed
    clf = load_classifier("resnet18", checkpoint=tmp_path / "best.ckpt", **given)
    assert clf.geometry.shape == (64, 64)
    assert torch.allclose(clf(small).cpu(), network(small), atol=1e-4)
    assert clf.classes == tuple("abc" if kind == "own loop" else "012")


def test_a_checkpoint_of_more_than_the_network_or_a_cut_one_is_refused(tmp_path):
    state = {f"backbone.{k}": v for k, v in torchvision.models.resnet18().state_dict().items()}
    torch.save(state | {"head.weight": torch.ones(2, 1000)}, path := tmp_path / "own.pt")
    with pytest.raises(CfxError, match=r"does not fit.*head\.weight"):
        load_classifier("resnet18", checkpoint=path)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(CfxError, match="Cannot read the checkpoint"):
        load_classifier("resnet18", checkpoint=path)
    torch.save(nn.Linear(2, 2), path)
    with pytest.raises(CfxError, match="could run code"):
        load_classifier("resnet18", checkpoint=path)


@pytest.mark.parametrize(
    "name", ["swin_tiny_patch4_window7_224", "deit_tiny_distilled_patch16_224"]
)
def test_timm_names_whose_layers_are_unusual(images, tmp_path, name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=4).eval()
    torch.save(network.state_dict(), tmp_path / "own.pt")
    clf = load_classifier(name, checkpoint=tmp_path / "own.pt", device="cpu")
    assert torch.allclose(clf(images[:1]), network(clf.normalise(images[:1])), atol=1e-4)


@pytest.mark.parametrize("kind", ["distilled", "softmax", "one logit", "last is not last"])
def test_fit_head_finds_the_layers_that_give_the_scores(birds, kind):
    torch.manual_seed(0)
    if kind == "distilled":
        network = timm.create_model("deit_tiny_distilled_patch16_224", img_size=64, depth=1)
    else:
        network = Net(
            1 if kind == "one logit" else 3, lambda s, f: s.softmax(1) if kind == "softmax" else s
        )
        network.unused = nn.Linear(8, 3)
    data = birds.subset([0, 6, 9])
    fitted = cfxlib.fit_head(load_classifier(network, **RAW), data, penalty=0.01)
    labels = torch.tensor([sample.label for sample in data.train])
    beliefs = predict(fitted, data.train)
    # At a logistic regression's optimum, each class gets as much probability as it has photos.
    assert beliefs.sum(0).tolist() == pytest.approx([10] * 3, abs=0.05)
    assert (beliefs.argmax(1) == labels).float().mean() > 0.45  # chance is 1/3


def test_a_card_of_format_1_opens_and_a_cut_one_is_named(bird_clf, images, tmp_path):
    card = bird_clf.save(tmp_path) / "classifier.json"
    kept = ("name", "classes", "mean", "std", "wordnet_ids")
    first = {key: json.loads(card.read_text())[key] for key in kept}
    first |= {"format": 1, "split": "layer4", "geometry": {"resize": 256, "crop": 224}}
    card.write_text(json.dumps(first))
    clf = load_classifier(tmp_path, device="cpu")
    assert (clf.split, clf.classes, clf.geometry) == ("layer4", bird_clf.classes, Geometry())
    assert torch.allclose(clf(images), bird_clf(images), atol=1e-4)
    for damaged in (json.dumps(first)[:90], "[]", json.dumps({"format": 1, "name": "resnet18"})):
        card.write_text(damaged)
        with pytest.raises(CfxError, match=r"classifier\.json is damaged"):
            load_classifier(tmp_path)


def test_a_saved_module_comes_back_with_its_names_and_preprocessing(small, tmp_path):
    folder = load_classifier(Net(), classes=["x", "y", "z"], **RAW).save(tmp_path)
    with pytest.raises(CfxError, match="only your code can build"):
        load_classifier(folder)
    blank = Net()
    blank.last.weight.data.zero_()
    clf = load_classifier(blank, checkpoint=folder / "model.safetensors")
    assert (clf.classes, clf.geometry) == (("x", "y", "z"), RAW["geometry"])
    check(clf, small, Net()(small).softmax(1))


def test_a_grid_past_the_limit_is_refused_with_those_that_work():
    with pytest.raises(CfxError, match=r"3,136 cells are over the limit.*layer4"):
        load_classifier("resnet18", split="layer1")
