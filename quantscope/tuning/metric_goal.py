"""A goal on a task metric: a scheme's figure beside the baseline's on the same samples, and whether it is enough."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from quantscope.config.root import TuneGoal
from quantscope.core import Array, InputError, Sample
from quantscope.data.sampling import Sampling
from quantscope.metrics import Scorer
from quantscope.metrics.classification import Agreement
from quantscope.metrics.metric import Metric
from quantscope.metrics.records import SampleRecord, Table, counted_table, table_of
from quantscope.metrics.scoreboard import Scoreboard
from quantscope.results import MetricResult
from quantscope.tuning.self_labels import label_from

Record = Mapping[str, SampleRecord]

_CONFIDENCE = 0.95
_ONE_STANDARD_ERROR = 0.68


class MetricJudge:
    """A scorer of runs on one fold's samples. Unless `has_labels`, the baseline's predictions are their labels.

    One that `screens` has far fewer samples than the confirmation, so it only turns away what clearly misses.
    """

    def __init__(
        self,
        keys: TuneGoal,
        scorer: Scorer,
        samples: Sequence[Sample],
        references: Sequence[Mapping[str, Array]],
        sampling: Sampling,
        has_labels: bool,
        seed: int,
        screens: bool,
    ) -> None:
        self.keys, self.scorer, self.sampling, self.seed, self.screens = keys, scorer, sampling, seed, screens
        (self.metric,) = scorer.metrics.values()
        self.has_labels = (has_labels or not self.metric.needs_labels) and not isinstance(self.metric, Agreement)
        self._labels_itself = self.metric.needs_labels and not has_labels
        self._expected = [self._labelled(*pair) for pair in zip(samples, references, strict=True)]
        self.baseline = [scorer.score(one, one, sample) for sample, one in self._expected]
        self._check(has_labels)

    def record(self, position: int, outputs: Mapping[str, Array]) -> Record:
        sample, expected = self._expected[position]
        return self.scorer.score(self._predict(outputs, sample), expected, sample)

    def records(
        self, sample: Sample, outputs: Mapping[str, Array], reference: Mapping[str, Array]
    ) -> tuple[Record, Record]:
        """A run's and the baseline's, on a sample that is not among its own."""
        sample, expected = self._labelled(sample, reference)
        own = self._predict(outputs, sample)
        return self.scorer.score(own, expected, sample), self.scorer.score(expected, expected, sample)

    def _labelled(self, sample: Sample, reference: Mapping[str, Array]) -> tuple[Sample, Any]:
        """With the baseline's prediction. A decoder's may hold the label, so it comes after that."""
        if self._labels_itself:
            sample = label_from(self.metric, self._predict(reference, sample), sample)
        return sample, self._predict(reference, sample)

    def _predict(self, outputs: Mapping[str, Array], sample: Sample) -> Any:
        return self.scorer.predict(sample.without_repeats(outputs), sample)

    def _check(self, has_labels: bool) -> None:
        """A baseline that scores nothing would let any scheme pass."""
        name = self.metric.name
        if has_labels and self.metric.needs_labels and (warning := self.scorer.near_chance(self.baseline)):
            raise InputError(f"tune.metric, on the {len(self.baseline)} samples of one half of the data: {warning}")
        reference = self.scorer.reference(self.metric, table_of(self.baseline, name))
        if reference is None:
            raise InputError(
                f"tune.metric: the baseline's predictions stand in for labels, and on {len(self.baseline)} samples "
                f"they give {name} nothing to score. Give data.tune samples like the real ones."
            )
        if self.keys.min_relative is not None and reference <= 0:
            raise InputError(
                f"tune.min_relative: the baseline's {name} is {reference:g} on the tuning samples"
                f"{'' if has_labels else ', which have no labels'}, so a share of it means nothing. Use `max_drop`."
            )


@dataclass(frozen=True, eq=False)
class MetricScore:
    """A scheme's records and the baseline's, on the same samples. It is the `look`th scheme that they have judged."""

    judge: MetricJudge
    records: Sequence[Record]
    baseline: Sequence[Record]
    sampling: Sampling
    look: int = 1

    @property
    def _confidence(self) -> float:
        """The search stops at the first scheme that passes, and of several one may pass by luck."""
        return 1 - (1 - _CONFIDENCE) / self.look

    @cached_property
    def result(self) -> MetricResult:
        judge = self.judge
        results = judge.scorer.summarize(self.records, self.baseline, self._confidence, judge.seed, self.sampling)
        return results[judge.metric.name]

    @cached_property
    def figures(self) -> tuple[float | None, float | None]:
        """The scheme's and the baseline's. Unlike `result`, they need no bootstrap."""
        judge, metric = self.judge, self.judge.metric
        baseline = judge.scorer.reference(metric, table_of(self.baseline, metric.name))
        return metric.value(table_of(self.records, metric.name)), baseline

    @cached_property
    def missed(self) -> list[str]:
        """The keys whose limit the figure itself misses."""
        return [limit.key for limit in self._limits if not self._holds(limit, 0)]

    @cached_property
    def has_margin(self) -> bool:
        """Whether it is proven; or, where the samples are too few for that, meets every limit by a standard error."""
        if self.judge.screens:
            return not self.is_short
        if self.missed or not self.result.enough_samples:
            return not self.missed
        if self._is_provable:
            return self.is_proven
        return all(self._holds(limit, self._standard_error(limit)) for limit in self._limits)

    @cached_property
    def is_short(self) -> bool:
        """Whether it misses so clearly that cost should be spent. On few samples, that would chase their noise."""
        if not self.missed or None in self.figures:
            return bool(self.missed)
        if not self.result.enough_samples:
            spans = ((limit, self._interval(limit, _CONFIDENCE, widened=False)) for limit in self._limits)
            return any(span is not None and max(map(limit.lead, span)) < 0 for limit, span in spans)
        if self.judge.screens:
            return not all(self._holds(limit, -self._standard_error(limit)) for limit in self._limits)
        return True

    @cached_property
    def is_proven(self) -> bool:
        """Whether the whole interval meets every limit, on enough samples for that to count."""
        return not self.missed and all(lead is not None and lead >= 0 for lead in self._least_leads)

    @property
    def _is_provable(self) -> bool:
        """Whether an interval this wide would do, if the figure were the baseline's."""
        value, baseline = self.figures
        if value is None or baseline is None:
            return False
        loss = self._limits[0].sign * (baseline - value)
        return all(lead is not None and lead + loss >= 0 for lead in self._least_leads)

    @cached_property
    def _least_leads(self) -> list[float | None]:
        """For each limit, how far the interval's worse end is within it."""
        spans = ((limit, self._interval(limit, self._confidence, widened=True)) for limit in self._limits)
        return [min(map(limit.lead, span)) if span and self.result.enough_samples else None for limit, span in spans]

    @cached_property
    def _limits(self) -> list["_Limit"]:
        keys, sign = self.judge.keys, 1 if self.judge.metric.higher_is_better else -1
        limits = [] if keys.max_drop is None else [_Limit("max_drop", sign, 1, keys.max_drop)]
        return limits + (
            [] if keys.min_relative is None else [_Limit("min_relative", sign, keys.min_relative**sign, 0)]
        )

    @cached_property
    def _tables(self) -> tuple[Table, Table]:
        name, sampling = self.judge.metric.name, self.sampling
        return counted_table(self.records, name, sampling), counted_table(self.baseline, name, sampling)

    def _holds(self, limit: "_Limit", margin: float) -> bool:
        value, baseline = self.figures
        return value is not None and baseline is not None and limit.lead(value - limit.factor * baseline) >= margin

    def _interval(self, limit: "_Limit", confidence: float, widened: bool) -> tuple[float, float] | None:
        judge = self.judge
        return judge.scorer.interval(judge.metric, *self._tables, limit.factor, confidence, judge.seed, widened)

    def _standard_error(self, limit: "_Limit") -> float:
        """It is 0 where no sample changed. An interval never is, and more precision would not narrow it."""
        hits, baseline_hits = map(self.judge.metric.hits, self._tables)
        if hits is not None and baseline_hits is not None:
            return float((1.0 * hits - baseline_hits).std() / len(hits) ** 0.5)
        span = self._interval(replace(limit, factor=1), _ONE_STANDARD_ERROR, widened=False)
        return 0.0 if span is None else (span[1] - span[0]) / 2


@dataclass(frozen=True)
class _Limit:
    """It holds if `sign * (scheme - factor * baseline) + allowance` is 0 or more."""

    key: str
    sign: int
    factor: float
    allowance: float

    def lead(self, difference: float) -> float:
        return self.sign * difference + self.allowance + 1e-12  # 0.99 - 1 is under -0.01 in floats


def metric_named(name: str, listed: Sequence[str]) -> tuple[str, Metric]:
    """Its entry for a scorer, and the metric. A user's own is in `listed` under its file's name."""
    entry = next((one for one in listed if name in Scoreboard([one]).metrics), name)
    (metric,) = Scoreboard([entry]).metrics.values()
    return entry, metric
