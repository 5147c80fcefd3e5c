"""Figures, tables and computed sentences that read the same in a notebook and in the book."""

import html
from collections.abc import Sequence

import pandas as pd
import seaborn as sns
from IPython.display import HTML, display
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from cfxlib.evaluation.metrics import metric_named
from cfxlib.evaluation.tables import as_html, measure, published, wide, with_published
from cfxlib.plots.style import png, styled_figure
from cfxlib.words import counted as counted  # chapters take all their wording from here
from cfxlib.words import percent as percent

SUBJECTS = {
    "flip_rate": "The share that flips",
    "edits": "The mean number of edits",
    "area": "The share of the picture that changes",
    "confidence": "The target's mean probability",
    "judge_rate": "The judge's agreement",
    "pairs": "The number of pairs allowed",
    "candidates": "The number of pairs scored",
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


def _lines(table: pd.DataFrame) -> pd.DataFrame:
    """The lines of what `compare` gave; a stored table is in that form already."""
    return getattr(table, "lines", table)


def show_results(
    table: pd.DataFrame, metrics: Sequence[str], caption: str, paper: str = "", of: str = "method"
) -> None:
    """Some metrics of a table, with the values of the published table `paper` under ours.

    `of` heads the first column.
    """
    lines = with_published(_lines(table), published(paper)) if paper else _lines(table)
    key = " Brackets hold 95% intervals." + " “paper” is for the whole data set." * bool(paper)
    show_table(wide(lines, metrics, of=of), caption + key)


def value(table: pd.DataFrame, row: str, metric: str) -> float:
    """One number of a table, or NaN if no query gave it."""
    found = _lines(table).query("row == @row and metric == @metric")["value"]
    return float(found.iloc[0]) if len(found) else float("nan")


def contrast(table: pd.DataFrame, metric: str, first: str, second: str) -> str:
    """A sentence on how a metric moves between two rows, and whether chance could do that."""
    runs, spec = getattr(table, "runs", None), metric_named(metric).spec
    lines = measure({row: runs[row] for row in (first, second)}) if runs else table
    subject = SUBJECTS.get(metric, metric_named(metric).heading)
    rows = lines[lines["metric"] == metric].drop_duplicates("row").set_index("row")
    if not {first, second} <= set(rows.index):
        return f"{subject} cannot be compared, since a row has no value."
    a, b = rows.loc[first], rows.loc[second]
    if f"{a['value']:{spec}}" == f"{b['value']:{spec}}":
        return f"{subject} is {a['value']:{spec}} for both “{first}” and “{second}”."
    doubt = " (the intervals overlap)" * bool(a["low"] <= b["high"] and b["low"] <= a["high"])
    if runs and pd.notna(b.get("gain_low")):
        doubt = f" (a paired difference of {b['gain_low']:+{spec}} to {b['gain_high']:+{spec}})"
    values = f"{a['value']:{spec}} for “{first}” and {b['value']:{spec}} for “{second}”"
    return f"{subject} is {values}{doubt}."


def _caption(text: str) -> None:
    display(HTML(f'<p class="cfx-caption">{html.escape(text)}</p>'))


def curves(
    table: pd.DataFrame, metrics: Sequence[str], label: str, log: bool = False, paper: str = ""
) -> Figure:
    """A panel for each metric against the number that starts each row's name, with intervals.

    Crosses mark the values of the published table `paper`.
    """
    lines = with_published(_lines(table), published(paper))
    metrics = [m for m in metrics if m in set(lines["metric"])]  # a tiny run has no FID
    figure = styled_figure(3.1 * len(metrics), 2.6)
    parts = lines["row"].str.partition(", ")
    kind = lines["model"] if lines["model"].nunique() > 1 else parts[2].replace("", "plain")
    lines = lines.assign(x=parts[0].astype(float), kind=kind)
    kinds = "kind" if lines["kind"].nunique() > 1 else None
    for ax, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        chosen = lines[lines["metric"] == metric]
        sns.lineplot(chosen, x="x", y="value", hue=kinds, style=kinds, marker="o", ax=ax)
        for _, group in chosen.dropna(subset="low").groupby("kind", sort=False):
            ax.fill_between(
                group["x"], group["low"].astype(float), group["high"].astype(float), alpha=0.15
            )
        ax.plot(chosen["x"], chosen["published"], "kx")
        ax.set(xlabel=label, ylabel=metric_named(metric).heading, xscale="log" if log else "linear")
        ax.set_ylim(0, 1.05 if metric.endswith(("_rate", "_kp")) else 1.1 * ax.get_ylim()[1])
        if kinds:  # one legend serves all the panels
            ax.legend(title=None).set_visible(metric == metrics[0])
    return figure


def per_query(table: pd.DataFrame) -> pd.DataFrame:
    """The records behind what `compare` gave, with each row's name as `method`."""
    return pd.DataFrame([r | {"method": name} for name, run in table.runs.items() for r in run])
