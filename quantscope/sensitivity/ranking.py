"""Ranks a plan's layers by the error that each causes alone."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from quantscope.core import Array, InputError, Sample, decibels
from quantscope.engines.base import Engine
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model import Network
from quantscope.quant import Plan
from quantscope.results.tuning import LayerSensitivity, Sensitivity
from quantscope.sensitivity.engine_check import check_engine, engine_warnings, run_whole_model
from quantscope.sensitivity.output_noise import OutputNoise, judged_tensors, substitution_warnings
from quantscope.sensitivity.probe_runner import Estimate, ProbeRunner, Strata, doubling
from quantscope.sensitivity.probes import Probe

# So many of the worst layers run on every sample, and have their error split into weights and activations.
_WORST = 5
_HARMLESS_SHARE = 0.05
_STANDARD_ERRORS = 2.5
_FIRST_SAMPLES = 4
_BLAME_SAMPLES = 8
# One part is to blame if it has this many times the other's noise.
_DOMINATES = 2.0
_INTERACTION_DB = 3.0


def rank_layers(
    scheme: str,
    plan: Plan,
    baseline: Network,
    samples: Sequence[Sample],
    engine: str,
    open_engine: Callable[[Plan], Engine],
    exhaustive: bool,
    progress: bool,
) -> Sensitivity:
    """`engine` names what `open_engine` opens: the scheme's own, against which the simulation is checked."""
    output_noise = OutputNoise(baseline, judged_tensors(baseline), {})
    with closing(OnnxRuntimeEngine(plan)) as simulation:
        whole = run_whole_model(
            simulation, plan, output_noise, samples, "running the whole model" if progress else None
        )
    if not whole.signal.any():
        raise InputError("The float model's outputs are zero on every sample, so they have no SQNR. Check the data.")
    check = None
    if engine != "onnxruntime":
        with closing(open_engine(plan)) as own:
            check = check_engine(engine, own, plan, output_noise, samples, whole, progress)
    weights, errors = whole.weights, whole.errors
    strata = Strata.of(errors)

    probe_runner = ProbeRunner(plan, output_noise, samples, progress)
    probes = [Probe.of_layer(planned, plan) for planned in plan.layers]
    counts = [len(samples)] if exhaustive else doubling(_FIRST_SAMPLES, len(samples))
    estimates = probe_runner.race(
        [one for one in probes if not one.is_empty], strata, counts, partial(_may_matter, weights)
    )
    error = {probe: estimates[probe].error(weights) if probe in estimates else 0.0 for probe in probes}
    probes.sort(key=lambda probe: -error[probe])
    worst = {probe: estimates[probe] for probe in probes[:_WORST] if error[probe]}
    blames = _blames(probe_runner, worst, strata, weights, len(samples) if exhaustive else _BLAME_SAMPLES)

    total = sum(error.values())
    shares = error if total < np.inf else {probe: float(error[probe] == np.inf) for probe in probes}
    layers = [
        LayerSensitivity(
            name=probe.planned.layer.name,
            nodes=probe.planned.layer.node_names,
            module=probe.planned.layer.module,
            op=probe.planned.layer.op,
            tensor=probe.planned.layer.tensor,
            precision=probe.planned.precision.name,
            status="broken" if error[probe] == np.inf else "ok" if error[probe] else "exact",
            sqnr_db=decibels(1, error[probe]),
            noise_share=shares[probe] / (sum(shares.values()) or 1),
            samples=estimates[probe].samples if probe in estimates else 0,
            **blames.get(probe, {}),
        )
        for probe in probes
    ]
    measured, summed = decibels(1, float(errors.sum())), decibels(1, total)
    return Sensitivity(
        scheme=scheme,
        plan_hash=plan.hash,
        exhaustive=exhaustive,
        samples=len(samples),
        tensors=list(output_noise.tensors),
        sqnr_db=measured,
        summed_sqnr_db=summed,
        engine=check,
        warnings=[
            *engine_warnings(check, measured),
            *substitution_warnings(baseline),
            *_interaction_warnings(measured, summed),
        ],
        layers=layers,
    )


def _may_matter(weights: Array, estimates: dict[Probe, Estimate]) -> set[Probe]:
    """A layer is clearly harmless if, even at its upper bound, it is not among the worst and has a small share."""
    errors = {probe: estimate.error(weights) for probe, estimate in estimates.items() if not estimate.is_broken}
    ranked = sorted(errors.values(), reverse=True)
    limit = min(ranked[_WORST - 1] if len(ranked) >= _WORST else 0, _HARMLESS_SHARE * sum(ranked))
    return {
        probe for probe, error in errors.items() if error + _STANDARD_ERRORS * estimates[probe].doubt(weights) >= limit
    }


def _blames(
    probe_runner: ProbeRunner, worst: Mapping[Probe, Estimate], strata: Strata, weights: Array, count: int
) -> dict[Probe, dict[str, Any]]:
    """Each part's noise is measured against the whole layer's on the same samples, and scaled to all samples."""
    parts = {probe: (probe.weights_only(), probe.activations_only()) for probe in worst}
    mixed = [probe for probe, pair in parts.items() if not (pair[0].is_empty or pair[1].is_empty)]
    estimates = probe_runner.race([one for probe in mixed for one in (probe, *parts[probe])], strata, [count], set)
    blames = {}
    for probe, pair in parts.items():
        whole = worst[probe].error(weights)
        if probe in mixed:
            on_these = estimates[probe].error(weights)
            scale = whole / on_these if whole < np.inf and on_these else 1.0
            of_weights, of_activations = (estimates[part].error(weights) * scale for part in pair)
        else:
            of_weights, of_activations = (0.0 if part.is_empty else whole for part in pair)
        blame = "weights" if of_weights > _DOMINATES * of_activations else "both"
        blames[probe] = {
            "weights_sqnr_db": decibels(1, of_weights),
            "activations_sqnr_db": decibels(1, of_activations),
            "blame": "activations" if of_activations > _DOMINATES * of_weights else blame,
        }
    return blames


def _interaction_warnings(measured: float | None, summed: float | None) -> list[str]:
    if measured is None or summed is None or abs(measured - summed) <= _INTERACTION_DB:
        return []
    return [
        f"The layers' errors add up to {summed:.1f} dB, but the whole model has {measured:.1f} dB. They interact, "
        "so the shares are only a guide: fix the worst layers, then rank again."
    ]
