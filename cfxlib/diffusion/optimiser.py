"""A training loop that can be stopped at any moment and ends as if it had not been."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.swa_utils import AveragedModel

from cfxlib.cache import progress, save_tensors
from cfxlib.device import half_precision, has_bfloat16
from cfxlib.errors import CfxError

LEARNING_RATE = 2e-3
WARM_UP_STEPS = 100
CHECKPOINT_EVERY = 100


def optimise(
    network: nn.Module, loss: Callable[[torch.Generator], Tensor], steps: int, checkpoint: Path
) -> Any:
    """Minimise `loss` up to step `steps`, and return the network with its weights averaged.

    The learning rate stays constant, so a finished run can be taken further with more steps.
    """
    average = AveragedModel(network, avg_fn=_recent_mean, use_buffers=True)
    networks = nn.ModuleDict({"network": network, "average": average.module})
    # Muon learns more from each batch than Adam, but takes only matrices: it gets flat views of
    # the wide kernels, which share their memory.
    wide = [p for p in network.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 24]
    matrices, device = [_as_matrix(weight.detach()) for weight in wide], wide[0].device
    others = [p for p in network.parameters() if all(p is not weight for weight in wide)]
    optimisers: dict[str, Optimizer] = {"adam": AdamW(others, weight_decay=0.0, fused=True)}
    if device.type != "cpu" or has_bfloat16(device):
        optimisers["muon"] = Muon(matrices, weight_decay=0.03, adjust_lr_fn="match_rms_adamw")
    else:  # Muon computes in bfloat16, which this CPU would emulate many times more slowly
        optimisers["wide"] = AdamW(matrices, weight_decay=0.03)
    done = _restore(checkpoint, networks, optimisers) if checkpoint.exists() else 0
    if done > steps:
        raise CfxError(f"{checkpoint} is already at step {done}: ask for at least that many.")
    average.n_averaged.fill_(done)
    network.train()
    for step in progress(range(done + 1, steps + 1), f"training the {checkpoint.stem}"):
        with half_precision(device):
            value = loss(torch.Generator().manual_seed(step))
        network.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for matrix, weight in zip(matrices, wide, strict=True):
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad)
        for optimiser in optimisers.values():
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, step / WARM_UP_STEPS)
            optimiser.step()
        average.update_parameters(network)
        if step % CHECKPOINT_EVERY == 0 or step == steps:
            _store(checkpoint, step, networks, optimisers)
    return average.module.requires_grad_(False).eval()


def _recent_mean(mean: Tensor, now: Tensor, count: Tensor | int) -> Tensor:
    """An average over about the last twelfth of the steps, however many there are."""
    return mean + (now - mean) * torch.as_tensor(12 / (count + 1)).clamp(max=1)


def _as_matrix(weight: Tensor) -> Tensor:
    """(outputs, the rest), with no copy of a kernel that is stored channels last."""
    return weight.movedim(1, -1).view(len(weight), -1)


def _store(path: Path, step: int, networks: nn.Module, optimisers: dict[str, Optimizer]) -> None:
    tensors = {"step": torch.tensor(step), **networks.state_dict()}
    for name, optimiser in optimisers.items():
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{name}/{index}/{key}": value for key, value in state.items()}
    save_tensors(tensors, path)


def _restore(path: Path, networks: nn.Module, optimisers: dict[str, Optimizer]) -> int:
    try:
        tensors = load_file(path)
        step = int(tensors.pop("step"))
        networks.load_state_dict({k: v for k, v in tensors.items() if "/" not in k})
    except (SafetensorError, KeyError, RuntimeError):
        raise CfxError(f"{path} is damaged: delete it to train that network again.") from None
    for name, optimiser in optimisers.items():
        state, weights = optimiser.state_dict(), optimiser.param_groups[0]["params"]
        for label in [label for label in tensors if label.startswith(f"{name}/")]:
            (_, index, key), value = label.split("/"), tensors[label]
            # Fused Adam walks a weight and its moments in memory order: their layouts must match.
            laid_out = torch.empty_like(weights[int(index)]).copy_(value) if value.ndim else value
            state["state"].setdefault(int(index), {})[key] = laid_out
        optimiser.load_state_dict(state)
    return step
