"""Weights that the user gave are never refitted, and their outputs get the right names."""

import json
import shutil

import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, models, transforms

import cfxlib
from cfxlib import CfxError
from cfxlib.cli import main
from cfxlib.models.labels import accuracy, matched
from cfxlib.models.predicting import predict

PLAIN = {"mean": 0, "std": 1}


@pytest.fixture
def colours(tmp_path, swatch):
    """In ImageFolder's order, which is neither numeric nor blind to case: red, green, blue."""
    for name, colour in {"10": "red", "9": "lime", "B": "blue"}.items():
        for number in range(2):
            swatch(f"data/{name}/{number}.png", colour)
    return tmp_path / "data"


def test_unnamed_outputs_take_the_folders_in_imagefolders_order(colour_network, colours):
    clf, data = matched(cfxlib.load_classifier(colour_network, **PLAIN), colours)
    assert list(clf.classes) == datasets.ImageFolder(colours).classes
    assert torch.equal(clf.network[3].weight.cpu(), colour_network[3].weight) and not clf.fitted_on
    assert accuracy(clf, data) == {"value": 1, "right": 6, "of": 6, "drawn_from": 6, "mistakes": []}


def test_a_stray_folder_is_refused_or_passed_over_but_never_learnt(colour_network, colours, swatch):
    for number in range(2):
        swatch(f"data/misc/{number}.png", "grey")
    with pytest.raises(CfxError, match=r"has 3 classes, but data has 4 classes.*misc"):
        cfxlib.evaluate(colours, "goyal", colour_network)
    named = cfxlib.load_classifier(colour_network, classes=["10", "9", "B"], **PLAIN)
    clf, data = matched(named, colours)
    assert clf is named and "misc, which is no class of the model" in str(data)
    with pytest.raises(CfxError, match="are not the folders"):
        matched(cfxlib.load_classifier(colour_network, classes=["x", "y", "z"]), colours)


def test_only_a_stock_model_is_fitted_and_it_says_so(resnet18, bird_folders, swatch, tmp_path):
    result = cfxlib.explain(resnet18, data=bird_folders, method="scout")
    said = f"with a new last layer fitted to {bird_folders.name}"
    assert said in repr(result) and said in result.to_dict()["model"]["description"]
    assert said in result.figure().get_supxlabel().replace("\n", " ")
    for name in ("kuvasz", "Lhasa", "golden_retriever", "misc"):
        swatch(f"dogs/{name}/0.png", "grey")
    assert matched(resnet18, tmp_path / "dogs")[0] is resnet18
    with pytest.raises(CfxError, match="are not the folders"):  # once fitted, it is the user's
        matched(result.clf, tmp_path / "dogs")


def test_a_torchvision_data_set_gives_its_photos_labels_and_transform(colour_network, colours):
    steps = [transforms.Resize((64, 96)), transforms.ToTensor(), transforms.Normalize(0.2, 0.5)]
    folder = datasets.ImageFolder(colours, transforms.Compose(steps))

    class Own(torch.utils.data.Dataset):
        transform = folder.transform

        def __len__(self):
            return 6

        def __getitem__(self, index):
            path, label = folder.samples[index]
            return self.transform(Image.open(path)), label

    class Plural(Own):
        transform, transforms = None, folder.transform

        def __getitem__(self, index):
            path, label = folder.samples[index]
            return self.transforms(Image.open(path)), label

    tensors = TensorDataset(torch.eye(3)[..., None, None].expand(3, 3, 40, 64), torch.arange(3))
    filtered = datasets.ImageFolder(colours, folder.transform)
    filtered.samples = filtered.samples[1:]  # which leaves its `targets` as they were
    for source in (folder, Subset(folder, [5, 0, 2, 3]), filtered, Own(), Plural(), tensors):
        clf, data = matched(colour_network, source)
        theirs = colour_network(torch.stack([source[n][0] for n in range(len(source))]))
        ours = clf(torch.stack([sample.image(clf.geometry) for sample in data.samples]))
        assert torch.allclose(ours.cpu(), theirs, atol=1e-4)
        assert [s.label for s in data.samples] == [source[n][1] for n in range(len(source))]
    assert folder.transform.transforms == steps
    assert accuracy(*matched(colour_network, tensors))["value"] == 1
    with pytest.raises(CfxError, match="not normalised"):
        accuracy(*matched(colour_network, [(2 * image - 1, label) for image, label in tensors]))


