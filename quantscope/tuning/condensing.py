"""Rewrites the search's rules, one a layer, as a few that a person can review, and measures what those give."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantscope.config.scheme import Rule, Scheme
from quantscope.core import InputError, Precision
from quantscope.tuning.costs import CostModel
from quantscope.tuning.path import Point, SchemeChange, Tuner
from quantscope.tuning.selectors import Selector, Selectors

MOST_RULES = 12
# So few are clearer by name.
_FEW_RULES = 4
# The cost that one rule fewer is worth. With none, the rules select the very same layers.
_COSTS_OF_A_RULE = (0.0, 0.0005, 0.002, 0.01)
_MOST_ADDED_COST = 0.05
# Lowering one more layer adds error and no cost. It counts as this much.
_COST_OF_LOWERING = 0.002
# The keys that a rule's `precision` may reset.
_RESET = ("weights", "activations", "range")


@dataclass(frozen=True)
class _Setting:
    """One key's value for one layer. An `optional` one is free, and only adds a little."""

    value: Any
    reason: str
    optional: bool


@dataclass(frozen=True)
class _Written:
    """A rule as it will stand in the config."""

    selector: Selector
    settings: Mapping[str, Any]
    reason: str
    optional: bool


def added_rules(point: Point) -> int:
    given = point.trail[0].scheme.layers
    return sum(rule not in given for rule in point.scheme.layers)


def condense(tuner: Tuner, point: Point) -> Point:
    """The first rewriting that is short enough and does as well; failing that, the shortest that does as well."""
    if added_rules(point) <= _FEW_RULES:
        return point
    best, seen = point, set()
    for written in _Condenser(tuner, point).rewritings():
        rules = [{**one.selector.keys, **one.settings} for one in written]
        if len(rules) >= added_rules(best) or repr(rules) in seen:
            continue
        seen.add(repr(rules))
        description = f"{added_rules(point)} rules written as {len(rules)}"
        change = SchemeChange("rules", description, {"layers": rules}, tuple(one.reason for one in written))
        try:
            plan = tuner.plan(change.applied_to(point))
        except InputError as error:  # a further layer cannot have the setting
            tuner.reject(f"{description} ({error})", None)
            continue
        if not tuner.affords(plan, since=tuner.plan(point.scheme)):
            continue
        tried = tuner.attempt(point, change)
        if not _does_as_well(tuner, point, tried):
            tuner.reject(description, tried.gain)
        elif added_rules(best := tried) <= MOST_RULES:
            break
    return best


def _does_as_well(tuner: Tuner, point: Point, tried: Point) -> bool:
    if tried.figures.cost > point.figures.cost * (1 + _MOST_ADDED_COST):
        return False
    if tried.score is point.score:
        return True
    if tuner.is_done(point, margin=False):
        return tuner.is_proven(tried) if tuner.is_proven(point) else tuner.is_done(tried, margin=False)
    return not tuner.goal.is_clear_loss(tried.gain) and tried.score.dead.sum() <= point.score.dead.sum()


