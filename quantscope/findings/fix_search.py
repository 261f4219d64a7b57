"""Finds, by simulation on the first samples, which candidates do damage and the cheapest fix for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from quantscope.findings.fix_measurement import THRESHOLDS_DB, FixGain, FixMeasurement, FixMeasurer, gains
from quantscope.findings.scheme_evidence import Candidate, Fix

Applied: TypeAlias = Mapping[Candidate, Fix]

# A cheaper fix is preferred if it gives this share of the surest one's gain in dB, or leaves nothing damaged.
_GOOD_ENOUGH = 0.75


@dataclass(frozen=True)
class Repair:
    """A candidate's cheapest fix that comes close to its `surest`, and the views that the latter repairs."""

    fix: Fix
    surest: Fix
    gains: Sequence[FixGain]


def search_fixes(candidates: Sequence[Candidate], measurer: FixMeasurer) -> tuple[Applied, dict[Candidate, Repair]]:
    """The surest fix of each candidate that has one, and the repairs of those that do damage.

    It applies all fixes together and takes each away in turn, since one fault can hide another.
    """
    applied: dict[Candidate, Fix] = {}
    for candidate in candidates:
        if fix := _surest_fix(candidate, applied, measurer):
            applied[candidate] = fix
    tried = dict(applied)
    for candidate in reversed(candidates):
        if candidate in applied and not _does_damage(candidate, applied, measurer):
            del applied[candidate]
    return tried, {one: repair for one in applied if (repair := _cheapest_fix(one, applied, measurer))}


def _surest_fix(candidate: Candidate, applied: Applied, measurer: FixMeasurer) -> Fix | None:
    """The last fix that the scheme accepts, and that leaves the candidate's tensors finite.

    A transform of the whole scheme also reaches layers that were too mild to be candidates. It is taken instead if it
    repairs a whole output that the last fix leaves damaged.
    """

    def works(fix: Fix) -> FixMeasurement | None:
        outcome = measurer.outcome([*applied.values(), fix])
        return outcome if outcome and outcome.failed.isdisjoint(candidate.watched) else None

    surest = next(filter(works, reversed(candidate.fixes)), None)
    if surest is None or candidate.kind != "channel_imbalance" or not (reached := works(surest)):
        return surest
    if all(figure >= THRESHOLDS_DB["whole"][0] for view, figure in reached.figures.items() if view.kind == "whole"):
        return surest
    for fix in (fix for fix in candidate.fixes if "layers" not in fix):
        if (outcome := works(fix)) and any(gain.view.kind == "whole" for gain in gains(reached, outcome)):
            return fix
    return surest


def _does_damage(candidate: Candidate, applied: Applied, measurer: FixMeasurer) -> bool:
    others = [fix for one, fix in applied.items() if one is not candidate]
    before, after = measurer.outcome([*others, *candidate.control]), measurer.outcome(list(applied.values()))
    return bool(before and after and gains(before, after))


def _gains(candidate: Candidate, fix: Fix, applied: Applied, measurer: FixMeasurer) -> list[FixGain]:
    """What a fix adds to those of the other candidates."""
    before = measurer.outcome([other for one, other in applied.items() if one is not candidate])
    after = measurer.outcome(list({**applied, candidate: fix}.values()))
    return gains(before, after) if before and after and after.failed.isdisjoint(candidate.watched) else []


def _cheapest_fix(candidate: Candidate, applied: Applied, measurer: FixMeasurer) -> Repair | None:
    surest = applied[candidate]
    possible = _gains(candidate, surest, applied, measurer)
    if not possible:
        return None
    best = possible[0]
    wanted = min(best.before + _GOOD_ENOUGH * (best.after - best.before), THRESHOLDS_DB["whole"][0])
    unfixed = measurer.outcome([fix for one, fix in applied.items() if one is not candidate])
    for fix in candidate.fixes[: candidate.fixes.index(surest)]:
        outcome = measurer.outcome(list({**applied, candidate: fix}.values()))
        if not (outcome and unfixed and _gains(candidate, fix, applied, measurer)) or _harms(unfixed, outcome):
            continue
        reached = float(outcome.figures[best.view][best.index])
        if reached >= min(wanted, THRESHOLDS_DB[best.view.kind][0] + 6) and reached >= best.before + 3:
            return Repair(fix, surest, possible)
    return Repair(surest, surest, possible)


def _harms(before: FixMeasurement, after: FixMeasurement) -> bool:
    """Whether a fix buys one figure with another, as clipping outliers that matter does."""
    return any(gain.view.kind == "whole" for gain in gains(after, before))
