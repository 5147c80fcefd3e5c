"""`audit`: the mistakes, what tells the confused classes apart, and the shortcuts."""

import html
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cfxlib import __version__
from cfxlib.auditing.census import Census, Mistake, contents
from cfxlib.auditing.findings import findings
from cfxlib.auditing.flaws import doubted_labels, duplicates
from cfxlib.auditing.jobs import gathered
from cfxlib.auditing.report import report_html
from cfxlib.auditing.scenes import Scenes
from cfxlib.auditing.shortcuts import Test, most_suspect, suspicion, try_shortcuts
from cfxlib.cache import own_share
from cfxlib.concepts.relevance import References
from cfxlib.data.dataset import Sample
from cfxlib.errors import CfxError
from cfxlib.explaining import explain
from cfxlib.files import atomic, refuse_to_overwrite, write_json
from cfxlib.method_names import AUDIT_FILES
from cfxlib.models.labels import matched
from cfxlib.models.loading import Model
from cfxlib.plots.style import data_url
from cfxlib.surveying import survey

FORMAT = 1
DISTRACTORS = 12  # for each graft
SCREENED, TESTED = 8, 40  # photos of a class: in the quick look for shortcuts, and in their tests
SHOWN = 480  # pixels along a mistake's picture
PICTURES = ("before", "after", "examples", "concept")  # which only the page holds

