"""Quantizes each layer alone, as `sensitivity` does, and widens the worst ones until the damage is gone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from quantscope.core import Array, EngineError, Sample
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.findings import fixes
from quantscope.findings.evaluation import (
    Evaluation,
)
from quantscope.findings.scheme_evidence import Fix, MeasuredScheme, combined
from quantscope.model import Layer, operators
from quantscope.quant import Plan
from quantscope.quant.settings import allows_per_channel
from quantscope.runtime.shards import map_samples
from quantscope.sensitivity.output_noise import OutputNoise, engine_noise
from quantscope.sensitivity.probers import FedBackProber, StepwiseProber
from quantscope.sensitivity.probes import Probe

# Probes cost layers x samples x the model, and a fix samples x the model, so a large model gets fewer samples.
_MOST_PROBED, _FEWEST_SAMPLES, _MOST_SAMPLES = 16, 4, 128
_PROBE_MACS, _FIX_MACS, _MACS_A_LAYER = 2e11, 2e10, 2e6
# The first goal is this gain, and for ruined outputs at least this figure. Each later one asks for a step more.
_STEP_DB, _REPAIRED_DB, _GOALS = 6.0, 20.0, 3
# A fix that costs nothing needs only this figure.
_USABLE_DB = 15.0
_GOOD_DB = 30.0
# NaN is merely the worst error.
BROKEN = 1e6


@dataclass(frozen=True)
class Share:
    """A layer's weights or its activations, with the error that rounding them alone causes."""

    layer: Layer
    part: Literal["weights", "activations"]
    error: float


