"""`evaluate`: one method on a data set, under the papers' protocol."""

import re
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from shutil import rmtree
from typing import Any, Literal

import torch
from filelock import FileLock

from cfxlib import __version__
from cfxlib.cache import own_share, progress
from cfxlib.concepts.relevance import References
from cfxlib.data.dataset import Sample
from cfxlib.data.toybirds import SPECIES, Toybird
from cfxlib.errors import CfxError
from cfxlib.evaluation import metrics as scores
from cfxlib.evaluation.judging import Judge
from cfxlib.evaluation.metrics import METRICS, Record, summarise
from cfxlib.evaluation.protocol import Query, make_queries, with_papers_geometry
from cfxlib.evaluation.realism import inception_features, realism
from cfxlib.evaluation.store import Run
from cfxlib.explanation import Explanation
from cfxlib.files import atomic, jsonable, write_json
from cfxlib.hashing import code_digest, code_digests, digest
from cfxlib.methods import Method, resolve
from cfxlib.models.cards import CUSTOM
from cfxlib.models.labels import accuracy, matched, report
from cfxlib.models.loading import Model

Score = Callable[[Explanation], Any]
Scores = Sequence[Score] | Mapping[str, Score]

LIBRARIES = ("torch", "torchvision", "timm", "transformers", "diffusers", "zennit", "pillow")


def evaluate(
    data: Any = "toybirds",
    method: str | Callable[..., Any] = "partswap",
    model: Model | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    diffusion: Any = "toybirds",
    judge: Model | Literal[False] | None = None,
    fid: bool = True,
    metrics: Scores = (),
    **changes: Any,
) -> Run:
    """Explain test photos under the papers' protocol, and score the results.

    :param data: Anything that `load_dataset` takes.
    :param method: A built-in method's name, or a function `(clf, photo, distractors, target)`.
    :param model: A classifier, or anything that `load_classifier` takes. A stock model's name
        gets the papers' 256 and 224 pixels, and a fitted last layer if it lacks the classes.
    :param limit: The number of queries; by default, all.
    :param seed: For the queries, their distractors, and whatever the method draws.
    :param out: A folder in which each record is kept as it finishes, so that a second call goes
        on where the first stopped. Under `torchrun` the processes share the queries.
    :param diffusion: The model that a diffusion method paints with.
    :param judge: The second classifier, or False for none. Swaps get one only if it is named.
    :param fid: Whether a judged run also measures FID, sFID and KID.
    :param metrics: Your own: functions from an `Explanation` to a number, a truth value or None.
    :param changes: The method's settings.
    """
    chosen = under_protocol(resolve(method, changes))
    model = chosen.default_model if model is None else model
    trial = Evaluation(data, model, limit, seed, diffusion, judge, fid, metrics)
    return trial.run([chosen], out)[0]


def under_protocol(method: Method) -> Method:
    """The method with the protocol's targets, unless its own choice of them was asked for."""
    if "targets" in method.settings and "targets" not in method.changed:
        return replace(method, settings=method.settings | {"targets": "given"})
    return method


