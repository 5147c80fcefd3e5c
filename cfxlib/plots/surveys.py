"""The figure of a survey."""

import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch.nn.functional import pad

from cfxlib.plots.style import TARGET, picture, styled, styled_figure
from cfxlib.words import counted, short

SHOWN = 4  # groups


@styled
def survey_figure(groups: Sequence[Any], source: str, target: str, flips: int, of: int) -> Figure:
    """A row for each of the largest groups: its share, and its edits before and after."""
    headline = f"What turned {flips} of {of} photos from {short(source)} to {short(target)}"
    rows, rest = groups[:SHOWN], sum(group.share for group in groups[SHOWN:])
    figure = styled_figure(9, 1 + 1.05 * len(rows), headline)
    if not rows:
        return figure
    most = max(3, *(len(group.examples) for group in rows))
    axes = figure.subplots(len(rows), 2, width_ratios=[1, 3.4], squeeze=False)
    for (bar, strip), group in zip(axes, rows, strict=True):
        bar.barh(0, group.share, 0.3, color=TARGET)
        bar.set(xlim=(0, 1), ylim=(-1, 1))
        bar.text(0, 0.3, textwrap.shorten(group.name, 26, placeholder="..."), weight="bold")
        bar.text(0, -0.3, f"{group.share:.0%}, in {counted(group.photos, 'photo')}", va="top")
        bar.set_axis_off()
        pairs = [pad(torch.cat(list(pair), 2), (0, 24), value=1) for pair in group.examples]
        blanks = [torch.ones_like(pairs[0])] * (most - len(pairs))
        picture(strip, torch.cat(pairs + blanks, 2))
    axes[0, 0].set_title(
        "Share of the effect" + f"\n({rest:.0%} not shown)" * (rest > 0), loc="left"
    )
    axes[0, 1].set_title("The strongest edits, each before and after", loc="left")
    return figure
