"""From rules and objections to the verdict of each run, and of the whole report."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from quantscope.config.signoff import Signoff, SignoffRule
from quantscope.core import Array, InputError, nearest
from quantscope.metrics.paired import Paired, limited_to
from quantscope.metrics.scoreboard import Scoreboard
from quantscope.results import MetricResult, Report, Run, TraceSummary
from quantscope.results.signoff import RuleResult, worst_verdict
from quantscope.signoff.metric_rules import MetricRule, check_metric_limit
from quantscope.signoff.objections import NOTHING_QUANTIZED, find_objections, is_plain_fp32
from quantscope.signoff.outline import Outline, Selection
from quantscope.signoff.output_checks import AppliedRule
from quantscope.signoff.shortfall import with_shortfall
from quantscope.signoff.tensor_rules import by_tensor, figure_of, judge_tensors
from quantscope.signoff.weak_rules import rule_warning

# As a share of the baseline's figure. Training with quantization may gain a point or two.
_LARGEST_GAIN = 0.05


def check_signoff(
    signoff: Signoff, runs: Collection[str], outline: Outline, scoreboard: Scoreboard, grouped: bool = True
) -> None:
    """Refuse rules that could not be judged. It needs no results, so it comes before any long work."""
    for name in signoff.runs or ():
        if name not in runs:
            raise InputError(f"signoff.runs: there is no run {name!r}. Did you mean {nearest(name, runs)!r}?")
    for number, rule in enumerate(signoff.rules):
        where = f"signoff.rules.{number}"
        if rule.metric is None:
            _select(rule, outline, where)
            continue
        if rule.each == "group" and not grouped:
            raise InputError(
                f"{where}: `each: group` needs groups, and the data has none. Give each sample a `group`: "
                "an array key, a column of the label table, or a field of a Python sample."
            )
        for key, limit in rule.limits.items():
            check_metric_limit(scoreboard, rule.metric, key, limit, where, rule.each)


def sign_off(
    report: Report, details: Mapping[str, Array], signoff: Signoff, scoreboard: Scoreboard, seed: int
) -> Report:
    """The report with its verdicts, and with every metric's intervals at the sign-off's confidence."""
    outline = Outline.from_arrays(details)
    check_signoff(signoff, report.runs, outline, scoreboard)
    runs, deciding = {}, signoff.runs or report.runs
    for name, run in report.runs.items():
        own = limited_to(scoreboard, run.metrics)
        paired = Paired.from_details(details, name, own)
        metrics = run.metrics
        if paired and any(result.confidence != signoff.confidence for result in metrics.values()):
            metrics = metrics | own.summarize(paired.run, paired.baseline, signoff.confidence, seed, paired.sampling)
        applied = [
            AppliedRule(with_shortfall(_qualified(rule, report, run, paired, own), report, run), rule.outputs)
            for rule in _apply_rules(run, paired, signoff, outline, own, seed)
        ]
        rules, objections = [rule.result for rule in applied], find_objections(report, run, applied, paired, own)
        if name in deciding and all(is_plain_fp32(report.runs[other]) for other in deciding):
            objections.append(NOTHING_QUANTIZED)
        verdicts = [*(rule.verdict for rule in rules), *(objection.verdict for objection in objections)]
        runs[name] = run.model_copy(
            update={
                "metrics": metrics,
                "rules": rules,
                "objections": objections,
                "gating": name in deciding,
                "verdict": worst_verdict(verdicts),
            }
        )
    verdict = worst_verdict(run.verdict for run in runs.values() if run.gating and run.verdict)
    before, now = ([rule.warning for run in one.values() for rule in run.rules] for one in (report.runs, runs))
    warnings = [*(text for text in report.warnings if text not in before), *filter(None, dict.fromkeys(now))]
    return report.model_copy(update={"runs": runs, "verdict": verdict, "warnings": warnings})


def _select(rule: SignoffRule, outline: Outline, where: str) -> Selection:
    select = outline.select_layers if rule.kind == "layers" else outline.select_outputs
    return select(rule.subject, where)


def _apply_rules(
    run: Run, paired: Paired | None, signoff: Signoff, outline: Outline, scoreboard: Scoreboard, seed: int
) -> Iterator[AppliedRule]:
    missing_outputs = run.trace.missing_outputs if run.trace else ()
    layers, outputs = by_tensor(run.layers), by_tensor(run.outputs)
    on_all = outputs if run.basis else None  # an older result keeps the figures that it stored
    for rule in signoff.rules:
        for key, limit in rule.limits.items():
            checked: frozenset[str] = frozenset()
            if rule.metric is None:
                rows, selection = layers if rule.kind == "layers" else outputs, _select(rule, outline, "signoff.rules")
                result = judge_tensors(rows, selection, rule, key, missing_outputs, on_all)
                selected = (outputs[name][1] for name in selection.tensors if name in outputs)
                checked = frozenset(row.tensor for row in selected if figure_of(row, key) is not None)
            else:
                metric_rule = MetricRule(scoreboard, rule.metric, key, limit, signoff.confidence, seed, rule.each)
                result = metric_rule.apply(paired, run.shifts.class_names if run.shifts else None)
            yield AppliedRule(_for_trace(result, run, run.trace) if run.trace else result, checked)


def _qualified(
    applied: AppliedRule, report: Report, run: Run, paired: Paired | None, scoreboard: Scoreboard
) -> RuleResult:
    """What the baseline and the samples change about a rule's result."""
    rule, rtol = applied.result, report.config["compare"]["rtol"]
    update: dict[str, Any] = {"warning": rule_warning(rule, applied.outputs, run, paired, scoreboard, rtol)}
    if rule.kind == "metric":
        is_relative = rule.key in ("max_drop", "min_relative") or rule.subject == "agreement"
    else:
        is_relative = not (run.trace and run.trace.reference)
    if rule.verdict == "pass" and is_relative and report.baseline.is_quantized:
        update["verdict"] = "inconclusive"
        update["reason"] = (
            "The model is quantized already and was compared with itself, which hides what its weights lost: "
            "set `baseline:` to the fp32 model."
        )
    elif (
        rule.verdict == "pass" and is_relative and rule.kind == "metric" and _gains_too_much(run.metrics[rule.subject])
    ):
        update["verdict"] = "inconclusive"
        update["reason"] = (
            f"The run's {rule.subject} is far better than the baseline's, which quantization does not do: check that "
            "`baseline` is this model's parent, and the metric's direction, or use an absolute limit."
        )
    elif rule.verdict == "inconclusive" and rule.samples_needed and run.basis and run.basis.counted < run.basis.samples:
        update["reason"] = (
            f"Only {run.basis.counted:,} of the {run.basis.samples:,} samples count, as the rest are copies, "
            f"or also calibrated or tuned. {rule.reason}"
        )
    return rule.model_copy(update=update)


