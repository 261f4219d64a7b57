"""The changes that the search has kept so far, each with its measured result."""

import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal

from tqdm import tqdm

from quantscope.config.scheme import Rule, Scheme
from quantscope.core import printable
from quantscope.quant import LayerSettings, Plan, cost
from quantscope.results.tuning import Figures, Rejected
from quantscope.sensitivity.engine_check import run_whole_model
from quantscope.tuning.folds import Fold
from quantscope.tuning.goal import Gain, Goal, Score


@dataclass(frozen=True)
class SchemeChange:
    """One step of the search: `settings` are keys to merge into a scheme.

    `reasons` has one entry for each rule under their `layers`. `remark` follows the description and the gain.
    """

    kind: Literal["start", "fix", "size", "repair", "precision", "rules"]
    description: str
    settings: Mapping[str, Any]
    reasons: tuple[str, ...] = ()
    remark: str = ""

    def applied_to(self, point: "Point") -> Scheme:
        """`rules` replace all that the search has added."""
        scheme = point.scheme
        if self.kind == "rules":
            scheme = scheme.model_copy(update={"layers": point.trail[0].scheme.layers})
        return scheme.merged(self.settings)


@dataclass(frozen=True, eq=False)
class Point:
    """A scheme, reached from `previous` by `change`, with its score on the search's samples."""

    previous: "Point | None"
    change: SchemeChange
    scheme: Scheme
    score: Score
    figures: Figures
    gain: Gain
    plan_hash: str

    @property
    def trail(self) -> list["Point"]:
        return [*(self.previous.trail if self.previous else ()), self]

    @property
    def reasons(self) -> dict[Rule, tuple["Point", str]]:
        """For each rule that the search added, in the scheme's order: its step, and why it is there."""
        reasons = {
            Rule.model_validate(rule): (step, reason)
            for step in self.trail
            for rule, reason in zip(step.change.settings.get("layers", ()), step.change.reasons, strict=True)
        }
        return {rule: reasons[rule] for rule in self.scheme.layers if rule in reasons}


class Tuner:
    """The measurer of changes. The search chooses on `fold` alone; `check` only says when it may stop."""

    def __init__(
        self,
        goal: Goal,
        fold: Fold,
        check: Fold,
        settings: Callable[[Scheme], Mapping[str, LayerSettings]],
        progress: bool,
    ) -> None:
        self.goal = goal
        self.fold = fold
        self.settings = settings
        self.progress = progress
        self.rejected: dict[str, Rejected] = {}
        self._check = check
        self._confirmed: dict[str, Score] = {}
        self._looks = 0
        self._latest: dict[str, Plan] = {}

    def plan(self, scheme: Scheme) -> Plan:
        """Points hold no plans, which are as large as the model; the last two are kept here."""
        key = scheme.model_dump_json()
        plan = self._latest.pop(key, None) or self.fold.plan(scheme)
        self._latest = dict([*self._latest.items(), (key, plan)][-2:])
        return plan

    def start(self, scheme: Scheme) -> Point:
        plan = self.plan(scheme)
        score = self.fold.score(plan, self._label("the scheme as given"))
        change = SchemeChange("start", "the scheme as given", {})
        return self._announced(Point(None, change, scheme, score, self.figures(plan, score), Gain(0, 0), plan.hash))

    def attempt(self, point: Point, change: SchemeChange, may_give_up: bool = False) -> Point:
        scheme = change.applied_to(point)
        plan = self.plan(scheme)

        def gain(score: Score) -> Gain:
            return self.goal.gain(point.score.first(score.samples), score)

        is_hopeless = (lambda score: gain(score).is_hopeless) if may_give_up else None
        is_same = plan.hash == point.plan_hash
        score = point.score if is_same else self.fold.score(plan, self._label(change.description), is_hopeless)
        return self._announced(Point(point, change, scheme, score, self.figures(plan, score), gain(score), plan.hash))

    def affords(self, plan: Plan, since: Plan) -> bool:
        """Whether a change keeps the limits on cost and size, or at least takes the plan no further past them."""
        (old_cost, old_size), (new_cost, new_size) = (
            (cost.relative_cost(one), cost.weight_bytes(one)) for one in (since, plan)
        )
        has_room = new_size <= old_size or self.goal.has_room(new_size)
        return has_room and (new_cost <= old_cost or self.goal.affords(new_cost))

    def reject(self, description: str, gain: Gain | None) -> None:
        self.rejected[description] = Rejected(description=description, gain_db=gain.db if gain else None)

    def confirmed(self, point: Point) -> Score:
        """Its score on the other samples, in the scheme's own engine."""
        if (key := point.scheme.model_dump_json()) not in self._confirmed:
            plan = self._check.plan(point.scheme)
            if plan.hash not in self._confirmed:
                score, self._looks = self._check.score(plan, self._label("confirming")), self._looks + 1
                if score.metric:
                    score = replace(score, metric=replace(score.metric, look=self._looks))
                self._confirmed[plan.hash] = score
                self._say("on the other samples", score)
            self._confirmed[key] = self._confirmed[plan.hash]
        return self._confirmed[key]

    def overflows(self, plan: Plan) -> Mapping[str, int]:
        """By layer, in the scheme's own engine, on both sets of samples. The search's simulation has none."""
        check, samples = self._check, [*self.fold.samples, *self._check.samples]
        with closing(check.open_engine(plan)) as engine:
            return run_whole_model(engine, plan, check.output_noise, samples, self._label("checking")).overflows

    def excess_db(self, point: Point, margin: bool) -> float:
        """How much noise must still go for both sets of samples to meet the goal."""
        excess = self.goal.excess_db(point.score, margin)
        return excess if excess > 0 else max(excess, self.goal.excess_db(self.confirmed(point), margin))

    def is_done(self, point: Point, margin: bool = True) -> bool:
        return self.excess_db(point, margin) <= 0

    def is_proven(self, point: Point) -> bool:
        """Whether a metric's interval meets the goal too, if that has a metric."""
        return self.is_done(point, margin=False) and (not (metric := self.confirmed(point).metric) or metric.is_proven)

    def figures(self, plan: Plan, score: Score) -> Figures:
        return Figures(
            cost=cost.relative_cost(plan),
            int8_mac_share=cost.int8_mac_share(plan),
            sqnr_db=self.goal.sqnr_db(score),
            sqnr_db_interval=self.goal.sqnr_interval(score),
            worst_channel_sqnr_db=self.goal.channel_sqnr_db(score),
            agreement=score.agreement,
            metric=score.metric.figures[0] if score.metric else None,
            weight_bytes=cost.weight_bytes(plan),
            dead_channels=int(score.dead[len(self.fold.output_noise.tensors) :].sum()),
            samples=score.samples,
        )

    def _label(self, text: str) -> str | None:
        return printable(text) if self.progress else None

    def _announced(self, point: Point) -> Point:
        self._say(f"tried {point.change.description}", point.score, f" at cost {point.figures.cost:.3f}")
        return point

    def _say(self, what: str, score: Score, rest: str = "") -> None:
        if self.progress:
            figure = "not finite" if (sqnr_db := self.goal.sqnr_db(score)) is None else f"{sqnr_db:.1f} dB"
            if score.metric and (value := score.metric.figures[0]) is not None:
                figure += f", {self.goal.keys.metric} {value:.4g}"
            samples = len(score.metric.records) if score.metric else score.samples
            figure += f"{', dead channels' if score.dead.any() else ''} on {samples} samples"
            tqdm.write(printable(f"{what}: {figure}{rest}"), file=sys.stderr)
