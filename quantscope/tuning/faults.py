"""The findings' part in the search: their fixes are steps, and an error that stands is a shortfall."""

from collections.abc import Sequence

from quantscope.core import InputError
from quantscope.quant import Plan, cost
from quantscope.results import Finding
from quantscope.tuning.path import Point, SchemeChange, Tuner

# At the start, a fix may widen multiplications that add this much cost. A dearer one waits for the search.
_CHEAP = 0.02


def apply_fixes(tuner: Tuner, point: Point, errors: Sequence[Finding], only_cheap: bool) -> Point:
    """Each error's fix in turn, within the goal's limits on cost and size."""
    fixes = [one.fix for one in errors]
    for position, finding in enumerate(errors):
        if not finding.fix or finding.fix in fixes[:position]:
            continue
        scheme = point.scheme.merged(finding.fix)
        description = f"the fix for {finding.kind}" + (f" at {finding.layer}" if finding.layer else "")
        if scheme == point.scheme:
            continue
        before = tuner.plan(point.scheme)
        try:
            after = tuner.plan(scheme)
        except InputError as error:  # it was written for the scheme without the earlier fixes
            tuner.reject(f"{description} ({error})", None)
            continue
        if not tuner.affords(after, since=before):
            tuner.reject(f"{description} (over the goal's cost or size)", None)
        elif not only_cheap or _is_cheap(before, after):
            reasons = (f"repairs {finding.kind}",) * len(finding.fix.get("layers", ()))
            point = tuner.attempt(point, SchemeChange("fix", description, finding.fix, reasons))
    return point


def shortfall(finding: Finding) -> str:
    place = f" at {finding.layer!r}" if finding.layer else ""
    return f"the error finding {finding.kind} stands{place}: {finding.message.rstrip('.')}"


def _is_cheap(before: Plan, after: Plan) -> bool:
    """The search may well find something cheaper than wider products, or than a precision that it would not use."""
    old, new = ({one.precision.name for one in plan.layers if not one.shares_encoding} for plan in (before, after))
    if not new <= old | set(after.target.tune_precisions):
        return False
    added = cost.relative_cost(after) - cost.relative_cost(before)
    return added <= _CHEAP or cost.int8_mac_share(after) == cost.int8_mac_share(before) != 0
