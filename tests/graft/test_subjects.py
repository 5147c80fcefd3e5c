"""What kind of pictures these are, and where their objects lie."""

import random

import pytest
import torch
from PIL import Image, ImageDraw
from torch.nn.functional import normalize
from torchvision.transforms.functional import to_tensor

from cfxlib import Geometry
from cfxlib.graft import donors, kinds, subjects
from cfxlib.graft.donors import choose_donors
from cfxlib.graft.subjects import Finder


@pytest.mark.parametrize(("muzzle", "is_added"), [(10, True), (4, False)])
def test_a_close_ups_lost_muzzle_is_found_through_the_other_photos(monkeypatch, muzzle, is_added):
    generator = torch.Generator().manual_seed(0)
    ear, nose, ground = normalize(torch.randn(3, 384, generator=generator), dim=1)[..., None, None]
    patches = ground.repeat(4, 1, 14, 14)
    patches[:, :, :, :2], patches[1:, :, :, 2:4] = ear, nose
    patches[0, :, :, 2 : 2 + muzzle] = nose
    monkeypatch.setattr(subjects, "patch_features", lambda *_: (patches, torch.ones(4, 14, 14)))
    finder = Finder(torch.zeros(4, 3, 224, 224), torch.device("cpu"))
    finder.look_for(lambda n, grid: ((grid != ground) if n else (grid == ear)).all(0).float())
    assert (torch.zeros(224, 224) + finder.core())[112, [64, 220]].tolist() == [is_added, 0]


def layout_of(images):
    finder = Finder(torch.stack(images), torch.device("cpu"))
    return choose_donors(finder, lambda some: torch.ones(len(some)), 5, seed=0).layout


def texture(is_grass, seed):
    draws, photo = random.Random(seed), Image.new("RGB", (224, 224))
    for _ in range(600):
        x, y, tone = draws.randint(-20, 224), draws.randint(-20, 224), draws.randint(60, 255)
        if is_grass:
            ImageDraw.Draw(photo).line((x, y, x + draws.randint(-40, 40), y + 40), (0, tone, 0), 2)
        else:
            ImageDraw.Draw(photo).ellipse((x, y, x + 28, y + 20), (tone,) * 3, "black")
    return to_tensor(photo)


def test_grass_and_pebbles_have_no_object_though_they_match_nowhere():
    assert layout_of([texture(seed == 0, seed) for seed in range(4)]) == "registered"


def test_frames_of_one_scene_are_lined_up_though_the_camera_moved():
    scene = torch.cat([texture(True, 0), texture(False, 1)], 2)
    scene = torch.cat([scene, scene.flip(0, 2)], 1)
    frames = [scene[:, 60 + 35 * n :, 165 - 35 * n :][:, :224, :224] for n in (0, 2, 3, 2)]
    finder = Finder(torch.stack(frames), torch.device("cpu"))
    assert kinds.fixity(finder) < 0.7 and kinds.evenness(finder).median() < kinds.EVEN
    assert layout_of(frames) == "registered"


def test_a_product_under_a_fixed_camera_is_lined_up_though_it_stands_out(birds):
    frames = birds.test[0].view().image.repeat(4, 1, 1, 1)
    for n, frame in enumerate(frames):
        frame[:, 100:108, 80 + 15 * n : 88 + 15 * n] = 0
    assert kinds.prominence(Finder(frames, torch.device("cpu"))) > kinds.PROMINENT
    assert layout_of(list(frames)) == "registered"


@pytest.mark.parametrize("is_the_collar", [True, False])
def test_in_frames_of_one_scene_a_collar_picked_by_chance_is_no_object(monkeypatch, is_the_collar):
    generator = torch.Generator().manual_seed(0)
    face, collar, wall = normalize(torch.randn(3, 384, generator=generator), dim=1)[..., None, None]
    patches, attention = wall.repeat(4, 1, 14, 14), torch.zeros(4, 14, 14)
    for n, left in enumerate((1, 7, 8, 7)):  # the first has moved, so nothing matches as it lies
        patches[n, :, 2:10, left : left + 5], attention[n, 2:10, left : left + 5] = face, 1
        patches[n, :, 11:, left : left + 5] = collar
    monkeypatch.setattr(subjects, "patch_features", lambda *_: (patches, attention + 0.01))
    finder = Finder(torch.zeros(4, 3, 224, 224), torch.device("cpu"))
    finder.look_for(lambda _, grid: (grid == (collar if is_the_collar else face)).all(0).float())
    assert kinds.has_objects(finder, [range(4)]) != is_the_collar


def test_textures_show_no_object_though_one_is_always_found():
    finder = Finder(
        torch.stack([texture(seed < 3, seed) for seed in range(6)]), torch.device("cpu")
    )
    assert finder.maps.amax((1, 2)).min() > 0.9
    assert not kinds.has_objects(finder, [range(3), range(3, 6)])


def test_what_runs_along_the_edges_in_one_class_is_no_object(birds):
    finder = Finder(
        torch.stack([bird.view().image for bird in birds.test[:6]]), torch.device("cpu")
    )
    assert kinds.has_objects(finder, [range(3), range(3, 6)])
    finder.maps[5] = finder.maps[5].maximum(1.0 * (torch.arange(14)[:, None] > 8))  # the ground
    assert not kinds.has_objects(finder, [range(5), [5]])


def test_small_birds_on_a_plain_ground_are_objects_though_the_ground_matches(birds):
    photos = torch.full((4, 3, 224, 224), 0.8)
    for n, (photo, bird) in enumerate(zip(photos, birds.test, strict=False)):
        view, start = bird.view(Geometry(90, 90)), 10 + 38 * n
        photo[:, start : start + 90, 60:150] = view.image.where(view.mask, 0.8)
    assert kinds.same_scene(Finder(photos, torch.device("cpu"))).all()
    assert layout_of(list(photos)) == "posed"


@pytest.mark.parametrize(
    ("distractors", "on_ground", "sprawl", "layout"),
    [(3, 1, 0.3, "loose"), (2, 1, 0.3, "posed"), (3, 0, 0.3, "posed"), (3, 1, None, "posed")],
)
def test_cut_outs_are_for_several_objects_whose_surroundings_draw_attention(
    monkeypatch, birds, distractors, on_ground, sprawl, layout
):
    monkeypatch.setattr(donors, "POSED", 2)  # no pose is ever shared
    monkeypatch.setattr(donors, "is_flat", lambda _: False)  # drawings do, unlike photos
    if sprawl:  # as if they touched the edges, as insects do and fruit on a table does not
        monkeypatch.setattr(kinds, "sprawl", lambda _: sprawl)
    images = torch.stack([bird.view().image for bird in birds.test[: 1 + distractors]])
    finder = Finder(images, torch.device("cpu"))
    finder.attention = finder.attention + on_ground
    assert choose_donors(finder, lambda some: torch.ones(len(some)), 5, seed=0).layout == layout


@pytest.mark.parametrize(
    ("affinity", "least_agreement", "layout"),
    [(0.2, 0, "unlike"), (0.33, 0, "posed"), (0.33, 2, "unlike"), (0.5, 2, "posed")],
)
def test_distant_kin_gives_parts_only_in_the_same_pose(
    monkeypatch, images, affinity, least_agreement, layout
):
    monkeypatch.setattr(donors, "POSED", least_agreement)
    monkeypatch.setattr(donors, "affinity", lambda _: affinity)
    assert layout_of(list(images)) == layout