class _Condenser:
    """A writer of rules that give each layer what the search's rules gave it."""

    def __init__(self, tuner: Tuner, point: Point) -> None:
        self._plan = tuner.plan(point.scheme)
        self._selectors, self._costs = Selectors(tuner.fold.output_noise.network), CostModel(self._plan)
        given: Scheme = point.trail[0].scheme
        self._given = tuner.settings(given)
        self._settings: dict[str, dict[str, _Setting]] = defaultdict(dict)
        for rule, (step, reason) in point.reasons.items():
            if rule in point.scheme.layers and rule not in given.layers:
                self._apply(rule, reason, optional=step.change.kind == "repair")

    def _apply(self, rule: Rule, reason: str, optional: bool) -> None:
        changes = rule.model_dump(mode="json", exclude_none=True, exclude={"match", "op"})
        for name in sorted(self._selectors.of(rule.match, rule.op).layers):
            if rule.precision:
                is_integer = Precision.named(rule.precision).is_integer
                for replaced in ("activations", "weights", *(() if is_integer else ("range",))):
                    self._settings[name].pop(replaced, None)
            for key, value in changes.items():
                is_optional = optional and self._settings[name].get(key, _Setting(None, "", True)).optional
                self._settings[name][key] = _Setting(value, reason, is_optional)

    def rewritings(self) -> Iterator[list[_Written]]:
        """From the closest to the loosest. Each comes whole, and then without the last of its optional rules."""
        for cost_of_a_rule in _COSTS_OF_A_RULE:
            written = self._written(cost_of_a_rule)
            yield written
            optional = [one for one in written if one.optional]
            dropped = optional[max(MOST_RULES - (len(written) - len(optional)), 0) :]
            if len(written) - len(dropped) <= MOST_RULES:
                yield [one for one in written if one not in dropped]

    def _written(self, cost_of_a_rule: float) -> list[_Written]:
        """Precisions come first, from the narrowest, since a later rule overrides and a precision resets widths."""
        groups: dict[tuple[str, str, bool], list[str]] = defaultdict(list)
        for name, settings in self._settings.items():
            for key, setting in settings.items():
                groups[key, repr(setting.value), setting.optional].append(name)

        def order(group: tuple[str, str, bool]) -> tuple[bool, int]:
            key = group[0]
            return key != "precision", _width(self._settings[groups[group][0]][key].value) if key == "precision" else 0

        merged: dict[tuple[Selector, bool], _Written] = {}
        written: list[_Written] = []
        for group in sorted(groups, key=order):
            (key, _, optional), names = group, groups[group]
            value = self._settings[names[0]][key].value
            price = partial(self._price, key, value, frozenset(names), 0 if optional else cost_of_a_rule)
            for selector in self._selectors.cover(names, price):
                own = [name for name in names if name in selector.layers]
                one = _Written(selector, {key: value}, _reason(selector, own, self._settings[own[0]][key]), optional)
                # A width cannot move up to an earlier rule, past a precision that would reset it.
                earlier = merged.get((selector, optional))
                if earlier and key != "precision" and (key not in ("weights", "activations") or len(own) == 1):
                    one = _Written(selector, {**earlier.settings, key: value}, earlier.reason, optional)
                    written[written.index(earlier)] = one
                else:
                    written.append(one)
                merged[selector, optional] = one
        return written

    def _price(
        self,
        key: str,
        value: Any,
        wanted: frozenset[str],
        cost_of_a_rule: float,
        layers: frozenset[str],
        taken: frozenset[str],
    ) -> float:
        further = layers - wanted - taken
        if any(self._given[name].ruled & {key, *(_RESET if key == "precision" else ())} for name in further):
            return math.inf
        # A layer that has a setting of its own is restored by its own rule only if that is a wider precision.
        own = {name: self._settings[name][key].value for name in further if key in self._settings.get(name, {})}
        if any(one != value and (key != "precision" or _width(one) <= _width(value)) for one in own.values()):
            return math.inf
        changed = [name for name in further if name not in own and self._changes(name, key, value)]
        if not changed:
            return len(further) * 1e-6
        if not cost_of_a_rule:
            return math.inf
        if key == "precision":
            return self._raising_cost(Precision.named(value), changed, taken) / cost_of_a_rule
        if key == "calibration" and all(not self._costs.levels[name].activations.is_narrow for name in changed):
            return len(changed) * 1e-3  # 16 bits leave room for any method
        if (key, value) in (("weights", "int4"), ("weight_calibration", {"method": "mse"})):
            return len(changed) * _COST_OF_LOWERING / cost_of_a_rule
        return math.inf

    def _changes(self, name: str, key: str, value: Any) -> bool:
        planned = self._plan.by_name[name]
        if key == "precision":
            precision = Precision.named(value)
            same = planned.precision.activations == precision.activations
            return not (same and (planned.shares_encoding or planned.precision == precision))
        return key not in ("weights", "weight_calibration", "weight_rounding") or planned.layer.weight is not None

    def _raising_cost(self, precision: Precision, layers: list[str], taken: frozenset[str]) -> float:
        levels = self._costs.levels
        if any(_is_narrower(precision, levels[name]) for name in layers):
            return math.inf
        levels = {**levels, **{name: precision for name in taken if not _is_narrower(precision, levels[name])}}
        return max(self._costs.added(levels, dict.fromkeys(layers, precision)), 0) + len(layers) * 1e-9


def _width(name: Any) -> int:
    precision = Precision.named(name)
    return 2 * precision.weights.bits * precision.activations.bits + (not precision.is_integer)


def _is_narrower(one: Precision, other: Precision) -> bool:
    return one.weights.bits < other.weights.bits or one.activations.bits < other.activations.bits


def _reason(selector: Selector, own: list[str], first: _Setting) -> str:
    if len(selector.layers) == 1:
        return first.reason
    count = f"{len(selector.layers)} layers" + (
        f", {len(own)} of them chosen" if len(own) < len(selector.layers) else ""
    )
    return f"{count}; {own[0]}: {first.reason}"
