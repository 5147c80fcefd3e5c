"""`compare`: the papers' table, for any methods on the same queries."""

import html
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, ClassVar, Literal

import pandas as pd

from cfxlib.evaluation.metrics import METRICS
from cfxlib.evaluation.runs import Evaluation, Scores, under_protocol
from cfxlib.evaluation.store import Run
from cfxlib.evaluation.tables import as_html, measure, published_on, wide, with_published
from cfxlib.methods import Method, Row, resolve, resolve_all
from cfxlib.models.loading import Model

SHOWN = ["flip_rate", "near_kp", "same_kp", "edits", "pixel_flip_rate", "judge_rate", "carried"]
SHOWN += ["area", "fid", "seconds"]


class Comparison(pd.DataFrame):
    """A row for each method. It prints as the papers' table.

    Each metric has a column, with `_low` and `_high` for its 95% interval, `_n` for the queries
    that it counts, `_published`, and `_gain` over the first row with a paired interval.
    """

    _metadata: ClassVar = ["lines", "runs", "about"]
    lines: pd.DataFrame  #: The same numbers, a line for each row and metric.
    runs: dict[str, Run]  #: The records behind each row.
    about: list[str]  #: The model and the data, in sentences.

    def _table(self) -> tuple[pd.DataFrame, str]:
        own = [name for name in self.lines["metric"].unique() if name not in METRICS]
        key = "Brackets hold 95% intervals."
        key += f" Δ is the paired difference from {self.index[0]}." * (len(self) > 1)
        return wide(self.lines, [*SHOWN, *own], gains=True), " ".join([*self.about, key])

    def __repr__(self) -> str:
        table, caption = self._table()
        names: list[str] = []
        rows: list[tuple[str, ...]] = []
        for heading, cells in table.set_index("method").items():
            levels = list(zip_longest(*(cell.split("\n") for cell in cells), fillvalue=""))
            names, rows = [*names, heading, *[""] * (len(levels) - 1)], rows + levels
        return f"{pd.DataFrame(rows, names, list(table['method'])).to_string()}\n{caption}"

    def _repr_html_(self) -> str:
        table, caption = self._table()
        return f'{as_html(table)}<p class="cfx-caption">{html.escape(caption)}</p>'


def compare(
    data: Any,
    methods: Iterable[Row] | Mapping[str, Row],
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
) -> Comparison:
    """Score several methods on the same queries.

    :param data: Anything that `load_dataset` takes.
    :param methods: Each is a name, a function, or a pair of either and its settings. A mapping
        names the rows.
    :param model: As for `evaluate`.
    :param limit: The number of queries; by default, all.
    :param seed: For the queries, their distractors, and whatever the methods draw.
    :param out: A folder for the runs. A row is run again only if something that it reads changed.
    :param diffusion: The model that a diffusion method paints with.
    :param judge: The second classifier, or False for none. Swaps get one only if it is named.
    :param fid: Whether a judged run also measures FID, sFID and KID.
    :param metrics: Your own: functions from an `Explanation` to a number, a truth value or None.
    :param changes: Settings for every method that has them.
    """
    rows = {label: under_protocol(one) for label, one in resolve_all(methods, changes).items()}
    model = next(iter(rows.values())).default_model if model is None else model
    trial = Evaluation(data, model, limit, seed, diffusion, judge, fid, metrics)
    runs = dict(zip(rows, trial.run(list(rows.values()), out, in_subfolders=True), strict=True))
    lines = measure(runs).assign(data=trial.data.name, model=trial.clf.name)
    if len(theirs := published_on(trial.data.name)):
        names = {label: _published_name(method) for label, method in rows.items()}
        found = with_published(lines.assign(row=lines["row"].map(names)), theirs)
        lines["published"] = found["published"]

    columns: dict[str, dict[str, Any]] = {label: {"n": len(trial.queries)} for label in rows}
    for _, line in lines.drop(columns=["data", "model", "n"]).iterrows():
        numbers = line.drop(["row", "metric"]).dropna().rename({"counted": "n"})
        for key, number in numbers.items():
            columns[line["row"]][f"{line['metric']}_{key}".removesuffix("_value")] = number
    result = Comparison(list(columns.values()), pd.Index(list(columns), name="method"))
    result.lines, result.runs, result.about = lines, runs, trial.about
    return result


def _published_name(method: Method) -> str:
    """The method's row in its paper's table, if it runs as published or only faster."""
    if not str(method.function.__module__).startswith("cfxlib."):
        return ""
    targets, defaults = method.settings.get("targets"), resolve(method.name, {}).settings
    changed = {name for name, value in method.settings.items() if value != defaults.get(name)}
    is_published = changed <= {"shortlist", "sam_size", "sampler", "size", "targets"}
    return ", ".join(filter(None, [method.name, targets])) if is_published else ""
