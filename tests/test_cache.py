import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cfxlib
from cfxlib.cache import agreed, behaviour_key, cached_rows
from cfxlib.models.predicting import predict
from cfxlib.target_choice import as_samples


def squares(numbers, computed):
    def compute(batch):
        computed.extend(batch)
        return torch.tensor(batch)[:, None].repeat(1, 64) ** 2

    return [int(row[-1]) for row in cached_rows("squares", "", numbers, lambda n: [n], compute)]


def test_only_missing_rows_are_computed(empty_cache):
    computed = []
    assert squares([1, 2, 2], computed) == [1, 4, 4]
    assert squares([3, 2, 1], computed) == [9, 4, 1]
    assert computed == [1, 2, 3]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-8] + b"\1" * 8])
def test_a_damaged_entry_is_made_again(empty_cache, damage):
    squares([5], [])
    [entry] = empty_cache.rglob("*.safetensors")
    entry.write_bytes(damage(entry.read_bytes()))
    assert squares([5], computed := []) == [25] and computed == [5]


def test_writers_can_share_the_cache(empty_cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: squares(range(60), []), range(4)))
    assert results == [[n * n for n in range(60)]] * 4


def test_features_follow_weights_preprocessing_and_content(empty_cache, images):
    layers = [torch.nn.Conv2d(3, 4, 32, 32), torch.nn.Flatten(), torch.nn.Linear(196, 2)]
    first, second = (
        cfxlib.load_classifier(torch.nn.Sequential(*layers), mean=[m] * 3) for m in (0, 1)
    )
    for change in (lambda: None, lambda: first.network[0].weight.mul_(2)):
        change()
        for clf in (first, second):
            assert torch.allclose(
                torch.stack(list(clf.cached_features(images))), clf.features(images), atol=1e-5
            )


class Tinted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.grid, self.order = torch.nn.AvgPool2d(32), [0, 1, 2]

    def forward(self, images):
        return GAIN * self.grid(images[:, self.order]).mean((2, 3))


GAIN = 4


def test_no_answer_outlives_a_change_of_code_attribute_or_global(empty_cache, swatch, monkeypatch):
    photo, others = swatch("red.png", "red"), [swatch("blue.png", "blue")]

    def said(network):
        clf = cfxlib.load_classifier(network, mean=0, std=1)
        result = cfxlib.explain(clf, photo, others, method="goyal", shortlist=1, max_edits=1)
        return result.source, result.target, round(result.details.search.source_probability, 3)

    network, sure = Tinted(), round(float(torch.tensor([4.0, 0, 0]).softmax(0)[0]), 3)
    assert said(network) == ("0", "2", sure)
    network.order = [2, 1, 0]
    assert said(network) == ("2", "0", sure)
    monkeypatch.setitem(globals(), "GAIN", 8)
    assert said(network)[2] > sure
    monkeypatch.setattr(Tinted, "forward", lambda self, x: 4 * self.grid(x.roll(1, 1)).mean((2, 3)))
    assert said(network) == ("1", "0", sure)


def test_a_function_is_known_by_its_answers(empty_cache, swatch):
    class Service:
        __slots__ = ("_sign",)

        def __call__(self, images):
            return self._sign * images.mean((2, 3))

    service, photos = Service(), as_samples(swatch("a.png", (255, 99, 0)))
    service._sign = 1
    clf = cfxlib.load_classifier(service, mean=0, std=1)
    assert predict(clf, photos).argmax() == 0
    service._sign = -1
    assert predict(clf, photos).argmax() == 2


def test_answers_that_differ_by_rounding_share_a_key(empty_cache):
    answer = torch.linspace(-3, 3, 1000)
    first, same, other = (behaviour_key("net", answer + shift) for shift in (0, 1e-5, 1e-2))
    assert first == same != other


def test_all_who_start_together_get_the_one_fit(empty_cache):
    def fit(_):
        return agreed("heads", "key", lambda: time.sleep(0.05) or torch.rand(3))

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(fit, range(4))
    assert all(torch.equal(first, other) for other in others)
