"""Chooses a free setting for each of the noisiest layers, by the noise that the layer causes alone with it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from quantscope.config.scheme import Scheme
from quantscope.core import Array
from quantscope.quant import LayerSettings
from quantscope.sensitivity.probe_runner import Estimate, doubling
from quantscope.sensitivity.probes import Probe
from quantscope.tuning.goal import STANDARD_ERRORS
from quantscope.tuning.path import Point, SchemeChange, Tuner
from quantscope.tuning.sources import NoiseSource, Survey

_MOST_PARTS = 16
_LEAST_SHARE = 0.015
# A rule must remove this share of all the noise to earn its line.
_LEAST_SAVING = 0.004
_FIRST_SAMPLES = 8
_MOST_SAMPLES = 64
_RANGES = ("minmax", "mse", {"percentile": 99.999}, {"percentile": 99.99}, {"percentile": 99.9})
_OUTPUT_OPTIONS = [{"calibration": method} for method in _RANGES]
_WEIGHT_OPTIONS = [
    {"weight_calibration": method, "bias_correction": corrected}
    for method, corrected in product(("minmax", "mse"), (False, True))
]


@dataclass(frozen=True)
class _Part:
    """A layer's weights, or its outputs."""

    layer: str
    is_output: bool

    @classmethod
    def of(cls, source: NoiseSource) -> "_Part":
        return cls(source.layer, source.tensor is not None)


@dataclass(frozen=True, eq=False)
class _Option:
    """One choice of settings for a part, with the probes that measure it."""

    settings: Mapping[str, Any]
    probes: tuple[Probe, ...]

    def estimate(self, estimates: Mapping[Probe, Estimate]) -> Estimate:
        parts = [estimates[probe] for probe in self.probes]
        count = min(part.samples for part in parts)
        return Estimate(np.sum([part.rows[:count] for part in parts], axis=0), parts[0].strata)


def improve_layers(tuner: Tuner, survey: Survey, point: Point, given: Scheme, before_raising: bool) -> Point:
    """`given` is the user's scheme. What its rules set for a layer is left as it is."""
    weights = tuner.goal.weights(point.score)
    parts = _noisiest(survey.measure(point, share_to_remain=1), weights, tuner.settings(given))
    if point.scheme.weight_rounding == "gptq":  # each other grid would mean fitting the weights again
        parts = [part for part in parts if part.is_output]
    options = _options(tuner, survey, point.scheme, parts)
    probes = list(dict.fromkeys(probe for choices in options.values() for one in choices for probe in one.probes))
    counts = doubling(_FIRST_SAMPLES, _MOST_SAMPLES)
    probe_runner = survey.probe_runner(tuner.plan(point.scheme))
    estimates = probe_runner.race(probes, survey.strata(point), counts, partial(_contenders, options, weights))

    found = []
    settings = tuner.settings(point.scheme)
    for part, (current, *others) in options.items():
        savings = {other: _saving(current, other, estimates, weights) for other in others}
        sure = [one for one, (mean, error) in savings.items() if mean >= max(_LEAST_SAVING, STANDARD_ERRORS * error)]
        if best := max(sure, key=lambda one: savings[one][0], default=None):
            rule = {"match": part.layer, **_differences(best.settings, settings[part.layer])}
            before, after = (survey.alone_db(point, one.estimate(estimates)) for one in (current, best))
            reason = f"its {'output' if part.is_output else 'weights'} alone: {before:.1f} -> {after:.1f} dB"
            found.append((savings[best][0], rule, reason))
    if not found:
        return point
    # The best come first, since the last are dropped if there are too many rules.
    _, rules, reasons = zip(*sorted(found, key=lambda one: -one[0]), strict=True)
    change = SchemeChange("repair", f"{len(rules)} free setting(s) for single layers", {"layers": list(rules)}, reasons)
    tried = tuner.attempt(point, change)
    has_room = tuner.goal.has_room(tried.figures.weight_bytes or 0)
    if has_room and tried.gain.is_measurable and not (before_raising and tuner.goal.is_small(tried.gain, point.score)):
        return tried
    tuner.reject(change.description, tried.gain)
    return point


def _noisiest(
    measured: Mapping[NoiseSource, Estimate], weights: Array, given: Mapping[str, LayerSettings]
) -> list[_Part]:
    errors: dict[_Part, float] = defaultdict(float)
    for source, estimate in measured.items():
        if not estimate.is_broken:
            errors[_Part.of(source)] += estimate.error(weights)
    least = _LEAST_SHARE * sum(errors.values())
    fixed = {True: {"calibration", "range"}, False: {"weight_calibration", "bias_correction"}}
    free = [part for part in errors if errors[part] > least and not given[part.layer].ruled & fixed[part.is_output]]
    return sorted(free, key=lambda part: -errors[part])[:_MOST_PARTS]


def _options(tuner: Tuner, survey: Survey, scheme: Scheme, parts: list[_Part]) -> dict[_Part, list[_Option]]:
    """Each part's current setting, and then every other that rounds differently. One plan serves all parts."""
    options: dict[_Part, dict[tuple[Probe, ...], _Option]] = {part: {} for part in parts}
    network = tuner.plan(scheme).network
    variants: list[tuple[list[_Part], Mapping[str, Any]]] = [(parts, {})]
    variants += [([part for part in parts if part.is_output], one) for one in _OUTPUT_OPTIONS]
    variants += [([part for part in parts if not part.is_output], one) for one in _WEIGHT_OPTIONS]
    for changed, settings in variants:
        if not changed:
            continue
        variant = scheme.merged({"layers": [{"match": part.layer, **settings} for part in changed if settings]})
        plan = tuner.plan(variant)
        if plan.network is not network:  # a layer gained or lost a bias
            continue
        sources = survey.sources(plan, tuner.settings(variant))
        for part in changed:
            if probes := tuple(source.probe for source in sources if _Part.of(source) == part):
                options[part].setdefault(probes, _Option(settings, probes))
    return {part: list(choices.values()) for part, choices in options.items() if len(choices) > 1}


def _saving(
    current: _Option, other: _Option, estimates: Mapping[Probe, Estimate], weights: Array
) -> tuple[float, float]:
    """The share of all noise that `other` removes, and its standard error. Paired, on the samples that both ran."""
    before, after = current.estimate(estimates), other.estimate(estimates)
    if before.is_broken or after.is_broken:
        return -np.inf, 0.0
    count, hard = min(before.samples, after.samples), len(before.strata.hard)
    savings = (before.rows[:count] - after.rows[:count]) @ weights
    savings[hard:] *= len(before.strata.ordinary) / (count - hard)
    # How much the sum would vary over new samples.
    return float(savings.sum()), float(savings.std(ddof=1) * np.sqrt(count)) if count > 1 else np.inf


def _contenders(options: Mapping[_Part, list[_Option]], weights: Array, estimates: dict[Probe, Estimate]) -> set[Probe]:
    """The options that may still save enough, and the current settings that they are compared with."""
    probes: set[Probe] = set()
    for current, *others in options.values():
        for other in others:
            mean, error = _saving(current, other, estimates, weights)
            if mean + STANDARD_ERRORS * error >= _LEAST_SAVING:
                probes.update(current.probes, other.probes)
    return probes


def _differences(wanted: Mapping[str, Any], settings: LayerSettings) -> dict[str, Any]:
    current = {"weight_calibration": settings.weight_calibration.method, "bias_correction": settings.bias_correction}
    return {key: value for key, value in wanted.items() if current.get(key) != value}
