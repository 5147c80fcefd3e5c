"""`evaluate`: one method on a data set, under the papers' protocol."""

import os
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch

from cfxlib import __version__
from cfxlib.cache import batched, digest, progress
from cfxlib.data.dataset import Dataset
from cfxlib.data.loading import load_dataset
from cfxlib.data.photos import Geometry
from cfxlib.data.toybirds import SPECIES
from cfxlib.diffusion.relevance import References
from cfxlib.diffusion.settings import DiffusionSettings
from cfxlib.errors import CfxError
from cfxlib.evaluation.metrics import Record, summarise
from cfxlib.evaluation.pairs import Query, make_queries
from cfxlib.evaluation.realism import inception_features, realism
from cfxlib.evaluation.records import diffusion_records, swap_record
from cfxlib.evaluation.store import Run
from cfxlib.methods import default_model, method_settings
from cfxlib.models.classifier import Classifier
from cfxlib.models.fitting import classifier_for
from cfxlib.swap.methods import swap_settings

LIBRARIES = ("torch", "torchvision", "timm", "transformers", "diffusers", "zennit", "pillow")
PAINT_BATCH = 4


def evaluate(
    data: str | Path | Dataset = "toybirds",
    method: str = "partswap",
    model: str | Path | Classifier | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    diffusion: Any = "toybirds",
    judge: str | Path | Classifier | None = None,
    fid: bool = True,
    **changes: Any,
) -> Run:
    """Explain up to `limit` test photos and score the results; `changes` are method settings.

    A model that does not know the classes gets a head fitted on the train split. With `out`, each
    record is written there as it finishes, and a second call goes on where the first stopped.
    Under `torchrun` the processes share the queries, and the last to finish writes the summary.
    Diffusion methods paint with the model `diffusion`, ask a `judge` that never guides, and
    measure realism unless `fid` is false.
    """
    settings = method_settings(method, **changes)
    if limit is not None and limit < 1:
        raise CfxError(f"The limit must be 1 or more, not {limit}.")
    data = load_dataset(data)
    clf = classifier_for(model or default_model(method), data)
    queries = make_queries(clf, data, limit, seed)
    models = {"model": f"{clf.name} {clf.key(whole=True)}"}
    run = Run(tempfile.mkdtemp(prefix="cfx-") if out is None else out)
    if out is None:
        weakref.finalize(run, rmtree, run.folder, ignore_errors=True)

    if isinstance(settings, DiffusionSettings):
        from cfxlib.diffusion.model import load_diffusion

        painter = load_diffusion(diffusion, clf.device)
        painter.conditions(clf.classes, [query.target for query in queries[:1]])
        settings = painter.settings(method, **changes)
        second = classifier_for(judge or default_judge(clf, data), data)
        if second.key() == clf.key():
            raise CfxError("The judge must be another network than the one explained.")
        models |= {"diffusion": painter.key, "judge": f"{second.name} {second.key(whole=True)}"}
        references = References(clf, data.train, settings.layer)
        work = partial(diffusion_records, painter, references, second, data)
    else:
        settings = swap_settings(clf, method, **changes)

    asked = [(q.sample.name, q.target, digest(q.sample.content())) for q in queries]
    identity = {"method": method, "data": data.name, **models, "seed": seed}
    run.claim({**identity, "queries": len(queries), "photos": digest(asked)}, settings)
    versions = {"cfxlib": __version__, **models} | {name: version(name) for name in LIBRARIES}
    header = {"method": method, "seed": seed, "settings": asdict(settings), "versions": versions}

    # Batches are fixed by position, so that no result depends on who ran it or when.
    size = PAINT_BATCH if isinstance(settings, DiffusionSettings) else 1
    batches = list(batched(range(len(queries)), size))
    rank, processes = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    done = run.done()
    for batch in progress([b for b in batches[rank::processes] if not done.issuperset(b)], method):
        chosen = [queries[index] for index in batch]
        records: Iterable[Record]
        if isinstance(settings, DiffusionSettings):
            records = work(chosen, settings, [run.image_path(index) for index in batch])
        else:
            records = [swap_record(clf, chosen[0], settings)]
        for index, record in zip(batch, records, strict=True):
            if index not in done:
                run.append({"index": index, **_rounded(record), **header})

    with run.lock:
        is_complete = len(run.done()) == len(queries)
        if is_complete:
            run.sort()  # this also drops what the same command, started twice, wrote twice
        if is_complete and not (run.folder / "summary.json").exists():
            summary = summarise(run)
            if isinstance(settings, DiffusionSettings) and fid and len(queries) >= 4:
                summary |= realism(*run_features(run, clf, queries))
            run.write("summary.json", {**summary, **identity, "model": clf.name})
    return run


def default_judge(clf: Classifier, data: Dataset) -> str | Path:
    """For toybirds a MobileNet trained on them, since frozen ResNets confuse the look-alikes."""
    if data.classes == tuple(SPECIES):
        return Path(__file__).with_name("toybirds_judge")
    return "resnet18" if "resnet50" in clf.name else "resnet50"


def run_features(
    run: Run, clf: Classifier, queries: list[Query]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inception's features of a diffusion run's originals, and of its counterfactuals."""
    whole = Geometry(clf.geometry.crop, clf.geometry.crop)
    originals = (query.sample.view(clf.geometry).image for query in progress(queries, "FID"))
    painted = (whole.image(run.image_path(index)) for index in range(len(queries)))
    return inception_features(originals, clf.device), inception_features(painted, clf.device)


def _rounded(value: Any) -> Any:
    """Four decimals: the digits after them vary with the hardware and the number of threads."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value
