"""A graft before and after, with where each part came from and what it did."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import PercentFormatter
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from cfxlib.data.geometry import blurred
from cfxlib.graft.maps import lattice
from cfxlib.graft.result import Graft
from cfxlib.plots.style import SOURCE, TARGET, data_url, picture, styled, styled_figure
from cfxlib.words import short

SHOWN = 900  # pixels along a photo's longer side
SOURCES = 4  # distractors drawn, at most
RIM: list[Any] = [withStroke(linewidth=2, foreground="black")]
UNSEEN = "The model sees the dashed box. Past it, the graft goes on only to look whole."


def _views(made: Graft, classes: Sequence[str]) -> list[tuple[Image.Image, str]]:
    """The photo before and after, each at a size to show, with what the model says of it."""
    assert made.photo is not None
    last = [(part.source_probability, part.target_probability) for part in made.parts[-1:]]
    source, target = short(classes[made.source]), short(classes[made.target])
    views = []
    for name, photo, (of_source, of_target) in (
        ("Before", made.original.photo, made.before),
        ("After", made.photo, last[0] if last else made.before),
    ):
        label = f"{name}: {source} {of_source:.0%}, {target} {of_target:.0%}"
        views.append((photo.reduce(-(-max(photo.size) // (SHOWN + 1))), label))
    return views


def _outline(ax: Axes, mask: Tensor, points: Tensor, number: int) -> None:
    """Draw round a mask whose pixels lie at these points, and number it."""
    x, y = (pad(axis[None], [1] * 4, "replicate")[0] for axis in (points.real, points.imag))
    soft = blurred(mask, 1.5)
    lines = ax.contour(x, y, pad(soft, [1] * 4), [0.4 * soft.max()], colors="white", linewidths=1)
    lines.set_path_effects(RIM)
    inside = points[mask]
    top = inside[(inside.imag + 0.3 * (inside.real - inside.real.mean()).abs()).argmin()]
    badge = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": "black"}
    place = float(top.real), max(float(top.imag), 0.06 * ax.get_ylim()[0])  # clear of the title
    ax.annotate(str(number), place, (0, 4), textcoords="offset points", ha="center", bbox=badge)


@styled
def graft_figure(made: Graft, classes: Sequence[str]) -> Figure:
    """The parts are outlined on the original and their sources; the result is left clear."""
    source, target = short(classes[made.source]), short(classes[made.target])
    headline = f"With {made.area:.1%} of its view changed, the model says {target}, not {source}"
    if made.reason:
        headline = f"No graft made the model say {target}. This one came nearest"
    width, height = made.original.photo.size
    tall = min(max(4.4 * height / width, 2.5), 5.2) + 0.6
    figure = styled_figure(9, tall + 3.4, headline)
    upper, lower = figure.subfigures(2, 1, height_ratios=[tall, 2.5])  # type: ignore[misc]
    before, after = upper.subplots(1, 2)
    for ax, (photo, label) in zip((before, after), _views(made, classes), strict=True):
        ax.imshow(photo, extent=(0, width, height, 0))
        title = "\n".join(textwrap.fill(line, 52) for line in label.split(": ", 1))
        # At the top of its box, or the layout leaves its title no room under a long headline.
        ax.set(xlim=(0, width), ylim=(height, 0), title=title, anchor="N")
        ax.set_axis_off()

    used = (part.distractor for part in made.parts if part.distractor is not None)
    donors: Sequence[int | None] = list(dict.fromkeys(used))[:SOURCES]
    ratios = [1] * len(donors or [None]) + [max(1.5, 3.6 - len(donors))]
    *small, chart = lower.subplots(1, len(ratios), width_ratios=ratios, squeeze=False)[0]
    if not donors:  # the place stays, or the chart's title would run into the note above
        small.pop().set_axis_off()
    places = lattice(made.original.crop, *made.original.shape)
    for part in [part for part in made.parts if part.extent.sum() > part.mask.sum()][:1]:
        start, end = places[part.view][[0, -1], [0, -1]].tolist()
        box = Rectangle((start.real, start.imag), (end - start).real, (end - start).imag)
        before.add_patch(box).set(fill=False, ec="white", ls="--", path_effects=RIM)
        before.text(0.5, -0.02, UNSEEN, transform=before.transAxes, ha="center", va="top", size=8)
    for number, part in enumerate(made.parts, 1):
        _outline(before, part.extent, places, number)
        if ax := dict(zip(donors, small, strict=True)).get(part.distractor):
            picture(ax, part.donor)
            ax.set_xlabel(textwrap.fill(f"From this {target}", 24))  # the numbers go on top
            ax.set_autoscale_on(False)
            shown = part.pasted if part.pasted.any() else part.extent
            _outline(ax, shown, part.sources - 0.5 - 0.5j, number)

    steps = ["photo", *(f"+ {n}\n{part.kind}" for n, part in enumerate(made.parts, 1))]
    chances = [made.before, *((p.source_probability, p.target_probability) for p in made.parts)]
    for values, name, colour in zip(
        zip(*chances, strict=True), (source, target), (SOURCE, TARGET), strict=True
    ):
        chart.plot(steps, values, "o-", color=colour, label=name, clip_on=False)
    chart.set(ylim=(0, 1), ylabel="probability", title="What each part did")
    chart.yaxis.set_major_formatter(PercentFormatter(1))
    chart.legend(chart.lines, (source, target), loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def graft_slider(made: Graft, classes: Sequence[str]) -> str:
    """HTML that wipes from the photo to the graft, and needs no kernel and no network."""
    tags, labels = [], []
    styles = ("", "position:absolute;inset:0;clip-path:inset(0 0 0 50%)")
    for (photo, label), style in zip(_views(made, classes), styles, strict=True):
        labels.append(html.escape(label))
        tags.append(
            f'<img alt="{labels[-1]}" style="display:block;width:100%;margin:0;{style}" '
            f'src="{data_url(photo)}">'
        )
    wipe = "this.previousSibling.lastChild.style.clipPath = `inset(0 0 0 ${this.value}%)`"
    return (
        '<div class="cfx-slider" style="max-width:560px;margin:auto">'
        f'<div style="position:relative">{"".join(tags)}</div>'
        f'<input type="range" aria-label="Before and after" style="width:100%" autocomplete="off" '
        f'oninput="{wipe}">'
        '<p style="display:flex;justify-content:space-between;gap:2em">'
        f"<span>{labels[0]}</span><span>{labels[1]}</span></p></div>"
    )
