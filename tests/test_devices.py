"""Every operator on the main paths has a kernel on MPS and CUDA, by torch's own dispatch table."""

import sys
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import cfxlib
from cfxlib.device import full_precision, pick_device
from cfxlib.method_names import METHODS

PACKAGE = str(Path(cfxlib.__file__).parent)
# These move their tensors to the CPU first, or run only there, so any operator will do.
ON_THE_CPU = {"device.linear", "device.product", "search._best_pair", "target_choice.voted_target"}
ON_THE_CPU |= {"geometry.points", "segmenter._segment", "style.overlay"}
ON_THE_CPU |= {"parts.shared_object", "parts.shared_objectness", "donors.choose_donors"}


@pytest.fixture(scope="module")
def backends():
    """For each operator, the backends that its entry in native_functions.yaml names."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {
        e["func"].partition("(")[0]: e for e in yaml.load(path.read_text(), yaml.CSafeLoader)
    }

    def named(entry):
        if "dispatch" not in entry and "structured_delegate" not in entry:
            return {"CPU", "CUDA", "MPS"} if "ufunc_inner_loop" in entry else {"Composite"}
        keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
        keys |= {"Composite" for key in keys if key.startswith("Composite")}
        keys |= {"CUDA"} if "ufunc_inner_loop" in entry else set()
        return keys | (named(entries[d]) if (d := entry.get("structured_delegate")) else set())

    return {name: named(entry) for name, entry in entries.items()}


class Recorder(TorchDispatchMode):
    """Each operator with the library's function that called it, and whether it made doubles."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        frame, output = sys._getframe(), operator(*args, **kwargs or {})
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        caller = frame and f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"
        name = operator.name().removeprefix("aten::")
        self.calls.add((name, caller, getattr(output, "dtype", None) == torch.float64))
        return output


def lacking(calls, backends):
    return sorted(
        (name, caller, backend)
        for name, caller, is_double in calls
        for backend in ("MPS", "CUDA")
        if caller not in ON_THE_CPU
        and name in backends
        and name != "grid_sampler_2d_backward"  # `jittered` keeps it on the CPU
        and not name.endswith("_for_cpu")  # attention, for which each backend picks its own
        and (not {backend, "Composite"} & backends[name] or (is_double and backend == "MPS"))
    )


def test_the_table_knows_what_mps_lacks(backends):
    with Recorder() as recorder:
        torch.zeros(2).double().add(1).float().take(torch.tensor([0]))
        torch.ones(4, 4).to_mkldnn()
    found = {(name, backend) for name, _, backend in lacking(recorder.calls, backends)}
    assert {("add.Tensor", "MPS"), ("take", "MPS"), ("to_mkldnn", "CUDA")} <= found
    assert ("add.Tensor", "CUDA") not in found


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_its_kernels(bird_clf, birds, backends, method, empty_cache):
    few = birds.subset([0, 3])
    quick = {"steps": 2} if METHODS[method].startswith("diffusion") else {"max_distractors": 1}
    quick |= {"shortlist": 2, "max_edits": 1} if METHODS[method].startswith("swap") else {}
    few = type(few)(few.name, few.classes, (*few.train[:4], *few.test[:2]))
    with Recorder() as recorder:
        cfxlib.explain(bird_clf, few.test[0], data=few, method=method, **quick).figure()
    missing = lacking(recorder.calls, backends)
    assert len(recorder.calls) > 50 and not missing


def test_the_head_and_the_network_never_run_in_tf32(colour_clf, resnet18, images):
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # as it is by default
    seen = []
    for clf in (colour_clf, resnet18):
        cells, last = clf.features(images[:1]), list(clf.network.modules())[-1]
        with last.register_forward_pre_hook(
            lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision)
        ):
            clf.head(cells), clf(images[:1])
    assert seen == ["ieee"] * 4 and torch.backends.cudnn.conv.fp32_precision != "ieee"
    with full_precision():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_the_device_is_chosen_in_order_and_can_be_overridden(monkeypatch):
    monkeypatch.delenv("CFX_DEVICE", raising=False)
    for cuda, mps, expected in ((True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda cuda=cuda: cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda mps=mps: mps)
        assert (pick_device().type, pick_device("cpu").type) == (expected, "cpu")
    monkeypatch.setenv("CFX_DEVICE", "cuda")
    with pytest.raises(cfxlib.CfxError, match="No device 'cuda'"):
        pick_device()
