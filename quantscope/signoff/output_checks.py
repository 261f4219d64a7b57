"""What the outputs show that the rules do not: a baseline with one answer, and damage that no rule looks at."""

from collections.abc import Sequence
from typing import NamedTuple

from quantscope.compare.variety import NEARLY_ALL
from quantscope.metrics.classification import LABEL, PREDICTED, Agreement, Classification, commonest_share
from quantscope.metrics.paired import Paired
from quantscope.metrics.scoreboard import Scoreboard
from quantscope.results import RuleResult, Run
from quantscope.results.trace import TWICE_THE_NOISE_DB
from quantscope.signoff.weak_rules import SKETCH_ERROR_DB, constant_meets, limit_db

# Fewer may all be of one class by chance.
_FEWEST_ANSWERS = 20
# Outputs this near to one fixed answer are that answer.
_CONSTANT_DB = 30
# A rule on each channel sees small scores vary beside large constant values, as a detector's do.
_CONSTANT_CHANNELS_DB = 45
_DAMAGED_DB, _DAMAGED_EQUAL_PCT = 10, 80


class AppliedRule(NamedTuple):
    """A rule's result, with the model's outputs that it checked as tensors."""

    result: RuleResult
    outputs: frozenset[str]


def one_answer(run: Run, rules: Sequence[AppliedRule], paired: Paired | None, scoreboard: Scoreboard) -> str | None:
    """Labels vouch for a baseline that seldom changes its answer, but then a rule must tell it from a constant."""
    labelled = {name for name, metric in scoreboard.metrics.items() if paired and metric.needs_labels}
    on_labels = (rule for rule, _ in rules if rule.kind == "metric" and rule.subject in labelled)
    if any(constant_meets(rule, paired, scoreboard) is False for rule in on_labels):
        return None
    for name, metric in scoreboard.metrics.items():
        if paired and isinstance(metric, Classification | Agreement):
            table = paired.counted(name)[1]
            share = commonest_share(table, LABEL if isinstance(metric, Agreement) else PREDICTED)
            if table.samples < _FEWEST_ANSWERS:
                break
            if share < NEARLY_ALL:
                return None
            fix = "add a rule with `each: class`" if labelled else "check the preprocessing, or add labels"
            return (
                f"The baseline answers one class on {share:.1%} of the samples, so keeping up with it proves little: "
                f"evaluate more samples of the others, or {fix}."
            )
    constants = run.basis.constant_sqnr_db if run.basis else {}
    has_metric_rule = any(rule.kind == "metric" for rule, _ in rules)
    checked = [name for name in constants if has_metric_rule or any(name in outputs for _, outputs in rules)]
    if not checked or any(constants[name] < _constant_db(name, rules) for name in checked):
        return None
    return (
        "The baseline gives nearly the same outputs for nearly all samples, so a constant would keep up with it: "
        "check the preprocessing, or evaluate samples that differ more."
    )


def _constant_db(output: str, rules: Sequence[AppliedRule]) -> float:
    """From how near a constant the rules on this output can no longer tell it from one."""
    own = [rule for rule, outputs in rules if output in outputs]
    least = _CONSTANT_CHANNELS_DB if any(rule.key == "min_channel_sqnr_db" for rule in own) else _CONSTANT_DB
    return max([least, *((limit_db(rule) or 0) - SKETCH_ERROR_DB for rule in own)])


def damaged_output(run: Run, rules: Sequence[AppliedRule], has_hook: bool) -> str | None:
    """Metrics see the first output, or through a hook any of them."""
    if (basis := run.basis) is None:
        return None
    has_metric_rule = any(rule.kind == "metric" for rule, _ in rules)
    # A wide band passes a tensor of zeros.
    bounded = {name for rule, outputs in rules if rule.key != "min_within_tolerance_pct" for name in outputs}
    for position, row in enumerate(run.outputs):
        if row.status == "data_dependent":
            continue
        if row.tensor in basis.dead_outputs:
            return (
                f"The output {row.tensor} hardly changes from sample to sample, although the baseline's does: "
                "see the findings, or give the layers before it more bits."
            )
        whole = basis.sqnr_db_of_all.get(row.tensor)
        limits = [
            limit_db(rule)
            for rule, outputs in rules
            if row.tensor in outputs and rule.key in ("min_sqnr_db", "min_cosine")
        ]
        if (
            whole is not None
            and row.sqnr_db is not None
            and whole < min(row.sqnr_db - TWICE_THE_NOISE_DB, max(filter(None, limits), default=-300))
        ):
            return (
                f"The output {row.tensor} has only {whole:.1f} dB with the copies and the samples that calibrated or "
                "tuned: find out why those fare worse, and add new ones like them."
            )
        if row.tensor in bounded or (has_metric_rule and (has_hook or position == 0)):
            continue
        if row.sqnr_db is not None and row.sqnr_db < _DAMAGED_DB:
            return f"The output {row.tensor} has {row.sqnr_db:.1f} dB, and no rule bounds its SQNR: add one."
        if row.equal_pct is not None and row.equal_pct < _DAMAGED_EQUAL_PCT:
            return f"The output {row.tensor} is {row.equal_pct:.0f}% equal, and no rule judges it: add `min_equal_pct`."
    return None
