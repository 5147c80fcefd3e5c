"""The whole method, checked with the user's own code on what it returns."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageDraw
from torchvision import transforms

import cfxlib
from cfxlib.cli import main
from cfxlib.data.dataset import View
from cfxlib.errors import CfxError
from cfxlib.graft.graft import graft
from cfxlib.plots.graft import graft_figure, graft_slider
from cfxlib.plots.style import png

AZURE, SCARLET = 6, 7  # two jays that differ only in the crown


def run(score, photos, geometry=cfxlib.Geometry(), **settings):  # noqa: B008
    """A graft for a model that is nothing but a function of the pixels."""

    def model(images):
        return score(images)[:, None] * torch.tensor([-1, 1])

    clf = cfxlib.load_classifier(model, geometry=geometry, mean=[0], std=[1], device="cpu")
    views = [View(geometry.image(photo), geometry, photo.copy) for photo in photos]
    images = torch.stack([view.image for view in views])
    return graft(clf, images[0], images[1:], 1, views=views, **settings)


def changed(made, photo):
    return (np.asarray(made.photo) != np.asarray(photo)).any(2)


@pytest.fixture(scope="module")
def jays(birds):
    query = next(bird for bird in birds.test if bird.label == AZURE)
    return [query, *(bird for bird in birds.test if bird.label == SCARLET)][:4]


@pytest.fixture(scope="module")
def photos(jays):
    return [bird.draw(400).photo for bird in jays]


@pytest.fixture(scope="module")
def red_crown(jays):
    """A model that looks for red at the query's crown."""
    crown = jays[0].view().part_masks["crown"]
    return lambda x: 12 * (x[:, 0] - x[:, 2])[:, crown].mean(1) - 1


@pytest.fixture(scope="module")
def made(red_crown, photos):
    return run(red_crown, photos)


def noise(seed, size=(120, 90), spot=None):
    pixels = np.random.default_rng(seed).integers(60, 100, (size[1], size[0], 3), dtype=np.uint8)
    photo = Image.fromarray(pixels)
    if spot:
        ImageDraw.Draw(photo).ellipse(spot, "white")
    return photo


def bright(images):
    return 300 * (images.mean(1) - 0.6).clamp(min=0).mean((1, 2)) - 0.5


def test_the_users_own_pipeline_says_the_target_of_the_saved_file(
    bird_clf, birds, photos, tmp_path
):
    query = birds.test[0].draw(400).photo  # a finch
    result = cfxlib.explain(bird_clf, query, photos[1:], SCARLET, method=graft)
    saved = Image.open(result.save(tmp_path / "why") / "counterfactual.png")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    logits = bird_clf.network(torch.stack([transforms.Compose(steps)(x) for x in (query, saved)]))
    assert saved.size == (400, 400)
    assert logits[0].argmax() != SCARLET == logits[1].argmax()


def test_the_crown_changes_and_the_rest_is_bit_identical(made, jays, photos):
    crown, moved = jays[0].draw(400).part_masks["crown"], changed(made, photos[0])
    assert made.reason is None
    assert moved[crown].mean() > 0.7
    assert moved.sum() < 4 * crown.sum()
    assert {part.kind for part in made.parts} == {"part"}


def test_one_distractor_is_enough_for_a_part(red_crown, jays, photos):
    made, crown = run(red_crown, photos[:2]), jays[0].draw(400).part_masks["crown"]
    assert made.reason is None and {part.kind for part in made.parts} == {"part"}
    assert changed(made, photos[0]).sum() < 4 * crown.sum()


def test_the_record_describes_the_picture(made, red_crown, photos):
    record, seen = json.loads(json.dumps(made.record())), cfxlib.Geometry().image(made.photo)
    steps = ((seen - cfxlib.Geometry().image(photos[0])) * 255).round().abs().amax(0)
    assert made.area == pytest.approx((steps > 2).float().mean())
    chance = torch.sigmoid(2 * red_crown(seen[None]))
    assert record["parts"][-1]["target_probability"] == pytest.approx(float(chance), abs=1e-5)
    left, top, right, bottom = record["parts"][0]["box"]
    assert changed(made, photos[0])[top:bottom, left:right].mean() > 0.5


