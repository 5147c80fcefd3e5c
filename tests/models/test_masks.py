import pytest
import segment_anything
import torch
import transformers
from torch.nn.functional import interpolate
from torchvision.transforms.functional import normalize

from cfxlib import CfxError, Geometry, load_dataset
from cfxlib.data.geometry import resized
from cfxlib.models.classifier import IMAGENET_MEAN, IMAGENET_STD
from cfxlib.models.parts import DINO, objectness, patch_features
from cfxlib.models.segmenter import Segmenter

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


def test_the_renamed_weights_segment_as_transformers_own_sam_does(birds):
    view, size = birds.test[0].view(Geometry(224, 224)), 224
    theirs = transformers.SamModel.from_pretrained(Segmenter.weights).eval()
    encoder, prompts = theirs.vision_encoder, theirs.prompt_encoder
    shrunk = interpolate(encoder.pos_embed.permute(0, 3, 1, 2), size // 16, mode="bicubic")
    encoder.pos_embed = torch.nn.Parameter(shrunk.permute(0, 2, 3, 1))
    encoder.patch_embed.image_size, prompts.input_image_size = (size, size), size
    theirs.config.prompt_encoder_config.image_embedding_size = size // 16
    prompts.image_embedding_size = (size // 16, size // 16)
    with torch.no_grad():
        pixels, points = normalize(view.image[None], IMAGENET_MEAN, IMAGENET_STD), view.keypoints
        logits = theirs(pixels, points[None, None, :, :2], multimask_output=False).pred_masks[0]
    expected = interpolate(logits, size, mode="bilinear")[0] > 0
    ours = Segmenter(size=size).masks([view], CPU)
    assert (ours & expected).sum() / (ours | expected).sum() > 0.99


def test_a_checkpoint_in_segment_anythings_own_layout_is_used(birds, tmp_path):
    torch.manual_seed(0)
    sam = segment_anything.sam_model_registry["vit_b"]()
    # With the last layers' weights at 0 and their biases positive, every pixel is the object's.
    for layer in (
        sam.mask_decoder.output_upscaling[3],
        sam.mask_decoder.output_hypernetworks_mlps[0].layers[-1],
    ):
        layer.weight.data.zero_()
        layer.bias.data.fill_(1)
    torch.save(sam.state_dict(), tmp_path / "sam_vit_b.pth")
    assert Segmenter(str(tmp_path / "sam_vit_b.pth"), 128).masks([birds.test[0].view()], CPU).all()
    (tmp_path / "sam_vit_b.pth").unlink()
    with pytest.raises(CfxError, match="multiple of 16"):
        Segmenter(size=200)


def test_patches_are_those_of_the_untouched_dinov2(images, empty_cache):
    model = transformers.Dinov2Model.from_pretrained(DINO).eval()
    inputs = normalize(resized(images[:2], 196), IMAGENET_MEAN, IMAGENET_STD)
    patches, _ = patch_features(images[:2], torch.device("cpu"))
    assert torch.allclose(patches.flatten(2).mT, model(inputs).last_hidden_state[:, 1:], atol=2e-3)
