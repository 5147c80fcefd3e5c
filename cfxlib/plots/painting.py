"""Figures of diffusion counterfactuals."""

from typing import TYPE_CHECKING, Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cfxlib.diffusion.relevance import References
from cfxlib.plots.style import (
    SOURCE,
    TARGET,
    overlay,
    picture,
    player,
    short,
    spotlight,
    styled,
    styled_figure,
)

if TYPE_CHECKING:
    from cfxlib.diffusion.sampler import Painted

FULL_SCALE = 0.4  # the pixel change that is drawn brightest, the same in every figure


def difference(original: Tensor, changed: Tensor) -> Tensor:
    """Where the pixels changed, over the original."""
    return overlay(original, (changed - original).abs().mean(0), FULL_SCALE)


@styled
def painting_figure(
    painted: "Painted",
    classes: tuple[str, ...],
    references: References | None = None,
    row: int = 0,
    shown: int = 3,
) -> Figure:
    """One counterfactual, and for its strongest concepts their gradient, place and references."""
    original, image, concepts = painted.originals[row], painted.images[row], painted.concepts
    before, after, target = painted.before[row], painted.after[row], int(painted.targets[row])
    shown = min(shown, concepts.channels.shape[1]) if concepts else 0
    source_name, target_name = short(classes[int(before.argmax())]), short(classes[target])
    headline = f"With this change, the model says {target_name} instead of {source_name}"
    if not painted.flipped[row]:
        headline = f"This change did not make the model say {target_name}"
    figure = styled_figure(9, 3.7 + 1.5 * shown, headline)
    top, bottom = figure.subfigures(2, 1, False, height_ratios=[3.4, 1.5 * shown + 0.01])[:, 0]
    axes: Any = top.subplots(1, 3)
    picture(axes[0], original, f"The photo, as the model saw it\n{source_name} {before.max():.0%}")
    picture(axes[1], image, f"The counterfactual\n{target_name} {after[target]:.0%}")
    picture(axes[2], difference(original, image), "What changed\n(brighter is more)")
    if not concepts:
        return figure

    widths = [1.4, 1] + [4] * (references is not None)
    axes = bottom.subplots(shown, len(widths), width_ratios=widths, squeeze=False)
    gradients = concepts.gradients[row, :shown].tolist()
    reach = 1.15 * max(map(abs, gradients)) or 1
    for rank, ((bar, place, *examples), gradient) in enumerate(zip(axes, gradients, strict=True)):
        channel = int(concepts.channels[row, rank])
        bar.barh(0, gradient, 0.35, color=TARGET if gradient > 0 else SOURCE)
        bar.axvline(0, c="black", lw=0.8)
        bar.set(
            xlim=(-reach, reach), ylim=(-1, 1), yticks=[], xticks=[], ylabel=f"concept {channel}"
        )
        bar.spines[:].set_visible(False)
        words = f"{'more' if gradient > 0 else 'less'} of it\n{gradient:+.2g}"
        bar.text(
            -0.06 * reach if gradient > 0 else 0.06 * reach,
            0,
            words,
            va="center",
            ha="right" if gradient > 0 else "left",
        )
        picture(place, spotlight(original, concepts.places[row, rank], smooth=True))
        if references is not None:
            picture(examples[0], torch.cat(list(references.pictures(channel)), 2))
    for ax, title in zip(
        axes[0], ("The target needs", "Where", "What it looks like elsewhere"), strict=False
    ):
        ax.set_title(title)
    return figure


def painting_player(painted: "Painted", classes: tuple[str, ...], row: int = 0) -> str:
    """A slider over the sampler's steps, for a result painted with `keep_frames=True`."""
    original, target = painted.originals[row], int(painted.targets[row])
    steps = [(guess[row], float(probability[row])) for guess, probability in painted.frames]
    steps = [
        *steps[:: max(1, len(steps) // 16)],
        (painted.images[row], float(painted.after[row, target])),
    ]
    frames = [torch.cat([image, difference(original, image)], 2) for image, _ in steps]
    labels = [f"Frame {n}: {short(classes[target])} {p:.0%}" for n, (_, p) in enumerate(steps)]
    return player(frames, labels, "Step")
