"""Figures of region swaps."""

import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cfxlib.data.geometry import cell_box
from cfxlib.plots.style import (
    PALETTE,
    SOURCE,
    TARGET,
    picture,
    player,
    styled,
    styled_figure,
)
from cfxlib.swap.cells import Swap
from cfxlib.words import counted, percent, short

DONORS_PER_ROW = 3
MOST_NUMBERED = 15  # more edits than that would hide the photo under their numbers


def mark(ax: Axes, made: Swap, cell: int, number: int) -> None:
    """Frame a cell, with its edit's number and colour."""
    left, top, width, height = cell_box(cell, made.query.shape[1:], made.grid)
    frame = ax.add_patch(Rectangle((left - 0.5, top - 0.5), width, height, fill=False, ec=TARGET))
    if len(made.search.edits) > MOST_NUMBERED:
        return
    colour = PALETTE[(number - 1) % 5]
    frame.set(ec=colour, lw=2, path_effects=[withStroke(linewidth=3.8, foreground="white")])
    badge = {"boxstyle": "circle,pad=0.18", "fc": colour, "ec": "white", "lw": 0.8}
    label = ax.text(left + 1, top + 1, str(number), ha="center", va="center", bbox=badge)
    label.set(color="white", size=8, weight="bold", in_layout=False)


def draw_pair(query_ax: Axes, donor_axes: dict[int, Axes], made: Swap) -> None:
    """Mark each edit in the query, and in its distractor if that one has axes."""
    for number, edit in enumerate(made.search.edits, 1):
        mark(query_ax, made, edit.query_cell, number)
        if edit.distractor in donor_axes:
            mark(donor_axes[edit.distractor], made, edit.distractor_cell, number)


def donors_of(made: Swap) -> list[int]:
    return list(dict.fromkeys(edit.distractor for edit in made.search.edits)) or [0]


@styled
def swap_figure(made: Swap, classes: Sequence[str], pasted: torch.Tensor) -> Figure:
    """The photo, the distractors, the chart, and the composite with its probabilities `pasted`."""
    search, donors = made.search, donors_of(made)[: 3 * DONORS_PER_ROW]
    source, target = short(classes[search.source]), short(classes[search.target])
    if len(donors) == 1:
        layout: Any = [["query", "0", "composite", "chart"]]
    else:
        names = [str(n) for n in range(len(donors))] + ["."] * (-len(donors) % DONORS_PER_ROW)
        rows = [names[n : n + DONORS_PER_ROW] for n in range(0, len(names), DONORS_PER_ROW)]
        layout = [["query", "composite", "chart"], *rows]
    swaps = counted(len(search.edits), "cell")
    headline = f"Swap {swaps} of its features, and the model says {target} instead of {source}"
    if not search.flipped:
        headline = f"The model does not say {target} after {swaps}: {search.reason}"
    figure = styled_figure(11 if len(donors) == 1 else 9, 2.9 * len(layout) + 0.7, headline)
    axes = figure.subplot_mosaic(layout)
    picture(
        axes["query"],
        made.query,
        f"The photo, as the model saw it\n{source} {search.source_probability:.0%}",
    )
    for position, donor in enumerate(donors):
        picture(axes[str(position)], made.distractors[donor], f"Cells come from\n{target}")
    draw_pair(axes["query"], {donor: axes[str(n)] for n, donor in enumerate(donors)}, made)
    verdict = "flips too" if pasted.argmax() == search.target else "does not flip"
    title = f"Pasted as pixels, it {verdict}\n{target} {pasted[search.target]:.0%}"
    picture(axes["composite"], made.image, title)

    chart, states = axes["chart"], [search, *search.edits]
    chart.plot([s.source_probability for s in states], "o--", c=SOURCE, label=source)  # type: ignore[attr-defined]
    chart.plot([s.target_probability for s in states], "s-", c=TARGET, label=target)  # type: ignore[attr-defined]
    chart.set(xlabel="cells swapped", ylabel="probability", ylim=(-0.03, 1.03))
    chart.xaxis.set_major_locator(MaxNLocator(integer=True))
    chart.yaxis.set_major_formatter(PercentFormatter(1))
    # Handing over the labels keeps a name that starts with an underscore.
    labels = [textwrap.shorten(name, 34, placeholder="...") for name in (source, target)]
    chart.legend(chart.lines, labels, loc="lower center", bbox_to_anchor=(0.5, 1), borderaxespad=0)
    return figure


@styled
def swap_rows(swaps: Sequence[Swap], names: Sequence[str], donors: int = 1) -> Figure:
    """Several searches side by side: each one's query, above its first distractors."""
    side = min(2.6, 9 / len(swaps))
    figure = styled_figure(side * len(swaps), side * (1 + donors) + 0.4)
    axes: Any = figure.subplots(1 + donors, len(swaps), squeeze=False)
    for (top, *below), made, name in zip(axes.T, swaps, names, strict=True):
        picture(top, made.query, name, 26)
        shown = dict(zip(donors_of(made), below, strict=False))
        for donor, ax in shown.items():
            picture(ax, made.distractors[donor])
        for ax in below[len(shown) :]:
            ax.set_axis_off()
        draw_pair(top, shown, made)
    for ax, label in zip(axes[:, 0], ["query", *["distractor"] * donors], strict=True):
        ax.set_ylabel(label)
    return figure


def swap_player(made: Swap, classes: Sequence[str]) -> str:
    """A step-through of the edits: the composite so far, beside the photo that gave the last."""
    search, frames, labels = made.search, [], []
    source, target = short(classes[search.source]), short(classes[search.target])
    for count, edit in enumerate([None, *search.edits]):
        left, right = made.composite(count), made.distractors[donors_of(made)[0]]
        if edit is not None:
            right = made.distractors[edit.distractor].clone()
            for image, cell in ((left, edit.query_cell), (right, edit.distractor_cell)):
                patch = image[:, *made.pixels(cell)]
                patch[:, [0, 1, -2, -1]] = patch[:, :, [0, 1, -2, -1]] = 1
                patch[:, [0, -1]] = patch[:, :, [0, -1]] = 0
        frames.append(torch.cat([left, torch.ones_like(left[..., :6]), right], 2))
        state = edit or search
        odds = f"{source} {percent(state.source_probability)}, "
        odds += f"{target} {percent(state.target_probability)}"
        labels.append(f"{f'After edit {count}' if count else 'Before any edit'}: {odds}")
    return player(frames, labels, "Edit", ["The query, with its edits", "The distractor"])
