"""Raises layers in the order that the knapsack predicts, and measures each step."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from quantscope.core import Array
from quantscope.sensitivity.probe_runner import Estimate
from quantscope.tuning.knapsack import Knapsack, Move
from quantscope.tuning.path import Point, SchemeChange, Tuner
from quantscope.tuning.sources import NoiseSource, Survey

# A solution is measured in about this many steps, which make the curve.
_STEPS = 3
_MOST_SOLUTIONS = 6
# Aim at least this far below the current noise, so that a near miss does not take many small steps.
_LEAST_AIM_DB = 0.5
# Raising that costs less than this is as good as free.
NEGLIGIBLE_COST = 0.005
# So many moves are taken unmeasured if together they cost no more than this. Fewer are quickly surveyed.
_MANY_MOVES, _NEARLY_FREE = 20, 0.015


def raise_between_products(tuner: Tuner, survey: Survey, point: Point) -> Point:
    """One step for all tensors that can be widened without widening a product, where that is nearly free.

    So it is in a transformer, whose sums and norms hold the outliers. It spares a survey of the sources.
    """
    plan = tuner.plan(point.scheme)
    sources = survey.sources(plan, tuner.settings(point.scheme))
    moves = Knapsack(plan, dict.fromkeys(sources, np.zeros(0))).between_products()
    if len(moves) < _MANY_MOVES or sum(move.cost for move in moves) > _NEARLY_FREE:
        return point
    tried = tuner.attempt(point, _change(tuner, point, moves, None))
    if _is_affordable(tuner, tried) and tried.gain.is_measurable and not tuner.goal.is_small(tried.gain, point.score):
        return tried
    tuner.reject(tried.change.description, tried.gain)
    return point


def _is_affordable(tuner: Tuner, point: Point) -> bool:
    return tuner.goal.affords(point.figures.cost) and tuner.goal.has_room(point.figures.weight_bytes or 0)


def raise_layers(tuner: Tuner, survey: Survey, point: Point, adjust: Callable[[Point], Point]) -> Point:
    """Until the goal is met with a margin, or nothing that the target and `max_cost` allow helps any more.

    The cheap moves change which layers are noisiest. So `adjust` has a turn after them, before any dear one.
    """
    best, may_adjust = point, True
    for _ in range(_MOST_SOLUTIONS):
        share_to_remain = 10 ** (-max(tuner.excess_db(point, margin=True), _LEAST_AIM_DB) / 10)
        measured = survey.measure(point, share_to_remain)
        if not measured:
            break
        loads = _loads(tuner, survey, point, measured)
        knapsack = Knapsack(tuner.plan(point.scheme), loads)
        limit = float(tuner.goal.loads(point.score).max()) * share_to_remain
        moves = knapsack.solve(limit, tuner.goal.keys.max_cost, tuner.goal.keys.max_weight_bytes)
        cheap = list(takewhile(lambda move: move.cost < NEGLIGIBLE_COST, moves))
        if pauses := may_adjust and 0 < len(cheap) < len(moves):
            moves, may_adjust = cheap, False
        alone = {source: survey.alone_db(point, estimate) for source, estimate in measured.items()}
        taken = too_few = 0
        for end in _step_ends(len(moves)):
            tried = _shortest(tuner, point, moves[taken:end], too_few - taken, alone)
            if not _is_affordable(tuner, tried):
                return best
            too_few = end
            # Errors can cancel, so some moves help only together. They make one step.
            if end < len(moves) and not tried.gain.is_measurable and not tuner.is_done(tried):
                continue
            point, taken = tried, end
            if pauses and end == len(moves) and not tuner.is_done(point):
                point = adjust(point)
            if tuner.is_done(point):
                return point
            newly_met = tuner.is_done(point, margin=False) and not tuner.is_done(best, margin=False)
            if newly_met or tuner.goal.gain(best.score, point.score).is_measurable:
                best = point
        if not moves:
            break
    return best


def _loads(
    tuner: Tuner, survey: Survey, point: Point, measured: Mapping[NoiseSource, Estimate]
) -> dict[NoiseSource, Array]:
    """Scaled up where they add to less than what was measured with all of them at once."""
    per_noise = tuner.goal.load_per_noise(point.score)
    counted = per_noise > 0
    loads = {source: (survey.finite_noise(point, one) * per_noise)[counted] for source, one in measured.items()}
    summed, whole = np.sum(list(loads.values()), axis=0), tuner.goal.loads(point.score)[0, counted]
    scale = np.maximum(np.divide(whole, summed, out=np.ones_like(whole), where=summed > 0), 1)
    return {source: load * scale for source, load in loads.items()}


def _step_ends(moves: int) -> list[int]:
    return sorted({round(moves * step / _STEPS) for step in range(1, _STEPS + 1)} - {0})


def _shortest(
    tuner: Tuner, point: Point, moves: Sequence[Move], too_few: int, alone: Mapping[NoiseSource, float]
) -> Point:
    """All of `moves`; or, if they reach the goal, the fewest from the front that do. The first `too_few` do not."""
    found = tuner.attempt(point, _change(tuner, point, moves, alone))
    if tuner.goal.excess_db(found.score, margin=True) > 0 or tuner.goal.excess_db(point.score, margin=True) <= 0:
        return found
    enough = len(moves)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        tried = tuner.attempt(point, _change(tuner, point, moves[:middle], alone))
        if tuner.goal.excess_db(tried.score, margin=True) <= 0:
            found, enough = tried, middle
        else:
            too_few = middle
    return found


def _change(
    tuner: Tuner, point: Point, moves: Sequence[Move], alone: Mapping[NoiseSource, float] | None
) -> SchemeChange:
    def figure(source: NoiseSource) -> str:
        return "between products" if alone is None else f"alone: {alone[source]:.1f} dB"

    settings = tuner.settings(point.scheme)
    rules: dict[str, dict[str, Any]] = {}
    reasons: dict[str, str] = {}
    for move in moves:
        source = move.source
        for layer, precision in move.raised.items():
            rules.setdefault(layer, {"match": layer})["precision"] = precision.name
            own = f"its {source.description} {figure(source)}"
            reasons[layer] = own if layer == source.layer else f"reads {source.layer}, {figure(source)}"
        for removed in move.removes:
            current = settings[removed.layer]
            # A percentile would clip as much at 16 bits as at 8. `mse` suits both, and so the private copies too.
            clips = current.calibration.method not in ("minmax", "mse") and current.range is None
            if removed.tensor and clips:
                rules.setdefault(removed.layer, {"match": removed.layer})["calibration"] = "mse"
                reasons.setdefault(removed.layer, f"its output {figure(removed)}")
    count = sum("precision" in rule for rule in rules.values())
    whys = tuple(reasons[name] for name in rules)
    return SchemeChange("precision", f"{count} layer(s) raised", {"layers": list(rules.values())}, whys)
