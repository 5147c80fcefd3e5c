"""Reading logits from whatever a network returns."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cfxlib.errors import CfxError

SCORE_KEYS = re.compile(r"logits?|out(puts?)?|scores?|pred(iction)?s?|prob(abilitie)?s")
RESHAPING = re.compile(r"(View|Reshape|Squeeze|Unsqueeze|Unsafe|Clone|ToCopy|Select|Slice|Alias)")
LINEAR = re.compile(r"(Addmm|Mm|Linear|Convolution|Mkldnn)")


@dataclass(frozen=True)
class Reader:
    """Where a network's scores lie in its output, how many they are, and what it did to them."""

    key: str | int
    width: int
    ending: str = ""  # "softmax" or "sigmoid"

    def scores(self, output: Any) -> Tensor:
        return torch.as_tensor(_members(output)[self.key]).reshape(-1, self.width).float()

    def __call__(self, output: Any) -> Tensor:
        """Logits (N, 2 or more), whose softmax is the network's own probabilities."""
        logits = self.scores(output)
        if self.ending == "softmax":
            logits = logits.clamp(min=1e-37).log()
        if self.ending == "sigmoid":
            logits = logits.clamp(min=1e-37).log() - (1 - logits).clamp(min=3e-8).log()
        return torch.cat([-logits / 2, logits / 2], 1) if self.width == 1 else logits


def find_reader(network: nn.Module, probe: Tensor, output: Any, classes: int | None) -> Reader:
    """The reader for a network that gave `output` to `probe`."""
    widths = {
        key: max(value.shape[1:], default=1)
        for key, member in _members(output).items()
        if isinstance(member, Tensor | np.ndarray)
        and (value := torch.as_tensor(member)).is_floating_point()
        and value.shape[:1] == probe.shape[:1]
        and value[0].numel() == max(value.shape[1:], default=1)
    }
    last = [m.out_features for m in network.modules() if isinstance(m, nn.Linear)][-1:]
    for likely in (
        [key for key in widths if max(2, widths[key]) == classes],
        [key for key in widths if SCORE_KEYS.fullmatch(str(key))],
        [key for key in widths if widths[key] in last],
    ):
        widths = {key: widths[key] for key in likely if key in widths} or widths
    if len(set(widths.values())) != 1:
        raise CfxError(
            "It is unclear which of the network's outputs holds its class scores (N, classes): "
            "give its classes, or a function that returns the scores alone."
        )
    plain = Reader(*next(iter(widths.items())))
    scores = plain.scores(output)
    if scores.min() < 0 or scores.max() > 1:
        return plain
    if plain.width > 1 and torch.allclose(scores.sum(1), scores.new_ones(()), atol=1e-3):
        return Reader(plain.key, plain.width, "softmax")
    is_bounded = _is_bounded(lambda inputs: plain.scores(network(inputs)), probe)
    return Reader(plain.key, plain.width, "sigmoid" if is_bounded else "")


def _members(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return {0: output} if hasattr(output, "shape") else getattr(output, "__dict__", {})


def _is_bounded(scores: Callable[[Tensor], Tensor], probe: Tensor) -> bool:
    """Whether scores must lie between 0 and 1, or are logits that happened to."""
    with torch.enable_grad(), suppress(RuntimeError):  # a plain function may have no gradient
        step: Any = scores(probe.clone().requires_grad_()).grad_fn
        while step and RESHAPING.match(step.name()):
            step = step.next_functions[0][0]
        if step and (LINEAR.match(step.name()) or step.name().startswith("Sigmoid")):
            return step.name().startswith("Sigmoid")
    wild = scores(torch.cat([100 * probe, -100 * probe]))
    return bool(wild.min() >= 0 and wild.max() <= 1)
