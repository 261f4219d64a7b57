"""Gives 4-bit weights to the layers that they harm least, until the weights fit in `max_weight_bytes`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantscope.core import InputError
from quantscope.core.formats import INT4, INT8
from quantscope.model import operators
from quantscope.quant import LayerPlan, LayerSettings, Plan
from quantscope.quant.cost import weight_bytes
from quantscope.sensitivity.probes import Probe
from quantscope.tuning.path import Point, SchemeChange, Tuner
from quantscope.tuning.sources import Survey

# Sizes differ by orders of magnitude, so a rough figure of the noise ranks the layers well enough.
_SAMPLES = 8
# With minmax, the few largest weights would leave the rest two or three codes.
_LOWERED = {"weights": "int4", "weight_calibration": "mse"}


def lower_layers(tuner: Tuner, survey: Survey, point: Point) -> Point:
    limit, plan = tuner.goal.keys.max_weight_bytes, tuner.plan(point.scheme)
    if limit is None or (excess := weight_bytes(plan) - limit) <= 0:
        return point
    settings = tuner.settings(point.scheme)
    names = [one.layer.name for one in plan.layers if _can_lower(one, settings[one.layer.name], plan)]
    lowest = tuner.plan(point.scheme.merged(_lowering(names)))
    if (least := weight_bytes(lowest)) > limit:
        why = f"4 bits in all {len(names)} layers that can have them" if names else "no layer that can go to 4 bits"
        raise InputError(
            f"tune.max_weight_bytes is {limit:,}, but the weights take {least:,} bytes, with {why} on target "
            f"{plan.target.name}. `tune` lowers only 8-bit weights that no rule sets. Raise the limit."
        )
    probes = {name: Probe(lowest.by_name[name]).weights_only() for name in names}
    estimates = survey.probe_runner(lowest).race(list(probes.values()), survey.strata(point), [_SAMPLES], lambda _: ())
    weights = tuner.goal.weights(point.score)
    errors = {name: estimates[probe].error(weights) for name, probe in probes.items()}
    # Layers that share their weights save nothing unless all are lowered.
    sharing: dict[str | None, list[str]] = {}
    for name in names:
        sharing.setdefault(plan.by_name[name].layer.weight, []).append(name)
    groups = [tuple(group) for group in sharing.values()]
    savings = {group: weight_bytes(plan) - weight_bytes(_with(plan, lowest, group)) for group in groups}
    chosen = choose({group: (sum(errors[name] for name in group), savings[group]) for group in groups}, excess)
    lowered = [name for name in names if any(name in group for group in chosen)]
    reasons = [f"its 4-bit weights alone: {survey.alone_db(point, estimates[probes[name]]):.1f} dB" for name in lowered]
    change = SchemeChange("size", f"{len(lowered)} layer(s) lowered to 4 bits", _lowering(lowered), tuple(reasons))
    return tuner.attempt(point, change)


def choose(options: Mapping[tuple[str, ...], tuple[float, int]], wanted: int) -> list[tuple[str, ...]]:
    """Of options with an error and a saving each, some that save `wanted` with little error.

    It takes the least error a byte first. After each, the one option that would finish the job is considered too.
    """

    def error(keys: list[tuple[str, ...]]) -> float:
        return sum(options[key][0] for key in keys)

    def pruned(keys: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
        spare = sum(options[key][1] for key in keys) - wanted
        for key in sorted(keys, key=lambda key: -options[key][0]):
            if options[key][1] <= spare:
                keys, spare = [other for other in keys if other != key], spare - options[key][1]
        return keys

    order = sorted((key for key in options if options[key][1] > 0), key=lambda key: options[key][0] / options[key][1])
    solutions, missing = [order], wanted
    for count, key in enumerate(order):
        if finishing := [other for other in order[count:] if options[other][1] >= missing]:
            solutions.append([*order[:count], min(finishing, key=lambda other: options[other][0])])
        if (missing := missing - options[key][1]) <= 0:
            break
    return min(map(pruned, solutions), key=error)


def _lowering(names: list[str]) -> dict[str, Any]:
    return {"layers": [{"match": name, **_LOWERED} for name in names]}


def _with(plan: Plan, other: Plan, names: tuple[str, ...]) -> Plan:
    return replace(
        plan, layers=tuple(other.by_name[one.layer.name] if one.layer.name in names else one for one in plan.layers)
    )


def _can_lower(planned: LayerPlan, settings: LayerSettings, plan: Plan) -> bool:
    layer, precision, target = planned.layer, planned.precision, plan.target
    if not (layer.weight and layer.op in operators.WEIGHTED and precision.is_integer and precision.weights == INT8):
        return False
    is_offered = replace(precision, weights=INT4).name in target.precisions
    has_scales = settings.per_channel or target.weights.per_tensor_int4
    return is_offered and has_scales and not settings.ruled & {"precision", "weights"}
