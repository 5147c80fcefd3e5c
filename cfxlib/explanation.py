"""The one result of every method: what it says, shows and saves."""

import base64
import html
import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from cfxlib.concepts.tracing import trace_concepts
from cfxlib.data.dataset import View
from cfxlib.files import atomic, jsonable, refuse_to_overwrite
from cfxlib.graft.result import VISIBLE, Graft
from cfxlib.method_names import FILES
from cfxlib.models.classifier import Classifier
from cfxlib.plots.diffusion import painting_figure
from cfxlib.plots.graft import graft_figure, graft_slider
from cfxlib.plots.style import png, signed
from cfxlib.plots.swaps import swap_figure
from cfxlib.swap.cells import Swap
from cfxlib.swap.search import Edit
from cfxlib.words import counted, short

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation:
    """What a method found, as the library checked it. It shows its figure in a notebook."""

    method: str  #: The method's name.
    clf: Classifier  #: The model that was explained.
    target_index: int  #: The target's number.
    flipped: bool  #: Whether the model says the target: of `photo`, or of a swap's cells.
    reason: str | None  #: Why it did not flip.
    probability: float  #: The target's, in the end.
    before: Tensor  #: The classes' probabilities for the original.
    after: Tensor  #: The classes' probabilities for `photo`.
    original: View  #: The original as the model saw it, with its annotations.
    image: Tensor  #: (3, H, W): what the model sees of `photo`.
    photo: Image.Image  #: The changed photo, in the original's size and framing.
    stored: Image.Image  #: `photo` as it is saved: grey, in 8 or 16 bits, if the original is.
    details: Any  #: What the method returned, such as a `Swap`.
    settings: dict[str, Any]  #: Every setting that was used.
    notes: list[str]  #: What was left out or decided for you.
    others: list["Explanation"]  #: Further answers, if several were asked for.
    seconds: float = 0.0  #: The method's time, apart from filling the cache.
    name: str | None = None  #: The original's file or name.
    label: str | None = None  #: Its true class, if the data says.
    distractors: list[str | None] = field(default_factory=list)  #: What an edit's index means.
    accuracy: dict[str, Any] | None = None  #: The model's on the data, with its `mistakes`.
    about: list[str] = field(default_factory=list)  #: The model and the data, in sentences.
    used: list[int] = field(default_factory=list)  # the places of the method's distractors
    references: Any = None  # photos that show what a concept looks like

    @property
    def source(self) -> str:
        """The class that the model gave the photo."""
        return self.clf.classes[int(self.before.argmax())]

    @property
    def target(self) -> str:
        """The class that was asked about."""
        return self.clf.classes[self.target_index]

    @property
    def pixel_flip(self) -> bool:
        """Whether the whole network, with its preprocessing, takes `photo` for the target."""
        return int(self.after.argmax()) == self.target_index

    @property
    def edits(self) -> list[Edit]:
        """A swap method's edits, in order."""
        return [Edit(**edit) for edit in self.record().get("edits", [])]

    @property
    def concepts(self) -> list[dict[str, float]]:
        """CoLa-DCE's concepts, the one that carried most first."""
        return self.record().get("concepts", [])

    @property
    def outcome(self) -> str:
        """What happened, in a sentence or two."""
        source, target = short(self.source), short(self.target)
        if not self.flipped:
            return f"{source} did not become {target}: {self.reason}."
        if not self.edits:
            return f"{source} became {target} ({self.probability:.0%} on the changed photo)."
        effect = "flips it too" if self.pixel_flip else "alone does not flip it"
        edits = counted(len(self.edits), "edit")
        return f"{source} became {target} in {edits}. Pasting the pixels {effect}."

    def __repr__(self) -> str:
        return " ".join([self.outcome, *self.about])

    def figure(self) -> Figure:
        """The Matplotlib figure, signed with the photo's name, its label and the model."""
        clf, target, made = self.clf, self.target_index, self.details
        if isinstance(made, Swap):
            figure = swap_figure(made, clf.classes, self.after)
        elif isinstance(made, Graft):
            figure = graft_figure(made, clf.classes)
        else:
            pictures, concepts = (self.original.image, self.image), getattr(made, "concepts", None)
            figure = painting_figure(clf, *pictures, target, concepts, self.references)
        return self._signed(figure)

    def concept_figure(self, k: int = 20) -> Figure:
        """The change over the `k` concepts that carried it, whichever method made the picture.

        Given data, `explain` also shows each concept in other photos.

        :param k: How many concepts are measured. The first three are drawn.
        """
        pictures = self.clf, self.original.image, self.image, self.target_index
        concepts = trace_concepts(*pictures, k, self.settings.get("layer", ""))
        return self._signed(painting_figure(*pictures, concepts, self.references))

    def _signed(self, figure: Figure) -> Figure:
        clf, photo = self.clf, Path(*Path(self.name or "unnamed").parts[-3:]).as_posix()
        label = f", labelled {short(self.label)}" if self.label else ""
        right = f" ({self.accuracy['value']:.1%} right on the data)" if self.accuracy else ""
        return signed(figure, f"Photo: {photo}{label}. Model: {clf}{right}. Method: {self.method}.")

    def _repr_png_(self) -> bytes:
        return png(self.figure())

    def _repr_html_(self) -> str | None:
        """A graft shows its figure over a slider, and any other result its figure alone."""
        if not isinstance(self.details, Graft):
            return None
        source = f"data:image/png;base64,{base64.b64encode(self._repr_png_()).decode()}"
        figure = f'<img alt="{html.escape(self.outcome)}" src="{source}" style="max-width:100%">'
        return figure + graft_slider(self.details, self.clf.classes)

    def record(self) -> dict[str, Any]:
        """The outcome, with what the method adds to it."""
        record = self.details.record()
        for name in ("edits", "parts") if self.used else ():
            for step in record.get(name, []):
                if step["distractor"] is not None:
                    step["distractor"] = self.used[step["distractor"]]
        change = (self.image - self.original.image).abs()
        names = ("source", "target", "flipped", "reason", "probability", "pixel_flip", "notes")
        return record | {
            **{name: getattr(self, name) for name in names},
            "start_probability": float(self.before[self.target_index]),
            "pixel_probability": float(self.after[self.target_index]),
            "area": float((change.amax(0) > VISIBLE).float().mean()),
            "l1": float(change.mean()),
        }

    def to_dict(self) -> dict[str, Any]:
        """The content of `result.json`."""
        clf, likeliest = self.clf, self.before.argsort(descending=True)[:10].tolist()
        model = {
            key: getattr(clf, key) for key in ("name", "weights", "fitted_on", "preprocessing")
        }
        return jsonable(
            {"format": FORMAT, "method": self.method, "photo": self.name, "label": self.label}
            | {"model": {"description": str(clf), **model}, "edits": [], "concepts": []}
            | {"probabilities": {clf.classes[n]: float(self.before[n]) for n in likeliest}}
            | self.record()
            | {key: getattr(self, key) for key in ("distractors", "settings", "accuracy")}
            | {"others": [other.record() for other in self.others]}
        )

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write `explanation.png`, `counterfactual.png` and `result.json` into `folder`.

        Further answers are numbered from 2, as in `counterfactual-2.png`.

        :param folder: Where to write.
        :param overwrite: Whether an earlier explanation there may be replaced.
        """
        folder, answers = Path(folder).expanduser(), [self, *self.others]
        suffixes = [f"-{number}" * (number > 1) + ".png" for number in range(1, len(answers) + 1)]
        names = [name.replace(".png", suffix) for suffix in suffixes for name in FILES[:2]]
        refuse_to_overwrite(folder, () if overwrite else [*names, FILES[2]])
        with ExitStack() as stack:  # no old file is replaced until every new one is whole
            drafts = (stack.enter_context(atomic(folder / name)) for name in [*names, FILES[2]])
            for answer in answers:
                next(drafts).write_bytes(answer._repr_png_())
                answer.stored.save(next(drafts), compress_level=1)
            next(drafts).write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")
        for number in count(len(answers) + 1) if overwrite else ():  # an earlier result's answers
            stale = [folder / name.replace(".png", f"-{number}.png") for name in FILES[:2]]
            if not all(path.exists() for path in stale):
                break
            for path in stale:
                path.unlink()
        return folder
