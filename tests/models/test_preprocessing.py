"""Whatever the preprocessing, the probabilities are those of the user's own pipeline."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms as v1
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor

from cfxlib import CfxError, Geometry, load_classifier
from cfxlib.models.predicting import predict
from cfxlib.target_choice import as_samples

NORMALISE = v1.Normalize([0.6, 0.5, 0.4], [0.2, 0.3, 0.25])


def letterbox(photo):
    return v1.ToTensor()(ImageOps.pad(photo, (96, 96), color=(114, 114, 114)))


TRANSFORMS = {
    "centre crop": v1.Compose([v1.Resize(110), v1.CenterCrop(96), v1.ToTensor(), NORMALISE]),
    "squash": v1.Compose([v1.Resize((96, 96)), v1.ToTensor(), NORMALISE]),
    "not square": v1.Compose([v1.Resize((64, 128), 3), v1.ToTensor()]),
    "aliased tensor": v1.Compose([v1.ToTensor(), v1.Resize((80, 80), antialias=False), NORMALISE]),
    "v2": v2.Compose([v2.ToImage(), v2.Resize((72, 72)), v2.ToDtype(torch.float32, True)]),
    "crop alone": v1.Compose([v1.CenterCrop(128), v1.ToTensor()]),
    "grey": v1.Compose(
        [v1.Grayscale(), v1.Resize((32, 32)), v1.ToTensor(), v1.Normalize(0.3, 0.2)]
    ),
    "grey thrice": v1.Compose([v1.Grayscale(3), v1.Resize((64, 64)), v1.ToTensor(), NORMALISE]),
    "Caffe": lambda p: pil_to_tensor(p.resize((64, 64))).flip(0) - torch.tensor([[[104.0]]]),
    "green channel": lambda p: v1.ToTensor()(p.resize((64, 64)))[[1, 1, 1]],
    "GRB": lambda p: v1.ToTensor()(p.resize((64, 64)))[[1, 0, 2]],
    "faded": lambda p: v1.functional.adjust_saturation(v1.ToTensor()(p.resize((64, 64))), 0.2),
    "letterbox": letterbox,
    "preset": ResNet50_Weights.IMAGENET1K_V2.transforms(),
    "timm": timm.data.create_transform(96, crop_pct=0.9, interpolation="bicubic", std=(0.5,) * 3),
    "timm border": timm.data.create_transform(96, crop_pct=1.0, crop_mode="border"),
}
NOT_PLAIN = ["letterbox", "green channel", "faded"]


@pytest.fixture(scope="module")
def photos(birds):
    sizes = [(500, 375), (333, 481), (257, 256)]
    return [s.load().photo.resize(size) for s, size in zip(birds.test, sizes, strict=False)]


def sensitive(inputs):
    """A network that notices any shift of its input, with logits of a usual size."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(len(inputs), 4, 4, 4), nn.Flatten(), nn.LazyLinear(5))
    spread = network(inputs[None]).std().item()
    network[2].weight.data *= 2 / spread
    return network.eval().requires_grad_(False)


def gap(clf, photos, theirs):
    ours = clf(torch.stack([clf.geometry.image(photo) for photo in photos])).softmax(1).cpu()
    return (ours - theirs.softmax(1)).abs().max()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_any_transform_gives_its_own_probabilities(photos, name):
    inputs = torch.stack([TRANSFORMS[name](photo) for photo in photos])
    network = sensitive(inputs[0])
    clf = load_classifier(network, transform=TRANSFORMS[name])
    assert gap(clf, photos, network(inputs)) < 1e-3


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_point_of_the_photo_is_found_in_what_the_model_sees(name):
    geometry = load_classifier(lambda x: x.mean(3)[:, 0, :2], transform=TRANSFORMS[name]).geometry
    mask = np.zeros((300, 420), bool)
    mask[105:145, 225:265] = True
    [point] = geometry.points(np.array([[245, 125, 0]]), (420, 300))
    assert torch.dist(geometry.mask(mask).nonzero().float().mean(0).flip(0) + 0.5, point[:2]) < 1.2


def test_pipelines_that_decode_in_their_own_way(photos):
    of_tensors = v2.Compose([v2.Resize((48, 48)), v2.ToDtype(torch.float32, True)])
    of_grey = v1.Compose([v1.Resize((28, 28)), v1.ToTensor(), v1.Normalize([0.5], [0.5])])
    tripled = v1.Compose([of_grey, lambda x: x.repeat(3, 1, 1), NORMALISE])
    grey = ImageOps.grayscale
    for transform, decode in ((of_tensors, pil_to_tensor), (of_grey, grey), (tripled, grey)):
        inputs = torch.stack([transform(decode(photo)) for photo in photos])
        clf = load_classifier(network := sensitive(inputs[0]), transform=transform)
        assert gap(clf, photos, network(inputs)) < 1e-3


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (v1.Compose([v1.Resize((64, 64)), v1.RandomHorizontalFlip(), v1.ToTensor()]), "random"),
        (v1.Compose([v1.Resize((64, 64)), v1.ColorJitter(hue=0.05), v1.ToTensor()]), "random"),
        (v1.Compose([v1.Resize(64), v1.ToTensor()]), "one shape"),
        (v1.Compose([v1.ToTensor(), NORMALISE]), "start it with Resize"),
        (v1.Resize((64, 64)), "into a .* tensor"),
        (lambda p: (x := letterbox(p)) / x.std(), "fixed mean and std"),
    ],
)
def test_a_transform_that_cannot_be_followed_is_refused(colour_network, transform, cause):
    with pytest.raises(CfxError, match=cause):
        load_classifier(colour_network, transform=transform)


