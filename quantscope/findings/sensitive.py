"""`sensitive_layer`: the outputs or a metric are ruined, and no known cause accounts for it.

Each layer is quantized alone, as `sensitivity` does. The worst ones are then widened until the damage is gone.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantscope.core import Array, EngineError, Sample
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.findings import fixes
from quantscope.findings.evaluation import (
    RUINED_DB,
    Evaluation,
    describe,
    metric_gains,
    restores_a_metric,
    tensor_gains,
)
from quantscope.findings.scheme_evidence import Fix, MeasuredScheme, combined
from quantscope.model import Layer, operators
from quantscope.quant import Plan, cost
from quantscope.results import Finding
from quantscope.runtime.shards import map_samples
from quantscope.sensitivity.output_noise import OutputNoise, engine_noise
from quantscope.sensitivity.probers import FedBackProber, StepwiseProber
from quantscope.sensitivity.probes import Probe

# Probes cost layers x samples x the model, so a large model gets fewer samples.
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 16
_PROBE_MACS, _MACS_A_LAYER = 2e11, 2e6
# The first goal is this gain, and for ruined outputs at least this figure. Each later one asks for a step more.
_STEP_DB, _REPAIRED_DB, _GOALS = 6.0, 20.0, 3
_HELPS_DB = 3.0
_GOOD_DB = 30.0
# NaN is merely the worst error.
_BROKEN = 1e6
_NAMED_LAYERS = 3


def sensitive_finding(measured: MeasuredScheme, known: Sequence[Fix]) -> Finding | None:
    """`known` are the fixes of the other errors. It looks at what they leave, and its own fix includes them."""
    if not (judged := measured.judged) or (left := measured.evaluated(known)) is None:
        return None
    tensors, metrics = [name for name in judged if left.is_under(name, RUINED_DB)], left.ruined_metrics()
    if not tensors and not metrics:
        return None
    remaining = measured.with_fixes(known)
    search = _Search(remaining, tensors or judged, left, by_channel=not tensors)
    damage = ("Even with the other findings fixed, " if known else "The damage is severe: ") + _damage(left, tensors)
    if not search.shows_damage:
        return _unexplained(measured, damage)
    ranking = search.ranking()
    found = _best_fix(measured, known, search.proposals(ranking), left, tensors)
    origin = f"{damage}. {search.origin(ranking)}"
    layer = ranking[0].layer.name
    if found is None:
        message = f"{origin}; no setting of this target and config that was tried repairs it."
        return Finding(kind="sensitive_layer", severity="error", layer=layer, message=message)
    fix, after = found
    gains = [*tensor_gains(measured.run, after, tensors or judged), *metric_gains(measured.run, after)]
    costs = " to ".join(f"{cost.relative_cost(plan):.2f}" for plan in (measured.plan, measured.with_fixes([fix]).plan))
    effect = f"takes {describe(gains)}, and the cost" if gains else "takes the cost"
    message = f"{origin}; the fix{', which includes the others,' if known else ''} {effect} from {costs}."
    return Finding(kind="sensitive_layer", severity="error", layer=layer, message=message, fix=fix, gains=gains)


def _damage(left: Evaluation, tensors: Sequence[str]) -> str:
    parts = []
    for name in tensors[:1]:
        figure = left.figure(name, "sqnr_db")
        parts.append(
            f"{name!r} is not finite or has another shape" if figure is None else f"{name!r} has {figure:.1f} dB"
        )
    for name in left.ruined_metrics()[:1]:
        value, delta = left.metrics[name].value or 0, left.metrics[name].delta or 0
        parts.append(f"{name} is {value:.3g}, against the baseline's {value - delta:.3g}")
    return " and ".join(parts)


def _unexplained(measured: MeasuredScheme, damage: str) -> Finding:
    """Where the simulation is sound, the run's own layers still show which one departs most from its float form."""
    local = {name: one.sqnr_db for name, one in measured.statistics.local.items() if one.sqnr_db is not None}
    worst = min(local, key=local.__getitem__, default=None)
    message = (
        f"{damage}, but simulating the scheme's roundings on a few samples does not show that. Look at the engine's "
        "own arithmetic, at weights that came rounded in the model's file, or at rare samples."
    )
    if worst is None:
        return Finding(kind="sensitive_layer", severity="error", layer=None, message=message)
    message += f" This layer has the lowest local SQNR, {local[worst]:.1f} dB."
    return Finding(
        kind="sensitive_layer", severity="error", layer=measured.network.layer_of[worst].name, message=message
    )