def test_a_part_that_leaves_the_models_view_is_grafted_whole(jays, photos):
    crown = jays[0].draw(400).part_masks["crown"]
    middle = int(crown.nonzero()[0].mean())
    # The model's crop starts 25 pixels down, which here is the middle of the crown.
    query = ImageChops.offset(photos[0], 0, 25 - middle)
    crown = np.roll(crown, 25 - middle, 0)
    seen = cfxlib.Geometry().mask(crown)
    made = run(lambda x: 12 * (x[:, 0] - x[:, 2])[:, seen].mean(1) - 1, [query, *photos[1:]])
    moved = changed(made, query)
    assert made.reason is None and moved.sum() < 4 * crown.sum()
    assert moved[10:25][crown[10:25]].mean() > 0.7
    assert made.parts[0].box[1] < 20 and made.parts[0].mask.shape == (224, 224)
    figure = graft_figure(made, ["azure", "scarlet"])
    assert any("dashed box" in text.get_text() for text in figure.axes[0].texts)


def test_the_order_of_the_distractors_does_not_matter(made, red_crown, photos):
    again = run(red_crown, [photos[0], *photos[:0:-1]])
    assert again.photo.tobytes() == made.photo.tobytes()
    assert [2 - part.distractor for part in again.parts] == [part.distractor for part in made.parts]


def test_a_users_model_is_shown_each_distractor_and_its_probe_once(empty_cache):
    class Own(torch.nn.Module):
        def forward(self, images):
            return bright(images)[:, None] * torch.tensor([-1, 1])

    clf = cfxlib.load_classifier(Own(), geometry=cfxlib.Geometry((48, 80)), mean=[0], std=[1])
    shown, normalise = [], clf.normalise
    clf.normalise = lambda images: shown.extend(images) or normalise(images)
    donors = [noise(seed, spot=(80, 20, 96, 36)) for seed in (1, 2)]
    assert cfxlib.explain(clf, noise(0), donors).flipped
    for picture in (clf.probe[0], *map(clf.geometry.image, donors)):
        assert sum(picture.equal(one) for one in shown) == 1


def test_further_answers_differ_and_flip(red_crown, photos):
    first = run(red_crown, photos, answers=2)
    [second] = first.others
    assert red_crown(torch.stack([first.image, second.image])).min() > 0
    assert first.parts[0].distractor != second.parts[0].distractor


def test_with_no_pose_in_common_a_cut_out_takes_the_old_objects_place(monkeypatch, jays, photos):
    def red(images):
        return 300 * (images[:, 0] - images[:, 1:].amax(1) - 0.4).clamp(min=0).mean((1, 2))

    monkeypatch.setattr("cfxlib.graft.donors.POSED", 2)
    monkeypatch.setattr("cfxlib.graft.donors.stand_out", lambda _: False)
    at_first = red(cfxlib.Geometry().image(photos[0])[None])
    made = run(lambda images: red(images) - at_first - 0.1, photos)
    [part], bird = made.parts, jays[0].view().mask
    assert made.reason is None and part.kind == "object"
    assert (part.mask & bird).sum() > 0.5 * part.mask.sum()


@pytest.mark.parametrize("least_agreement", [0, 2], ids=["in one pose", "in none"])
def test_a_model_that_reads_the_background_is_shown_to(monkeypatch, photos, least_agreement):
    monkeypatch.setattr("cfxlib.graft.donors.POSED", least_agreement)
    monkeypatch.setattr("cfxlib.graft.donors.stand_out", lambda _: False)
    tagged = [photo.copy() for photo in photos]
    for photo in tagged[1:]:
        ImageDraw.Draw(photo).rectangle((30, 30, 70, 70), "magenta")
    made = run(
        lambda x: 10 * (x[:, 0] - x[:, 1])[:, 6:26, 6:26].mean((1, 2)) - 5, [photos[0], *tagged[1:]]
    )
    moved = changed(made, photos[0])
    assert made.reason is None
    assert [part.kind for part in made.parts] == ["background"]
    assert moved[:120, :120].sum() == moved.sum()


@pytest.mark.parametrize("shape", [(32, 32), (48, 80)])
def test_with_no_object_the_region_that_counts_is_found(shape):
    photos = [noise(0), noise(1, spot=(80, 20, 96, 36)), noise(2, spot=(80, 20, 96, 36))]
    geometry = cfxlib.Geometry(shape)
    made = run(bright, photos, geometry)
    moved = changed(made, photos[0])
    assert bright(geometry.image(made.photo)[None]) > 0
    assert moved[28, 88] and moved.mean() < 0.15
    assert {part.kind for part in made.parts} == {"region"}