Pair = tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """What an audit found. It prints its findings."""

    content: dict[str, Any]  # that of audit.json, and the pictures

    @property
    def accuracy(self) -> float:
        """The share of the held-out photos that the model gets right."""
        return self.content["accuracy"]

    @property
    def mistakes(self) -> list[dict[str, Any]]:
        """An entry for each of the others, the surest first."""
        return _without_pictures(self.content["mistakes"])

    @property
    def shortcuts(self) -> list[dict[str, Any]]:
        """An entry for each test that beat its control."""
        return _without_pictures(self.content["shortcuts"])

    @property
    def findings(self) -> list[str]:
        """All that it found, in sentences, the gravest first."""
        return [finding["text"] for finding in self.content["findings"]]

    def __repr__(self) -> str:
        return "\n".join(self.findings)

    def _repr_html_(self) -> str:
        return f"<ul>{''.join(f'<li>{html.escape(text)}</li>' for text in self.findings)}</ul>"

    def to_dict(self) -> dict[str, Any]:
        """The content of `audit.json`."""
        return _without_pictures(self.content)

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write `report.html` and `audit.json`. Under torchrun, the first process alone does.

        :param folder: Where to write.
        :param overwrite: Whether an earlier audit there may be replaced.
        """
        folder = Path(folder).expanduser()
        if own_share(1):
            refuse_to_overwrite(folder, () if overwrite else AUDIT_FILES)
            with atomic(folder / AUDIT_FILES[0]) as draft:
                draft.write_text(report_html(self.content), "utf-8", errors="backslashreplace")
                write_json(folder / AUDIT_FILES[1], self.to_dict())
        return folder


@torch.inference_mode(False)
@torch.no_grad()
def audit(
    model: Model, data: Any, *, grafts: int = 100, pairs: int = 3, surveyed: int = 8, seed: int = 0
) -> Audit:
    """Find what a classifier gets wrong, why, and whether it cheats.

    Finished work is kept in the cache, so a second call goes on where the first stopped, and the
    processes of `torchrun` share it.

    :param model: A classifier, or anything that `load_classifier` takes.
    :param data: Anything that `load_dataset` takes. Give the training split too, if you can: the
        shortcuts and the copies are looked for there.
    :param grafts: How many mistakes, the surest, get a picture and a graft. All are listed.
    :param pairs: How many of the most confused pairs of classes are surveyed and tested for
        shortcuts. A look at every class adds as many of the most suspect to those tests, and
        any other that shows a mark.
    :param surveyed: How many photos of each class of such a pair get a graft.
    :param seed: For the photos that are drawn, and their grafts.
    """
    for name, count in {"grafts": grafts, "pairs": pairs - 1, "surveyed": surveyed}.items():
        if count < 0:
            raise CfxError(f"{name} must be {int(name == 'pairs')} or more.")
    clf, data = matched(model, data)
    census = Census(clf, data, seed)
    work, rivals = _Work(census), census.rival_pairs()
    confused, others = rivals[:pairs], rivals[pairs:]
    tested = confused + (others if len(others) <= pairs else work.suspects(others, pairs))
    tests = work.tests(tested)
    is_split = bool(data.train and data.test) and len(census.checked) < len(data.samples)
    copies = duplicates(clf, data.train, data.test) if is_split else {}
    model_card = {key: getattr(clf, key) for key in ("name", "weights", "preprocessing")}
    content = {
        "format": FORMAT,
        "cfxlib": __version__,
        "model": {"description": str(clf), **model_card},
        "data": {"name": data.name, "description": str(data), "is_split": is_split},
        "settings": {"grafts": grafts, "pairs": pairs, "surveyed": surveyed, "seed": seed},
        **census.record(),
        "mistakes": work.mistakes(grafts, copies),
        "duplicates": [{"test": k, "train": v} for k, v in copies.items()] if is_split else None,
        "surveys": work.surveys(confused if surveyed else [], surveyed),
        "coverage": {"pairs": len(rivals), "tested": len(tested)},
        "tests": tests,
        "shortcuts": [test for test in tests if test["verdict"] == "found"],
    }
    return Audit(content | {"findings": findings(content)})


class _Work:
    """The slow steps, each as jobs that are keyed by the model and by the photos that they read."""

    def __init__(self, census: Census) -> None:
        self.census, self.clf = census, census.clf
        self.model = self.clf.key(), self.clf.geometry, self.clf.classes, census.seed

    def _gathered(self, label: str, jobs: list[Any], photos: Any, work: Any) -> list[Any]:
        """`work(job, groups)` for each job, whose `photos(job)` are some groups of samples."""

        def key(job: Any) -> object:
            return self.model, self.census.data.parts, job, contents(*photos(job))

        return gathered(label, jobs, key, lambda job: work(job, photos(job)))

    def suspects(self, pairs: list[Pair], count: int) -> list[Pair]:
        def photos(pair: Pair) -> list[list[Sample]]:
            return [self.census.photos(label, SCREENED, held_out=False) for label in pair]

        def look(pair: Pair, groups: list[list[Sample]]) -> dict[str, float]:
            return {"score": suspicion(Scenes(self.clf, pair, groups))}

        looks = self._gathered("looking at each class", pairs, photos, look)
        return [pairs[n] for n in most_suspect([one["score"] for one in looks], count)]

    def tests(self, pairs: list[Pair]) -> list[Test]:
        def photos(pair: Pair) -> list[list[Sample]]:
            roles = [(False, False), (True, False), (True, True)]  # held out, and right
            return [self.census.photos(label, TESTED, *role) for role in roles for label in pair]

        def intervene(pair: Pair, groups: list[list[Sample]]) -> dict[str, list[Test]]:
            return {"tests": try_shortcuts(Scenes(self.clf, pair, groups))}

        done = self._gathered("testing for shortcuts", pairs, photos, intervene)
        return [test for one in done for test in one["tests"]]

    def _distractors(self, label: int) -> list[Sample]:
        return self.census.photos(label, DISTRACTORS, held_out=True, right=True)

    def mistakes(self, grafts: int, copies: dict[str, str]) -> list[dict[str, Any]]:
        clf, mistakes = self.clf, self.census.mistakes

        def photos(job: tuple[int, int]) -> list[list[Sample]]:
            return [[mistakes[job[0]].sample], self._distractors(job[1])]

        def mend(job: tuple[int, int], groups: list[list[Sample]]) -> dict[str, Any]:
            [sample], distractors = groups
            before = {"before": data_url(sample.load().photo, SHOWN)}
            if not distractors:
                reason = "the model gets no photo of the true class right"
                return before | {"flipped": False, "reason": reason}
            result = explain(clf, sample, distractors, job[1], seed=self.census.seed)
            record = result.record()
            kept = {key: record[key] for key in ("flipped", "reason", "probability", "area")}
            kinds = list(dict.fromkeys(part["kind"] for part in record["parts"]))
            return before | kept | {"kinds": kinds, "after": data_url(result.photo, SHOWN)}

        def entry(mistake: Mistake) -> dict[str, Any]:
            return {
                "photo": mistake.sample.name,
                "label": clf.classes[mistake.label],
                "said": clf.classes[mistake.said],
                "probability": mistake.probability,
                "true_probability": mistake.true_probability,
                "label_in_doubt": mistake in doubted,
                "copy_of": copies.get(mistake.sample.name),
                "graft": next(made, None),
            }

        doubted = set(doubted_labels(self.census))
        jobs = [(number, one.label) for number, one in enumerate(mistakes[:grafts])]
        made = iter(self._gathered("grafting mistakes", jobs, photos, mend))
        return list(map(entry, mistakes))

    def surveys(self, pairs: list[Pair], count: int) -> list[dict[str, Any]]:
        clf = self.clf

        def photos(pair: Pair) -> list[list[Sample]]:
            own = self.census.photos(pair[0], count, held_out=True, right=True)
            return [own, self._distractors(pair[1])]

        def summed(pair: Pair, groups: list[list[Sample]]) -> dict[str, Any]:
            found = survey(clf, groups[0], groups[1], parts=self.census.data.parts)
            references, entries = References(clf, [*groups[0], *groups[1]]), []
            for rank, group in enumerate(found.groups):
                examples = [
                    {"before": data_url(a), "after": data_url(b)} for a, b in group.examples
                ]
                concepts = [{"channel": c, "carried": share} for c, share in group.concepts.items()]
                entries.append(vars(group) | {"examples": examples, "concepts": concepts})
                with suppress(CfxError, RuntimeError):  # not every network lets relevance through
                    for channel in list(group.concepts)[: int(rank < 3)]:
                        strip = torch.cat(list(references.pictures(channel)), 2)
                        entries[-1]["concept"] = data_url(strip, SHOWN)
            flipped = sum(result.flipped for result in found.results)
            counts = {"flipped": flipped, "of": len(found.results), "groups": entries}
            return {"source": found.source, "target": found.target, **counts}

        jobs = [way for pair in pairs for way in (pair, pair[::-1]) if all(photos(way))]
        return self._gathered("surveying pairs", jobs, photos, summed)


def _without_pictures(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _without_pictures(v) for k, v in value.items() if k not in PICTURES}
    return list(map(_without_pictures, value)) if isinstance(value, list) else value
