"""From per-sample records to figures and intervals. None of it needs the data or the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, InputError, nearest
from quantscope.data.sampling import Sampling
from quantscope.metrics import intervals
from quantscope.metrics.classification import Agreement, MacroF1, TopK
from quantscope.metrics.custom import CustomMetric
from quantscope.metrics.detection import MeanAveragePrecision
from quantscope.metrics.intervals import Interval
from quantscope.metrics.metric import Metric
from quantscope.metrics.records import Column, PackedRecords, Records, Table, counted_table, rows_and_counts, table_of
from quantscope.metrics.regression import MeanError, Psnr
from quantscope.metrics.roc import RocAuc
from quantscope.metrics.segmentation import MeanIou
from quantscope.metrics.text import ErrorRate
from quantscope.results import MetricResult
from quantscope.runtime.in_memory import InMemory

BUILT_IN: Mapping[str, Metric] = {
    metric.name: metric
    for metric in (
        TopK(1),
        TopK(5),
        MacroF1("f1"),
        MeanAveragePrecision("map"),
        MeanAveragePrecision("map50", record_kind="map"),
        MeanIou("miou"),
        Psnr("psnr"),
        MeanError("mae"),
        MeanError("rmse", record_kind="mae"),
        Agreement("agreement"),
        RocAuc("auc"),
        ErrorRate("cer"),
        ErrorRate("wer"),
    )
}


class Scoreboard:
    """The metrics that a config names. `metrics` holds them by the name that reports and rules use."""

    def __init__(self, names: Sequence[str]) -> None:
        self.metrics: dict[str, Metric] = {}
        for name in dict.fromkeys(names):
            metric = _create(name)
            if metric.name in self.metrics or (name not in BUILT_IN and metric.name in BUILT_IN):
                raise InputError(f"The metric {name} is named {metric.name!r}, as another is. Give it its own name.")
            self.metrics[metric.name] = metric
        # Kept by the records' content, since every run and rule needs the baseline's again.
        self._values: dict[tuple[str, bytes], float | None] = {}
        self._resampled: dict[tuple[str, int, bytes], Array] = {}

    def values(self, records: Records) -> dict[str, float | None]:
        """The baseline's figures. Its agreement with itself is left out."""
        return {
            name: self._value(metric, table_of(records, name)) if records else None
            for name, metric in self.metrics.items()
            if not isinstance(metric, Agreement)
        }

    def summarize(
        self,
        records: Records,
        baseline_records: Records,
        confidence: float = 0.95,
        seed: int = 0,
        sampling: Sampling | None = None,
    ) -> dict[str, MetricResult]:
        """A run's figures, and their changes from the baseline's on the same samples.

        The figures cover all samples, and the intervals those that count by `sampling`.
        """
        if len(records) != len(baseline_records):
            raise ValueError(f"the run has {len(records)} records and the baseline {len(baseline_records)}")
        results = {}
        for name, metric in self.metrics.items():
            if not records:
                results[name] = MetricResult(value=None, delta=None, delta_ci=None, samples=0, enough_samples=False)
                continue
            run, baseline = table_of(records, name), table_of(baseline_records, name)
            value = self._value(metric, run)
            reference = self.reference(metric, baseline)
            proportion = paired_outcomes(metric, run, baseline) is not None
            counted = counted_table(records, name, sampling), counted_table(baseline_records, name, sampling)
            results[name] = MetricResult(
                value=value,
                delta=None if value is None or reference is None else value - reference,
                delta_ci=self.interval(metric, *counted, 1.0, confidence, seed),
                samples=run.samples,
                value_ci=self.interval(metric, *counted, 0.0, confidence, seed),
                confidence=confidence,
                interval="score" if proportion else "bootstrap",
                enough_samples=proportion or counted[0].unit_count >= intervals.MIN_BOOTSTRAP_SAMPLES,
                higher_is_better=metric.higher_is_better,
                unit=metric.unit,
                nonfinite=run.nonfinite,
            )
        return results

    def interval(
        self, metric: Metric, run: Table, baseline: Table, k: float, confidence: float, seed: int, widened: bool = True
    ) -> Interval | None:
        """The paired interval for `run - k * baseline`, with k of 0 or more; None where either is undefined.

        Unless `widened`, a bootstrap's leaves no room for changes that no sample showed.
        """
        if (outcomes := paired_outcomes(metric, run, baseline)) is not None:
            return score_interval(metric, outcomes, k, confidence)
        value, reference = self._value(metric, run), self._value(metric, baseline) if k else 0.0
        if value is None or reference is None or run.unit_count < 2:
            return None
        resampled = self._resample(metric, run, seed) - (k * self._resample(metric, baseline, seed) if k else 0)
        estimate = value - k * reference
        # A few large groups decide the spread, and so the degrees of freedom (Satterthwaite's). Equal ones all count.
        sizes = np.bincount(run.units).astype(np.float64)
        effective = max(2.0, float((sizes**2).sum() ** 2 / (sizes**4).sum()))
        # Skewed errors in unequal groups still make it too narrow, so with groups the tails are halved.
        level = confidence if run.groups is None else (1 + confidence) / 2
        if (span := intervals.bootstrap_interval(estimate, resampled, effective, level)) is None:
            return None
        # With none seen, this many changed samples, or whole groups, are within the confidence (the rule of three).
        # A baseline that is undefined has no step to go by, and matters only where k is not 0.
        step = metric.unseen_change(run, run if baseline.nonfinite else baseline) if widened else 0.0
        floor = -math.log((1 - confidence) / 2) * step * float(sizes[run.units].mean())
        low, high = min(span[0], estimate - floor), max(span[1], estimate + floor)
        least, most = metric.bounds
        return (max(low, least - k * most), min(high, most - k * least)) if k else (max(low, least), min(high, most))

    def reference(self, metric: Metric, baseline: Table) -> float | None:
        """The baseline's figure, which a run's is held against."""
        return 1.0 if isinstance(metric, Agreement) else self._value(metric, baseline)

    def near_chance(self, baseline_records: Records) -> str | None:
        """A warning, if the baseline is too poor for a change from it to mean anything."""
        for name, metric in self.metrics.items() if baseline_records else ():
            table = table_of(baseline_records, name)
            if table.nonfinite:
                return (
                    f"The baseline's {name} is unreliable: its result is not finite on {table.nonfinite} of "
                    f"{table.samples} samples. Check the preprocessing and the model."
                )
            if self._value(metric, table) is None:
                return f"The baseline's {name} is undefined on these samples. Check that the labels hold something."
            if sign := metric.near_chance(table):
                return (
                    f"The baseline is near chance: {sign}. That nearly always means wrong preprocessing "
                    "(divide, mean, std, color, layout) or labels in another order than the model's classes."
                )
        return None

    def to_arrays(self, records: Records) -> dict[str, Array]:
        """Plain arrays for an .npz file: each metric's rows, and how many of them each sample has."""
        arrays = {}
        for name in self._stored_names().values() if records else ():
            arrays[f"{name}.rows"], arrays[f"{name}.counts"] = rows_and_counts(records, name)
        return arrays

    def from_arrays(self, arrays: Mapping[str, Array]) -> PackedRecords:
        """The records that `to_arrays` was given."""
        records = self.no_records()
        for name in self._stored_names().values():
            if f"{name}.rows" not in arrays or f"{name}.counts" not in arrays:
                raise InputError(f"The saved result has no records for the metric {name}. Run eval again with it.")
            rows, counts = arrays[f"{name}.rows"], arrays[f"{name}.counts"]
            records.rows[name], records.counts[name] = Column(rows, len(rows)), Column(counts, len(counts))
            records.samples = len(counts)
        return records

    def no_records(self, expected: int = 0) -> PackedRecords:
        """To be extended by the records of about `expected` samples."""
        stored = self._stored_names()
        return PackedRecords({name: stored[metric.record_kind] for name, metric in self.metrics.items()}, expected)

    def _stored_names(self) -> dict[str, str]:
        """For each kind of record, one metric that has it."""
        return {metric.record_kind: name for name, metric in sorted(self.metrics.items())}

    def _value(self, metric: Metric, table: Table) -> float | None:
        key = (metric.name, table.digest)
        if key not in self._values:
            self._values[key] = metric.value(table)
        return self._values[key]

    def _resample(self, metric: Metric, table: Table, seed: int) -> Array:
        key = (metric.name, seed, table.digest)
        if key not in self._resampled:
            resamples, groups = metric.resamples(table.samples), None if table.groups is None else table.units
            self._resampled[key] = intervals.resample(metric.statistic(table), table.samples, resamples, seed, groups)
        return self._resampled[key]


