"""Holds a scheme's passing rules to the margin by which its target's own tool was seen to fall short."""

from quantscope.config.shortfall import largest_shortfall
from quantscope.results import Report, RuleResult, Run

# The figure of a run without any error.
_PERFECT = {"max_drop": 0, "min_relative": 1, "min_cosine": 1, "min_within_tolerance_pct": 100, "min_equal_pct": 100}


def with_shortfall(rule: RuleResult, report: Report, run: Run) -> RuleResult:
    """A figure in dB needs that margin. Any other must bear its loss growing as the noise's power does."""
    if rule.verdict != "pass" or run.source != "scheme" or not report.target or rule.margin is None:
        return rule
    shortfall = largest_shortfall(report.target.shortfalls, ((row.op, row.precision) for row in run.layers))
    if shortfall is None:
        return rule
    known, growth = shortfall.sentence(report.target.name), 10 ** (shortfall.db / 10)
    if rule.key.endswith("_db"):
        needed, doubt = shortfall.db, f"It meets the limit by only {rule.margin:.1f} dB."
    else:
        needed, doubt = _loss(rule, run) * (growth - 1), f"It would miss the limit with {growth:.3g} times the loss."
    if rule.margin >= needed:
        return rule
    reason = f"{doubt} {known} Gain that margin, or sign off a trace from the vendor's tool or the device."
    return rule.model_copy(update={"verdict": "inconclusive", "reason": reason})


def _loss(rule: RuleResult, run: Run) -> float:
    """What quantization cost, in the limit's own terms."""
    if rule.key in _PERFECT:
        loss = _PERFECT[rule.key] - (rule.figure or 0)
        return max(-loss if rule.key == "max_drop" else loss, 0)
    delta = run.metrics[rule.subject].delta or 0
    return max(-delta if rule.key == "min" else delta, 0)
