import numpy as np
import pytest
from scipy.ndimage import binary_dilation

from cfxlib.data.toybird_drawing import KEYPOINTS, LOOKS, paint_bird
from cfxlib.data.toybirds import load_toybirds


def test_a_bird_is_fixed_by_its_seed(birds):
    bird = birds.test[5]
    again = paint_bird(dict(bird.attributes), bird.seed, 256)
    assert again.photo.tobytes() == bird.draw().photo.tobytes()
    assert load_toybirds(seed=1).test[5].draw().photo.tobytes() != again.photo.tobytes()
    assert not {b.seed for b in birds.train} & {b.seed for b in birds.test}


def test_any_size_shows_the_same_picture(birds):
    small, large = birds.test[0].draw(128), birds.test[0].draw(512)
    assert np.abs(np.asarray(small.photo, float) - np.asarray(large.photo.reduce(4))).mean() < 5
    assert np.allclose(small.keypoints[:, :2] * 4, large.keypoints[:, :2])


@pytest.mark.parametrize("part", LOOKS)
def test_a_new_part_changes_nothing_else(birds, part):
    bird = birds.test[7]
    look = next(look for look in LOOKS[part] if look != dict(bird.attributes)[part])
    old, new = bird.draw(), bird.with_parts(**{part: look}).draw()
    changed = np.abs(np.asarray(old.photo, float) - np.asarray(new.photo)).max(2) > 10
    near_part = binary_dilation(old.part_masks[part] | new.part_masks[part], iterations=3)
    assert changed.sum() > 50
    assert (changed & ~near_part).sum() <= 0.02 * changed.sum()


def test_keypoints_lie_on_their_parts(birds):
    for bird in birds.test[:24]:
        drawn = bird.draw()
        for part, mask in drawn.part_masks.items():
            x, y, _ = drawn.keypoints[KEYPOINTS.index(part)].astype(int)
            assert mask[y - 1 : y + 2, x - 1 : x + 2].any(), (bird.name, part)
            assert not (mask & ~drawn.mask).any()


def test_look_alikes_differ_in_one_or_two_parts(birds):
    for bird in birds.test[:12]:
        for label, group in enumerate(birds.groups):
            count = len(bird.differing_parts(label))
            if group == birds.groups[bird.label]:
                assert count in ((0,) if label == bird.label else (1, 2))
            else:
                assert count >= 2