class WideningSearch:
    """A search for fixes on a few samples, by one number: the noise over the signal, summed over `tensors`.

    With `by_channel` it is the mean of the channels' own ratios, since a metric may hang on the small ones.
    """

    def __init__(self, measured: MeasuredScheme, tensors: Sequence[str], left: Evaluation, by_channel: bool) -> None:
        self._measured, self._by_channel = measured, by_channel
        network, plan = measured.network, measured.plan
        macs = max(network.total_macs, _MACS_A_LAYER * len(network.layers)) * (measured.samples[0].steps or 1)
        self._probed = int(np.clip(_PROBE_MACS / (macs * len(network.layers)), 1, _MOST_PROBED))
        count = int(np.clip(_FIX_MACS / macs, max(self._probed, _FEWEST_SAMPLES), _MOST_SAMPLES))
        self._samples = _hard_and_first_samples(measured, left, tensors, count, self._probed)
        self._prober = (FedBackProber if network.state else StepwiseProber)(plan, tensors)
        self._references = [
            {name: values[name] for name in tensors} for values in map(self._prober.reference, self._samples)
        ]
        channels: dict[tuple[str, int | None], int] = {}
        for name in tensors if by_channel else ():
            for axis in dict.fromkeys((first := network.channel_axes.get(name), network.second_axes.get(name, first))):
                own = network.state.stacked_axis(axis)
                channels[name, axis] = 1 if own is None else max(one[name].shape[own] for one in self._references)
        self._noise = OutputNoise(network, tuple(tensors), channels)
        self._signals = np.array([self._noise.signal(values) for values in self._references])
        self._errors: dict[str, float] = {}
        self._start = self._simulated(plan)

    @property
    def shows_damage(self) -> bool:
        return _decibels(self._start) < (2 * _GOOD_DB if self._by_channel else _REPAIRED_DB)

    def ranking(self) -> list[Share]:
        """Worst first, and of equals the earliest."""
        plan = self._measured.plan
        probes: dict[Share, Probe] = {}
        for layer in self._measured.network.layers:
            whole = Probe.of_layer(plan.by_name[layer.name], plan)
            if layer.weight:
                probes[Share(layer, "weights", 0)] = whole.weights_only()
            probes[Share(layer, "activations", 0)] = whole.activations_only() if layer.weight else whole
        probes = {one: probe for one, probe in probes.items() if not probe.is_empty}
        errors = zip(probes, self._alone(list(probes.values())), strict=True)
        return sorted((replace(one, error=error) for one, error in errors if error), key=lambda one: -one.error)

    def proposals(self, ranking: Sequence[Share]) -> Iterator[Fix]:
        """The cheapest fix for each of some rising goals. If one is out of reach, the best that there is."""
        start = _decibels(self._start)
        goal = max(start + _STEP_DB, -np.inf if self._by_channel else _REPAIRED_DB)
        free = max(self._free(), key=self._reached, default={})
        if not free or self._reached(free) < start + _STEP_DB / 2:
            free = {}
        elif self._reached(free) >= max(start + _STEP_DB, -np.inf if self._by_channel else _USABLE_DB):
            yield free
            goal = max(goal, self._reached(free) + _STEP_DB)
        for _ in range(_GOALS):
            fix = self._cheapest(ranking, goal, free)
            if fix is None:
                return
            yield fix
            if self._reached(fix) < goal:
                return
            goal = self._reached(fix) + _STEP_DB

    def _cheapest(self, ranking: Sequence[Share], goal: float, free: Fix) -> Fix | None:
        """Each fix includes `free`, which leaves less for more bits to do."""
        tried, gained = ([free], self._reached(free) - _decibels(self._start)) if free else ([], 0.0)
        count = _enough_layers([one.error for one in ranking], goal - gained, _GOOD_DB - gained)
        while True:
            ladder = self._widened(ranking[:count], is_most=count > max(len(ranking) / 2, 8))
            ladder = [combined([free, fix]) for fix in ladder]
            # 16-bit integers may do better than the only float of a target.
            surest = ladder[-1:] if "fp32" in self._measured.plan.target.precisions else ladder[-2:]
            tried += surest
            if any(self._reached(fix) >= goal for fix in surest):
                return next(fix for fix in ladder if self._reached(fix) >= goal)
            if count >= len(ranking):
                break
            count *= 2
        best = max(map(self._reached, tried), default=-np.inf)
        return next((fix for fix in tried if self._reached(fix) >= best - 1), None)

    def _free(self) -> Iterator[Fix]:
        """PTQ transforms, which cost nothing on the device."""
        measured = self._measured
        integers = [planned for planned in measured.plan.layers if planned.precision.is_integer]
        if any(planned.weight for planned in integers):
            yield from fixes.transform(measured, equalize=True, bias_correction=True)
            if any(planned.layer.op in operators.NORMS for planned in integers):
                yield from fixes.transform(measured, smooth=0.5)
        if any(planned.weight and planned.precision.weights.bits < 8 for planned in integers):
            yield from fixes.transform(measured, weight_rounding="gptq")

    def _widened(self, worst: Sequence[Share], is_most: bool) -> list[Fix]:
        """From the cheapest to the surest. A layer's readers go along, or they would round its output again."""
        measured = self._measured
        weighted, active = ([one.layer for one in worst if one.part == part] for part in ("weights", "activations"))
        raised = list(dict.fromkeys([*active, *measured.reading(active)]))
        wide = fixes.in_16_bits(measured, raised)
        integers = [layer for layer in weighted if measured.plan.by_name[layer.name].precision.is_integer]
        lowest = [layer for layer in integers if measured.plan.by_name[layer.name].precision.weights.bits < 8]
        per_tensor = [layer for layer in integers if self._could_be_per_channel(layer)]
        cheap = [*fixes.rules(measured, lowest, weights="int8"), *fixes.rules(measured, per_tensor, per_channel=True)]
        steps = wide, [*wide, *cheap], [*wide, *fixes.in_16_bits(measured, integers, weights=True)]
        ladder = [combined(step) for step in (cheap, *steps) if step]
        if is_most and measured.plan.asks_integers:  # one key is easier to review than a rule for most layers
            precisions = [name for name in ("int8", "w8a16", "int16") if name in measured.plan.target.precisions]
            ladder = [fix for name in precisions for fix in fixes.transform(measured, precision=name)] + ladder
        return [*ladder, *fixes.in_float(measured, [*raised, *weighted], ("fp32", "amp", "fp16"))]

    def _reached(self, fix: Fix) -> float:
        if (key := repr(fix)) not in self._errors:
            plan = self._measured.planned([fix])
            self._errors[key] = self._simulated(plan) if plan else np.inf
        return _decibels(self._errors[key])

    def _simulated(self, plan: Plan) -> float:
        def noise(position: int) -> Array:
            try:
                return engine_noise(engine, plan, self._noise, self._samples[position], self._references[position])[0]
            except EngineError:  # a rounded index or size is out of range
                return self._noise.broken()

        with closing(OnnxRuntimeEngine(plan)) as engine:
            return self._error(np.sum(map_samples(noise, range(len(self._samples))), axis=0), len(self._samples))

    def _alone(self, probes: Sequence[Probe]) -> list[float]:
        runs = [self._prober.load(probe) for probe in probes]

        def noise(sample: Sample, values: Mapping[str, Array], position: int) -> Array:
            try:
                return self._noise.noise(values, runs[position](sample, values))
            except EngineError:
                return self._noise.broken()

        sums = np.zeros((len(probes), self._noise.size))
        for sample in self._samples[: self._probed]:
            sums += map_samples(partial(noise, sample, self._prober.reference(sample)), range(len(probes)))
        return [self._error(row, self._probed) for row in sums]

    def _could_be_per_channel(self, layer: Layer) -> bool:
        plan = self._measured.plan
        planned = plan.by_name[layer.name]
        encoding = planned.weight.encoding if planned.weight and not planned.is_recorded else None
        is_per_tensor = encoding is not None and encoding.format.granularity == "tensor"
        return is_per_tensor and layer.op in operators.WEIGHTED and allows_per_channel(layer, plan.network, plan.target)

    def _error(self, noise: Array, samples: int) -> float:
        if not np.isfinite(noise).all():
            return BROKEN
        signal = self._signals[:samples].sum(axis=0)
        live, wholes = signal > 0, len(self._noise.tensors)
        ratios = noise / np.where(live, signal, np.inf)
        if self._by_channel:  # a channel can be no more than lost
            return float(np.minimum(ratios[wholes:], 1).sum() / max(np.count_nonzero(live[wholes:]), 1))
        return min(float(ratios.sum()), BROKEN / 2)


def _decibels(error: float) -> float:
    return float(-10 * np.log10(max(error, 1e-30)))


def _enough_layers(errors: Sequence[float], goal: float, good: float) -> int:
    """How many of the worst must go to reach the goal if errors add, with any next one that outweighs the rest."""
    for count in range(1, len(errors)):
        left = _decibels(sum(errors[count:]))
        if left >= goal and (left >= good or errors[count] < sum(errors[count + 1 :])):
            return count
    return len(errors)


def _hard_and_first_samples(
    measured: MeasuredScheme, left: Evaluation, tensors: Sequence[str], count: int, probed: int
) -> list[Sample]:
    """The noisiest few come first, since they alone may hold the damage."""
    hard = left.noisiest_samples(tensors)[: max(probed // 4, 1)]
    positions = dict.fromkeys([*hard, *measured.failing, *range(min(count, len(measured.samples)))])
    return [measured.samples[position] for position in list(positions)[:count]]
