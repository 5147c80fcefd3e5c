"""Figures, tables and computed sentences that read the same in a notebook and in the book."""

import html
from collections.abc import Sequence

import pandas as pd
import seaborn as sns
from IPython.display import HTML, display
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from cfxlib.course.tables import COLUMNS, as_html, stored, wide
from cfxlib.evaluation.store import Run
from cfxlib.plots.style import png, styled_figure
from cfxlib.words import counted as counted  # chapters take all their wording from here

SUBJECTS = {
    "flip_rate": "The share that flips",
    "edits": "The mean number of edits",
    "judge_rate": "The judge's agreement",
    "truth_share": "The share of the change in the true parts",
}


def say(text: str) -> None:
    """A sentence of prose that the run computes."""
    display(
        {"text/html": f'<p class="cfx-say">{html.escape(text)}</p>', "text/plain": text}, raw=True
    )


def show(figure: Figure, caption: str) -> None:
    """A figure with its caption, which is also its alt text."""
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
        if axis.get_scale() == "log":  # its usual labels are formulas, which are switched off
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    display({"image/png": png(figure)}, metadata={"image/png": {"alt": caption}}, raw=True)
    _caption(caption)


def show_table(table: pd.DataFrame, caption: str) -> None:
    display({"text/html": as_html(table), "text/plain": table.to_string()}, raw=True)
    _caption(caption)


def show_results(
    lines: pd.DataFrame, metrics: Sequence[str], caption: str, paper: str = ""
) -> None:
    """Measured lines, with the values of the published table `paper` under ours."""
    published = stored("published", table=paper) if paper else None
    show_table(wide(lines, metrics, published), f"{caption} Brackets hold bootstrap 95% intervals.")


def value(lines: pd.DataFrame, row: str, metric: str) -> float:
    """One number of a table, or NaN if no query gave it."""
    found = lines.loc[(lines["row"] == row) & (lines["metric"] == metric), "value"]
    return float(found.iloc[0]) if len(found) else float("nan")


def compare(lines: pd.DataFrame, metric: str, first: str, second: str) -> str:
    """A sentence on how a metric moves between two rows, and whether chance could do that."""
    heading, spec = COLUMNS[metric]
    subject = SUBJECTS.get(metric, heading)
    rows = lines[lines["metric"] == metric].drop_duplicates("row").set_index("row")
    if not {first, second} <= set(rows.index):
        return f"{subject} cannot be compared, since a row has no value."
    a, b = rows.loc[first], rows.loc[second]
    if f"{a['value']:{spec}}" == f"{b['value']:{spec}}":
        return f"{subject} is {a['value']:{spec}} for both “{first}” and “{second}”."
    overlap = a["low"] <= b["high"] and b["low"] <= a["high"]
    doubt = " (the intervals overlap)" if overlap else ""
    values = f"{a['value']:{spec}} for “{first}” and {b['value']:{spec}} for “{second}”"
    return f"{subject} is {values}{doubt}."


def _caption(text: str) -> None:
    display(HTML(f'<p class="cfx-caption">{html.escape(text)}</p>'))


def curves(lines: pd.DataFrame, metrics: Sequence[str], label: str, log: bool = False) -> Figure:
    """A panel for each metric against the number that starts each row's name, with intervals."""
    metrics = [m for m in metrics if m in set(lines["metric"])]  # a tiny run has no FID
    figure = styled_figure(9, 2.6)
    parts = lines["row"].str.partition(", ")
    lines = lines.assign(x=parts[0].astype(float), kind=parts[2].replace("", "plain"))
    kinds = "kind" if lines["kind"].nunique() > 1 else None
    for ax, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        chosen = lines[lines["metric"] == metric]
        sns.lineplot(chosen, x="x", y="value", hue=kinds, style=kinds, marker="o", ax=ax)
        for _, group in chosen.dropna(subset="low").groupby("kind", sort=False):
            ax.fill_between(
                group["x"], group["low"].astype(float), group["high"].astype(float), alpha=0.15
            )
        ax.set(xlabel=label, ylabel=COLUMNS[metric][0], xscale="log" if log else "linear")
        ax.set_ylim(0, 1.05 if metric.endswith(("_rate", "_kp")) else 1.1 * ax.get_ylim()[1])
        if kinds:
            ax.legend(title=None)
    return figure


def per_query(runs: dict[str, Run]) -> pd.DataFrame:
    """The records of several runs, with the run's name as `method`."""
    return pd.DataFrame([record | {"method": name} for name, run in runs.items() for record in run])