def _best_fix(
    measured: MeasuredScheme, known: Sequence[Fix], proposals: Iterator[Fix], left: Evaluation, tensors: Sequence[str]
) -> tuple[Fix, Evaluation] | None:
    """The first that repairs the damage in a whole evaluation, or else the last that clearly helps there."""
    best, metrics = None, left.ruined_metrics()
    for fix in (combined([*known, one]) for one in proposals):
        if (after := measured.evaluated([fix])) is None:
            continue
        helps = any(gain.figure == "sqnr_db" for gain in tensor_gains(left, after, tensors))
        if helps or restores_a_metric(left, after):
            best = fix, after
            # A loss that is no longer certain may still be large.
            is_back = not after.ruined_metrics() and all(after.loss(name) < left.loss(name) / 3 for name in metrics)
            if is_back and not any(after.is_under(name, RUINED_DB + _HELPS_DB) for name in tensors):
                break
    return best


@dataclass(frozen=True)
class _Ranked:
    """A layer, with the error that it causes alone."""

    layer: Layer
    probe: Probe
    error: float


class _Search:
    """A search for fixes on a few samples, by one number: the noise over the signal, summed over `tensors`.

    With `by_channel` it is the mean of the channels' own ratios, since a metric may hang on the small ones.
    """

    def __init__(self, measured: MeasuredScheme, tensors: Sequence[str], left: Evaluation, by_channel: bool) -> None:
        self._measured, self._by_channel = measured, by_channel
        network, plan = measured.network, measured.plan
        self._samples = _hard_and_first_samples(measured, left, tensors)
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
        self._signal = np.sum([self._noise.signal(values) for values in self._references], axis=0)
        self._errors: dict[str, float] = {}
        self._start = self._simulated(plan)

    @property
    def shows_damage(self) -> bool:
        return _decibels(self._start) < (2 * _GOOD_DB if self._by_channel else _REPAIRED_DB)

    def ranking(self) -> list[_Ranked]:
        """Worst first, and of equals the earliest."""
        plan = self._measured.plan
        probes = {layer: Probe.of_layer(plan.by_name[layer.name], plan) for layer in self._measured.network.layers}
        probes = {layer: probe for layer, probe in probes.items() if not probe.is_empty}
        ranking = map(_Ranked, probes, probes.values(), self._alone(list(probes.values())))
        return sorted(ranking, key=lambda one: -one.error)

    def origin(self, ranking: Sequence[_Ranked]) -> str:
        worst, total = ranking[0], sum(one.error for one in ranking)
        part = "weights" if self._blames_weights(worst) else "activations"
        if worst.error >= _BROKEN:
            return f"It starts at this {worst.layer.op}, whose rounded {part} alone break the outputs"
        shares = [one.error / (total or 1) for one in ranking]
        count = int(np.searchsorted(np.cumsum(shares), 0.8)) + 1
        if count == 1:
            return f"It starts at this {worst.layer.op}, whose rounded {part} give {shares[0]:.0%} of the error"
        others = zip(ranking[1 : min(count, _NAMED_LAYERS)], shares[1:], strict=False)
        return (
            f"{min(count, len(ranking))} of {len(ranking)} layers give four fifths of the error: first this "
            f"{worst.layer.op}, by its rounded {part} ({shares[0]:.0%}), then "
            + " and ".join(f"{one.layer.name!r} ({share:.0%})" for one, share in others)
        )

    def proposals(self, ranking: Sequence[_Ranked]) -> Iterator[Fix]:
        """The cheapest fix for each of some rising goals. If one is out of reach, the best that there is."""
        goal = max(_decibels(self._start) + _STEP_DB, -np.inf if self._by_channel else _REPAIRED_DB)
        for _ in range(_GOALS):
            fix = self._cheapest(ranking, goal)
            if fix is None:
                return
            yield fix
            if self._reached(fix) < goal:
                return
            goal = self._reached(fix) + _STEP_DB

    def _cheapest(self, ranking: Sequence[_Ranked], goal: float) -> Fix | None:
        tried = list(self._free())
        if enough := next((fix for fix in tried if self._reached(fix) >= goal), None):
            return enough
        count = _enough_layers([one.error for one in ranking], goal)
        while True:
            ladder = self._widened(ranking[:count], is_most=count > max(len(ranking) / 2, 8))
            tried += ladder[-1:]
            if ladder and self._reached(ladder[-1]) >= goal:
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

    def _widened(self, worst: Sequence[_Ranked], is_most: bool) -> list[Fix]:
        """From the cheapest to the surest. A layer's readers go along, or they would round its output again."""
        measured, layers = self._measured, [one.layer for one in worst]
        raised = list(dict.fromkeys([*layers, *measured.reading(layers)]))
        weighted = [layer for layer in layers if layer.weight]
        wide_weights = fixes.wider(measured, weighted, weights=True)[:-1]
        wide = fixes.in_16_bits(measured, raised)
        both = [combined([*wide, *wide_weights[-1:]])] if wide and wide_weights else []
        ladder = [*wide_weights[:-1], *wide, *wide_weights[-1:], *both]
        if is_most and measured.plan.asks_integers:  # one key is easier to review than a rule for most layers
            precisions = [name for name in ("int8", "w8a16", "int16") if name in measured.plan.target.precisions]
            ladder = [fix for name in precisions for fix in fixes.transform(measured, precision=name)] + ladder
        return [*ladder, *fixes.in_float(measured, raised, ("fp32", "amp", "fp16"))]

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
            return self._error(np.sum(map_samples(noise, range(len(self._samples))), axis=0))

    def _alone(self, probes: Sequence[Probe]) -> list[float]:
        runs = [self._prober.load(probe) for probe in probes]

        def noise(sample: Sample, values: Mapping[str, Array], position: int) -> Array:
            try:
                return self._noise.noise(values, runs[position](sample, values))
            except EngineError:
                return self._noise.broken()

        sums = np.zeros((len(probes), self._noise.size))
        for sample in self._samples:
            sums += map_samples(partial(noise, sample, self._prober.reference(sample)), range(len(probes)))
        return [self._error(row) for row in sums]

    def _blames_weights(self, one: _Ranked) -> bool:
        if not one.layer.weight:
            return False
        of_weights, of_activations = self._alone([one.probe.weights_only(), one.probe.activations_only()])
        return of_weights > of_activations

    def _error(self, noise: Array) -> float:
        if not np.isfinite(noise).all():
            return _BROKEN
        live, wholes = self._signal > 0, len(self._noise.tensors)
        ratios = noise / np.where(live, self._signal, np.inf)
        if self._by_channel:  # a channel can be no more than lost
            return float(np.minimum(ratios[wholes:], 1).sum() / max(np.count_nonzero(live[wholes:]), 1))
        return min(float(ratios.sum()), _BROKEN / 2)


def _decibels(error: float) -> float:
    return float(-10 * np.log10(max(error, 1e-30)))


def _enough_layers(errors: Sequence[float], goal: float) -> int:
    """How many of the worst must go to reach the goal if errors add, with any next one that outweighs the rest."""
    for count in range(1, len(errors)):
        left = _decibels(sum(errors[count:]))
        if left >= goal and (left >= _GOOD_DB or errors[count] < sum(errors[count + 1 :])):
            return count
    return len(errors)


def _hard_and_first_samples(measured: MeasuredScheme, left: Evaluation, tensors: Sequence[str]) -> list[Sample]:
    """The noisiest few come first, since they alone may hold the damage."""
    network = measured.network
    macs = max(network.total_macs, _MACS_A_LAYER * len(network.layers)) * (measured.samples[0].steps or 1)
    count = int(np.clip(_PROBE_MACS / (macs * len(network.layers)), _FEWEST_SAMPLES, _MOST_SAMPLES))
    hard = left.noisiest_samples(tensors)[: max(count // 4, 1)]
    positions = dict.fromkeys([*hard, *measured.failing, *range(min(count, len(measured.samples)))])
    return [measured.samples[position] for position in list(positions)[:count]]
