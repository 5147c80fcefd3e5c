"""Runs as lines with intervals, and lines as a table to read, beside the published values."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cfxlib.evaluation.intervals import difference, interval
from cfxlib.evaluation.metrics import METRICS, metric_named, summarise
from cfxlib.evaluation.store import Run

WITHOUT_INTERVAL = ("pairs", "candidates", "seconds", "fid", "sfid", "kid")


def measure(runs: Mapping[str, Run]) -> pd.DataFrame:
    """A line for each run and metric: its `value`, 95% interval and `n`, of which some `counted`.

    `gain` is the value less the first run's, with a paired interval if their queries are the same.
    """
    lines = []
    first: Any = None  # the first run's records and summary
    for row, run in runs.items():
        records = list(run)
        summary = run.summary if run.is_finished else summarise(records)
        about = {key: summary.get(key) for key in ("data", "model")} | {"row": row}
        own = dict.fromkeys(name for record in records for name in record.get("metrics", ()))
        is_paired = first and [r["query"] for r in first[0]] == [r["query"] for r in records]
        for name in filter(summary.__contains__, [*METRICS, *own]):
            metric, line = metric_named(name), {"value": summary[name], "low": None, "high": None}
            values = list(map(metric.read, records))
            line |= {"n": len(records), "counted": sum(map(bool, values)) or len(records)}
            if name not in WITHOUT_INTERVAL:
                line["low"], line["high"] = interval(values, metric.is_rate)
                if first and is_paired and name in first[1]:
                    ends = difference(list(map(metric.read, first[0])), values, metric.is_rate)
                    line["gain"] = summary[name] - first[1][name]
                    line["gain_low"], line["gain_high"] = ends
            lines.append({**about, "metric": name, **line})
        first = first or (records, summary)
    return pd.DataFrame(lines)


def published(table: str) -> pd.DataFrame:
    """The lines of one of the papers' tables."""
    lines = pd.read_csv(Path(__file__).with_name("published.csv"), dtype={"row": str})
    return lines[lines["table"] == table].drop(columns="table")


def published_on(data: str, table: str = "") -> pd.DataFrame:
    """The lines of that table, by default the main one, if its paper used this data set."""
    table = table or ("targets" if data == "ImageNet" else "methods")
    is_painted = table in ("targets", "concepts")
    endings = {"ImageNet": ""} if is_painted else {"CUB": "", "Stanford Dogs": "_dogs"}
    name = data.split(",")[0]
    return published(table + endings[name]) if name in endings else published(table)[:0]


def with_published(lines: pd.DataFrame, theirs: pd.DataFrame) -> pd.DataFrame:
    """`lines` with the column `published`, where `theirs` has the same model, row and metric."""
    keys = ["model", "row", "metric"]
    values = theirs[[*keys, "value"]].rename(columns={"value": "published"})
    return lines.drop(columns="published", errors="ignore").merge(values, "left", keys)


def wide(
    lines: pd.DataFrame, metrics: Sequence[str], gains: bool = False, of: str = "method"
) -> pd.DataFrame:
    """Lines as a table to read, each cell holding a value over what qualifies it.

    `of` says what the rows are.
    """
    keys = [key for key in ("data", "model") if lines[key].nunique() > 1] + ["row"]
    shown, rows = [name for name in metrics if name in set(lines["metric"])], []
    for labels, group in lines.groupby(keys, sort=False):
        cells = {line["metric"]: _cell(line, gains) for _, line in group.iterrows()}
        headed = {metric_named(name).heading: cells.get(name, "–") for name in shown}
        rows.append(
            {", ".join([*keys[:-1], of]): ", ".join(labels), "n": str(group["n"].iloc[0]), **headed}
        )
    return pd.DataFrame(rows)


def _cell(line: pd.Series, gains: bool) -> str:
    spec, known = metric_named(line["metric"]).spec, line.dropna()
    parts = [f"{line['value']:{spec}}"]
    if "low" in known:
        parts.append(f"({line['low']:{spec}}–{line['high']:{spec}})")
    if "counted" in known and line["counted"] < line["n"]:
        parts.append(f"n = {line['counted']:.0f}")
    if "published" in known:
        parts.append(f"paper {line['published']:{spec}}")
    if gains and "gain_low" in known:
        gain, low, high = (f"{line[key]:+{spec}}" for key in ("gain", "gain_low", "gain_high"))
        parts.append(f"Δ {gain} ({low} to {high})")
    return "\n".join(parts)


def as_html(table: pd.DataFrame) -> str:
    cells = table.to_html(index=False, border=0, justify="left", na_rep="–")
    cells = re.sub(r"\\n([^<\\]*)", r'<small style="display:block">\1</small>', cells)
    return f'<div class="cfx-table">{cells}</div>'


def write_csv(lines: pd.DataFrame, path: Path) -> None:
    """Write lines so that a spreadsheet takes no name for a formula."""

    def as_text(value: object) -> object:
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_formula else value

    lines.map(as_text).to_csv(path, index=False, float_format="%.5g", lineterminator="\n")