def test_a_data_set_that_does_more_than_its_transform_is_refused(colour_network, colours):
    def as_opencv(path):
        return Image.merge("RGB", Image.open(path).split()[::-1])

    steps = transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor()])
    folder = datasets.ImageFolder(colours, steps, loader=as_opencv)
    with pytest.raises(CfxError, match="does more than its transform"):
        matched(colour_network, folder)
    with pytest.raises(CfxError, match="does more than its transform"):
        matched(colour_network, [(torch.ones(3, 64 + n, 64), n) for n in range(3)])
    given = cfxlib.load_classifier(colour_network, transform=lambda photo: steps(photo).flip(0))
    assert matched(given, folder)[0].channels == "BGR"


def test_photos_that_a_data_set_leaves_on_their_side_are_not_refused(
    colour_network, tmp_path, birds
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for number, bird in enumerate(birds.test[:3]):
        (tmp_path / str(number)).mkdir()
        bird.load().photo.resize((300, 200)).save(tmp_path / str(number) / "bird.jpg", exif=exif)
    folder = datasets.ImageFolder(tmp_path, models.ResNet18_Weights.DEFAULT.transforms())
    assert len(matched(colour_network, folder)[1].samples) == 3


@pytest.mark.parametrize("options", [[], ["--size", "224", "224"]], ids=["centre crop", "squash"])
def test_a_resnet_trained_in_plain_pytorch_is_the_one_explained(
    real_data, tmp_path, resnet18, options, capsys
):
    root, path = tmp_path / "ants-bees", tmp_path / "own.pt"
    for folder in real_data.glob("ants-bees/*/*/"):
        (copy := root / folder.parent.name / folder.name).mkdir(parents=True)
        for photo in sorted(folder.iterdir())[:25]:
            shutil.copy(photo, copy)
    crop = [transforms.Resize(256), transforms.CenterCrop(224)]
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [
        *([transforms.Resize((224, 224))] if options else crop),
        transforms.ToTensor(),
        normalise,
    ]
    train, val = (
        datasets.ImageFolder(root / s, transforms.Compose(steps)) for s in ("train", "val")
    )
    network = models.resnet18()
    network.load_state_dict(resnet18.network.state_dict())
    network.fc = torch.nn.Identity()
    with torch.no_grad():
        features = [
            network.eval()(torch.stack([image for image, _ in images])) for images in (train, val)
        ]
    torch.manual_seed(0)
    network.fc = torch.nn.Linear(512, 2)
    optimiser = torch.optim.Adam(network.fc.parameters(), 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        labels = torch.tensor(train.targets)
        torch.nn.functional.cross_entropy(network.fc(features[0]), labels).backward()
        optimiser.step()
    torch.save(network.state_dict(), path)
    theirs = network.fc(features[1]).softmax(1).detach()
    wrong = (theirs.argmax(1) != torch.tensor(val.targets)).nonzero()[:, 0].tolist()
    names = ["/".join(val.samples[n][0].split("/")[-3:]) for n in wrong]

    command = [
        "explain",
        val.samples[wrong[0]][0],
        "--model",
        "resnet18",
        "--checkpoint",
        str(path),
    ]
    command += ["--data", str(root), "--method", "scout", "--out", str(tmp_path / "out"), *options]
    assert main(command) == 0
    assert f"{1 - len(wrong) / 50:.1%} ({50 - len(wrong)} of 50 photos)" in capsys.readouterr().out
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["accuracy"]["mistakes"] == names and result["model"]["weights"] == "own.pt"
    assert result["label"] == result["target"] == val.classes[val.targets[wrong[0]]]
    assert result["probabilities"]["bees"] == pytest.approx(float(theirs[wrong[0], 1]), abs=1e-4)

    by_options = {"checkpoint": path, "geometry": cfxlib.Geometry((224, 224)) if options else None}
    for clf in (
        cfxlib.load_classifier("resnet18", **by_options),
        cfxlib.load_classifier(network, transform=val.transform),
    ):
        clf, data = matched(clf, root)
        gap = (predict(clf, data.test) - theirs).abs().max()
        assert gap < 1e-4 and accuracy(clf, data)["mistakes"] == names
