"""A search's record: the confirmed figures, what is missed, the curve, and how far they can be trusted."""

from collections.abc import Sequence
from dataclasses import replace

from quantscope.config.root import TuneGoal
from quantscope.core import quoted
from quantscope.quant import Plan
from quantscope.results import Finding, Tuning
from quantscope.results.tuning import TunedMetric, TuningStep
from quantscope.sensitivity.output_noise import substitution_warnings
from quantscope.tuning import faults
from quantscope.tuning.condensing import MOST_RULES, added_rules
from quantscope.tuning.config_text import scheme_keys
from quantscope.tuning.goal import Score
from quantscope.tuning.path import Point, Tuner
from quantscope.tuning.task import TuningTask

_FEW_SAMPLES = 30
_NOTABLE_LOSS_DB = 3.0


def summarize(
    task: TuningTask, tuner: Tuner, point: Point, errors: Sequence[Finding], method: str, engine: str
) -> Tuning:
    """`errors` are the findings that stand."""
    trail, score = point.trail, tuner.confirmed(point)
    start, plan = task.whole_planner(task.scheme), task.whole_planner(point.scheme)
    result, metric = tuner.figures(plan, score), _metric(score)
    shortfalls = tuner.goal.shortfalls(score)
    searched = point.score
    if searched.metric and searched.metric.judge.screens:
        searched = replace(searched, metric=None)
    shortfalls = shortfalls or [f"on the search's samples, {text}" for text in tuner.goal.shortfalls(searched)]
    if engine != "onnxruntime" and (overflows := tuner.overflows(plan)):
        errors = [finding for finding in errors if finding.kind != "accumulator_overflow"]
        shortfalls.append(
            f"in {engine} the accumulator overflows in {quoted(list(overflows))}, which the search cannot see: "
            "run `eval` for the fix, and tune from there"
        )
    kinds = [finding.kind for finding in errors]
    shortfalls += [faults.shortfall(errors[kinds.index(kind)]) for kind in dict.fromkeys(kinds)]
    if not tuner.goal.has_room(size := result.weight_bytes or 0):
        shortfalls.append(f"max_weight_bytes is {task.goal.max_weight_bytes:,}, and the best found has {size:,}")
    curve = [
        TuningStep(
            kind=step.change.kind,
            description=step.change.description + step.change.remark,
            settings=dict(step.change.settings),
            gain_db=step.gain.db if step.previous else None,
            figures=step.figures,
        )
        for step in trail
    ]
    warnings = [*substitution_warnings(task.loaded.network), *task.loaded.warnings, *task.splits.warnings, *plan.notes]
    if task.splits.tune is None:
        warnings += _final_ranges_warnings(tuner, point, plan)
    if (rules := added_rules(point)) > MOST_RULES:
        warnings.append(f"tuned.yaml has {rules} new rules, since no shorter form that was tried did as well.")
    if metric and metric.labels == "baseline" and metric.name != "agreement":
        warnings.append(
            f"The tuning data has no labels, so {metric.name} is scored against the baseline's predictions. Every "
            "change then counts as a loss, which usually asks for more than the goal does. Give data.tune labels."
        )
    scores = [one for one in (score.metric, searched.metric) if one]
    if any(one.missed for one in scores) and not any(one.is_short for one in scores):
        warnings.append(
            f"On so few samples, the miss of {task.goal.metric} may be chance, so no further layer was raised for it. "
            "Check the scheme with `eval`, or give data.tune more samples."
        )
    if is_unproven := bool(metric and not shortfalls and not metric.proven):
        warnings.append(
            f"The goal is not proven: the figure of {task.goal.metric} is within the limit, but its interval does not "
            "show that. Give data.tune more samples, or sign off with `eval`."
        )
    return Tuning(
        scheme=task.name,
        start_plan_hash=start.hash,
        tuned_plan_hash=plan.hash,
        goal=tuner.goal.keys,
        met=not shortfalls and not is_unproven,
        unproven=is_unproven,
        shortfalls=shortfalls,
        engine=engine,
        result=result,
        metric=metric,
        method=method,
        curve=curve,
        rejected=list(tuner.rejected.values()),
        tuned_scheme=scheme_keys(point.scheme),
        warnings=[*warnings, *_sample_warnings(tuner.goal.keys, score.samples)],
    )


def _metric(score: Score) -> TunedMetric | None:
    if score.metric is None:
        return None
    judge = score.metric.judge
    return TunedMetric(
        **score.metric.result.model_dump(),
        name=judge.metric.name,
        labels="data" if judge.has_labels else "baseline",
        proven=score.metric.is_proven,
    )


def _final_ranges_warnings(tuner: Tuner, point: Point, plan: Plan) -> list[str]:
    """The final plan has other ranges than the two that were scored. It should do well on samples that set them."""
    loss = -tuner.goal.gain(point.score, tuner.fold.score(plan)).db
    if loss < _NOTABLE_LOSS_DB:
        return []
    return [
        f"With ranges from all calibration samples, as in `eval`, the search's samples are {loss:.1f} dB worse. "
        "The result depends on which samples calibrate: give data.tune samples of its own, and tune again."
    ]


def _sample_warnings(goal: TuneGoal, samples: int) -> list[str]:
    if samples < _FEW_SAMPLES:
        return [f"The result is from only {samples} sample(s), so it is rough. Add calibration samples, or data.tune."]
    if goal.min_agreement is not None and samples * (1 - goal.min_agreement) < 3:
        return [f"{samples} samples are too few to show an agreement of {goal.min_agreement:g}. Check it with `eval`."]
    return []
