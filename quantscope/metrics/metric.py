"""What every metric provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantscope.core import Array, Sample
from quantscope.metrics.intervals import Statistic
from quantscope.metrics.records import SampleRecord, Table

_FEW_LEVELS = 10


class NonFinite:
    """The prediction for outputs that hold NaN or have overflowed."""


class ScoreError(Exception):
    """A prediction or a label that does not suit a metric. The caller adds the metric's name and the sample's id."""


class Metric(ABC):
    """A figure that is computed from small per-sample records, under any weighting of the samples."""

    higher_is_better = True
    states_direction = True
    unit = ""
    needs_labels = True
    bounds = (-math.inf, math.inf)

    def __init__(self, name: str, record_kind: str | None = None) -> None:
        """Metrics of one `record_kind` have the same records."""
        self.name, self.record_kind = name, record_kind or name

    @property
    def is_fraction(self) -> bool:
        """Whether 0.01 is one point of it, so that a limit of 1 or more was meant in percent."""
        return self.bounds == (0, 1)

    @abstractmethod
    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord: ...

    def stacked_records(self, predictions: Array, baseline: Array, samples: Sequence[Sample]) -> Array | None:
        """What `record` gives for each sample, as one row each; None if they must go through it one by one.

        The predictions are finite and of one shape, and `record` has taken the first.
        """
        return None

    def statistic(self, table: Table) -> Statistic:
        """What a bootstrap resamples. A proportion needs none: it has `hits`, and a score interval."""
        raise NotImplementedError(f"{self.name} is a proportion")

    def value(self, table: Table) -> float | None:
        if (hits := self.hits(table)) is not None:
            return float(hits.mean())
        if table.nonfinite:
            return None
        figure = float(self.statistic(table)(np.ones((1, table.samples)))[0])
        return figure if math.isfinite(figure) else None

    def hits(self, table: Table) -> Array | None:
        """For a proportion, whether each sample succeeded."""
        return None

    def resamples(self, samples: int) -> int:
        return 2000 if samples <= 10_000 else 1000

    def unseen_change(self, run: Table, baseline: Table) -> float:
        """How far one more sample could move a figure of all-or-nothing results, which no resample shows."""
        return 0.0

    def constant_value(self, table: Table) -> float | None:
        """A figure that a model reaches without looking at its input, on the labels of these records."""
        worst = self.bounds[0 if self.higher_is_better else 1]
        return worst if math.isfinite(worst) else None

    def near_chance(self, table: Table) -> str | None:
        """The sign that a model does no better than guessing, as the end of a sentence about it."""
        return None


def step_of_rarest_class(classes: Array, samples: int) -> float:
    """`unseen_change` for a mean over classes, from a class for each sample that holds it. All weigh the same."""
    counts = np.unique(classes, return_counts=True)[1]
    return max(1 / samples, 1 / (len(counts) * int(counts.min())) if len(counts) else 0)


def step_of_coarse_results(metric: Metric, run: Table, baseline: Table) -> float:
    """`unseen_change` for a metric whose results may or may not be all-or-nothing, with equally many rows a sample.

    They are if most samples score just as in the baseline, or if there are few levels, as for 0 and 100. The step
    is then that of trading the best sample for the worst. If all are alike, it is the whole figure's share, or 1's.
    """
    ours, theirs = (table.rows.reshape(table.samples, -1) for table in (run, baseline))
    is_mostly_equal = ours.shape == theirs.shape and (ours == theirs).all(axis=1).mean() >= 0.5
    if not is_mostly_equal and any(len(np.unique(column)) > _FEW_LEVELS for column in ours.T):
        return 0.0
    figures = []
    for table, scores in ((run, ours), (baseline, theirs)):
        extremes = np.unique([scores.argmin(axis=0), scores.argmax(axis=0)])
        weights = np.ones((1 + len(extremes), table.samples))
        weights[1 + np.arange(len(extremes)), extremes] = 2
        value, *doubled = metric.statistic(table)(weights).tolist()
        spread = float(np.ptp(doubled))
        figures.append(spread if spread > 1e-12 * abs(value) else (abs(value) or 1.0) / table.samples)
    return max(figures)


def as_numbers(value: Any, role: str) -> Array:
    """A prediction or a label as an array without its axes of size 1."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ScoreError(f"the {role} is not an array of numbers ({error}).") from error
    if array.dtype.kind not in "biuf" or not array.size:
        found = "an empty array" if not array.size else f"of type {type(value).__name__}"
        raise ScoreError(f"the {role} must be a number or an array of numbers, but is {found}.")
    return array.squeeze()


def overflowed(scores: Array) -> bool:
    """Whether scores cannot be ranked. Minus infinity can: it is how a masked class is written."""
    return scores.dtype.kind == "f" and scores.size > 0 and not np.isfinite(scores.max())


def mean_of_ratios(numerators: Array, denominators: Array) -> Array:
    """The mean along the last axis, over the entries that have a denominator."""
    present = denominators > 0
    with np.errstate(invalid="ignore"):
        return np.asarray((numerators / np.where(present, denominators, 1)).sum(axis=-1) / present.sum(axis=-1))