@pytest.mark.parametrize("light", [1, 1.4])
def test_a_crack_is_taken_out_whole_and_leaves_no_scar_though_half_would_flip(light):
    query, geometry = noise(0, (128, 128)), cfxlib.Geometry((128, 128))
    ImageDraw.Draw(query).line((20, 30, 60, 50, 70, 90, 110, 100), "white", 3)
    at_first = bright(geometry.image(query)[None])
    photos = [query, noise(1, (128, 128)).point(lambda value: light * value)]
    made = run(lambda x: (0.7 * at_first - bright(x)).clamp(max=0.1), photos, geometry)
    assert np.asarray(made.photo).max() <= 110 and changed(made, query).mean() < 0.12


def test_a_model_that_reads_the_light_itself_is_given_the_distractors():
    photos = [noise(0), noise(1).point(lambda value: 1.4 * value)]
    made = run(lambda x: 50 * (x.mean((1, 2, 3)) - 0.38), photos, cfxlib.Geometry((90, 120)))
    assert made.reason is None and np.asarray(made.photo).mean() > 0.38 * 255


def test_a_distractors_mark_lands_on_the_photos_own_wherever_it_lay(monkeypatch):
    monkeypatch.setattr("cfxlib.graft.kinds.EVEN", 0)
    query, donor = noise(0, spot=(20, 30, 60, 70)), noise(1, spot=(55, 15, 95, 55))
    ImageDraw.Draw(donor).ellipse((69, 29, 81, 41), "red")
    made = run(
        lambda x: 200 * (x[:, 0] - x[:, 1] - 0.5).clamp(min=0).mean((1, 2)) - 0.5,
        [query, donor],
        cfxlib.Geometry((90, 120)),
    )
    assert made.photo.getpixel((40, 50)) == (255, 0, 0)
    assert not changed(made, query)[:, 60:].any()


@pytest.mark.parametrize("form", ["box", "array", "tensor", "image", "file"])
def test_nothing_changes_outside_within(form, tmp_path):
    mask = np.zeros((90, 120), bool)
    mask[10:80, 5:50] = True
    Image.fromarray(mask).save(tmp_path / "mask.png")
    forms = {"box": (5, 10, 50, 80), "array": mask, "tensor": torch.tensor(mask)}
    forms |= {"image": Image.fromarray(mask), "file": tmp_path / "mask.png"}
    donor = noise(1, spot=(70, 20, 110, 60))
    ImageDraw.Draw(donor).ellipse((18, 40, 36, 58), "white")
    made = run(bright, [noise(0), donor], cfxlib.Geometry((48, 80)), within=forms[form])
    assert made.reason is None
    assert not changed(made, noise(0))[~mask].any()


@pytest.mark.parametrize("within", [(0, 0, 3, 90), (50, 50, 40, 40), np.ones((9, 12))])
def test_a_mask_that_cannot_be_meant_is_refused(within):
    with pytest.raises(CfxError, match="within"):
        run(bright, [noise(0), noise(1)], cfxlib.Geometry(32, 32), within=within)


def test_it_gives_up_when_nothing_flips_and_its_figure_says_so():
    made = run(bright, [noise(0), noise(1)], cfxlib.Geometry((32, 32)), answers=2)
    assert "no graft" in made.reason and not made.others
    assert "No graft" in graft_figure(made, ["dark", "bright"]).get_suptitle()


def test_a_model_that_cannot_run_in_half_precision_is_run_in_full(monkeypatch):
    for module in ("device", "graft.job"):  # whatever this processor has
        monkeypatch.setattr(f"cfxlib.{module}.has_bfloat16", lambda _: True)

    def score(images):
        grey = torch.nn.functional.conv2d(images, torch.full((1, 3, 1, 1), 1 / 3))
        return bright(torch.from_numpy(grey.numpy()))  # NumPy has no bfloat16

    made = run(score, [noise(0), noise(1, spot=(80, 20, 96, 36))], cfxlib.Geometry((32, 32)))
    assert bright(made.image[None]) > 0


