import pytest
import torch

from cfxlib.concepts.relevance import References
from cfxlib.data.dataset import FileSample
from cfxlib.diffusion.cola_dce import near_miss
from cfxlib.diffusion.targets import choose_target, neighbours, path_length


def test_near_miss_skips_the_own_class():
    encodings, predictions = torch.tensor([[0.1], [5], [2], [-3]]), torch.tensor([7, 1, 2, 3])
    assert near_miss(torch.zeros(1), 7, encodings, predictions) == 2


def test_wordnet_neighbours(resnet18, bird_clf, birds):
    assert path_length("n01530575", "n01531178") == 2  # brambling, finch, goldfinch
    assert path_length("n02099601", "n02099712") == 2  # golden, retriever, Labrador
    found = neighbours(resnet18, None, resnet18.class_index("golden retriever"))
    assert len(found) == 4 and all("retriever" in resnet18.classes[label] for label in found)
    assert neighbours(bird_clf, birds, 3) == [4, 5]


@pytest.mark.parametrize("kind", ["activation", "attribution"])
def test_the_near_miss_of_a_purplish_red_is_blue(colour_clf, swatch, kind):
    colours = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (100, 0, 130)}
    paths = {name: swatch(f"{name}.png", colour) for name, colour in colours.items()}
    samples = [FileSample(name=name, label=0, train=True, path=p) for name, p in paths.items()]
    image = colour_clf.geometry.image(swatch("query.png", (160, 0, 120)))
    assert choose_target(kind, colour_clf, image, References(colour_clf, samples), None, 0) == 2
