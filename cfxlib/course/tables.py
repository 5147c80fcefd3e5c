"""Runs as tables with intervals, beside the stored results and the published ones."""

import html
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from cfxlib.course.chapters import course_root
from cfxlib.evaluation.metrics import METRICS, interval
from cfxlib.evaluation.store import Run

# A metric's heading and number format.
COLUMNS = {
    "flip_rate": ("flipped", ".2f"),
    "near_kp": ("Near-KP", ".2f"),
    "same_kp": ("Same-KP", ".2f"),
    "single_near_kp": ("Near-KP, first edit", ".2f"),
    "single_same_kp": ("Same-KP, first edit", ".2f"),
    "edits": ("edits", ".1f"),
    "apd": ("APD", ".2f"),
    "probability": ("final probability", ".2f"),
    "pairs": ("pairs allowed", ",.0f"),
    "candidates": ("pairs scored", ",.0f"),
    "seconds": ("seconds", ".2f"),
    "pixel_flip_rate": ("pixels flip too", ".2f"),
    "confidence": ("confidence", ".2f"),
    "judge_rate": ("judge agrees", ".2f"),
    "l1": ("L1", ".3f"),
    "truth_share": ("change in true parts", ".2f"),
    "truth_found": ("true parts found", ".2f"),
    "fid": ("FID", ".1f"),
    "sfid": ("sFID", ".1f"),
    "kid": ("KID", ".3f"),
}
WITHOUT_INTERVAL = ("pairs", "candidates", "seconds")


def measure(runs: Mapping[str, Run]) -> pd.DataFrame:
    """A line for each run and metric: its value, bootstrap 95% interval and number of queries."""
    lines = []
    for row, run in runs.items():
        records, about = list(run), {key: run.summary[key] for key in ("data", "model")}
        for metric in filter(run.summary.__contains__, COLUMNS):
            has_interval = metric in METRICS and metric not in WITHOUT_INTERVAL
            low, high = interval(records, metric) if has_interval else (None, None)
            value = {"value": run.summary[metric], "low": low, "high": high, "n": len(records)}
            lines.append({**about, "row": row, "metric": metric, **value})
    return pd.DataFrame(lines)


def _path(name: str) -> Path:
    return course_root() / "book" / "results" / f"{name}.csv"


def stored(name: str, **where: str) -> pd.DataFrame:
    """The lines of `book/results/NAME.csv` whose columns have these values."""
    lines = pd.read_csv(_path(name), dtype={"row": str})
    for column, value in where.items():
        lines = lines[lines[column] == value]
    return lines


def wide(
    lines: pd.DataFrame, metrics: Sequence[str], published: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Lines as a table to read. A published value follows ours, after "paper"."""
    keys = [key for key in ("data", "model") if lines[key].nunique() > 1] + ["row"]
    rows = []
    for labels, group in lines.groupby(keys, sort=False):
        cells = {"n": str(group["n"].iloc[0])}
        for metric in filter(set(lines["metric"]).__contains__, metrics):
            heading, spec = COLUMNS[metric]
            cells[heading] = "–"
            for line in group[group["metric"] == metric].itertuples():
                bounds = "" if pd.isna(line.low) else f"\n({line.low:{spec}}–{line.high:{spec}})"
                cells[heading] = f"{line.value:{spec}}{bounds}"
            if published is not None:
                theirs = published[
                    (published["row"] == labels[-1]) & (published["metric"] == metric)
                ]
                same_model = theirs["model"] == group["model"].iloc[0]
                theirs = theirs[same_model] if same_model.any() else theirs
                cells[heading] += "".join(
                    f"\npaper {value:{spec}}" for value in theirs["value"][:1]
                )
        rows.append({"": ", ".join(labels), **cells})
    return pd.DataFrame(rows)


def write_csv(lines: pd.DataFrame, path: Path) -> None:
    """Write lines so that a spreadsheet takes no name for a formula."""

    def as_text(value: object) -> object:
        starts_formula = isinstance(value, str) and value.startswith(
            ("=", "+", "-", "@", "\t", "\r")
        )
        return f"'{value}" if starts_formula else value

    lines.map(as_text).to_csv(path, index=False, float_format="%.5g", lineterminator="\n")


def as_html(table: pd.DataFrame) -> str:
    cells = table.to_html(index=False, border=0, justify="left", na_rep="–")
    cells = re.sub(r"\\n([^<\\]*)", r"<small>\1</small>", cells)  # intervals and published values
    return f'<div class="cfx-table">{cells}</div>'


def results_html(name: str) -> str:
    """A stored table for the results page: each command's lines, under the command."""
    lines = stored(name)
    if "measured" in lines:  # a benchmark's table, which is stored as it is shown
        lines = pd.read_csv(_path(name), dtype=str)
        about = html.escape(lines.pop("measured").iloc[0])
        return f'<p class="cfx-say">{about}:</p>{as_html(lines)}'
    if "command" not in lines:
        return as_html(lines.fillna("–"))
    parts = []
    for labels, group in lines.groupby(["data", "command", "hardware"], sort=False):
        data, command, hardware = map(html.escape, labels)
        about = f"<b>{data}</b>, on {hardware}: <code>{command}</code>"
        parts += [f'<p class="cfx-say">{about}</p>', as_html(wide(group, list(COLUMNS)))]
    return "\n".join(parts)