@pytest.mark.parametrize("has_a_sturdy_way", [True, False])
def test_a_flip_that_jpeg_undoes_is_taken_only_for_want_of_another(monkeypatch, has_a_sturdy_way):
    def score(images):  # JPEG keeps colour at half the resolution, so it greys these stripes out
        stripes = ((images[:, 0] - images[:, 2]).diff().abs() - 1).clamp(min=0).mean((1, 2))
        return (300 * stripes - 0.5).maximum(bright(images) / 2).clamp(max=2)

    monkeypatch.setattr("cfxlib.graft.kinds.EVEN", 0)
    striped = np.array(noise(1, (96, 96)))
    striped[4:20, 4:20:2], striped[4:20, 5:20:2] = (255, 0, 0), (0, 0, 255)
    donors = [Image.fromarray(striped), noise(2, (96, 96), spot=(50, 50, 90, 90))]
    geometry, copy = cfxlib.Geometry((96, 96)), io.BytesIO()
    made = run(score, [noise(0, (96, 96)), *donors[: 1 + has_a_sturdy_way]], geometry)
    made.photo.save(copy, "JPEG", quality=90)
    assert made.reason is None and score(made.image[None]) > 0
    assert (score(geometry.image(Image.open(copy))[None]) > 0) == has_a_sturdy_way


def test_a_graft_has_detail_that_the_model_cannot_see():
    stripes = np.tile(np.array([155, 255], np.uint8), (256, 128))
    photos = [Image.new("RGB", (256, 256), "gray"), Image.fromarray(stripes).convert("RGB")]
    made = run(lambda x: 20 * x.mean((1, 2, 3)) - 14, photos, cfxlib.Geometry((32, 32)))
    assert np.abs(np.diff(np.asarray(made.photo)[..., 0].astype(int))).max() > 90


def test_a_small_distractors_texture_survives_in_a_large_photo():
    stripes = np.tile(np.array([108, 148], np.uint8), (32, 16))
    photos = [Image.new("RGB", (512, 512), "gray"), Image.fromarray(stripes).convert("RGB")]

    def texture(images):  # enlarging and shrinking the stripes leaves under half their depth
        return 255 * images.diff().abs().mean((1, 2, 3)) - 24

    geometry = cfxlib.Geometry((32, 32))
    blurred = geometry.image(photos[1].resize((512, 512), Image.Resampling.BICUBIC))
    assert texture(blurred[None]) < 0
    assert texture(geometry.image(run(texture, photos, geometry).photo)[None]) > 0


def test_the_figure_and_the_slider_take_names_as_text(made):
    names = ["$a^{", "<b>x</b>"]
    figure, slider = graft_figure(made, names), graft_slider(made, names)
    assert png(figure).startswith(b"\x89PNG")
    numbers = [text.get_text() for text in figure.axes[0].texts]
    assert numbers == [str(n + 1) for n in range(len(made.parts))]
    assert "<b>" not in slider and "&lt;b&gt;" in slider and "http" not in slider


def test_cfx_takes_a_box_and_saves_each_answer(bird_clf, birds, photos, tmp_path):
    photos = [birds.test[0].draw(400).photo, *photos[1:]]  # a finch, and jays
    paths = [tmp_path / f"{n}.png" for n in range(len(photos))]
    for photo, path in zip(photos, paths, strict=True):
        photo.save(path)
    words = ["explain", paths[0], "--distractors", *paths[1:], "--out", tmp_path / "why"]
    words += ["--model", bird_clf.save(tmp_path / "model"), "-s", "within", "0,0,400,300"]
    assert main([*map(str, words), "-s", "answers", "2"]) == 0
    for name in ("counterfactual.png", "counterfactual-2.png"):
        moved = np.asarray(Image.open(tmp_path / "why" / name)) != np.asarray(photos[0])
        assert moved[:300].any() and not moved[300:].any()


def test_the_concepts_of_a_graft_carry_its_gain(bird_clf, birds, jays):
    result = cfxlib.explain(bird_clf, birds.test[0], jays[1:], data=birds.subset([0, 7]))
    titles = [ax.get_title() for ax in result.concept_figure(k=512).axes]
    [carried] = [int(title.split()[-1][:-1]) for title in titles if "512 concepts" in title]
    assert carried > 50 and "The concept in other photos" in titles


@pytest.mark.parametrize("size", [(500, 333), (300, 300), (300, 500), (900, 300)])
def test_long_class_names_do_not_run_into_each_other(colour_clf, swatch, size):
    names = [f"{name} footed albatross of the southern seas" for name in colour_clf.classes]
    photos = swatch("a.png", "red", size), swatch("b.png", "blue")
    result = cfxlib.explain(replace(colour_clf, classes=names), *photos)
    for figure in (result.figure(), result.concept_figure()):
        figure.draw_without_rendering()
        [headline, *others] = (
            text.get_window_extent() for text in [*figure.texts, *(ax.title for ax in figure.axes)]
        )
        assert headline.width < figure.bbox.width and not headline.count_overlaps(others)
