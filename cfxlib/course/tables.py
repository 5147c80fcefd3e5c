"""The larger measurements that the book keeps in `book/results`."""

import html
from typing import Any

import pandas as pd

from cfxlib.cache import batched
from cfxlib.course.chapters import course_root, results_folder
from cfxlib.device import describe_hardware, pick_device
from cfxlib.evaluation.metrics import METRICS
from cfxlib.evaluation.tables import as_html, published_on, wide, with_published, write_csv
from cfxlib.words import listed

COLUMNS = ["data", "model", "row", "metric", "value", "low", "high", "n", "counted"]
FIRST = ["flip_rate", "near_kp", "same_kp", "edits", "candidates", "judge_rate", "carried", "fid"]
FIRST += ["first concept in a true part", "second judge agrees"]
FIRST_OF_GRAFTS = ["saved file flips", "judge_rate", "judge on real photos", "median share changed"]
FIRST_OF_GRAFTS += ["mostly the tag", "truth_share", "survives JPEG"]
ROWS = {"sweep_t": "threshold t", "sweep_u": "share u", "concepts": "concepts k", "masks": "masks"}
ROWS |= {"distractor_side": "distractor's cells", "losses": "ingredients", "layers": "layer"}
ACROSS = 5  # metrics in one table, which then fits a page


def stored(name: str, dtype: Any = None, **where: str) -> pd.DataFrame:
    """The lines of `book/results/NAME.csv` whose columns have these values."""
    lines = pd.read_csv(results_folder() / f"{name}.csv", dtype=dtype or {"row": str})
    for column, value in where.items():
        lines = lines[lines[column] == value]
    return lines


def store(name: str, lines: pd.DataFrame, rows: list[str], command: str) -> None:
    """Put lines in that file, in place of those with the same data, model and row."""
    path, keys = course_root() / "book" / "results" / f"{name}.csv", COLUMNS[:3]
    lines = lines[COLUMNS].assign(command=command, hardware=describe_hardware(pick_device()))
    if path.exists():
        old = stored(name)
        lines = pd.concat(
            [old[~old.set_index(keys).index.isin(lines.set_index(keys).index)], lines]
        )
    ordered = lines.assign(order=lines["row"].map(rows.index))
    ordered = ordered.sort_values(["data", "model", "order"], kind="stable")
    write_csv(ordered.drop(columns="order"), path)


def results_html(name: str) -> str:
    """A stored table for the results page: each command's lines, under the command."""
    lines = stored(name)
    if "measured" in lines:  # a benchmark's table, which is stored as it is shown
        lines = stored(name, dtype=str)
        about = html.escape(lines.pop("measured").iloc[0])
        return f'<p class="cfx-say">{about}:</p>{as_html(lines)}'
    parts = []
    for labels, group in lines.groupby(["data", "command"], sort=False):
        data, command, hardware = map(html.escape, [*labels, _hardware(group)])
        group = with_published(group, published_on(data, name))
        held = list(group["metric"])
        lead = FIRST_OF_GRAFTS if "saved file flips" in held else FIRST
        metrics = [metric for metric in dict.fromkeys([*lead, *METRICS, *held]) if metric in held]
        first, *rest = (
            as_html(wide(group, some, of=ROWS.get(name, "method")))
            for some in batched(metrics, ACROSS)
        )
        about = f"<b>{data}</b>, on {hardware}: <code>{command}</code>"
        parts += [f'<p class="cfx-say">{about}</p>', first]
        parts += [f"<details><summary>More columns</summary>{''.join(rest)}</details>"] * bool(rest)
    return "\n".join(parts)


def _hardware(lines: pd.DataFrame) -> str:
    """What the lines were measured on, row by row if that differs."""
    rows = lines.groupby("hardware", sort=False)["row"].unique()
    if len(rows) == 1:
        return str(rows.index[0])
    each = (f"{hardware} for {listed(names, len(names))}" for hardware, names in rows.items())
    return f"{' and '.join(each)}, whose times do not compare"