class Evaluation:
    """The model, the queries and the judge, which any number of methods then meet."""

    def __init__(
        self,
        data: Any,
        model: Model,
        limit: int | None,
        seed: int,
        diffusion: Any,
        judge: Model | Literal[False] | None,
        fid: bool,
        metrics: Scores,
    ) -> None:
        if limit is not None and limit < 1:
            raise CfxError(f"The limit must be 1 or more, not {limit}.")
        self.metrics = metrics if isinstance(metrics, Mapping) else {m.__name__: m for m in metrics}
        for name in self.metrics.keys() & {*METRICS, "attempted", "flipped", "accuracy"}:
            raise CfxError(f"{name} is the name of a built-in metric: choose another.")
        self.clf, self.data = matched(with_papers_geometry(model), data)
        self.queries = make_queries(self.clf, self.data, limit, seed)
        self.seed, self.diffusion, self.judge_model, self.fid = seed, diffusion, judge, fid
        self._references: dict[str, References] = {}

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.judge_model or None, self.clf, self.data)

    @cached_property
    def accuracy(self) -> dict[str, Any]:
        return accuracy(self.clf, self.data, most=None)

    @property
    def about(self) -> list[str]:
        return report(self.clf, self.data, self.accuracy)

    def is_judged(self, method: Method) -> bool:
        return not method.is_swap if self.judge_model is None else self.judge_model is not False

    def run(
        self, methods: list[Method], out: str | Path | None, in_subfolders: bool = False
    ) -> list[Run]:
        """Record what is missing in `out`, or in subfolders named for all that each one reads."""
        with code_digests([(m.function, m.settings, dict(self.metrics)) for m in methods]) as codes:
            return [
                self._run(*pair, out, in_subfolders) for pair in zip(methods, codes, strict=True)
            ]

    def _run(self, method: Method, code: str, out: str | Path | None, in_subfolder: bool) -> Run:
        self.diffusion = method.painter(self.diffusion, self.clf) or self.diffusion
        identity = self._identity(method, code)
        run = Run(tempfile.mkdtemp(prefix="cfx-") if out is None else out)
        if out is None:
            weakref.finalize(run, rmtree, run.folder, ignore_errors=True)
        elif in_subfolder:
            key = digest(jsonable(identity | {"probe": self.clf.key()}))[:12]
            run = Run(run.folder / "-".join([*re.findall(r"\w+", method.name), key]))
        run.claim(identity)
        versions = {"cfxlib": __version__} | {name: version(name) for name in LIBRARIES}
        header = {"method": method.name, "seed": self.seed, "versions": versions}
        share = own_share(len(self.queries))
        with FileLock(run.folder / f".lock{share.start}"):  # the same command, run twice, waits
            for index in progress(sorted(set(share) - run.done()), method.name):
                record = self._record(method, self.queries[index], run.image_path(index))
                run.append({"index": index, **record, **header})
        wants_fid = self.fid and self.is_judged(method) and len(self.queries) >= 4
        with run.lock:
            is_summed = run.is_finished and (not wants_fid or "fid" in run.summary)
            if len(run.done()) == len(self.queries) and not is_summed:
                run.sort()
                summary = summarise(run) | (self._realism(run) if wants_fid else {})
                summary |= {key: identity[key] for key in ("method", "data", "seed")}
                summary |= {"model": self.clf.name, "about": self.about}
                summary |= {
                    "accuracy": self.accuracy["value"],
                    "mistakes": self.accuracy["mistakes"],
                }
                write_json(run.folder / "summary.json", summary)
        return run

    def _identity(self, method: Method, code: str) -> dict[str, Any]:
        """All that the records depend on."""
        clf, asked = self.clf, [(q, q.distractors(method.distractors)) for q in self.queries]
        read: dict[Sample, None] = dict.fromkeys(
            s for q, given in asked for s in (q.sample, *given)
        )
        if method.settings.get("targets", "given") != "given":
            read |= dict.fromkeys(self.data.train)
        pairs = [(q.sample.name, q.target, [s.name for s in given]) for q, given in asked]
        photos = [digest(sample.content(), *sample.annotations()) for sample in read]
        paths = [
            Path(v).expanduser() for v in method.settings.values() if isinstance(v, str | Path)
        ]
        files = [path.stat().st_mtime_ns for path in paths if path.is_file()]
        own_code = code_digest(clf.network) if clf.name == CUSTOM else ""
        identity = {
            "method": method.name,
            "data": self.data.name,
            "seed": self.seed,
            "queries": len(self.queries),
            "preprocessing": clf.preprocessing,
            "model": digest(clf.network, own_code, clf.geometry, clf.classes, clf.layer),
            "probe": clf(clf.probe)[:, :8].flatten().tolist(),
            "inputs": digest(pairs, photos),
            "code": digest(code, files),
            "settings": method.settings,
        }
        if method.takes("diffusion"):
            identity["diffusion"] = self.diffusion.key
        if self.is_judged(method):
            identity["judge"] = f"{self.judge.clf.name} {digest(self.judge.clf.network)}"
        return identity

    def explain(self, method: Method, query: Query) -> tuple[Explanation, list[Any]]:
        """One query's result, and the views of the query and its distractors."""
        clf, target, given = self.clf, query.target, query.distractors(method.distractors)
        views = [sample.view(clf.geometry) for sample in (query.sample, *given)]
        seed = int(digest(query.seed, query.sample.name)[:12], 16)
        if (kind := method.settings.get("targets", "given")) != "given":
            from cfxlib.diffusion.targets import choose_target  # diffusers is slow to import

            references = References(clf, self.data.train, method.layer)
            references = self._references.setdefault(method.layer, references)
            target = choose_target(kind, clf, views[0].image, references, self.data, seed)
        result = method.run(clf, views, target, seed, self.diffusion)
        names = {"name": query.sample.name, "label": clf.classes[query.source]}
        return replace(result, distractors=[s.name for s in given], **names), views  # type: ignore[arg-type]

    @torch.no_grad()
    def _record(self, method: Method, query: Query, image_path: Path) -> Record:
        result, (view, *donors) = self.explain(method, query)
        record = {"query": result.name, **result.record(), "distractors": result.distractors}
        for edit in record.get("edits", []):
            donor, grid = donors[edit["distractor"]], self.clf.grid
            if view.keypoints is not None and donor.keypoints is not None:
                replaced = scores.parts_in(view, edit["query_cell"], grid)
                donated = scores.parts_in(donor, edit["distractor_cell"], grid)
                edit |= scores.keypoint_scores(replaced, donated)
        if isinstance(query.sample, Toybird) and result.target in SPECIES:
            label = list(SPECIES).index(result.target)
            parts = scores.true_parts(query.sample, label, self.clf.geometry)
            record |= scores.truth_scores(view.image, result.image, parts)
        if self.is_judged(method):
            record["judge_agrees"] = self.judge.agrees(result)
            with atomic(image_path) as draft:
                result.stored.save(draft, compress_level=1)
        if self.metrics:
            record["metrics"] = {name: score(result) for name, score in self.metrics.items()}
        # The digits after the fourth vary with the hardware and the number of threads.
        rounded = jsonable(record | {"seconds": result.seconds}, decimals=4)
        return rounded | {"settings": jsonable(result.settings)}

    def _realism(self, run: Run) -> dict[str, float]:
        clf, views = self.clf, (q.sample.view(self.clf.geometry) for q in self.queries)
        originals = (query.sample.image(clf.geometry) for query in progress(self.queries, "FID"))
        changed = (view.geometry.image(run.image_path(n)) for n, view in enumerate(views))
        return realism(*(inception_features(one, clf.device) for one in (originals, changed)))
