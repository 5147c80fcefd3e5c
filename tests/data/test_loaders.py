import numpy as np
import pytest
import torch
from layouts import chosen, write_cub, write_dogs, write_imagenet

from cfxlib import CfxError, load_dataset


@pytest.mark.parametrize("as_saved_on_windows", [False, True])
def test_cub_gives_back_what_was_written(tmp_path, birds, as_saved_on_windows):
    write_cub(tmp_path, birds)
    if as_saved_on_windows:
        for path in tmp_path.rglob("*.txt"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    data = load_dataset(tmp_path)
    assert data.classes == ("Ruby Finch", "Sooty Finch", "Azure Jay")
    assert data.parts == birds.parts  # "left wing" merged into "wing"
    for loaded, (_, bird) in list(zip(data.samples, chosen(birds), strict=True))[::7]:
        ours, truth = loaded.view(), bird.view()
        assert (loaded.train, loaded.attributes) == (bird.train, bird.attributes)
        assert data.classes[loaded.label] == birds.classes[bird.label]
        for name in ("image", "keypoints", "mask"):
            assert torch.equal(getattr(ours, name), getattr(truth, name))


def test_a_bad_line_is_named(tmp_path, birds):
    (write_cub(tmp_path, birds) / "CUB_200_2011/train_test_split.txt").write_text("1 1\n2,0\n")
    with pytest.raises(CfxError, match=r"train_test_split.txt, line 2"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("file", ["parts/part_locs.txt", "attributes/image_attribute_labels.txt"])
def test_half_a_file_of_annotations_is_refused(tmp_path, birds, file):
    path = write_cub(tmp_path, birds) / "CUB_200_2011" / file
    lines = sorted(path.read_text().splitlines(), key=lambda line: int(line.split()[0]))
    for kept in (len(lines) // 2, len(lines) - 1):
        path.write_text("\n".join(lines[:kept]))
        with pytest.raises(CfxError, match=f"{path.name} lacks lines for"):
            load_dataset(tmp_path)


def test_dogs_give_back_what_was_written(tmp_path, birds):
    data, (_, bird) = load_dataset(write_dogs(tmp_path, birds)), chosen(birds)[0]
    assert (len(data.train), len(data.test)) == (30, 12)
    assert (data.classes[0], data.wordnet_ids[0]) == ("breed 0", "n01530575")
    loaded = data.train[0].load()
    assert np.array_equal(loaded.mask, bird.load().mask)
    assert np.allclose(loaded.keypoints[:, :2], bird.load().keypoints[:, :2])
    assert loaded.keypoints[0, 2] == loaded.keypoints[6, 2]  # the left and right front paws


def test_imagenet_keeps_nine_tenths_as_references(tmp_path, birds):
    data = load_dataset(write_imagenet(tmp_path, birds))
    assert data.wordnet_ids == ("n01530575", "n01531178", "n01580077")
    assert (len(data.train), len(data.test)) == (36, 6)


def test_folders_are_split_in_halves_unless_the_user_split_them(tmp_path, swatch):
    for number in range(4):
        for name in ("red", "blue"):
            swatch(f"flat/{name}/{number}.png", name)
            swatch(f"split/{'val' if number == 0 else 'train'}/{name}/{number}.png", name)
    flat, split = load_dataset(tmp_path / "flat"), load_dataset(tmp_path / "split")
    assert flat.classes == split.classes == ("blue", "red")
    assert [s.label for s in flat.test] == [0, 0, 1, 1]
    assert [s.name for s in split.test] == ["val/blue/0.png", "val/red/0.png"]
    with pytest.raises(CfxError, match="a folder of photos for each class"):
        load_dataset(tmp_path / "flat/red")


def test_the_real_birds(real_data):
    data = load_dataset(real_data / "cub20")
    assert (len(data.classes), len(data.train), len(data.test), len(data.parts)) == (
        20,
        600,
        577,
        12,
    )
    assert [312, 182, data.parts.index("beak")] in data.samples[0].keypoints.tolist()
    grey = next(s for s in data.samples if "Brewer_Blackbird_0028_2682" in s.name)
    assert grey.view().image.shape == (3, 224, 224)
