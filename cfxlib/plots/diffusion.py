"""Figures of a changed picture, and of the concepts that carried the change."""

from typing import TYPE_CHECKING, Any

import torch
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from cfxlib.concepts.relevance import References
from cfxlib.concepts.tracing import Concepts
from cfxlib.models.classifier import Classifier
from cfxlib.plots.style import TARGET, overlay, picture, player, styled, styled_figure
from cfxlib.words import short

if TYPE_CHECKING:
    from cfxlib.diffusion.sampler import Painting

FULL_SCALE = 0.4  # the pixel change that is drawn brightest, the same in every figure


def difference(photo: Tensor, image: Tensor) -> Tensor:
    """Where the pixels changed, over the photo."""
    return overlay(photo, (image - photo).abs().mean(0), FULL_SCALE)


@styled
@torch.no_grad()
def painting_figure(
    clf: Classifier,
    photo: Tensor,
    image: Tensor,
    target: int,
    concepts: Concepts | None = None,
    references: References | None = None,
    shown: int = 3,
) -> Figure:
    """A photo, its changed `image` and their difference, over the panel of any `concepts`."""
    before, after = clf(torch.stack([photo, image])).softmax(1).cpu()
    shown = min(shown, len(concepts.channels)) if concepts else 0
    source_name, target_name = short(clf.classes[int(before.argmax())]), short(clf.classes[target])
    headline = f"With this change, the model says {target_name} instead of {source_name}"
    if after.argmax() != target:
        headline = f"This change did not make the model say {target_name}"
    figure = styled_figure(9, 4 + 1.6 * shown, headline)
    top, bottom = figure.subfigures(2, 1, False, height_ratios=[3.8, 1.6 * shown + 0.01])[:, 0]
    axes: Any = top.subplots(1, 3)
    picture(axes[0], photo, f"The photo, as the model saw it\n{source_name} {before.max():.0%}")
    picture(axes[1], image, f"The changed picture\n{target_name} {after[target]:.0%}")
    picture(axes[2], difference(photo, image), "What changed\n(brighter is more)")
    for ax in axes:
        ax.set_anchor("N")
    if concepts:
        concept_panel(bottom, concepts, references, shown)
    return figure


def concept_panel(
    panel: SubFigure, concepts: Concepts, references: References | None = None, shown: int = 3
) -> None:
    """A row for each of the first concepts: its share, its place, and what it is elsewhere."""
    shares, widths = concepts.shares[:shown].tolist(), [1.4, 1.3] + [4] * (references is not None)
    axes = panel.subplots(len(shares), len(widths), width_ratios=widths, squeeze=False)
    for rank, (bar, place, *examples) in enumerate(axes):
        channel = int(concepts.channels[rank])
        richer, where = concepts.where(channel)
        bar.barh(0, shares[rank], 0.3, color=TARGET)
        bar.set(xlim=(0, max(0.01, shares[0])), ylim=(-1, 1))
        bar.text(0, 0.3, f"{('less', 'more')[richer]} of concept {channel}")
        bar.text(0, -0.3, f"{shares[rank]:.0%} of the gain", va="top")
        bar.set_axis_off()
        picture(place, overlay(concepts.pictures[richer].cpu(), where))
        if references is not None:
            picture(examples[0], torch.cat(list(references.pictures(channel)), 2))
    together = f"{len(concepts.channels)} concepts carried {concepts.carried:.0%}"
    for ax, title in zip(axes[0], (together, "Where", "The concept in other photos"), strict=False):
        ax.set_title(title)


@torch.no_grad()
def painting_player(clf: Classifier, photo: Tensor, painting: "Painting", target: int) -> str:
    """A slider over the sampler's guesses, each beside what it changes."""
    images, name = torch.cat([painting.frames, painting.image[None]]), short(clf.classes[target])
    labels = [f"Frame {n}: {name} {p:.0%}" for n, p in enumerate(clf(images).softmax(1)[:, target])]
    frames = [torch.cat([one, difference(photo, one)], 2) for one in images]
    return player(frames, labels, "Step", ["The sampler's guess", "What has changed"])
