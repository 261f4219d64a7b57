"""Measures schemes on samples that did not set their ranges."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from quantscope.compare.statistics import MIN_CHANNEL_VALUES
from quantscope.config.root import TuneGoal
from quantscope.config.scheme import Scheme
from quantscope.core import Array, InputError, Sample
from quantscope.engines.base import Engine
from quantscope.model import Network
from quantscope.quant import Plan
from quantscope.runtime.shards import map_samples
from quantscope.sensitivity.output_noise import OutputNoise, engine_frame, frame_noise, judged_tensors
from quantscope.tuning.channels import ChannelStatistics
from quantscope.tuning.further_samples import FurtherSamples
from quantscope.tuning.goal import Goal, Score
from quantscope.tuning.metric_goal import MetricJudge, MetricScore, Record

Tensors: TypeAlias = Mapping[str, Array]
# Takes a run's outputs, the baseline's, and the sample.
AgreementScore: TypeAlias = Callable[[Tensors, Tensors, Sample], float]

# A hopeless candidate shows itself on this many samples.
_GLANCE = 12


class _Result(NamedTuple):
    """What a candidate gives on one sample."""

    noise: Array
    extremes: Array | None
    agrees: list[float]
    record: Record


@dataclass(frozen=True, eq=False)
class Fold:
    """Samples to score on, with the baseline's tensors for each as `references`. `plan` calibrates on others."""

    plan: Callable[[Scheme], Plan]
    open_engine: Callable[[Plan], Engine]
    samples: Sequence[Sample]
    references: Sequence[Tensors]
    channels: ChannelStatistics
    judge: MetricJudge | None
    output_noise: OutputNoise
    agreement: AgreementScore | None
    further: FurtherSamples | None = None

    @cached_property
    def _signal(self) -> Array:
        return np.array([self.output_noise.signal(reference) for reference in self.references])

    def score(self, plan: Plan, label: str | None = None, is_hopeless: Callable[[Score], bool] | None = None) -> Score:
        """If `is_hopeless` holds for the first few samples, the score covers only those."""
        positions = range(len(self.samples))
        first = _GLANCE if is_hopeless and len(positions) >= 2 * _GLANCE else len(positions)
        with closing(self.open_engine(plan)) as engine:
            run = partial(self._run_sample, engine, plan)
            results = map_samples(run, positions[:first], label)
            if not (is_hopeless and is_hopeless(self._assemble(results))):
                results += map_samples(run, positions[first:], label)
            score = self._assemble(results)
            if self.further and score.metric:
                return replace(score, metric=self.further.added_to(score.metric, engine, plan, label))
        return score

    def _run_sample(self, engine: Engine, plan: Plan, position: int) -> _Result:
        sample, reference = self.samples[position], self.references[position]
        frame = engine_frame(engine, plan, sample, reference.keys())
        noise = frame_noise(frame, self.output_noise, reference)
        values = {name: frame.tensors[name].as_operand() for name in reference}
        outputs, expected = ({name: one[name] for name in plan.network.graph.outputs} for one in (values, reference))
        return _Result(
            noise,
            self.channels.extremes(reference, values) if np.isfinite(noise).all() else None,
            [self.agreement(outputs, expected, sample)] if self.agreement else [],
            self.judge.record(position, outputs) if self.judge else {},
        )

    def _assemble(self, results: list[_Result]) -> Score:
        noise, extremes, agrees, records = zip(*results, strict=True)
        is_whole = len(results) == len(self.samples)
        dead = np.zeros(self.output_noise.size, bool)
        if is_whole and all(one is not None for one in extremes):
            dead = self.channels.dead(np.array(extremes))
        judge = self.judge
        metric = MetricScore(judge, records, judge.baseline, judge.sampling) if judge and is_whole else None
        return Score(self._signal[: len(results)], np.array(noise), np.ravel(agrees), dead, metric)


def noise_and_goal(
    network: Network, keys: TuneGoal, references: Sequence[Tensors], evaluated: int
) -> tuple[OutputNoise, Goal]:
    """A channel counts if it would have enough non-zero values for an SQNR in `eval`, on `evaluated` samples."""
    tensors = judged_tensors(network)
    channels = {}
    for name in tensors:
        first = network.channel_axes.get(name)
        for axis in (first, network.second_axes.get(name, first)):
            own = network.state.stacked_axis(axis)
            channels[name, axis] = 1 if own is None else max(one[name].shape[own] for one in references)
    output_noise = OutputNoise(network, tensors, channels)
    nonzero = sum((output_noise.nonzero(reference) for reference in references), np.zeros(output_noise.size))
    is_whole = np.arange(output_noise.size) < len(tensors)
    is_channel = ~is_whole & (nonzero * max(1, evaluated / len(references)) >= MIN_CHANNEL_VALUES)
    if not nonzero.any():
        raise InputError("The float model's outputs are zero on every sample, so they have no SQNR. Check the data.")
    if keys.min_channel_sqnr_db is not None and not is_channel.any():
        raise InputError(
            f"tune.min_channel_sqnr_db: no output channel has the {MIN_CHANNEL_VALUES} non-zero values that its SQNR "
            "needs. Use more samples, or `min_sqnr_db`."
        )
    return output_noise, Goal(keys, is_whole & (nonzero > 0), is_channel, ChannelStatistics(output_noise, references))
