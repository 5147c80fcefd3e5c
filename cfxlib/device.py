"""Where the networks run."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cfxlib.errors import CfxError
from cfxlib.words import counted


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """`device`, else `$CFX_DEVICE`, else the first of CUDA, MPS and the CPU that is present."""
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    usable = [name for name, is_present in present.items() if is_present]
    name = str(device or os.environ.get("CFX_DEVICE") or usable[0])
    if name.partition(":")[0] not in usable:
        raise CfxError(f"No device {name!r} here. Choose from: {', '.join(usable)}.")
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # under torchrun, a GPU for each process
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return torch.device(name)


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep CUDA from rounding to TF32, which would change near-tied edits and answers."""
    backends: Any = torch.backends
    convolutions, products = backends.cudnn.conv, backends.cuda.matmul
    before = convolutions.fp32_precision, products.fp32_precision
    convolutions.fp32_precision = products.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision, products.fp32_precision = before


@contextmanager
def repeatable() -> Iterator[None]:
    """Keep cuDNN to kernels that add in a fixed order: a sampler makes much of the last digit."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


def has_bfloat16(device: torch.device) -> bool:
    native = {
        "cuda": torch.cuda.is_available() and torch.cuda.is_bf16_supported(False),
        "cpu": torch.cpu._is_avx512_bf16_supported(),
    }
    return native.get(device.type, False)


def half_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it, for work that rounding does not hurt."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def rounded_weights(network: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """By name, the weights that `half_precision` rounds, already rounded."""
    return {
        name: weight.bfloat16()
        for prefix, layer in (network.named_modules() if has_bfloat16(device) else ())
        if type(layer) in (nn.Linear, nn.Conv2d)
        for name, weight in layer.named_parameters(prefix)
    }


def _suits_onednn(rows: Tensor) -> bool:
    """It uses the full vector width of every CPU; the default product uses half on AMD's."""
    return rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A dense layer, without gradients."""
    if _suits_onednn(inputs):
        return torch.nn.functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    return torch.nn.functional.linear(inputs, weight, bias)


def product(rows: Tensor, weights: Tensor) -> Tensor:
    """`rows @ weights`, without gradients, and as fast as `linear`."""
    if _suits_onednn(rows):
        # This is a dense layer's backward pass, which takes the weights without transposing them.
        shape, backward = [len(rows), weights.shape[1]], torch.ops.aten.mkldnn_linear_backward_input
        return backward(shape, rows.contiguous().to_mkldnn(), weights.contiguous()).to_dense()
    return rows @ weights


def describe_hardware(device: torch.device) -> str:
    """What a measurement ran on."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads, kind = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    chip = f"{platform.machine()} {device.type.upper()} ({kind})"
    return f"{chip}, {counted(threads, 'thread')}"
