"""What every chapter starts from: a profile's data and models."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib

from cfxlib.cache import cache_dir
from cfxlib.comparing import Comparison, compare
from cfxlib.concepts.relevance import References
from cfxlib.console import quiet_libraries
from cfxlib.course.chapters import fingerprint, runs_folder
from cfxlib.course.profiles import PROFILES
from cfxlib.data.dataset import Dataset
from cfxlib.data.downloads import download
from cfxlib.data.loading import load_dataset
from cfxlib.device import describe_hardware, pick_device
from cfxlib.errors import CfxError, unknown
from cfxlib.evaluation.protocol import Query, make_queries, with_papers_geometry
from cfxlib.explanation import Explanation
from cfxlib.hashing import digest
from cfxlib.methods import Row, resolve, settings_of
from cfxlib.models.cards import CARD
from cfxlib.models.classifier import Classifier
from cfxlib.models.fitting import fine_tune
from cfxlib.models.labels import as_classifier, matched
from cfxlib.models.predicting import predict
from cfxlib.models.segmenter import Segmenter
from cfxlib.plots.style import STYLE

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
                    stock = as_classifier(with_papers_geometry(model))
                    fine_tune(stock, data, self.profile.epochs).save(source)
            self._classifiers[key] = matched(with_papers_geometry(source), data)[0]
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

    @property
    def sam(self) -> Segmenter:
        return Segmenter(size=self.profile.settings.get("sam_size", Segmenter.size))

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

    def _profiles_settings(self, methods: Any) -> dict[str, Any]:
        """The profile's changes to settings, as far as these methods have them."""
        names = settings_of(methods)
        return {name: value for name, value in self.profile.settings.items() if name in names}

    def explain(self, query: Query, method: Any, **changes: Any) -> Explanation:
        """One of the protocol's queries, with the target and the distractors that it has there."""
        chosen = resolve(method, self._profiles_settings([(method, changes)]) | changes)
        samples = (query.sample, *query.distractors(chosen.distractors))
        views = [sample.view(self.clf.geometry) for sample in samples]
        painter = self.painter if chosen.takes("diffusion") else None
        result = chosen.run(self.clf, views, query.target, self.seed, painter)
        references = References(self.clf, self.data.train, chosen.layer)
        label = self.clf.classes[query.source]
        return replace(result, name=query.sample.name, label=label, references=references)

    def compare(
        self, methods: Iterable[Row] | Mapping[str, Row], quick: bool = False, **options: Any
    ) -> Comparison:
        """`cfxlib.compare` with this lab's data, model, sizes and folder, unless `options` differ.

        A `quick` table has half the queries and the profile's shortlist.
        """
        data = options.pop("data", self.data)
        model = self.classifier(options.pop("model", self.models[0]), data)
        usual: dict[str, Any] = {"limit": self.n, "seed": self.seed, "out": self.runs}
        usual |= {"diffusion": self.painter} if self.paints else {"judge": False}
        usual |= (
            {"limit": max(2, self.n // 2), "shortlist": self.profile.shortlist} if quick else {}
        )
        return compare(data, methods, model, **usual | self._profiles_settings(methods) | options)

    @cached_property
    def runs(self) -> Path:
        """Where the chapters keep and share their evaluations, until the library changes."""
        return runs_folder() / digest(*fingerprint(), describe_hardware(pick_device()))[:12]

    @property
    def shares(self) -> list[float]:
        """The values of a threshold that a sweep visits."""
        return [n / 10 for n in (range(1, 11) if self.profile.every_setting else (1, 2, 5, 10))]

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
