import pytest
import torch
import transformers
from torchvision.transforms.functional import normalize

from cfxlib import CfxError, load_dataset
from cfxlib.data.geometry import resized
from cfxlib.models.classifier import IMAGENET_MEAN, IMAGENET_STD
from cfxlib.models.hub import hub_weights
from cfxlib.models.parts import DINO, objectness, patch_features
from cfxlib.models.segmenter import Segmenter, _official

CPU = torch.device("cpu")


def iou(masks, views):
    truth = torch.stack([view.mask for view in views])
    return ((masks & truth).sum((1, 2)) / (masks | truth).sum((1, 2))).mean()


def test_sam_on_the_annotated_dogs(real_data):
    views = [sample.view() for sample in load_dataset(real_data / "stanford-extra").samples]
    assert len(views) == 25
    assert iou(Segmenter().masks(views, CPU), views) >= 0.85


def test_masks_need_no_annotations(birds):
    views = [sample.view() for sample in birds.test[:3]]
    assert iou(Segmenter().masks(views, CPU, keypoints=False), views) > 0.6
    inside = objectness(*patch_features([view.image for view in views], CPU))
    assert iou(resized(inside[:, None], 224)[:, 0] > 0.5, views) > 0.4


def test_an_official_checkpoint_gives_the_hubs_masks(birds, tmp_path):
    state = {_official(key): value for key, value in hub_weights(Segmenter.weights).items()}
    torch.save(state, tmp_path / "sam_vit_b.pth")
    views = [birds.test[0].view()]
    own = Segmenter(str(tmp_path / "sam_vit_b.pth"), 128).masks(views, CPU)
    assert own.any() and torch.equal(own, Segmenter(size=128).masks(views, CPU))
    (tmp_path / "sam_vit_b.pth").unlink()
    with pytest.raises(CfxError, match="multiple of 16"):
        Segmenter(size=200)


def test_patches_are_those_of_the_untouched_dinov2(images, empty_cache):
    model = transformers.Dinov2Model.from_pretrained(DINO).eval()
    inputs = normalize(resized(images[:2], 196), IMAGENET_MEAN, IMAGENET_STD)
    patches, _ = patch_features(images[:2], torch.device("cpu"))
    assert torch.allclose(patches.flatten(2).mT, model(inputs).last_hidden_state[:, 1:], atol=2e-3)
