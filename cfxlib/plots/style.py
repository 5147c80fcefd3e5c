"""The look that all figures share, and sheets of pictures."""

import base64
import html
import io
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import matplotlib
import torch
from anyascii import anyascii
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from PIL import Image
from torch import Tensor

from cfxlib.data.geometry import resized
from cfxlib.data.photos import open_photo

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
SOURCE, TARGET = PALETTE[:2]

# Names come from users, so a `$` in one must not start a formula.
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "legend.frameon": False,
}
styled = matplotlib.rc_context(STYLE)


def styled_figure(width: float, height: float, headline: str = "") -> Figure:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    if headline:
        figure.suptitle(textwrap.fill(headline, 80), size=13, weight="bold")
    return figure


@styled
def signed(figure: Figure, footer: str) -> Figure:
    """The figure with a line at its foot, and with fonts for every name in it."""
    figure.supxlabel(textwrap.fill(footer, int(15 * figure.get_figwidth())), size=8, color="0.3")
    return legible(figure)


def legible(figure: Figure) -> Figure:
    """Give each character an installed font that has it, or else spell it in Latin letters."""
    for text in figure.findobj(Text):
        fonts = {letter: _font_with(letter) for letter in text.get_text() if not letter.isascii()}
        text.set_fontfamily(
            list(dict.fromkeys([*text.get_fontfamily(), *filter(None, fonts.values())]))
        )
        text.set_text("".join(c if fonts.get(c, True) else anyascii(c) for c in text.get_text()))
    return figure


@cache
def _font_with(letter: str) -> str | None:
    usual = (font for font in fontManager.ttflist if "Last Resort" not in font.name)  # it has boxes
    for font in sorted(
        usual, key=lambda font: (font.name != "DejaVu Sans", "Sans" not in font.name)
    ):
        if font.style == "normal" and font.weight == 400:
            with suppress(OSError, RuntimeError):  # a font that is gone, or is not scalable
                if get_font(font.fname).get_char_index(ord(letter)):
                    return font.name
    return None


def picture(ax: Axes, image: Tensor, title: str = "", wrap: int = 34) -> None:
    ax.imshow(image.detach().cpu().permute(1, 2, 0).clamp(0, 1).numpy())
    ax.set_title("\n".join(textwrap.fill(line, wrap) for line in title.splitlines()))
    ax.set_xticks([])
    ax.set_yticks([])
    ax.spines[:].set_visible(False)


def _as_map(cells: Tensor) -> Tensor:
    cells = cells.detach().cpu().float()
    return cells.unflatten(0, (int(len(cells) ** 0.5), -1)) if cells.ndim == 1 else cells


def overlay(image: Tensor, heat: Tensor, top: float | None = None) -> Tensor:
    """A map, or flat cells of one, in colour over a grey image. Brighter is higher."""
    heat = _as_map(heat)
    level = heat.clamp(min=0) / (top or float(heat.max().clamp(min=1e-12)))
    level = torch.nn.functional.interpolate(level[None, None], image.shape[1:])[0, 0]
    colours = torch.from_numpy(matplotlib.colormaps["inferno"](level.numpy())[..., :3])
    opacity = 0.4 + 0.35 * level.clamp(max=1)
    return (0.8 * image.mean(0)).lerp(colours.permute(2, 0, 1).float(), opacity)


def spotlight(image: Tensor, where: Tensor, smooth: bool = False) -> Tensor:
    """The image faded out, except `where` a map, or flat cells of one, is 1."""
    where = _as_map(where)
    grow = resized if smooth else torch.nn.functional.interpolate
    return (0.75 + 0.25 * image.mean(0)).lerp(image, grow(where[None, None], image.shape[1:])[0])


@styled
def sheet(
    rows: Sequence[Sequence[Tensor] | Tensor],
    titles: Sequence[str] = (),
    row_names: Sequence[str] = (),
    width: float = 9.0,
) -> Figure:
    """Rows of pictures. `titles` run along the first row, and on into the next ones."""
    columns = max(map(len, rows))
    side, wrap = min(2.4, width / columns), max(12, int(11 * min(2.4, width / columns)))
    titled_rows = -(-len(titles) // columns)
    figure = styled_figure(side * columns, side * len(rows) + 0.35 * titled_rows)
    axes: Any = figure.subplots(len(rows), columns, squeeze=False)
    names = iter(titles)
    for row, images in zip(axes, rows, strict=True):
        for ax, image in zip(row, images, strict=False):
            picture(ax, image, next(names, ""), wrap)
        for ax in row[len(images) :]:
            ax.set_axis_off()
    for row, name in zip(axes, row_names, strict=False):
        row[0].set_ylabel(textwrap.fill(name, wrap))
    return figure


@styled
def maps_on_scale(
    images: Sequence[Tensor], maps: Sequence[Tensor], titles: Sequence[str], label: str
) -> Figure:
    """Maps, or flat cells of them, over their images, and the one colour scale that they share."""
    low, high = min(float(one.min()) for one in maps), max(float(one.max()) for one in maps)
    shown = [overlay(image, one - low, high - low) for image, one in zip(images, maps, strict=True)]
    figure = sheet([shown], titles)
    figure.set_figwidth(figure.get_figwidth() + 0.9)
    figure.colorbar(ScalarMappable(Normalize(low, high), "inferno"), ax=figure.axes, label=label)
    return figure


@styled
def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    legible(figure).savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def data_url(image: Tensor | Image.Image, longest: int = 900) -> str:
    """A picture as an address that holds it, with at most that many pixels along a side."""
    photo = open_photo(image.clamp(0, 1)) if isinstance(image, Tensor) else image.copy()
    photo.thumbnail((longest, longest))
    photo.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def player(
    frames: Sequence[Tensor], labels: Sequence[str], control: str, panels: Sequence[str]
) -> str:
    """HTML with a slider over the frames, which needs no kernel and no network.

    `panels` name the pictures that stand side by side in each frame.
    """
    heads = "".join(f'<b style="flex:1;font-size:0.85em">{html.escape(n)}</b>' for n in panels)
    slides = []
    for number, (frame, label) in enumerate(zip(frames, labels, strict=True)):
        text = html.escape(label)
        slides.append(
            f'<div class="cfx-frame"{" hidden" * (number > 0)}><img width="100%" alt="{text}" '
            f'src="{data_url(frame)}"><p style="min-height:3em">{text}</p></div>'
        )
    show = "this.closest('.cfx-player').querySelectorAll('.cfx-frame')"
    show += ".forEach((frame, number) => frame.hidden = number != this.value)"
    return (
        f'<div class="cfx-player" style="max-width:560px;margin:auto">'
        f'<div style="display:flex;gap:1em;text-align:center">{heads}</div>{"".join(slides)}'
        f'<label style="display:flex;gap:1em">{html.escape(control)} <input type="range" min="0" '
        f'max="{len(slides) - 1}" value="0" style="flex:1" autocomplete="off" oninput="{show}">'
        "</label></div>"
    )
