"""95% intervals over queries, for one run's metric and for the difference between two runs."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

Values = Sequence[list[float]]  # each query's: none, one, or one for each of its edits
Interval = tuple[float, float]


def interval(values: Values, is_rate: bool = False) -> Interval:
    """Wilson's for a rate, and else a bootstrap of whole queries, whose edits go together."""
    counted = [one for one in values if one]
    pooled = {value for one in counted for value in one}
    # A bootstrap of equal values would claim certainty.
    if _is_yes_or_no(counted, is_rate) or (is_rate and pooled in ({0}, {1})):
        return wilson(int(sum(one[0] for one in counted)), len(counted))
    return _bootstrap(_totals(counted), lambda total, count: total / count)


def wilson(count: int, total: int) -> Interval:
    low, high = stats.binomtest(count, total).proportion_ci(method="wilson")
    return float(low), float(high)


def difference(first: Values, second: Values, is_rate: bool = False) -> Interval:
    """The interval of the second mean less the first, the queries being the same in both."""
    if _is_yes_or_no([*first, *second], is_rate):
        # Agresti and Min 2005: half a query is added to each of the four outcomes.
        gains, count = np.ravel(second).astype(int) - np.ravel(first).astype(int), len(first) + 2
        variance = np.abs(gains).sum() + 1 - gains.sum() ** 2 / count
        low, high = stats.norm.interval(0.95, gains.sum() / count, variance**0.5 / count)
        return max(-1.0, float(low)), min(1.0, float(high))
    return _bootstrap([*_totals(first), *_totals(second)], lambda a, m, b, n: b / n - a / m)


def _is_yes_or_no(values: Values, is_rate: bool) -> bool:
    return all(
        len(one) == 1 and (one[0] in (0, 1) if is_rate else isinstance(one[0], bool))
        for one in values
    )


def _totals(values: Values) -> list[np.ndarray]:
    return [np.array([of(one) for one in values], float) for of in (sum, len)]


def _bootstrap(columns: list[np.ndarray], of_sums: Callable[..., np.ndarray]) -> Interval:
    if len(columns[0]) < 2:
        return np.nan, np.nan
    with warnings.catch_warnings(action="ignore"):  # a draw may hold no query that counts
        drawn = stats.bootstrap(
            columns,
            lambda *drawn, axis: of_sums(*(column.sum(axis) for column in drawn)),
            paired=True,
            n_resamples=2000,
            batch=200,
            method="percentile",
            rng=0,
        )
        low, high = np.nanpercentile(drawn.bootstrap_distribution, [2.5, 97.5])
    return float(low), float(high)
