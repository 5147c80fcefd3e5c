"""A user's plain function as a network. What it calls is theirs, and is not copied."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cfxlib.errors import CfxError


class Calling(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        with _NoLearning():
            output = self.function(images)
        if not isinstance(output, list) or len(output) != len(images):
            return output
        # A list with a row for each picture, as against one that holds several whole outputs.
        with suppress(TypeError, ValueError, RuntimeError):
            rows = [torch.as_tensor(row).squeeze(0) for row in output]
            return torch.stack(rows) if rows[0].ndim <= 1 else output
        return output


class _NoLearning(TorchFunctionMode):
    """Stops a batch norm in training mode before it writes our pictures into its statistics."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm and kwargs.get("training") and args[1] is not None:
            raise CfxError("The function runs a network in training mode: call .eval() on it.")
        return func(*args, **kwargs)