@dataclass(frozen=True)
class Outcomes:
    """A proportion's results, as `intervals.clustered_score` takes them."""

    kinds: Array
    times: Array


def paired_outcomes(metric: Metric, run: Table, baseline: Table) -> Outcomes | None:
    """None for a metric that is no proportion."""
    hits, baseline_hits = metric.hits(run), metric.hits(baseline)
    if hits is None or baseline_hits is None:
        return None
    outcomes = 2 * hits + baseline_hits
    if run.groups is None:
        return Outcomes(np.eye(4), np.bincount(outcomes, minlength=4))
    by_group = np.bincount(4 * run.units + outcomes, minlength=4 * run.unit_count).reshape(-1, 4)
    return Outcomes(*np.unique(by_group, axis=0, return_counts=True))


def score_interval(metric: Metric, outcomes: Outcomes, k: float, confidence: float) -> Interval:
    """The interval for `run - k * baseline`."""
    if not isinstance(metric, Agreement):
        return intervals.clustered_score(outcomes.kinds, outcomes.times, confidence, k)
    low, high = intervals.clustered_score(outcomes.kinds, outcomes.times, confidence, 0)
    return low - k, high - k  # the baseline's agreement is 1 by definition


def _create(name: str) -> Metric:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if isinstance(name, InMemory) or name.rpartition(":")[0].endswith(".py"):
        return CustomMetric(name)
    raise InputError(
        f"There is no metric {name!r}. Did you mean {nearest(name, BUILT_IN)}? "
        f"Choose from {', '.join(BUILT_IN)}, or name your own as file.py:Class."
    )
