"""What every chapter starts from: a profile's data and models."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from filelock import FileLock

from cfxlib.cache import cache_dir, digest
from cfxlib.cli import quiet_libraries
from cfxlib.course.chapters import fingerprint, runs_folder
from cfxlib.course.experiments import TABLES, allowed_rows
from cfxlib.course.profiles import PROFILES
from cfxlib.course.tables import measure
from cfxlib.data.dataset import Dataset
from cfxlib.data.downloads import download
from cfxlib.data.loading import load_dataset
from cfxlib.device import describe_hardware
from cfxlib.diffusion.settings import DIFFUSION_METHODS
from cfxlib.errors import CfxError, unknown
from cfxlib.evaluation.pairs import Query, make_queries
from cfxlib.evaluation.records import swap_query
from cfxlib.evaluation.runs import evaluate
from cfxlib.evaluation.store import Run
from cfxlib.methods import method_settings
from cfxlib.models.classifier import CARD, Classifier
from cfxlib.models.fitting import classifier_for, fine_tune, predict
from cfxlib.models.loading import load_classifier
from cfxlib.plots.style import STYLE
from cfxlib.swap.methods import Swap

# The look-alike groups of the `photos` profile, counted from 1 as in CUB's classes.txt.
SPECIES = (1, 2, 3, *range(9, 18), *range(31, 36), 42, 47, 48)


class Lab:
    """One profile's data and models, for the `family` "swap" or "diffusion"."""

    def __init__(
        self,
        profile: str = "demo",
        data: str = "",
        seed: int = 0,
        queries: int = 0,
        family: str = "swap",
    ) -> None:
        if profile not in PROFILES:
            raise unknown("profile", profile, PROFILES)
        quiet_libraries()
        matplotlib.rcParams.update(STYLE)
        self.name, self.profile, self.folder, self.seed = profile, PROFILES[profile], data, seed
        self.paints = family == "diffusion"
        self.n = queries or (self.profile.paintings if self.paints else self.profile.queries)
        self.models = self.profile.painting_models if self.paints else self.profile.models
        self._classifiers: dict[tuple, Classifier] = {}

    @cached_property
    def data(self) -> Dataset:
        if self.name == "paper":
            return self._public("imagenet" if self.paints else "cub")
        if self.name == "demo":
            return load_dataset(self.folder or "toybirds")
        birds = load_dataset(self.folder) if self.folder else self._public("cub")
        return (
            birds.subset([number - 1 for number in SPECIES]) if len(birds.classes) == 200 else birds
        )

    @cached_property
    def datasets(self) -> list[Dataset]:
        """The data sets of the papers' main table."""
        return [self.data, self._public("dogs")] if self.name == "paper" else [self.data]

    def _public(self, name: str) -> Dataset:
        if self.folder and Path(self.folder, name).is_dir():
            return load_dataset(Path(self.folder, name))
        if name == "imagenet":
            raise CfxError("ImageNet needs an account: put your copy in DATA/imagenet.")
        return load_dataset(download(name, cache_dir("data", name)))

    @property
    def clf(self) -> Classifier:
        return self.classifier(self.models[0], self.data)

    def classifier(self, model: str, data: Dataset) -> Classifier:
        key = (model, data.name, data.classes)
        if key not in self._classifiers:
            source: str | Path = model
            if self.profile.epochs and not self.paints:
                source = _model_folder(f"{model} {self.profile.epochs}", data)
                if not (source / CARD).exists():
                    fine_tune(load_classifier(model), data, self.profile.epochs).save(source)
            self._classifiers[key] = classifier_for(source, data)
        return self._classifiers[key]

    @cached_property
    def painter(self) -> Any:
        """The profile's diffusion model. One that must be trained is trained once, resumably."""
        from cfxlib.diffusion import training
        from cfxlib.diffusion.model import load_diffusion

        if self.profile.diffusion and not (self.name == "demo" and self.folder):
            return load_diffusion(self.profile.diffusion)
        folder = _model_folder("diffusion", self.data)
        if not (folder / training.CARD).exists():
            training.train_diffusion(self.data, folder)
        return load_diffusion(folder)

    @cached_property
    def queries(self) -> list[Query]:
        return make_queries(self.clf, self.data, seed=self.seed)

    @cached_property
    def examples(self) -> list[Query]:
        """The queries for pictures: those that the model is surest of, each class in turn."""
        sureness = predict(self.clf, [query.sample for query in self.queries]).amax(1)
        seen: Counter[int] = Counter()
        ranked = []
        for index in sureness.argsort(descending=True, stable=True).tolist():
            query = self.queries[index]
            ranked.append((seen[query.source], query.source, index))
            seen[query.source] += 1
        return [self.queries[index] for *_, index in sorted(ranked)]

    def settings(self, method: str, **changes: Any) -> Any:
        if method in DIFFUSION_METHODS:
            return self.painter.settings(method, **self.profile.painting | changes)
        return method_settings(method, **self.profile.swap | changes)

    def swap(self, query: Query, method: str, **changes: Any) -> Swap:
        return swap_query(self.clf, query, self.settings(method, **changes))

    def run(
        self,
        method: str,
        n: int = 0,
        model: str = "",
        data: Dataset | None = None,
        fid: bool = True,
        **changes: Any,
    ) -> Run:
        """A method on the first `n` queries. Chapters share runs, and a stopped one goes on."""
        data = data or self.data
        clf = self.classifier(model or self.models[0], data)
        options: dict[str, Any] = {"limit": n or self.n, "seed": self.seed, "fid": fid}
        options |= asdict(self.settings(method, **changes))
        painter = self.painter if method in DIFFUSION_METHODS else None
        models = (clf.key(whole=True), painter and painter.key, describe_hardware(clf.device))
        key = digest(options, models, data.name, data.classes, self._sources)
        out = runs_folder() / f"{method}-{key}"
        with FileLock(f"{out}.lock"):
            if not (out / "summary.json").exists():
                evaluate(data, method, clf, out=out, diffusion=painter, **options)
        return Run(out)

    @cached_property
    def _sources(self) -> str:
        return digest(*fingerprint(self.folder))

    def table(
        self, name: str, rows: Iterable[str] | None = None, quick: bool = False, **shared: Any
    ) -> pd.DataFrame:
        """Measure the rows of one of `experiments.TABLES` that the data's annotations allow.

        A `quick` table has half the queries and the profile's shortlist.
        """
        if quick:
            shared = {"n": max(2, self.n // 2), "shortlist": self.profile.shortlist} | shared
        runs = {}
        for row in rows or allowed_rows(name, shared.get("data", self.data)):
            method, changes = TABLES[name][row]
            runs[row] = self.run(method, **shared | changes)
        return measure(runs)

    def sweep(self, name: str, **shared: Any) -> pd.DataFrame:
        rows = None if self.profile.every_setting else ("0.1", "0.2", "0.5", "1.0")
        return self.table(name, rows, quick=True, **shared)

    @property
    def about(self) -> str:
        """The data and the model, for a caption."""
        return f"{self.data.name}, {self.clf.name}"

    @property
    def about_quick(self) -> str:
        size = self.profile.shortlist
        return f"{self.about}, {f'a shortlist of {size} pairs an edit' if size else 'exact search'}"


def _model_folder(kind: str, data: Dataset) -> Path:
    return cache_dir(
        "models", digest(kind, data.classes, [digest(s.content()) for s in data.train])
    )
