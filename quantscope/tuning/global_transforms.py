"""Tries each free setting on the whole scheme, and keeps those that measurably help."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantscope.core.formats import INT4
from quantscope.model import operators
from quantscope.quant import LayerPlan, Plan
from quantscope.quant.transforms.verify import TransformRefused
from quantscope.tuning.goal import Gain, Score
from quantscope.tuning.path import Point, SchemeChange, Tuner

# Rewrites come first, since they change the values that ranges are chosen for. `per_channel` is the user's choice.
_OPTIONS: Mapping[str, tuple[Any, ...]] = {
    "clamp_masks": (-20.0, -60.0),
    "equalize": (True,),
    "smooth": (0.5,),
    "bias_correction": (True,),
    "calibration": ("mse", {"percentile": 99.99}, {"percentile": 99.999}, "minmax"),
    "weight_calibration": ("mse", "minmax"),
}
# With GPTQ, each of these means fitting all weights again.
_REFITTING = ("equalize", "smooth", "weight_calibration")
# Once the error has fallen this far, a setting that it may have drowned out is tried again.
_RETRY_DB = 3.0
# A few samples seldom show the rare ones that clip, which a large evaluation set has.
_HEADROOM_DB = 3.0
_WORTH_FITTING_DB = 0.3


def describe(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{key}: percentile {value['percentile']}"
    return f"{key}: {value:g}" if isinstance(value, float) else f"{key}: {str(value).lower()}"


class GlobalTransforms:
    """The search over free settings of the whole scheme, with its record of what was tried."""

    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._tried_at: dict[str, Point] = {}
        self._put_off: set[str] = set()
        self._without_effect: set[str] = set()

    def improve(self, point: Point, until_done: bool = True, before_raising: bool = False) -> Point:
        """Try every option that is new, was put off, or was last tried when the error was much larger.

        `before_raising` puts off small gains.
        """
        for key, values in _OPTIONS.items():
            if until_done and self._is_enough(point):
                break
            if point.scheme.weight_rounding == "gptq" and key in _REFITTING and key in self._tried_at:
                continue
            earlier = self._tried_at.get(key)
            is_due = earlier is None or self._tuner.goal.gain(earlier.score, point.score).db >= _RETRY_DB
            if not is_due and (before_raising or key not in self._put_off):
                continue
            best = self._best_of(point, key, values)
            is_small = self._tuner.goal.is_small(best.gain, point.score)
            self._put_off.discard(key)
            if before_raising and best is not point and is_small and key != "clamp_masks":
                self._put_off.add(key)
                self._tuner.reject(best.change.description, best.gain)
            else:
                point = best
            self._tried_at[key] = point
        return point

    def fit_weights(self, point: Point, before_raising: bool = False) -> Point:
        """GPTQ is free on the device, but slow here, and any later change of the weights' grids repeats it.

        So it comes after the other free settings, and only if exact weights would help. By then the scheme has won
        several choices on these samples, partly by luck, which can hide even a large gain on 4-bit weights.
        """
        tuner, change = self._tuner, SchemeChange("repair", "weight_rounding: gptq", {"weight_rounding": "gptq"})
        earlier = self._tried_at.get("weight_rounding")
        if point.scheme.weight_rounding or (earlier and tuner.goal.gain(earlier.score, point.score).db < _RETRY_DB):
            return point
        plan = tuner.plan(point.scheme)
        has_four_bits = any(one.layer.weight and one.precision.weights == INT4 for one in plan.layers)
        exact = self._with_exact_weights(plan)
        most = tuner.goal.gain(point.score, exact)
        if not most.is_measurable or most.db < _WORTH_FITTING_DB:
            tuner.reject(f"{change.description} (not tried: exact weights gain {most.db:.1f} dB)", None)
        elif before_raising and tuner.goal.is_small(most, point.score):
            return point
        else:
            for one in (*self._beside_gptq(point, change, exact), change):
                if (tried := self._attempt(point, one)) and tried.gain.is_measurable:
                    return tried
                if tried and one is change and has_four_bits and not tried.gain.is_measurable_loss:
                    remark = ", within chance; kept, as 4-bit weights nearly always gain"
                    return replace(tried, change=replace(change, remark=remark))
                if tried:
                    tuner.reject(one.description, tried.gain)
        self._tried_at["weight_rounding"] = point
        return point

    def _with_exact_weights(self, plan: Plan) -> Score:
        exact = tuple(replace(one, constants={}) if one.layer.op in operators.WEIGHTED else one for one in plan.layers)
        return self._tuner.fold.score(replace(plan, layers=exact))

    def _beside_gptq(self, point: Point, gptq: SchemeChange, exact: Score) -> list[SchemeChange]:
        """Equalizing helps the activations at the weights' expense, so it may pay only once those are fitted."""
        keys: dict[str, Any] = {}
        for key, value in (("equalize", True), ("calibration", "mse")):
            scheme = point.scheme.merged({**keys, key: value})
            if scheme == point.scheme.merged(keys) or describe(key, value) in self._without_effect:
                continue
            try:
                score = self._with_exact_weights(self._tuner.plan(scheme))
            except TransformRefused:
                self._tuner.reject(f"{describe(key, value)} (it changes the fp32 function)", None)
                continue
            if self._tuner.goal.gain(exact, score).is_measurable:
                keys[key], exact = value, score
        description = ", ".join([gptq.description, *(describe(*item) for item in keys.items())])
        return [SchemeChange("repair", description, {**gptq.settings, **keys}, remark=" together")] if keys else []

    def _is_enough(self, point: Point) -> bool:
        """The user's scheme is left alone if it will do. Once it is changed, more headroom costs nothing."""
        headroom = _HEADROOM_DB if point.previous else 0
        if metric := point.score.metric:  # it has no headroom to go by, and each confirmation widens the next interval
            return not point.previous and (metric.judge.screens or metric.is_proven) and self._tuner.is_proven(point)
        return self._tuner.goal.excess_db(point.score, margin=True) <= -headroom and self._tuner.is_done(point)

    def _best_of(self, point: Point, key: str, values: tuple[Any, ...]) -> Point:
        if key in ("clamp_masks", "smooth") and getattr(point.scheme, key):
            return point
        changes = [SchemeChange("repair", describe(key, value), {key: value}) for value in values]
        tried = [one for change in changes if (one := self._attempt(point, change))]
        best = max((one for one in tried if one.gain.is_measurable), key=_merit, default=point)
        if best is point and key == "clamp_masks" and tried:
            best = self._measured_at_masks(point, tried[0])
        for one in tried:
            self._tuner.reject(one.change.description, one.gain)
        if best is not point:
            del self._tuner.rejected[best.change.description]
        return best

    def _attempt(self, point: Point, change: SchemeChange) -> Point | None:
        scheme = point.scheme.merged(change.settings)
        if scheme == point.scheme or change.description in self._without_effect:
            return None
        before = self._tuner.plan(point.scheme)
        try:
            after = self._tuner.plan(scheme)
        except TransformRefused:
            self._tuner.reject(f"{change.description} (it changes the fp32 function)", None)
            self._without_effect.add(change.description)
            return None
        if not self._tuner.affords(after, since=before):
            self._tuner.reject(f"{change.description} (over the goal's size)", None)
            return None
        if after.hash == before.hash:
            self._without_effect.add(change.description)
            return None
        return self._tuner.attempt(point, change, may_give_up="clamp_masks" not in change.settings)

    def _measured_at_masks(self, point: Point, clamped: Point) -> Point:
        """Another fault can ruin the outputs with or without the clamp, and no precision would stand in for it."""
        fold = self._tuner.fold
        network = fold.output_noise.network
        masked = {network.layer_of[name].name for name in network.mask_levels if name in network.layer_of}
        before, after = (fold.score(_only(self._tuner.plan(one.scheme), masked)) for one in (point, clamped))
        gain: Gain = self._tuner.goal.gain(before, after)
        if not gain.is_measurable:
            return point
        remark = f" ({gain.db:+.1f} dB with only the masked layers quantized)"
        return replace(clamped, change=replace(clamped.change, remark=remark))


def _merit(point: Point) -> tuple[bool, float]:
    """The noise only stands in for a metric, so one whose figure is within the limit goes first."""
    return not (point.score.metric and point.score.metric.missed), point.gain.db


def _only(plan: Plan, layers: set[str]) -> Plan:
    """The plan with all other layers in fp32."""
    kept = (one if one.layer.name in layers else LayerPlan.in_fp32(one.layer) for one in plan.layers)
    return replace(plan, layers=tuple(kept))
