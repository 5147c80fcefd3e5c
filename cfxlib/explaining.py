"""`explain`: one photo in, one picture out, by any method."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from cfxlib.casting import Cast, Subject, cast, class_folders, name_of
from cfxlib.data.dataset import Dataset
from cfxlib.data.loading import load_dataset
from cfxlib.data.photos import open_photo
from cfxlib.data.toybirds import load_toybirds
from cfxlib.diffusion.relevance import References
from cfxlib.diffusion.settings import DiffusionSettings
from cfxlib.diffusion.targets import choose_target
from cfxlib.errors import CfxError, refuse_to_overwrite
from cfxlib.evaluation.pairs import make_queries
from cfxlib.methods import FILES, default_model, method_settings
from cfxlib.models.classifier import Classifier
from cfxlib.models.fitting import classifier_for
from cfxlib.models.loading import load_classifier
from cfxlib.plots.painting import painting_figure
from cfxlib.plots.style import png, short
from cfxlib.plots.swaps import swap_figure
from cfxlib.swap.methods import swap, swap_settings
from cfxlib.swap.search import Edit
from cfxlib.swap.settings import SwapSettings
from cfxlib.words import counted

FORMAT = 1
WARBLERS = (3, 4, 5)  # the family of toybirds in the embedded example


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What `explain` found. It shows its figure in a notebook."""

    method: str  #: The method's name.
    source: str  #: The class that the model gave the photo.
    target: str  #: The class that was asked about.
    flipped: bool  #: Whether the model says the target in the end.
    reason: str | None  #: Why it did not flip.
    probability: float  #: The target's, in the end.
    pixel_flip: bool  #: Whether the whole network takes `image` for the target.
    image: Tensor  #: (3, S, S): the swapped cells pasted as pixels, or the painted picture.
    figure: Callable[[], Figure]  #: Call it to draw the Matplotlib figure.
    details: Any  #: The `Swap` or the `Painted` behind it.
    settings: dict[str, Any]  #: Every setting that was used.
    notes: list[str]  #: What was left out or decided for you.
    edits: list[Edit] = field(default_factory=list)  #: A swap method's edits, in order.
    distractors: list[str | None] = field(default_factory=list)  #: What `Edit.distractor` indexes.
    concepts: list[dict[str, float]] = field(default_factory=list)  #: CoLa-DCE's, strongest first.

    def __repr__(self) -> str:
        count = f" in {counted(len(self.edits), 'edit')}" if self.edits else ""
        if not self.flipped:
            return f"{short(self.source)} did not become {short(self.target)}: {self.reason}."
        effect = "flips it too" if self.pixel_flip else "alone does not flip it"
        pasted = f" Pasting the pixels {effect}."
        return (
            f"{short(self.source)} became {short(self.target)}{count}.{pasted * bool(self.edits)}"
        )

    def _repr_png_(self) -> bytes:
        return png(self.figure())

    def to_dict(self) -> dict[str, Any]:
        """The content of `result.json`."""
        plain = {k: v for k, v in vars(self).items() if k not in ("image", "figure", "details")}
        return {"format": FORMAT, **plain, "edits": [asdict(edit) for edit in self.edits]}

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write `explanation.png`, `counterfactual.png` and `result.json` into `folder`."""
        folder = Path(folder).expanduser()
        refuse_to_overwrite(folder, () if overwrite else FILES)
        figure, image, result = (folder / name for name in FILES)
        folder.mkdir(parents=True, exist_ok=True)
        figure.write_bytes(self._repr_png_())
        open_photo(self.image).save(image)
        result.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")
        return folder


@torch.inference_mode(False)  # the methods need gradients, whatever mode the caller is in
@torch.no_grad()
def explain(
    model: Classifier | str | Path | torch.nn.Module | None = None,
    photo: Subject | None = None,
    distractors: Subject | Iterable[Subject] | None = None,
    target: str | int | None = None,
    method: str = "partswap",
    *,
    data: str | Path | Dataset | None = None,
    diffusion: Any = "toybirds",
    seed: int = 0,
    **changes: Any,
) -> Explanation:
    """Show what in `photo` would have to change for the model to say `target`.

    Photos are paths, Pillow images, tensors (3, H, W) in [0, 1], or a data set's samples.
    `distractors` are photos of the target, or a folder of them; without a `target`, it is what
    the model takes them for. Given `data`, or `distractors` with a folder for each class, the
    target is the true class where the model is wrong and else its next guess. A model that does
    not know the classes of `data` gets a head fitted to them. Without a photo, one is taken from
    `data` or the toybirds. Diffusion methods paint with the model `diffusion`. `changes` are
    method settings.
    """
    is_swap = isinstance(method_settings(method, **changes), SwapSettings)
    is_asked = target is not None
    if photo is None and distractors is not None:
        raise CfxError("Give the photo to explain as well as its distractors.")
    if data is None and photo is None:
        data = load_toybirds(train=20, test=10)  # few, so that a first run is short
        data = data if is_asked else data.subset(WARBLERS)
    clf = (
        model
        if isinstance(model, Classifier)
        else load_classifier(default_model(method) if model is None else model)
    )
    if data is not None:
        dataset: Dataset | None = (data := load_dataset(data))
        clf = classifier_for(clf, data)
        if photo is None:
            [example] = make_queries(clf, data, 1, seed)
            photo, target = example.sample, example.target if target is None else target
    elif dataset := class_folders(clf, distractors):
        distractors = None
    assert photo is not None
    roles = cast(clf, photo, distractors, target, dataset, needs_distractors=is_swap)
    if is_swap:
        return _swapped(clf, roles, method, swap_settings(clf, method, **changes))

    from cfxlib.diffusion.model import load_diffusion

    painter = load_diffusion(diffusion, clf.device)
    settings = painter.settings(method, **changes)
    references = None
    if dataset is not None:
        references = References(clf, dataset.train or dataset.test, settings.layer)
    if settings.targets != "given" and not is_asked:
        roles.target = choose_target(
            settings.targets, clf, roles.query.image, references, dataset, seed
        )
    return _painted(clf, roles, method, settings, painter, references, seed)


def _swapped(clf: Classifier, roles: Cast, method: str, settings: SwapSettings) -> Explanation:
    made = swap(clf, roles.query, list(roles.usable.values()), roles.target, settings)
    search, given_as, image = made.search, list(roles.usable), made.composite()
    if len(given_as) > settings.max_distractors:
        roles.notes.append(
            f"{method} used the first {settings.max_distractors} of {len(given_as)} distractors; "
            "the setting max_distractors allows more."
        )
    return Explanation(
        method,
        clf.classes[roles.source],
        clf.classes[roles.target],
        search.flipped,
        search.reason,
        (search.edits[-1] if search.edits else search).target_probability,
        int(clf(image[None]).argmax()) == roles.target,
        image,
        lambda: swap_figure(made, clf.classes),
        made,
        asdict(settings),
        roles.notes + made.notes,
        [replace(edit, distractor=given_as[edit.distractor]) for edit in search.edits],
        [name_of(subject) for subject in roles.distractors],
    )


def _painted(
    clf: Classifier,
    roles: Cast,
    method: str,
    settings: DiffusionSettings,
    painter: Any,
    references: References | None,
    seed: int,
) -> Explanation:
    from cfxlib.diffusion.sampler import NOT_FLIPPED, paint

    made = paint(
        painter, clf, roles.query.image[None], [roles.target], settings, [seed], keep_frames=True
    )
    flipped, concepts = bool(made.flipped[0]), []
    if made.concepts:
        pairs = zip(
            made.concepts.channels[0].tolist(), made.concepts.gradients[0].tolist(), strict=True
        )
        concepts = [{"channel": channel, "gradient": gradient} for channel, gradient in pairs]
        if references is None:
            roles.notes.append(
                "Give data as well, to see what each concept looks like in other photos."
            )
    return Explanation(
        method,
        clf.classes[roles.source],
        clf.classes[roles.target],
        flipped,
        None if flipped else NOT_FLIPPED,
        float(made.after[0, roles.target]),
        flipped,
        made.images[0],
        lambda: painting_figure(made, clf.classes, references),
        made,
        asdict(settings),
        roles.notes,
        concepts=concepts,
    )
