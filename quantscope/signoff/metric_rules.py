"""Rules on task metrics: on all samples that count, or on each class or group of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from quantscope.core import InputError, nearest
from quantscope.data.sampling import COPY, SEEN
from quantscope.metrics.classification import CLASSES, Agreement, Classification
from quantscope.metrics.intervals import MIN_BOOTSTRAP_SAMPLES
from quantscope.metrics.metric import Metric
from quantscope.metrics.paired import Paired
from quantscope.metrics.records import Table
from quantscope.metrics.scoreboard import Scoreboard, paired_outcomes
from quantscope.metrics.subsets import Subset, by_class, by_group, has_classes
from quantscope.results import RuleResult
from quantscope.results.signoff import WORST_FIRST, Coverage
from quantscope.signoff.bound import Bound, samples_for_bootstrap, samples_for_score

# A bootstrap over fewer than this shows nothing, not even a collapse.
_FEWEST_TO_FAIL = 5


def check_metric_limit(
    scoreboard: Scoreboard, name: str, key: str, limit: float, where: str, each: str | None = None
) -> None:
    """Refuse a limit that names no metric, points the wrong way, or that no result could miss or meet."""
    if name not in scoreboard.metrics:
        hint = f", or write {nearest(name, scoreboard.metrics)!r}" if scoreboard.metrics else ""
        raise InputError(f"{where}: the metric {name!r} is not measured. Add it to `metrics` and run eval{hint}.")
    metric = scoreboard.metrics[name]
    if not metric.states_direction:
        raise InputError(
            f"{where}: the metric {name} does not say which way is better, so no limit can judge it. "
            "Give it as {'score': function, 'direction': 'higher'}, or with 'lower'."
        )
    if each == "class" and not has_classes(metric):
        raise InputError(
            f"{where}: {name} has no classes. Give each sample's class as its `group`, and use `each: group`."
        )
    better, right_key = ("higher", "min") if metric.higher_is_better else ("lower", "max")
    if key in ("min", "max") and key != right_key:
        raise InputError(f"{where}: a {better} {name} is better, so `{key}` would reward errors. Use `{right_key}`.")
    if metric.is_fraction and key != "min_relative" and not (0 <= limit < 1 and (limit or key == "max_drop")):
        raise InputError(
            f"{where}: {name} is a fraction from 0 to 1, so `{key}: {limit:g}` decides nothing. "
            "Write a limit between them: 0.01 is one point."
        )


@dataclass(frozen=True)
class MetricRule:
    """One limit on one metric, ready to apply to any run."""

    scoreboard: Scoreboard
    name: str
    key: str
    limit: float
    confidence: float
    seed: int
    each: Literal["class", "group"] | None = None

    def apply(self, paired: Paired | None, class_names: Mapping[int, str] | None = None) -> RuleResult:
        name, result = self.name, self._result
        if paired is None or name not in self.scoreboard.metrics:
            return result(verdict="inconclusive", reason=f"This run has no {name}: it lacks the outputs or the labels.")
        metric, (run, baseline) = self.scoreboard.metrics[name], paired.tables(name)
        if run.nonfinite and not baseline.nonfinite:
            reason = f"The result is not finite on {run.nonfinite} of {run.samples} samples."
            return result(verdict="fail", reason=reason, samples=run.samples)
        found = self._on_counted(metric, paired, class_names or {})
        if paired.sampling is None:  # an older result keeps the margin that it stored
            return found.model_copy(update={"margin": self._lead(found)})
        if found.verdict == "pass" and not paired.sampling.counted.all():
            whole = self._on_counted(
                metric, replace(paired, sampling=paired.sampling.with_fresh(SEEN, COPY)), class_names or {}
            )
            if (self._lead(whole) or 0) < 0:
                reason = (
                    "The samples that count meet the limit, but with the copies and those that calibrated or tuned "
                    f"the figure is {whole.figure:.4g}. Find out why those fare worse, and add new ones like them."
                )
                fails = whole.verdict == "fail" and not paired.sampling.count(COPY)
                return whole if fails else found.model_copy(update={"verdict": "inconclusive", "reason": reason})
        return found

    def _on_counted(self, metric: Metric, paired: Paired, class_names: Mapping[int, str]) -> RuleResult:
        run, baseline = paired.counted(self.name)
        if not self.each or baseline.nonfinite:
            return self._decide(metric, run, baseline)
        worst = self._worst_of_each(metric, paired, class_names)
        # Each may be too small to judge, but some must miss the limit if all together do.
        if worst.verdict == "inconclusive" and (pooled := self._decide(metric, run, baseline)).verdict == "fail":
            return pooled.model_copy(update={"reason": f"All samples together miss it. {pooled.reason}"})
        return worst

    def _lead(self, result: RuleResult) -> float | None:
        """How far the figure itself lies on the good side of the limit."""
        sign = -1 if self.key in ("max_drop", "max") else 1
        return None if result.figure is None else sign * (result.figure - self.limit)

    def _result(self, **fields: Any) -> RuleResult:
        return RuleResult(kind="metric", subject=self.name, key=self.key, limit=self.limit, each=self.each, **fields)

    def _worst_of_each(self, metric: Metric, paired: Paired, class_names: Mapping[int, str]) -> RuleResult:
        run, baseline = paired.counted(self.name)
        subsets = list((by_class if self.each == "class" else by_group)(metric, run, baseline))
        # Of nothing, any share is kept.
        judged = [one for one in subsets if self.key != "min_relative" or not _is_zero(one)]
        if not judged:
            reason = (
                f"This run has no {self.each} to judge. Give its samples labels and groups that the baseline can score."
            )
            return self._result(verdict="inconclusive", reason=reason, samples=run.samples)
        shared = replace(self, confidence=1 - (1 - self.confidence) / len(judged))
        results = [shared._decide(one.metric, one.run, one.baseline, quick=True) for one in judged]
        worst, _ = min(
            zip(judged, results, strict=True),
            key=lambda pair: (WORST_FIRST.index(pair[1].verdict), pair[1].margin or 0.0),
        )
        found = shared._decide(worst.metric, worst.run, worst.baseline)
        names = (
            dict(enumerate(paired.sampling.group_names.tolist()))
            if self.each == "group" and paired.sampling
            else class_names
        )
        verdict = found.verdict
        name = f"{self.each} {names.get(worst.id, worst.id)}"
        reason = f"The worst of {len(judged)} is {name}, with {worst.samples:,} sample(s). {found.reason}"
        scored = (
            int(baseline.rows[:, CLASSES].max())
            if self.each == "class" and isinstance(metric, Classification | Agreement)
            else 0
        )
        if verdict == "pass" and (absent := sorted(set(range(scored)) - {one.id for one in subsets})):
            verdict = "inconclusive"
            reason = f"No sample shows {len(absent)} of the {scored} classes, first {absent[0]}. Add samples of them."
        failed = sum(one.verdict == "fail" for one in results)
        selected = max(scored, len(subsets))
        coverage = Coverage(
            selected=selected, checked=len(subsets), failed=failed, absent=selected - len(subsets), skipped=0
        )
        return found.model_copy(update={"verdict": verdict, "reason": reason, "coverage": coverage})

    def _decide(self, metric: Metric, run: Table, baseline: Table, *, quick: bool = False) -> RuleResult:
        """With `quick`, only the verdict and the margin count."""
        name, key, limit, units = self.name, self.key, self.limit, run.unit_count
        result = partial(self._result, samples=run.samples, groups=None if run.groups is None else units)
        value, reference = metric.value(run), self.scoreboard.reference(metric, baseline)
        if value is None or reference is None or baseline.nonfinite:
            side = "run" if value is None and reference is not None else "baseline"
            return result(verdict="inconclusive", reason=f"The {side}'s {name} is undefined on some or all samples.")
        if key == "min_relative" and reference <= 0:
            reason = f"The baseline's {name} is {reference:.4g}, of which no share can be asked. Use max_drop."
            return result(verdict="inconclusive", reason=reason)

        bound = Bound.of(key, limit, metric.higher_is_better)
        slack = bound.slack(value - bound.k * reference)
        # What one unit of slack is in the limit's own terms.
        unit = -1.0 if key in ("max_drop", "max") else 1.0
        if key == "min_relative":
            unit = 1 / reference if metric.higher_is_better else limit / value if value > 0 else math.nan
        if math.isfinite(unit):
            result = partial(result, figure=limit + unit * slack, margin=abs(unit) * slack)

        outcomes, noun = paired_outcomes(metric, run, baseline), "samples" if run.groups is None else "groups"
        too_few = outcomes is None and units < MIN_BOOTSTRAP_SAMPLES
        interval_of = partial(self.scoreboard.interval, metric, run, baseline, bound.k, self.confidence, self.seed)
        if (quick and too_few and slack >= 0) or (interval := interval_of()) is None:
            needed = MIN_BOOTSTRAP_SAMPLES * run.samples // units if too_few else None
            reason = f"These {noun} give no interval: too few of them hold what {name} scores. Add more."
            return result(verdict="inconclusive", reason=reason, samples_needed=needed)
        # Room for changes that no sample showed guards a pass. With few samples it would hide a collapse.
        bare = interval if outcomes else interval_of(widened=False) or interval
        if collapsed := too_few and units >= _FEWEST_TO_FAIL and bound.verdict(bare) == "fail":
            interval = bare
        verdict, level = bound.verdict(interval), f"{100 * self.confidence:g}% interval"
        if math.isfinite(unit):
            low, high = sorted(map(bound.slack, interval))
            ends = tuple(sorted((limit + unit * low, limit + unit * high)))
            result = partial(result, interval=ends, margin=abs(unit) * (high if verdict == "fail" else low))
        if collapsed or (verdict != "inconclusive" and not too_few):
            extent = "The whole" if verdict == "pass" else "None of the"
            return result(verdict=verdict, reason=f"{extent} {level} meets the limit.")
        if slack < 0 and self._misses_in_every_group(metric, run, baseline):
            return result(verdict="fail", reason=f"Each of the {units} group(s) misses the limit, beyond chance.")
        cause = f"The {level} spans the limit."
        if too_few:
            cause = f"A bootstrap needs {MIN_BOOTSTRAP_SAMPLES} {noun} to decide, and had {units}."
        elif run.groups is not None:
            cause = f"The samples come from {units:,} group(s), and the {level} over those spans the limit."
        if quick:
            return result(verdict="inconclusive", reason=cause)
        if outcomes:
            needed = samples_for_score(metric, outcomes, bound, self.confidence)
        else:
            needed = samples_for_bootstrap(units, slack, bound, bare, interval)
        if units < _FEWEST_TO_FAIL and too_few and bound.verdict(bare) == "fail":
            needed = _FEWEST_TO_FAIL
        outlook = f"The figure is too close to it for more {noun} to help."
        if needed:
            outlook = f"About {needed:,} {noun} like these would {'pass' if slack > 0 else 'fail'} it."
        in_samples = needed and needed * run.samples // units
        return result(verdict="inconclusive", reason=f"{cause} {outlook}", samples_needed=in_samples)

    def _misses_in_every_group(self, metric: Metric, run: Table, baseline: Table) -> bool:
        """A few groups cannot show how others fare, but no more are needed once every one of them is lost."""
        if run.groups is None:
            return False
        alone = (self._decide(metric, one.run, one.baseline, quick=True) for one in by_group(metric, run, baseline))
        if not all((self._lead(one) or 0) < 0 for one in alone):
            return False
        ungrouped = (replace(table, groups=None) for table in (run, baseline))
        return self._decide(metric, *ungrouped, quick=True).verdict == "fail"


def _is_zero(subset: Subset) -> bool:
    metric = subset.metric
    return metric.bounds == (0, 1) and not isinstance(metric, Agreement) and metric.value(subset.baseline) == 0
