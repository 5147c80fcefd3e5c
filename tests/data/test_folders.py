"""Folders and class files as people keep them."""

import pytest
from PIL import Image

from cfxlib import CfxError, load_dataset
from cfxlib.data.class_files import class_list
from cfxlib.data.photos import list_photos


@pytest.fixture
def lay_out(tmp_path):
    def write(*folders):
        for folder in folders:
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for number in range(2):
                Image.new("RGB", (4, 4)).save(tmp_path / folder / f"{number}.png")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train", "Test"),
        ("Training", "Testing"),
        ("TRAIN", "Validation"),
        ("training_set", "test_set"),
        ("TrainingData", "valid"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/data/train", "archive/data/dev"),
    ],
)
def test_any_usual_spelling_of_a_split(lay_out, train, test):
    data = load_dataset(lay_out(f"{train}/cat", f"{train}/dog", f"{test}/Cat", f"{test}/dog"))
    assert data.classes == ("cat", "dog") and not data.passed_over
    assert [s.name.startswith(train) for s in data.samples] == [s.train for s in data.samples]
    assert [s.label for s in data.test] == [0, 0, 1, 1]


@pytest.mark.parametrize("unlabelled", ["test", "test/test", "test/unknown"])
def test_an_unlabelled_test_folder_is_passed_over_and_named(lay_out, unlabelled):
    root = lay_out("train/cat", "train/dog", unlabelled)
    assert load_dataset(root).is_halved and load_dataset(root).classes == ("cat", "dog")
    (lay_out("val/cat", "val/dog", "misc") / "train/cat/notes.txt").touch()
    assert str(load_dataset(root)) == (
        f"{root.name} has 2 classes (cat; dog) and 4 training and 4 test photos. "
        "Passed over: 2 photos in misc/; 2 photos in test/; 1 .txt file."
    )


def test_batches_of_test_photos_are_no_classes(lay_out):
    data = load_dataset(lay_out("train/cat", "train/dog", "test/batch 1", "test/batch 2"))
    assert (data.classes, data.passed_over) == (("cat", "dog"), ("4 photos in test/",))


def test_a_class_may_be_called_train(lay_out):
    assert load_dataset(lay_out("bus", "train")).classes == ("bus", "train")
    root = lay_out(*(f"{name}/{year}" for name in ("bus", "car", "train") for year in (2024, 2025)))
    assert load_dataset(root).classes == ("bus", "car", "train")


def test_splits_without_classes_are_refused(lay_out):
    with pytest.raises(CfxError, match="no class folders"):
        load_dataset(lay_out("Training", "Testing"))


def test_links_are_followed_but_no_photo_counts_twice(lay_out):
    root = lay_out("data/cat", "data/dog", "elsewhere/fox", "data/__MACOSX/cat") / "data"
    for link, target in {"cat/up": root, "dog/top": root.parent, "latest": root / "cat"}.items():
        (root / link).symlink_to(target)
    (root / "fox").symlink_to(root.parent / "elsewhere/fox")
    data = load_dataset(root)
    assert (data.classes, len(data.samples)) == (("cat", "dog", "fox"), 6)
    assert len(list_photos(root / "cat")) == 2


def test_a_class_of_heic_photos_is_there(lay_out):
    (root := lay_out("cat")).joinpath("dog").mkdir()
    Image.new("RGB", (64, 64), "blue").save(root / "dog/IMG_0001.HEIC")
    data = load_dataset(root)
    assert data.classes == ("cat", "dog") and data.test[-1].view().image[2].mean() > 0.95


@pytest.mark.parametrize(
    "text",
    [
        "gold\nmalt, dark\n",
        '\ufeffgold \r\n\r\n"malt, dark"\r\n',
        "1 malt, dark\n0 gold",
        "2\tmalt, dark\n1\tgold",
        "1: malt, dark\n0: gold",
        'id,name\n1,"malt, dark"\n0,gold',
        "malt, dark;1\ngold;0",
        "malt, dark 1\ngold 0",
        "# my classes\n1.0;malt, dark\n;\n0.0;gold\n;",
    ],
)
def test_a_class_file_gives_its_names_in_the_outputs_order(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert class_list(tmp_path / "classes.txt") == ("gold", "malt, dark")


def test_numbers_in_names_mappings_and_bad_numbering(tmp_path):
    path = tmp_path / "classes.txt"
    for names in (("2 euro", "1 euro"), ("10 cents", "5 pence"), ("type 1", "type 0"), ("1", "0")):
        path.write_text("\n".join(names))
        assert class_list(path) == names
    for text in ('["a", "b"]', '{"1": "b", "0": "a"}', '{"b": 1, "a": 0}'):
        (tmp_path / "classes.json").write_text(text)
        assert class_list(tmp_path / "classes.json") == ("a", "b")
    for text in ("3 malt\n0 gold", "0 malt\n0 gold"):
        path.write_text(text)
        with pytest.raises(CfxError, match="no gap and no repeat"):
            class_list(path)
    for text, cause in {"\n,\n": "no classes", "o0,gold\n1,malt\n2,ale": "not 'o0,gold'"}.items():
        path.write_text(text)
        with pytest.raises(CfxError, match=cause):
            class_list(path)