def test_transforms_that_differ_only_in_colour_share_no_cached_answer(colour_network, swatch):
    def vivid(strength):
        saturate = partial(v1.functional.adjust_saturation, saturation_factor=strength)
        return v1.Compose([v1.Resize((64, 64)), saturate, v1.ToTensor()])

    path = swatch("dull.png", (140, 110, 100))
    for transform in (vivid(1), vivid(2)):
        clf = load_classifier(colour_network, transform=transform, device="cpu")
        own = colour_network(transform(Image.open(path))[None]).softmax(1)
        assert torch.allclose(predict(clf, as_samples(path)), own, atol=1e-5)


def test_a_timm_module_brings_its_preprocessing_even_inside_a_wrapper(photos):
    torch.manual_seed(0)
    network = timm.create_model("vit_tiny_patch16_384", depth=1, num_classes=3).eval()
    network.head.weight.data *= 30
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    theirs = network(torch.stack([transform(photo) for photo in photos]))
    for held in (network, nn.Sequential(network)):
        clf = load_classifier(held)
        assert clf.mean == (0.5, 0.5, 0.5) and gap(clf, photos, theirs) < 1e-3


def test_names_bring_their_preprocessing_and_the_protocol_keeps_the_papers(photos, tmp_path, birds):
    from cfxlib.evaluation.protocol import with_papers_geometry

    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    theirs = network(torch.stack([transform(photo) for photo in photos]))
    assert gap(clf := load_classifier("resnet18"), photos, theirs) < 1e-4
    assert gap(load_classifier(clf.save(tmp_path / "kept")), photos, theirs) < 1e-4
    assert with_papers_geometry("resnet18").geometry == Geometry(256, 224)
    assert with_papers_geometry(clf) is clf

    torch.save(torchvision.models.resnet18(num_classes=2).state_dict(), tmp_path / "own.pt")
    torch.save(torchvision.models.efficientnet_b1(num_classes=2).state_dict(), tmp_path / "b1.pt")
    assert load_classifier("resnet18", checkpoint=tmp_path / "own.pt").geometry == Geometry()
    for tag, plain in {
        "": Geometry(255, 240),
        ".IMAGENET1K_V1": Geometry(256, 240, "bicubic"),
    }.items():
        own = load_classifier(f"torchvision/efficientnet_b1{tag}", checkpoint=tmp_path / "b1.pt")
        assert own.geometry.plain == plain


def test_a_transformers_model_brings_its_processor_and_takes_its_own_file(photos, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "image_size": 384, "patch_size": 32, "initializer_range": 0.3}
    processor = transformers.ViTImageProcessor(size={"height": 384, "width": 384})
    inputs = processor(photos, return_tensors="pt")["pixel_values"]
    for name, labels in {"base": "abcdefg", "tuned": "zxy"}.items():
        config = transformers.ViTConfig(**sizes, id2label=dict(enumerate(labels)))
        network = transformers.ViTForImageClassification(config).eval()
        network.save_pretrained(tmp_path / name)
        processor.save_pretrained(tmp_path / name)
    torch.save(network.state_dict(), tmp_path / "state.pt")
    file = tmp_path / "tuned/model.safetensors"
    for clf in (
        load_classifier(tmp_path / "tuned"),
        load_classifier(str(file)),
        load_classifier(tmp_path / "base", checkpoint=file),
        load_classifier(tmp_path / "base", checkpoint=tmp_path / "state.pt"),
        load_classifier(
            load_classifier(tmp_path / "base", checkpoint=file).save(tmp_path / "kept")
        ),
        load_classifier(network, transform=processor),
        load_classifier(type(network).from_pretrained(tmp_path / "tuned")),
    ):
        assert gap(clf, photos, network(inputs).logits) < 1e-3
    assert clf.grid == (12, 12)
    assert load_classifier(tmp_path / "base", checkpoint=file).classes == ("z", "x", "y")
    (tmp_path / "tuned/preprocessor_config.json").unlink()
    with pytest.raises(CfxError, match="holds no image processor"):
        load_classifier(tmp_path / "tuned")


@pytest.mark.parametrize("name", ["centre crop", "not square", "Caffe", "grey thrice", *NOT_PLAIN])
def test_a_saved_classifier_keeps_its_transform_or_asks_for_it(photos, tmp_path, name):
    torch.manual_seed(0)
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), tmp_path / "own.pt")
    clf = load_classifier("resnet18", checkpoint=tmp_path / "own.pt", transform=TRANSFORMS[name])
    theirs = clf(torch.stack([clf.geometry.image(photo) for photo in photos])).cpu()
    folder, again = clf.save(tmp_path / "kept"), {}
    if name in NOT_PLAIN:
        with pytest.raises(CfxError, match="give it again"):
            load_classifier(folder)
        again = {"transform": TRANSFORMS[name]}
    assert gap(load_classifier(folder, **again), photos, theirs) < 2e-3


def test_a_change_is_put_back_at_the_photos_size_and_nowhere_else(photos):
    for geometry in (Geometry(), Geometry((64, 128))):
        photo = photos[0].resize((1500, 1100))
        wanted, (left, top, right, bottom) = geometry.image(photo), geometry.box(photo.size)
        wanted[:, 16:48, 32:64] = geometry.image(photos[1])[:, 20:52, 50:82].flip(0)
        whole = geometry.put_back(photo, wanted)
        assert whole.size == photo.size and (geometry.image(whole) - wanted).abs().mean() < 2e-3
        rows, columns = (np.asarray(whole) != np.asarray(photo)).any(2).nonzero()
        across, down = (right - left) / geometry.shape[1], (bottom - top) / geometry.shape[0]
        assert left + 32 * across <= columns.min() and columns.max() <= left + 64 * across
        assert top + 16 * down <= rows.min() and rows.max() <= top + 48 * down
        assert isinstance(whole, Image.Image)