def _gains_too_much(result: MetricResult) -> bool:
    if result.delta_ci is None or result.value is None or result.delta is None or not result.enough_samples:
        return False
    gain = result.delta_ci[0] if result.higher_is_better else -result.delta_ci[1]
    return gain > _LARGEST_GAIN * abs(result.value - result.delta)


def _for_trace(result: RuleResult, run: Run, trace: TraceSummary) -> RuleResult:
    """What a device's trace changes about a rule's result."""
    update = {}
    worse = [one.name for one in run.device.changed_by_taps if one.is_worse_untapped] if run.device else []
    if result.kind == "layers" and result.verdict == "pass" and worse:
        reason = (
            f"The layers are those of the tapped model, and without the taps {worse[0]} is clearly worse. "
            "Sign off on outputs or metrics."
        )
        update = {"verdict": "inconclusive", "reason": reason}
    elif result.kind != "metric":
        if trace.reference:
            update = {"reason": f"{result.reason} Measured against the trace {trace.reference}, not the baseline."}
    elif result.samples is None and trace.missing_outputs:
        update = {"verdict": "fail", "reason": f"The trace lacks the output {trace.missing_outputs[0]}."}
    elif result.verdict == "pass" and any(row.doubtful for row in run.outputs):
        update = {"verdict": "inconclusive", "reason": "The device's output is a doubtful match. Confirm it with map."}
    return result.model_copy(update=update)
