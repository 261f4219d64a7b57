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
    """A scorer of runs on one fold's samples. Unless `has_labels`, the baseline's predictions are their labels."""

    def __init__(
        self,
        keys: TuneGoal,
        scorer: Scorer,
        samples: Sequence[Sample],
        references: Sequence[Mapping[str, Array]],
        sampling: Sampling,
        has_labels: bool,
        seed: int,
    ) -> None:
        self.keys, self.scorer, self.sampling, self.seed = keys, scorer, sampling, seed
        (self.metric,) = scorer.metrics.values()
        self.has_labels = (has_labels or not self.metric.needs_labels) and not isinstance(self.metric, Agreement)
        if self.metric.needs_labels and not has_labels:
            pairs = zip(references, samples, strict=True)
            samples = [label_from(self.metric, self._predict(one, sample), sample) for one, sample in pairs]
        self._samples = samples
        # A decoder's prediction may hold the label, so these come after it.
        self._expected = [self._predict(one, sample) for one, sample in zip(references, samples, strict=True)]
        self.baseline = [
            scorer.score(one, one, sample) for one, sample in zip(self._expected, self._samples, strict=True)
        ]
        self._check(has_labels)

    def record(self, position: int, outputs: Mapping[str, Array]) -> Record:
        sample = self._samples[position]
        return self.scorer.score(self._predict(outputs, sample), self._expected[position], sample)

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
    """A scheme's records on all of a judge's samples."""

    judge: MetricJudge
    records: Sequence[Record]

    @cached_property
    def result(self) -> MetricResult:
        judge = self.judge
        results = judge.scorer.summarize(self.records, judge.baseline, _CONFIDENCE, judge.seed, judge.sampling)
        return results[judge.metric.name]

    @cached_property
    def figures(self) -> tuple[float | None, float | None]:
        """The scheme's and the baseline's. Unlike `result`, they need no bootstrap."""
        judge, metric = self.judge, self.judge.metric
        baseline = judge.scorer.reference(metric, table_of(judge.baseline, metric.name))
        return metric.value(table_of(self.records, metric.name)), baseline

    @cached_property
    def missed(self) -> list[str]:
        """The keys whose limit the figure itself misses."""
        return [limit.key for limit in self._limits if not self._holds(limit, 0)]

    @cached_property
    def has_margin(self) -> bool:
        """Whether it meets every limit by one standard error."""
        return not self.missed and all(self._holds(limit, self._standard_error(limit)) for limit in self._limits)

    @cached_property
    def is_proven(self) -> bool:
        """Whether the whole 95% interval meets every limit, on enough samples for that to count."""
        if self.missed or not self.result.enough_samples:
            return False
        spans = ((limit, self._interval(limit, _CONFIDENCE, widened=True)) for limit in self._limits)
        return all(span is not None and min(map(limit.lead, span)) >= 0 for limit, span in spans)

    @cached_property
    def _limits(self) -> list["_Limit"]:
        keys, sign = self.judge.keys, 1 if self.judge.metric.higher_is_better else -1
        limits = [] if keys.max_drop is None else [_Limit("max_drop", sign, 1, keys.max_drop)]
        return limits + (
            [] if keys.min_relative is None else [_Limit("min_relative", sign, keys.min_relative**sign, 0)]
        )

    @cached_property
    def _tables(self) -> tuple[Table, Table]:
        name, sampling = self.judge.metric.name, self.judge.sampling
        return counted_table(self.records, name, sampling), counted_table(self.judge.baseline, name, sampling)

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
