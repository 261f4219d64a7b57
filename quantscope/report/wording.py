"""How every renderer words a verdict, a rule and a figure."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import yaml

from quantscope.results import Finding, Report, Run, Tuning
from quantscope.results.signoff import WORST_FIRST, RuleResult, Verdict

# For each limit: its sentence, the factor and unit of its figure, and the decimals to start from.
_LIMITS = {
    "max_drop": ("worsens by at most {}", 1, "", 4),
    "min_relative": ("keeps at least {} of the baseline", 100, "%", 2),
    "min": ("is at least {}", 1, "", 4),
    "max": ("is at most {}", 1, "", 4),
    "min_sqnr_db": ("SQNR at least {}", 1, " dB", 1),
    "min_local_sqnr_db": ("local SQNR at least {}", 1, " dB", 1),
    "min_channel_sqnr_db": ("each channel's SQNR at least {}", 1, " dB", 1),
    "min_sample_sqnr_db": ("each sample's SQNR at least {}", 1, " dB", 1),
    "min_cosine": ("cosine at least {}", 1, "", 5),
    "min_within_tolerance_pct": ("at least {} within tolerance", 1, "%", 1),
    "min_equal_pct": ("at least {} equal", 1, "%", 2),
}
_MOST_DECIMALS = 9


def with_module(layer: str, module: str | None) -> str:
    return f"{layer} ({module})" if module else layer


def rule_text(rule: RuleResult) -> str:
    sentence, factor, unit, _ = _LIMITS[rule.key]
    demand = sentence.format(f"{rule.limit * factor:.10g}{unit}")
    if rule.kind == "metric":
        return f"{rule.subject} of each {rule.each} {demand}" if rule.each else f"{rule.subject} {demand}"
    return f"all {rule.kind}: {demand}" if rule.subject == "*" else f"{rule.kind} {rule.subject}: {demand}"


def rule_figure(rule: RuleResult) -> str:
    return "-" if rule.figure is None else _in_terms(rule, rule.figure) + _LIMITS[rule.key][2]


def rule_interval(rule: RuleResult) -> str:
    """A rule on tensors has none, and says how many samples it rests on."""
    if rule.kind != "metric" and rule.samples:
        return f"on {counted(rule.samples, 'sample')}"
    return f"[{_in_terms(rule, rule.interval[0])}, {_in_terms(rule, rule.interval[1])}]" if rule.interval else ""


def rule_margin(rule: RuleResult) -> str:
    if rule.margin is None or rule.figure is None:
        return ""
    _, factor, unit, _ = _LIMITS[rule.key]
    # Not `rule.margin`, which in an older result is the figure's.
    ends = sorted(margin_of(rule, end) for end in rule.interval or (rule.figure,))
    margin = ends[-1] if ends[-1] < 0 else ends[0]
    return f"{margin * factor + 0.0:+.{_decimals(rule, rule.limit + margin)}f}{unit}"


def margin_of(rule: RuleResult, value: float) -> float:
    """How far a value lies on the good side of the limit."""
    return rule.limit - value if rule.key in ("max_drop", "max") else value - rule.limit


def rule_summary(rule: RuleResult) -> str:
    """The figure, its interval, its margin and the reason, on one line."""
    if rule.figure is None:
        return rule.reason
    figures = " ".join(filter(None, (rule_figure(rule), rule_interval(rule))))
    return f"{figures}, margin {rule_margin(rule)}. {rule.reason}"


def _in_terms(rule: RuleResult, value: float) -> str:
    return f"{round(value * _LIMITS[rule.key][1], 12) + 0.0:.{_decimals(rule, value)}f}"


def _decimals(rule: RuleResult, value: float) -> int:
    """Enough that a figure which misses the limit does not read as the limit."""
    _, factor, _, usual = _LIMITS[rule.key]
    distance = abs(value - rule.limit) * factor
    return next((count for count in range(usual, _MOST_DECIMALS) if distance >= 10.0**-count), usual)


def model_name(report: Report) -> str:
    return PurePath(report.config["model"]["path"]).name


def baseline_name(report: Report) -> str:
    return "fp32" if report.baseline.is_fp32 else "baseline"


def confidence_text(report: Report) -> str:
    confidence = (report.config.get("signoff") or {}).get("confidence", 0.95)
    return f"{100 * confidence:g}%"


def headline(report: Report) -> str:
    """One sentence on what the verdict covers."""
    if report.verdict is None:
        return "The config has no sign-off rules, so nothing was judged."
    names = [name for name, run in report.runs.items() if run.gating and run.verdict == report.verdict]
    subject, is_one = ", ".join(names[:-1]) + " and " * (len(names) > 1) + names[-1], len(names) == 1
    if report.verdict == "fail":
        return f"{subject} {'fails' if is_one else 'fail'} the sign-off."
    if report.verdict == "inconclusive":
        return f"The evidence neither passes nor fails {subject}."
    has_intervals = any(rule.kind == "metric" for rule in report.runs[names[0]].rules)
    level = f", at {confidence_text(report)} confidence" if has_intervals else ""
    traces = ((name, report.runs[name].trace) for name in names if any(one.coverage for one in report.runs[name].rules))
    against = "".join(
        f" The tensors of {name} were compared with the trace {trace.reference}, not with {baseline_name(report)}."
        for name, trace in traces
        if trace and trace.reference
    )
    return f"{subject} {'meets' if is_one else 'meet'} every rule{level}.{_evidence(report.runs[names[0]])}{against}"


def _evidence(run: Run) -> str:
    """Where a pass rests on less than all samples."""
    if not run.basis:
        return ""
    total, text = run.basis.samples, ""
    if run.basis.counted < total or run.basis.groups:
        groups = f", in {counted(run.basis.groups, 'group')}" if run.basis.groups else ""
        text = f" Of the {counted(total, 'sample')}, {run.basis.counted:,} count as evidence{groups}."
    if (compared := min((one.samples or total for one in run.rules if one.kind == "layers"), default=total)) < total:
        text += f" Rules on layers rest on {compared:,} of the {total:,} samples."
    return text


def partial_passes(report: Report) -> list[str]:
    """The deciding runs' rules that passed on only some of the tensors that they select."""
    runs: dict[str, list[str]] = {}
    for name, run in report.runs.items():
        for rule in run.rules if run.gating else ():
            if rule.verdict == "pass" and (part := rule.coverage) and part.checked < part.selected:
                text = f"“{rule_text(rule)}” could be checked on {part.checked:,} of {part.selected:,} tensors"
                runs.setdefault(text, []).append(name)
    return [f"{text} in {', '.join(names)}." for text, names in runs.items()]


