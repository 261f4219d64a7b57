"""From suspects to findings: each is an error only if its fix measurably repairs the model's outputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from quantscope.analysis.findings.case import Case, Fix, Suspect
from quantscope.analysis.findings.clipping import clipping_suspect
from quantscope.analysis.findings.masks import mask_suspect
from quantscope.analysis.findings.nonfinite import failing_samples, nonfinite_suspects
from quantscope.analysis.findings.registers import accumulator_findings, bias_finding
from quantscope.analysis.findings.resolution import STARVED_STEPS, resolution_suspects
from quantscope.analysis.findings.trial import THRESHOLDS_DB, Gain, Outcome, Trials, gains
from quantscope.core.results.report import Finding, FindingKind

Severity: TypeAlias = Literal["error", "warning"]

_TRIAL_SAMPLES = 32
# NaN may arise on one sample alone, so its trial takes more of those that were compared.
_NONFINITE_TRIAL_SAMPLES = 256
_MOST_LAYERS = 3
# A cheaper fix is preferred if it gives this share of the surest one's gain in dB, or leaves nothing damaged.
_GOOD_ENOUGH = 0.75


def find_faults(case: Case) -> list[Finding]:
    """Errors first, by the damage that they do; then warnings."""
    case = replace(case, failing=failing_samples(case))
    findings = [*accumulator_findings(case), *_judge(case, _suspects(case)), *filter(None, [bias_finding(case)])]
    return sorted(findings, key=lambda finding: finding.severity != "error")


def _suspects(case: Case) -> list[Suspect]:
    """The most specific kinds first: where two explain the same damage, the earlier is kept."""
    damaged = _looks_damaged(case)
    mask, masked = mask_suspect(case)
    clipping = clipping_suspect(case) if damaged else None
    found = [mask, *nonfinite_suspects(case, masked), *resolution_suspects(case, masked, damaged), clipping]
    return list(filter(None, found))


def _looks_damaged(case: Case) -> bool:
    """Whether a trial could find anything to repair. It spares a healthy model the cost of any."""
    for name in case.ends:
        for measured in filter(None, (case.statistics.layers.get(name), case.statistics.outputs.get(name))):
            whole, channel = measured.sqnr_db, measured.worst_on_any_axis
            if measured.signal and (whole is None or whole < THRESHOLDS_DB["whole"][0]):
                return True
            if channel and channel[2] < THRESHOLDS_DB["slice"][0]:
                return True
        steps = case.steps.get(name, np.zeros(0))
        if np.count_nonzero(steps < STARVED_STEPS) * 5 > len(steps):
            return True
    return False


def _judge(case: Case, suspects: list[Suspect]) -> list[Finding]:
    """Applies all fixes together and takes each away in turn, since one fault can hide another."""
    if not suspects:
        return []
    watched = [name for suspect in suspects for name in suspect.watched]
    trials = Trials(case, _NONFINITE_TRIAL_SAMPLES if watched else _TRIAL_SAMPLES, watched)
    applied: dict[FindingKind, Fix] = {}
    for suspect in suspects:
        if fix := _surest_fix(suspect, applied, trials):
            applied[suspect.kind] = fix
    tried = dict(applied)
    for suspect in reversed(suspects):
        if suspect.kind in applied and not _does_damage(suspect, applied, trials):
            del applied[suspect.kind]

    judged: list[tuple[float, list[Finding]]] = []
    for suspect in suspects:
        if suspect.kind in applied and (found := _cheapest_fix(suspect, applied, trials)):
            fix, gain = found
            alone = trials.outcome([fix]) if len(applied) > 1 else None
            direct = gains(_unchanged(trials), alone) if alone else []
            shown = direct[0] if direct else gain
            others = "with the other findings fixed, " if len(applied) > 1 and not direct else ""
            effect = f"{others}the fix takes {shown.describe()} on {len(trials.samples)} samples"
            judged.append((gain.before, _findings(suspect, "error", effect, fix)))
        elif suspect.certain or (suspect.kind not in tried and _looks_damaged(case)):
            judged.append((np.inf, _unconfirmed(case, suspect, tried.get(suspect.kind), trials)))
    return [finding for _, findings in sorted(judged, key=lambda entry: entry[0]) for finding in findings]


def _unchanged(trials: Trials) -> Outcome:
    outcome = trials.outcome([])
    assert outcome
    return outcome


def _surest_fix(suspect: Suspect, applied: Mapping[FindingKind, Fix], trials: Trials) -> Fix | None:
    """The last fix that the scheme accepts, and that leaves the suspect's tensors finite.

    A repair of the whole scheme also reaches layers that were too mild to be suspects. It is taken instead if it
    repairs a whole output that the last fix leaves damaged.
    """

    def works(fix: Fix) -> Outcome | None:
        outcome = trials.outcome([*applied.values(), fix])
        return outcome if outcome and outcome.failed.isdisjoint(suspect.watched) else None

    surest = next(filter(works, reversed(suspect.fixes)), None)
    if surest is None or suspect.kind != "channel_imbalance" or not (reached := works(surest)):
        return surest
    if all(figure >= THRESHOLDS_DB["whole"][0] for view, figure in reached.figures.items() if view.kind == "whole"):
        return surest
    for fix in (fix for fix in suspect.fixes if "layers" not in fix):
        if (outcome := works(fix)) and any(gain.view.kind == "whole" for gain in gains(reached, outcome)):
            return fix
    return surest


def _does_damage(suspect: Suspect, applied: Mapping[FindingKind, Fix], trials: Trials) -> bool:
    others = [fix for kind, fix in applied.items() if kind != suspect.kind]
    before, after = trials.outcome([*others, *suspect.control]), trials.outcome(list(applied.values()))
    return bool(before and after and gains(before, after))


def _gains(suspect: Suspect, fix: Fix, applied: Mapping[FindingKind, Fix], trials: Trials) -> list[Gain]:
    """What a fix adds to those of the other suspects."""
    before = trials.outcome([other for kind, other in applied.items() if kind != suspect.kind])
    after = trials.outcome(list({**applied, suspect.kind: fix}.values()))
    return gains(before, after) if before and after and after.failed.isdisjoint(suspect.watched) else []


def _cheapest_fix(suspect: Suspect, applied: Mapping[FindingKind, Fix], trials: Trials) -> tuple[Fix, Gain] | None:
    surest = applied[suspect.kind]
    possible = _gains(suspect, surest, applied, trials)
    if not possible:
        return None
    best = possible[0]
    wanted = min(best.before + _GOOD_ENOUGH * (best.after - best.before), THRESHOLDS_DB["whole"][0])
    unfixed = trials.outcome([fix for kind, fix in applied.items() if kind != suspect.kind])
    for fix in suspect.fixes[: suspect.fixes.index(surest)]:
        outcome = trials.outcome(list({**applied, suspect.kind: fix}.values()))
        if not (outcome and unfixed and _gains(suspect, fix, applied, trials)) or _harms(unfixed, outcome):
            continue
        reached = float(outcome.figures[best.view][best.index])
        if reached >= min(wanted, THRESHOLDS_DB[best.view.kind][0] + 6) and reached >= best.before + 3:
            return fix, Gain(best.view, best.index, best.before, reached)
    return surest, best


def _harms(before: Outcome, after: Outcome) -> bool:
    """Whether a fix buys one figure with another, as clipping outliers that matter does."""
    return any(gain.view.kind == "whole" for gain in gains(after, before))


def _unconfirmed(case: Case, suspect: Suspect, fix: Fix | None, trials: Trials) -> list[Finding]:
    """A fault for which there is no fix to try, or a certain one whose fix did not repair the outputs."""
    rows = [case.statistics.outputs[name] for name in case.ends if name in case.statistics.outputs]
    if any(row.nonfinite for row in rows) and suspect.watched:
        return _findings(suspect, "error", "the outputs hold NaN or infinity", None)
    if fix is None:
        # Without a trial, the damage is known to be this fault's only if it starts in an output.
        in_output = any(case.network.layer_of[name].name in suspect.evidence for name in case.ends)
        severity: Severity = "error" if (in_output or suspect.certain) and _looks_damaged(case) else "warning"
        return _findings(suspect, severity, "no setting of this target and config removes it", None)
    before, after = _unchanged(trials), trials.outcome([fix])
    wholes = [view for view in before.figures if view.kind == "whole"]
    helps = after and any(after.figures[view] > before.figures[view] + 3 for view in wholes)
    if not helps and not suspect.watched:
        return []
    return _findings(suspect, "warning", f"it does the outputs little harm on {len(trials.samples)} samples", fix)


def _findings(suspect: Suspect, severity: Severity, effect: str, fix: Fix | None) -> list[Finding]:
    shown = list(suspect.evidence.items())[:_MOST_LAYERS]
    count = len(suspect.evidence)
    scope = f" (one of {count} such layers, fixed together)" if count > 1 and fix else ""
    return [
        Finding(kind=suspect.kind, severity=severity, layer=layer, message=f"{evidence}{scope}; {effect}.", fix=fix)
        for layer, evidence in shown
    ]
