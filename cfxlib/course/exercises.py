"""Checks for the functions that the exercises ask for, on cases that were worked by hand."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import tensor

from cfxlib.course.showing import say
from cfxlib.errors import briefly, unknown


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    expected: Any
    hint: str


NEAR = tensor([[1, 1, 0], [1, 1, 1], [0, 1, 1]])
CELLS = tensor([[[1.0, 2.0]], [[3.0, 0.0]]])  # 2 channels, on a grid of 1 x 2
GREY = torch.full((3, 1, 2), 0.2)
PICTURES = tensor([[1.0, 0], [3, 0], [0, 1], [0, 5]])


def _at_one_place(*channels: float) -> torch.Tensor:
    return tensor(channels).float().view(1, -1, 1, 1)


CASES = {
    "nearby_pairs": [
        Case((2, 0), torch.eye(4), "With no reach, a cell pairs with itself alone."),
        Case((2, 1), torch.ones(4, 4), "A diagonal neighbour is 1 row and 1 column away."),
        Case((3, 1), NEAR.kron(NEAR), "The end of one row is not near the start of the next."),
    ],
    "grad_cam": [
        Case(
            (CELLS, tensor([[[1.0, 1]], [[2, 2]]])), [7, 2], "Weight each channel, then sum them."
        ),
        Case(
            (CELLS, tensor([[[2.0, 0]], [[0, 0]]])), [1, 2], "A channel has one weight: its mean."
        ),
        Case((CELLS, tensor([[[1.0, 1]], [[-1, -1]]])), [0, 2], "Apply ReLU once, after the sum."),
    ],
    "top_cells": [
        Case((tensor([0.2, 0.9, 0, 0.5]), 2), [0, 1, 0, 1], "Give a truth value for every cell."),
        Case((tensor([0, 0.3, 0, 0]), 3), [0, 1, 0, 0], "A cell whose value is 0 is never kept."),
    ],
    "two_way": [
        Case((torch.zeros(2, 3), 1.0), [[-math.log(6)] * 3] * 2, "Add the two log softmaxes."),
        Case(
            (tensor([[math.log(3) / 2, 0]]), 0.5),
            [[math.log(0.75), math.log(0.25)]],
            "Divide by the temperature first.",
        ),
    ],
    "soft_consensus": [
        Case(
            (_at_one_place(3, 4), _at_one_place(6, 8)), _at_one_place(3, 4), "Agreement keeps all."
        ),
        Case(
            (_at_one_place(3, 4), _at_one_place(1, 0)),
            _at_one_place(1.8, 2.4),
            "Take the cosine across the channels, which are dimension 1.",
        ),
        Case(
            (_at_one_place(3, 4), _at_one_place(-1, 0)), _at_one_place(0, 0), "Never turn it round."
        ),
    ],
    "wilson": [
        Case((5, 10), [0.2366, 0.7634], "Return the low end and the high end, with z = 1.96."),
        Case((10, 10), [0.7225, 1], "The centre is pulled towards one half."),
    ],
    "pruned": [
        Case(([1, 2, 3], lambda kept: 3 in kept), [3], "Drop each edit that the flip can spare."),
        Case(
            ([1, 2, 3], lambda kept: 3 in kept and len(kept) > 1),
            [2, 3],
            "Go from first to last, and leave out what you have dropped already.",
        ),
    ],
    "relit": [
        Case((GREY, 2 * GREY, torch.ones(1, 2)), 2 * GREY, "Scale the donor, not the photo."),
        Case(
            (GREY, GREY * tensor([3, 1]), tensor([[1.0, 0]])), 3 * GREY, "Measure under the mask."
        ),
        Case(
            (
                GREY * tensor([1, 2])[None] * tensor([1, 1, 0.25])[:, None, None],
                4 * GREY,
                tensor([[1.0, 1]]),
            ),
            [[[0.7111, 1]], [[0.7111, 1]], [[0.1778, 0.3556]]],
            "Use one factor for all three channels, and keep the result within 0 and 1.",
        ),
    ],
    "changed_answers": [
        Case((lambda x: x, PICTURES, lambda x: x.flip(1)), 1, "Compare the top classes."),
        Case((lambda x: x, PICTURES, lambda x: x + tensor([0, 2])), 0.25, "Return a share."),
    ],
}


def fault(function: Callable[..., Any]) -> str | None:
    """What is wrong with an exercise's function, if anything is."""
    if (name := function.__name__) not in CASES:
        raise unknown("exercise", name, CASES)
    for arguments, expected, hint in CASES[name]:
        shown = (one.__name__ if callable(one) else _text(one) for one in arguments)
        call, wanted = f"{name}({', '.join(shown)})", torch.as_tensor(expected).float()
        try:
            if (answer := function(*copy.deepcopy(arguments))) is None:
                return f"{name} returns nothing. Write its body, and run both cells again."
            given = torch.as_tensor(answer).float()
        except Exception as error:  # the student's code may raise anything
            return f"{call} raises {type(error).__name__}: {briefly(error)}. {hint}"
        if given.shape != wanted.shape:
            shapes = f"the shape {tuple(given.shape)}, not {tuple(wanted.shape)}"
            return f"{call} gives {shapes}. {hint}"
        if not torch.allclose(given, wanted, atol=1e-3):
            return f"{call} gives {_text(given)}, not {_text(wanted)}. {hint}"
    return None


def _text(value: Any) -> str:
    return str(value.double().round(decimals=3).tolist() if torch.is_tensor(value) else value)


def check(function: Callable[..., Any]) -> bool:
    """Say whether an exercise's function is right, and if not, why not."""
    return _verdict(fault(function), f"{function.__name__} passes every case.")


def check_project(table: pd.DataFrame, mine: str, rival: str = "wsae") -> bool:
    """Say whether a row beats the rival's: as many flips, more Same-KP, and few more edits."""
    ours, theirs = (
        table.reindex(columns=["flip_rate", "same_kp", "edits"]).loc[n] for n in (mine, rival)
    )
    goals = {
        "it must flip as many photos": ours["flip_rate"] >= theirs["flip_rate"],
        "its Same-KP must be higher": ours["same_kp"] > theirs["same_kp"],
        "it may take at most one edit more": ours["edits"] <= theirs["edits"] + 1,
    }
    missed = " and ".join(goal for goal, is_met in goals.items() if not is_met)
    return _verdict(
        missed and f"to beat {rival}, {missed}.", f"{mine} beats {rival} on this table."
    )


def _verdict(problem: str | None, praise: str) -> bool:
    say(f"Not yet: {problem}" if problem else f"Right: {praise}")
    return not problem
