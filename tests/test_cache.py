from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cfxlib
from cfxlib.cache import cached_rows
from cfxlib.device import WithoutBfloat16, pick_device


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


def test_muon_without_bfloat16_takes_nearly_the_same_step():
    def step():
        weight = torch.zeros(8, 32)
        weight.grad = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
        torch.optim.Muon([weight], lr=1).step()
        return weight

    with WithoutBfloat16():
        precise = step()
    assert 0 < (precise - step()).norm() < 0.05 * precise.norm()


def test_the_device_is_chosen_in_order_and_can_be_overridden(monkeypatch):
    monkeypatch.delenv("CFX_DEVICE", raising=False)
    for cuda, mps, expected in ((True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda cuda=cuda: cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda mps=mps: mps)
        assert (pick_device().type, pick_device("cpu").type) == (expected, "cpu")
    monkeypatch.setenv("CFX_DEVICE", "cuda")
    with pytest.raises(cfxlib.CfxError, match="No device 'cuda'"):
        pick_device()
