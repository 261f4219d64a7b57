"""A scheme's figures as `eval` reports them: which are badly damaged, and which a fix has changed."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from quantscope.compare.comparison import RunStatistics
from quantscope.compare.statistics import ErrorStatistics
from quantscope.metrics.classification import Agreement
from quantscope.metrics.metric import Metric
from quantscope.results import MetricResult
from quantscope.results.report import GainFigure, StatedGain

# Healthy int8 classifiers have logits of 15 dB and more.
RUINED_DB = 12.0
# The share of a metric whose loss is severe. Agreement also counts near ties, and an error has no natural size.
_LOST_SHARE, _LOST_AGREEMENT, _ADDED_ERROR = 0.1, 0.25, 0.5
_LOST_FRACTION = 0.03
# A sample with this many times the mean error is hard.
_HARD = 3.0
# A change of a row's figure that is no chance, in dB or in points.
_CLEAR_GAINS: dict[GainFigure, float] = {"sqnr_db": 3.0, "worst_channel_sqnr_db": 6.0, "within_tolerance_pct": 10.0}
_LOSSES: dict[GainFigure, float] = {"sqnr_db": 0.1, "worst_channel_sqnr_db": 1.0, "within_tolerance_pct": 2.0}


@dataclass(frozen=True)
class Evaluation:
    """A scheme's run on the whole evaluation set, in its own engine. `scored` are the metrics that mean something."""

    statistics: RunStatistics
    metrics: Mapping[str, MetricResult]
    scored: Mapping[str, Metric]

    def row(self, tensor: str) -> ErrorStatistics | None:
        return self.statistics.outputs.get(tensor) or self.statistics.layers.get(tensor)

    def figure(self, tensor: str, figure: GainFigure) -> float | None:
        if (row := self.row(tensor)) is None:
            return None
        if figure == "worst_channel_sqnr_db":
            return worst[2] if (worst := row.worst_on_any_axis) else None
        return row.sqnr_db if figure == "sqnr_db" else row.percent(row.within)

    def is_under(self, tensor: str, limit_db: float) -> bool:
        """A tensor that has lost its shape or holds NaN is under any limit."""
        row = self.row(tensor)
        return bool(row and (row.signal or row.misshapen) and (row.sqnr_db is None or row.sqnr_db < limit_db))

    def ruined_metrics(self) -> list[str]:
        """Those with a severe loss that chance does not explain."""
        return [name for name, metric in self.scored.items() if _is_ruined(metric, self.metrics[name])]

    def noisiest_samples(self, tensors: Collection[str]) -> list[int]:
        """The positions of those that have far more than their share of these outputs' noise, worst first."""
        rows = [self.statistics.by_sample[name].values for name in tensors if name in self.statistics.by_sample]
        if not rows:
            return []
        errors = np.sum(
            [np.nan_to_num(one[:, 1], nan=np.inf, posinf=np.inf) / (one[:, 0].sum() or 1) for one in rows], 0
        )
        limit = _HARD * errors[np.isfinite(errors)].sum() / len(errors)
        return [int(position) for position in np.argsort(-errors, kind="stable") if errors[position] > limit]

    def loss(self, metric: str) -> float:
        result = self.metrics[metric]
        return float("inf") if result.delta is None else -result.delta if result.higher_is_better else result.delta


def _is_ruined(metric: Metric, result: MetricResult) -> bool:
    if result.value is None or result.delta is None or result.delta_ci is None:
        return False
    sign = -1 if metric.higher_is_better else 1
    share = _LOST_AGREEMENT if isinstance(metric, Agreement) else _LOST_SHARE if sign < 0 else _ADDED_ERROR
    least = max(share * abs(result.value - result.delta), _LOST_FRACTION if metric.bounds == (0, 1) else 0)
    return sign * result.delta > least and min(sign * end for end in result.delta_ci) > 0


def tensor_gains(before: Evaluation, after: Evaluation, tensors: Collection[str]) -> Iterator[StatedGain]:
    """The figures of these tensors that got clearly better."""
    for tensor in tensors:
        for figure, least in _CLEAR_GAINS.items():
            old, new = before.figure(tensor, figure), after.figure(tensor, figure)
            if new is not None and (figure == "sqnr_db" if old is None else new >= old + least):
                yield StatedGain(of=tensor, figure=figure, before=old, after=new)


def tensor_losses(before: Evaluation, after: Evaluation, tensors: Collection[str]) -> Iterator[StatedGain]:
    """The figures that got worse, since a fix may buy one with another."""
    for figure, least in _LOSSES.items():
        for tensor in dict.fromkeys(tensors):
            old, new = before.figure(tensor, figure), after.figure(tensor, figure)
            if old is not None and (new is None or new <= old - least):
                yield StatedGain(of=tensor, figure=figure, before=old, after=new)


def metric_gains(before: Evaluation, after: Evaluation) -> Iterator[StatedGain]:
    """Of every metric, for better or worse. The ruined ones come first."""
    for name in dict.fromkeys([*before.ruined_metrics(), *before.metrics]):
        yield StatedGain(of=name, figure="metric", before=before.metrics[name].value, after=after.metrics[name].value)


def restores_a_metric(before: Evaluation, after: Evaluation) -> bool:
    """Whether a third or more of a severe loss is gone."""
    return any(after.loss(name) < before.loss(name) * 2 / 3 for name in before.ruined_metrics())


def describe(gains: Collection[StatedGain]) -> str:
    """The first tensor's gain, and the first metric's. Then the first figure of a tensor that gets worse."""
    of_tensors, of_metrics = ([one for one in gains if (one.figure == "metric") == wanted] for wanted in (False, True))
    worse = [one for one in of_tensors if one.before is not None and (one.after is None or one.after < one.before)]
    better = [one for one in of_tensors if one not in worse]
    parts = (" and ".join(map(_describe, some)) for some in ((*better[:1], *of_metrics[:1]), worse[:1]))
    return ", but ".join(filter(None, parts))


def _describe(gain: StatedGain) -> str:
    subject, form = {
        "sqnr_db": (repr(gain.of), "{:.1f} dB"),
        "worst_channel_sqnr_db": (f"the worst channel of {gain.of!r}", "{:.1f} dB"),
        "within_tolerance_pct": (f"the share of {gain.of!r} that is within tolerance", "{:.1f}%"),
        "metric": (gain.of, "{:.3g}"),
    }[gain.figure]
    before, after = ("undefined" if value is None else form.format(value) for value in (gain.before, gain.after))
    return f"{subject} from {before} to {after}"
