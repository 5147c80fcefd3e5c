"""A training loop that can be stopped at any moment and ends as if it had not been."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from cfxlib.cache import progress, save_tensors
from cfxlib.device import WithoutBfloat16, half_precision, has_bfloat16
from cfxlib.errors import CfxError

Network = TypeVar("Network", bound=nn.Module)

LEARNING_RATE = 2e-3
WARM_UP_STEPS = 100
CHECKPOINT_EVERY = 100


def optimise(
    network: Network, loss: Callable[[torch.Generator], Tensor], steps: int, checkpoint: Path
) -> Network:
    """Minimise `loss` up to step `steps`, and return the moving average of the weights.

    The learning rate stays constant, so a finished run can be taken further with more steps.
    """
    average = copy.deepcopy(network).requires_grad_(False).eval()
    # Muon learns more from each batch than Adam, but takes only matrices: it gets flat views of
    # the wide kernels, which share their memory.
    wide = [p for p in network.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 24]
    matrices = [_as_matrix(weight.detach()) for weight in wide]
    others = [p for p in network.parameters() if all(p is not weight for weight in wide)]
    optimisers: dict[str, torch.optim.Optimizer] = {
        "muon": torch.optim.Muon(matrices, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        "adam": torch.optim.AdamW(others, weight_decay=0.0, fused=True),
    }
    networks: dict[str, nn.Module] = {"network": network, "average": average}
    done = _restore(checkpoint, networks, optimisers)
    if done > steps:
        raise CfxError(f"{checkpoint} is already at step {done}: ask for at least that many.")
    network.train()
    for step in progress(range(done + 1, steps + 1), f"training the {checkpoint.stem}"):
        with half_precision(wide[0].device):
            value = loss(torch.Generator().manual_seed(step))
        network.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for matrix, weight in zip(matrices, wide, strict=True):
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad)
        for optimiser in optimisers.values():
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, step / WARM_UP_STEPS)
            with nullcontext() if has_bfloat16(wide[0].device) else WithoutBfloat16():
                optimiser.step()  # Muon casts to bfloat16 on any hardware
        for mean, now in zip(*(n.state_dict().values() for n in (average, network)), strict=True):
            if mean.is_floating_point():
                mean.lerp_(now, min(1.0, 12 / step))
        if step % CHECKPOINT_EVERY == 0 or step == steps:
            _store(checkpoint, step, networks, optimisers)
    return average


def _as_matrix(weight: Tensor) -> Tensor:
    """(outputs, the rest), with no copy of a kernel that is stored channels last."""
    return weight.movedim(1, -1).view(len(weight), -1)


def _store(
    path: Path,
    step: int,
    networks: dict[str, nn.Module],
    optimisers: dict[str, torch.optim.Optimizer],
) -> None:
    tensors = {"step": torch.tensor(step), **nn.ModuleDict(networks).state_dict()}
    for name, optimiser in optimisers.items():
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{name}/{index}/{key}": value for key, value in state.items()}
    save_tensors(tensors, path)


def _restore(
    path: Path, networks: dict[str, nn.Module], optimisers: dict[str, torch.optim.Optimizer]
) -> int:
    if not path.exists():
        return 0
    tensors = load_file(path)
    step = int(tensors.pop("step"))
    nn.ModuleDict(networks).load_state_dict({k: v for k, v in tensors.items() if "/" not in k})
    states = {name: optimiser.state_dict() for name, optimiser in optimisers.items()}
    for label in filter(lambda key: "/" in key, tensors):
        name, index, key = label.split("/")
        value, weight = tensors[label], optimisers[name].param_groups[0]["params"][int(index)]
        # Fused Adam walks a weight and its moments in memory order, so their layouts must match.
        laid_out = torch.empty_like(weight).copy_(value) if value.ndim else value
        states[name]["state"].setdefault(int(index), {})[key] = laid_out
    for name, optimiser in optimisers.items():
        optimiser.load_state_dict(states[name])
    return step
