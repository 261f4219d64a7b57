"""How far a measured scheme is from the goal, and whether one scheme is measurably better than another."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from quantscope.config.root import TuneGoal
from quantscope.core import EXACT_DB, Array
from quantscope.tuning.channels import ChannelStatistics
from quantscope.tuning.metric_goal import MetricScore

_RESAMPLES = 400
# A sample with a non-finite output counts as this much noise for each unit of signal, so that sums stay ordered.
BROKEN_NOISE = 1e6
# A gain must be this large, and this many standard errors above zero: 90% one-sided.
_LEAST_GAIN_DB = 0.1
STANDARD_ERRORS = 1.28
_WORTHWHILE_DB = 1.0
_WORTHWHILE_SHARE = 0.1
# How much noise to remove at a time while only agreement or a metric is missed, or a channel is dead.
_STEP_DB = 3.0
# A dead channel's noise is to fall to this share of its variance.
_REVIVED = 0.1
# A change that is made for another reason than the error may lose this much.
_NEGLIGIBLE_LOSS_DB = 0.5


@dataclass(frozen=True)
class Score:
    """A scheme's results: a row a sample, a column an `OutputNoise` entry. `agrees` is empty unless it is a goal.

    `dead` marks entries. It and `metric` are known only for all of the samples.
    """

    signal: Array
    noise: Array
    agrees: Array
    dead: Array
    metric: MetricScore | None = None

    @property
    def samples(self) -> int:
        return len(self.noise)

    @property
    def is_broken(self) -> bool:
        return not np.isfinite(self.noise).all()

    @property
    def agreement(self) -> float | None:
        return float(self.agrees.mean()) if self.agrees.size else None

    @cached_property
    def finite_noise(self) -> Array:
        return np.where(np.isfinite(self.noise), self.noise, BROKEN_NOISE * self.signal.mean(axis=0))

    def first(self, count: int) -> "Score":
        return Score(self.signal[:count], self.noise[:count], self.agrees[:count], self.dead)

    def relative_noise(self, resampled: bool = False) -> Array:
        """Noise over signal for each entry, pooled: one row, or one for each bootstrap resample. 0 without signal."""
        weights = _resampling(self.samples) if resampled else np.ones((1, self.samples))
        signal = weights @ self.signal
        return np.asarray(np.divide(weights @ self.finite_noise, signal, out=np.zeros_like(signal), where=signal > 0))


@dataclass(frozen=True)
class Gain:
    """The improvement of one score over another, on the same samples."""

    db: float
    standard_error: float

    @property
    def is_measurable(self) -> bool:
        return self.db >= max(_LEAST_GAIN_DB, STANDARD_ERRORS * self.standard_error)

    @property
    def is_measurable_loss(self) -> bool:
        return Gain(-self.db, self.standard_error).is_measurable

    @property
    def is_hopeless(self) -> bool:
        return self.db + 3 * self.standard_error < 0


@dataclass(frozen=True, eq=False)
class Goal:
    """The config's goal. `is_output` and `is_channel` mark the entries for `min_sqnr_db` and `min_channel_sqnr_db`.

    An entry's load is its noise over the noise that the goal allows it, so the goal is met when no load is above 1.
    """

    keys: TuneGoal
    is_output: Array
    is_channel: Array
    channels: ChannelStatistics

    @property
    def has_decibels(self) -> bool:
        return self.keys.min_sqnr_db is not None or self.keys.min_channel_sqnr_db is not None

    @property
    def is_cost_only(self) -> bool:
        """Then the aim is the least error within the cost."""
        return not self.has_decibels and self.keys.min_agreement is None and self.keys.metric is None

    @property
    def is_size_only(self) -> bool:
        """Then nothing asks for a wider layer."""
        return self.is_cost_only and self.keys.max_cost is None

    @cached_property
    def _strictness(self) -> Array:
        strictness = np.zeros(len(self.is_output))
        if not self.has_decibels:
            strictness[self.is_output] = 1
        if not self.has_decibels and self.keys.metric:  # it may hang on channels that the whole does not show
            strictness[self.channels.is_quiet] = 1
        for entries, least in (
            (self.is_output, self.keys.min_sqnr_db),
            (self.is_channel, self.keys.min_channel_sqnr_db),
        ):
            if least is not None:
                strictness[entries] = 10 ** (np.clip(least, -EXACT_DB, EXACT_DB + 1) / 10)
        return strictness

    def _strictness_with(self, dead: Array) -> Array:
        return np.asarray(np.maximum(self._strictness, dead * self.channels.power_over_variance / _REVIVED))

    def load_per_noise(self, score: Score) -> Array:
        """Turns noise that is summed over the score's samples into loads."""
        signal = score.signal.sum(axis=0)
        return np.asarray(
            np.divide(self._strictness_with(score.dead), signal, out=np.zeros_like(signal), where=signal > 0)
        )

    def loads(self, score: Score, resampled: bool = False) -> Array:
        return np.asarray(score.relative_noise(resampled) * self._strictness_with(score.dead))

    def weights(self, score: Score) -> Array:
        """Turns a noise vector into its share of the score's error. Entries count by how far they are from the goal."""
        loads = self.loads(score)[0]
        return np.asarray(self.load_per_noise(score) * loads / (loads @ loads or 1))

    def gain(self, before: Score, after: Score) -> Gain:
        """Paired on the same samples. The error is the loads' root sum of squares: the worst leads, and all count."""
        strictness = self._strictness_with(before.dead | after.dead)

        def gains(resampled: bool) -> Array:
            loads = (score.relative_noise(resampled) * strictness for score in (before, after))
            old, new = (to_db(np.linalg.norm(one, axis=1)) for one in loads)
            return np.asarray(old - new)

        return Gain(float(gains(False)[0]), float(gains(True).std()))

    def excess_db(self, score: Score, margin: bool) -> float:
        """How much noise must still go; at most 0 if none. With `margin`, one standard error more."""
        if self.is_cost_only or score.is_broken:
            return np.inf
        excess = -np.inf
        if self.has_decibels or score.dead.any():
            excess = float(to_db(self.loads(score).max()))
            if margin:
                excess += float(to_db(self.loads(score, resampled=True).max(axis=1)).std())
        disagrees = self.keys.min_agreement is not None and (score.agreement or 0) < self.keys.min_agreement
        misses_metric = score.metric and (not score.metric.has_margin if margin else score.metric.is_short)
        return max(excess, _STEP_DB) if disagrees or misses_metric or score.dead.any() else excess

    def is_clear_loss(self, gain: Gain) -> bool:
        return -gain.db > _NEGLIGIBLE_LOSS_DB

    def is_small(self, gain: Gain, before: Score) -> bool:
        """Beside what is missing. Such a change may only soften a fault that a wider layer removes, and then harm."""
        return gain.db < min(_WORTHWHILE_DB, _WORTHWHILE_SHARE * self.excess_db(before, margin=False))

    def affords(self, cost: float) -> bool:
        return self.keys.max_cost is None or cost <= self.keys.max_cost * (1 + 1e-9)

    def has_room(self, weight_bytes: int) -> bool:
        return self.keys.max_weight_bytes is None or weight_bytes <= self.keys.max_weight_bytes

    def sqnr_db(self, score: Score) -> float | None:
        return _worst_db(score, self.is_output)

    def channel_sqnr_db(self, score: Score) -> float | None:
        return _worst_db(score, self.is_channel)

    def sqnr_interval(self, score: Score) -> tuple[float, float] | None:
        """95%, by bootstrap over samples. None for too few samples to resample."""
        if score.is_broken or score.samples < 10:
            return None
        figures = -to_db(score.relative_noise(resampled=True)[:, self.is_output].max(axis=1))
        low, high = np.percentile(figures, [2.5, 97.5])
        return float(low), float(high)

    def shortfalls(self, score: Score) -> list[str]:
        if score.is_broken:
            return ["an output is not finite"]
        figures = (
            ("min_sqnr_db", self.sqnr_db(score), ".2f"),
            ("min_channel_sqnr_db", self.channel_sqnr_db(score), ".2f"),
            ("min_agreement", score.agreement, ".4f"),
        )
        missed = [
            f"{key} is {least:g}, and the best found has {'no figure' if value is None else format(value, form)}"
            for key, value, form in figures
            if (least := getattr(self.keys, key)) is not None and (value is None or value < least)
        ]
        if score.metric:
            own, baseline = ("no figure" if one is None else f"{one:.4g}" for one in score.metric.figures)
            missed += [
                f"{key} is {getattr(self.keys, key):g}, and the best found has {self.keys.metric} {own}, against the "
                f"baseline's {baseline}"
                for key in score.metric.missed
            ]
        return missed + ([self.channels.describe(score.dead)] if score.dead.any() else [])


def to_db(power: Array | float) -> Array:
    return np.asarray(10 * np.log10(np.maximum(power, 10 ** (-EXACT_DB / 10))))


def _worst_db(score: Score, entries: Array) -> float | None:
    counted = entries & score.signal.any(axis=0)
    return None if score.is_broken or not counted.any() else float(-to_db(score.relative_noise()[0, counted].max()))


@cache
def _resampling(samples: int) -> Array:
    """Bayesian bootstrap weights, which leave no sample out altogether."""
    return np.random.default_rng(0).dirichlet(np.ones(samples), _RESAMPLES)