def obstacles(report: Report) -> list[str]:
    """What stands between the deciding runs and a pass, worst first."""
    found: list[tuple[Verdict, str]] = []
    for name, run in ((name, run) for name, run in report.runs.items() if run.gating):
        # A trace's own answer says these.
        objections = [
            one for one in run.objections if one.kind not in ("device_fault", "input_mismatch", "model_mismatch")
        ]
        found += [(objection.verdict, f"{name}: {objection.message}") for objection in objections]
        for rule in (rule for rule in run.rules if rule.verdict != "pass"):
            verb = "misses" if rule.verdict == "fail" else "is undecided on"
            figure = "" if rule.figure is None else f", at {rule_figure(rule)}"
            found.append((rule.verdict, f"{name} {verb} “{rule_text(rule)}”{figure}. {rule.reason}"))
    return [text for _, text in sorted(found, key=lambda item: WORST_FIRST.index(item[0]))]


def ranked_findings(report: Report) -> list[tuple[str, Finding]]:
    """With their runs' names: errors first, then those of deciding runs, then each run's worst before its others."""
    ranked = [
        ((finding.severity != "error", not run.gating, position), name, finding)
        for name, run in report.runs.items()
        for position, finding in enumerate(run.findings)
    ]
    return [(name, finding) for _, name, finding in sorted(ranked, key=lambda item: item[0])]


def device_answers(report: Report) -> Iterator[tuple[str, str]]:
    return ((name, run.trace.answer) for name, run in report.runs.items() if run.trace)


def origin(run: Run) -> str:
    """Where a run's numbers come from, in a few words."""
    if run.device:
        return f"live device, {run.device.runner}"
    if run.source == "trace":
        return "device trace"
    arithmetic = {row.arithmetic for row in run.layers}
    if "integer" in arithmetic:
        return f"{run.engine}, {'mostly integer' if 'simulated' in arithmetic else 'integer'}"
    return f"{run.engine}, {'simulated' if 'simulated' in arithmetic else 'float'}"


def as_yaml(values: Any, one_line: bool = False) -> str:
    width = 2**30 if one_line else 100
    style = True if one_line else None
    return yaml.safe_dump(values, default_flow_style=style, sort_keys=False, allow_unicode=True, width=width).strip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tuning_verdict(result: Tuning) -> str:
    figures = result.result
    parts = ["outputs not finite" if figures.sqnr_db is None else f"{figures.sqnr_db:.1f} dB"]
    if figures.sqnr_db_interval:
        parts[0] += " (95% interval {:.1f} to {:.1f})".format(*figures.sqnr_db_interval)
    if result.goal.min_channel_sqnr_db is not None and figures.worst_channel_sqnr_db is not None:
        parts.append(f"worst channel {figures.worst_channel_sqnr_db:.1f} dB")
    if figures.agreement is not None:
        parts.append(f"agreement {figures.agreement:.3f}")
    if (metric := result.metric) and metric.value is not None and metric.delta is not None:
        level = f"{100 * metric.confidence:.3g}%"
        span = ", {} interval {:+.3g} to {:+.3g}".format(level, *metric.delta_ci) if metric.delta_ci else ""
        span += f", on {metric.samples} samples" if metric.samples != figures.samples else ""
        against = " against the baseline's predictions" if metric.labels == "baseline" else ""
        parts.append(f"{metric.name} {metric.value:.4g}{against} (change {metric.delta:+.3g}{span})")
    if result.goal.max_weight_bytes is not None:
        parts.append(f"{figures.weight_bytes:,} bytes of weights")
    parts.append(f"cost {figures.cost:.3f}")
    if figures.int8_mac_share is not None:
        parts.append(f"{figures.int8_mac_share:.1%} of MACs at 8 x 8 bits")
    verdict = "Goal met" if result.met else f"Goal MISSED ({'; '.join(result.shortfalls)})"
    if result.unproven and metric:
        verdict = f"Goal NOT PROVEN (the figure of {metric.name} is within the limit, but not its interval)"
    return f"{verdict}. In {result.engine}, on {figures.samples} samples: {', '.join(parts)}."
