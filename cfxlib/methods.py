"""The one place that resolves a method, runs it and checks what it claims."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch

from cfxlib.cache import warm_clock
from cfxlib.data.dataset import View
from cfxlib.data.photos import as_image, stored_like
from cfxlib.device import repeatable
from cfxlib.errors import CfxError, unknown
from cfxlib.explanation import Explanation
from cfxlib.method import SUPPLIED, Change, checked_settings, declared_settings
from cfxlib.method_names import METHODS, built_in
from cfxlib.models.classifier import Classifier
from cfxlib.swap.wsae import BASELINES, wsae

Row = str | Callable[..., Any] | tuple[Any, dict[str, Any]]  # a method, or it and its settings

NOT_FLIPPED = "the class did not change to the target"


@dataclass(frozen=True)
class Method:
    """A method's function, with every one of its settings."""

    name: str
    function: Callable[..., Any]
    settings: dict[str, Any]
    changed: frozenset[str]  # the settings that the user gave

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    @property
    def is_swap(self) -> bool:
        return METHODS.get(self.name, "").startswith("swap")

    @property
    def distractors(self) -> int:
        """How many it is given, at most."""
        return self.settings.get("max_distractors", 0 if self.takes("diffusion") else 20)

    @property
    def layer(self) -> str:
        """Where it reads concepts. Empty is the usual layer for the network."""
        return self.settings.get("layer", "")

    @property
    def default_model(self) -> str:
        """The network that the method's paper explains."""
        return "resnet18" if self.takes("diffusion") else "resnet50"

    def painter(self, diffusion: Any, clf: Classifier) -> Any:
        """The diffusion model of that name, if the method paints with one."""
        if not self.takes("diffusion"):
            return None
        return import_module("cfxlib.diffusion.model").load_diffusion(diffusion, clf.device)

    @torch.inference_mode(False)  # a method may need gradients, whatever mode the caller is in
    @repeatable()
    def run(
        self,
        clf: Classifier,
        views: Sequence[View],
        target: int,
        seed: int = 0,
        diffusion: Any = None,
    ) -> Explanation:
        """Change the first of `views`, with the others as its distractors."""
        images = torch.stack([view.image for view in views])  # a copy, which the method may spoil
        supplied = dict(zip(SUPPLIED, (views, seed, diffusion), strict=True))
        supplied = {name: value for name, value in supplied.items() if self.takes(name)}
        started = warm_clock()
        with torch.enable_grad():
            made = self.function(clf, images[0], images[1:], target, **supplied, **self.settings)
        seconds = warm_clock() - started
        with torch.no_grad():
            return replace(self._checked(made, clf, views[0], target), seconds=seconds)

    def _checked(self, made: Any, clf: Classifier, query: View, target: int) -> Explanation:
        """Ask the model itself, about the very picture that will be saved."""
        change, original = made if isinstance(made, Change) else Change(image=made), query.photo()
        try:
            image = as_image(torch.as_tensor(change.image).squeeze(0))
        except (CfxError, TypeError, RuntimeError) as error:
            raise CfxError(f"{self.name} must return a picture like its photo. {error}") from error
        if image.shape != query.image.shape or (change.photo or original).size != original.size:
            raise CfxError(f"{self.name} must return a picture of its photo's size.")
        photo = change.photo or query.geometry.put_back(original, image)
        seen = query.geometry.image(photo)
        before, after = clf(torch.stack([query.image, seen])).softmax(1).cpu()
        said = after if change.cells is None else clf.head(change.cells[None].clone())[0].softmax(0)
        flipped = int(said.argmax()) == target
        return Explanation(
            method=self.name,
            clf=clf,
            target_index=target,
            flipped=flipped,
            reason=None if flipped else change.reason or NOT_FLIPPED,
            probability=float(said[target]),
            before=before,
            after=after,
            original=query,
            image=seen,
            photo=photo,
            stored=stored_like(photo, query.given),
            details=change,
            settings=self.settings | change.settings,
            notes=list(change.notes),
            others=[self._checked(other, clf, query, target) for other in change.others],
        )


def resolve(method: str | Callable[..., Any], changes: dict[str, Any]) -> Method:
    """A built-in method by its name, or any function, with `changes` to its settings."""
    name, function, changes = _looked_up(method, changes)
    return Method(name, function, checked_settings(function, changes), frozenset(changes))


def _looked_up(method: Any, changes: dict[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    if callable(method):
        function, name = method, getattr(getattr(method, "func", method), "__name__", "method")
        if len(inspect.signature(function).parameters) < 4:
            raise CfxError(f"The method {name} must take (clf, photo, distractors, target).")
    elif (name := method) in METHODS:
        function = built_in(name)
        if name in BASELINES and changes.keys() - declared_settings(function):
            function, changes = wsae, BASELINES[name] | changes
    else:
        raise unknown("method", method, METHODS)
    return name, function, changes


Rows = Row | Iterable[Row] | Mapping[str, Row]


def _rows(methods: Rows) -> list[Any]:
    """Each row's label, method and own settings."""
    given: Any = [methods] if isinstance(methods, str) or callable(methods) else methods
    labelled = given.items() if isinstance(given, Mapping) else [("", row) for row in given]
    return [(label, *(row if isinstance(row, tuple) else (row, {}))) for label, row in labelled]


def settings_of(methods: Rows) -> set[str]:
    """The names of the settings that any of the rows has."""
    return {n for _, m, own in _rows(methods) for n in declared_settings(_looked_up(m, own)[1])}


def resolve_all(methods: Rows, shared: dict[str, Any]) -> dict[str, Method]:
    """The rows of a table, by their labels. A `shared` setting goes to the methods that have it."""
    rows = _rows(methods)
    unclaimed = shared.keys() - settings_of([row[1:] for row in rows])  # any row refuses these
    resolved: dict[str, Method] = {}
    for label, method, own in rows:
        names = shared.keys() & settings_of([(method, own)]) | unclaimed
        chosen = resolve(method, {name: shared[name] for name in names} | own)
        label = str(label) or ", ".join([chosen.name, *(f"{n} = {v}" for n, v in own.items())])
        if resolved.setdefault(label, chosen) is not chosen:
            raise CfxError(f"Two methods are called {label}: name the rows with a mapping.")
    if not resolved:
        raise CfxError("Give the methods to compare.")
    return resolved
