"""From candidates to findings: each is an error only if its fix measurably repairs the model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from quantscope.findings.calibration import calibration_finding
from quantscope.findings.clipping import clipping_candidate
from quantscope.findings.coordinates import coordinate_candidates
from quantscope.findings.evaluation import (
    RUINED_DB,
    Evaluation,
    describe,
    metric_gains,
    restores_a_metric,
    tensor_gains,
    tensor_losses,
)
from quantscope.findings.fills import fill_candidate
from quantscope.findings.fix_measurement import THRESHOLDS_DB, FixMeasurer
from quantscope.findings.fix_search import Repair, search_fixes
from quantscope.findings.masks import mask_candidate
from quantscope.findings.nonfinite import failing_samples, nonfinite_candidates
from quantscope.findings.registers import accumulator_findings, bias_finding
from quantscope.findings.resolution import STARVED_STEPS, resolution_candidates
from quantscope.findings.scheme_evidence import Candidate, Fix, MeasuredScheme, sets_ranges
from quantscope.findings.sensitive import sensitive_finding
from quantscope.findings.state import state_candidate
from quantscope.results import Finding
from quantscope.results.report import StatedGain

Severity: TypeAlias = Literal["error", "warning"]

_FIX_SAMPLES = 32
# NaN may arise on one sample alone, so measuring its fix takes more of those that were compared.
_NONFINITE_FIX_SAMPLES = 256
_MOST_LAYERS = 3
# For each view of an output, the figure of a report that shows its damage best.
_SHOWS = {"whole": "sqnr_db", "slice": "worst_channel_sqnr_db", "median": "within_tolerance_pct", "sides": "sqnr_db"}


def find_faults(measured: MeasuredScheme) -> list[Finding]:
    """Errors first, by the damage that they do and in an order in which their fixes can be applied; then warnings."""
    measured = replace(measured, failing=failing_samples(measured))
    damaged = _looks_damaged(measured)
    mismatch, candidates = calibration_finding(measured, damaged), _candidates(measured, damaged)
    # On ranges from the wrong data, every tensor looks starved, and any layer sensitive.
    if is_miscalibrated := bool(mismatch and mismatch.severity == "error"):
        candidates = [
            one for one in candidates if one.kind not in ("outliers", "channel_imbalance", "coarse_coordinates")
        ]
    findings = [*filter(None, [mismatch]), *accumulator_findings(measured), *_confirm(measured, candidates)]
    errors = [one for one in findings if one.severity == "error"]
    known = {repr(one.fix): one.fix for one in errors if one.fix}
    general = None if is_miscalibrated else sensitive_finding(measured, list(known.values()))
    if general and (general.fix or all(one.fix for one in errors)):  # else another has said that nothing helps
        findings.append(general)
    findings += filter(None, [bias_finding(measured)])
    return sorted(findings, key=lambda finding: finding.severity != "error")


def _candidates(measured: MeasuredScheme, damaged: bool) -> list[Candidate]:
    """The most specific kinds first: where two explain the same damage, the earlier is kept."""
    mask, masked = mask_candidate(measured)
    fill, filled = fill_candidate(measured, masked)
    found = [
        mask,
        fill,
        *nonfinite_candidates(measured, masked),
        *coordinate_candidates(measured, damaged),
        *resolution_candidates(measured, [*masked, *filled], damaged),
        clipping_candidate(measured) if damaged else None,
        state_candidate(measured) if damaged else None,
    ]
    return list(filter(None, found))


def _looks_damaged(measured: MeasuredScheme) -> bool:
    """Whether a fix could find anything to repair. It spares a healthy model the cost of measuring any."""
    for name in measured.ends:
        for seen in filter(None, (measured.statistics.layers.get(name), measured.statistics.outputs.get(name))):
            whole, channel = seen.sqnr_db, seen.worst_on_any_axis
            if seen.signal and (whole is None or whole < THRESHOLDS_DB["whole"][0]):
                return True
            if channel and channel[2] < THRESHOLDS_DB["slice"][0]:
                return True
        steps = measured.steps.get(name, np.zeros(0))
        if np.count_nonzero(steps < STARVED_STEPS) * 5 > len(steps):
            return True
    return bool(measured.run.ruined_metrics())


def _confirm(measured: MeasuredScheme, candidates: list[Candidate]) -> list[Finding]:
    if not candidates:
        return []
    watched = [name for candidate in candidates for name in candidate.watched]
    measurer = FixMeasurer(measured, _NONFINITE_FIX_SAMPLES if watched else _FIX_SAMPLES, watched)
    tried, repairs = search_fixes(candidates, measurer)
    ranked = sorted(repairs, key=lambda one: (not sets_ranges(repairs[one].fix), repairs[one].gains[0].before))
    repairs = _surer_if_needed(measured, {one: repairs[one] for one in ranked})
    # What a fix gains with the others must not count on one that is not reported.
    while True:
        shown = {one: _evaluated_gains(measured, one, repairs) for one in repairs}
        if None not in shown.values():
            break
        repairs = {one: repair for one, repair in repairs.items() if shown[one] is not None}
    findings = []
    for candidate, repair in repairs.items():
        gains = shown[candidate] or []
        others = "with the other findings fixed too, " if any(gain.with_others for gain in gains) else ""
        effect = f"{others}the fix takes {describe(gains)}"
        if not gains:
            effect = f"the fix repairs {repair.gains[0].subject}, which no figure of the report shows"
        findings += _findings(candidate, "error", effect, repair.fix, gains)
    for candidate in (one for one in candidates if one not in repairs):
        if candidate.certain or (candidate not in tried and _looks_damaged(measured)):
            findings += _unconfirmed(measured, candidate, tried.get(candidate), measurer)
    return findings


def _surer_if_needed(measured: MeasuredScheme, repairs: dict[Candidate, Repair]) -> dict[Candidate, Repair]:
    """The surest fixes, if the cheapest leave the whole set ruined and they do not."""

    def is_ruined(run: Evaluation | None) -> bool:
        return not run or bool(run.ruined_metrics()) or any(run.is_under(name, RUINED_DB) for name in measured.judged)

    surer = {one: replace(repair, fix=repair.surest) for one, repair in repairs.items()}
    if is_ruined(measured.evaluated([repair.fix for repair in repairs.values()])):
        return repairs if is_ruined(measured.evaluated([repair.fix for repair in surer.values()])) else surer
    return repairs


def _evaluated_gains(
    measured: MeasuredScheme, candidate: Candidate, repairs: Mapping[Candidate, Repair]
) -> list[StatedGain] | None:
    """What `eval` shows with the fix alone, or else with all. None if that disproves what the first samples showed."""
    repair, before = repairs[candidate], measured.run
    views = [gain.view for gain in repair.gains]
    damaged = [one for one in views if one.kind != "whole" or before.is_under(one.tensor, THRESHOLDS_DB["whole"][0])]
    tensors = dict.fromkeys(view.tensor for view in damaged)
    for fixes in ([repair.fix], [one.fix for one in repairs.values()]) if damaged else ():
        if (after := measured.evaluated(fixes)) is None:
            return None
        # A whole tensor that is still noise has not gained, however much less of it there is.
        is_noise = any(after.is_under(name, THRESHOLDS_DB["whole"][1]) for name in tensors)
        found = sorted(tensor_gains(before, after, tensors), key=lambda gain: gain.figure != _SHOWS[damaged[0].kind])
        if (found or restores_a_metric(before, after)) and not (is_noise and len(fixes) < len(repairs)):
            gains = [*found, *metric_gains(before, after), *tensor_losses(before, after, [*tensors, *measured.judged])]
            return [gain.model_copy(update={"with_others": len(fixes) > 1}) for gain in gains]
    # A report has no figure for most slices, or for the sides of boxes.
    return [] if any(view.kind in ("slice", "sides") for view in damaged) else None


def _unconfirmed(
    measured: MeasuredScheme, candidate: Candidate, fix: Fix | None, measurer: FixMeasurer
) -> list[Finding]:
    """A fault for which there is no fix to try, or a certain one whose fix did not repair the outputs."""
    rows = [measured.statistics.outputs[name] for name in measured.ends if name in measured.statistics.outputs]
    if any(row.nonfinite for row in rows) and candidate.watched:
        return _findings(candidate, "error", "the outputs hold NaN or infinity", None)
    if fix is None:
        # With no fix to measure, the damage is known to be this fault's only if it starts in an output.
        in_output = any(measured.network.layer_of[name].name in candidate.evidence for name in measured.ends)
        severity: Severity = "error" if (in_output or candidate.certain) and _looks_damaged(measured) else "warning"
        return _findings(candidate, severity, "no setting of this target and config removes it", None)
    before, after = measurer.outcome([]), measurer.outcome([fix])
    wholes = [view for view in before.figures if view.kind == "whole"] if before else []
    helps = before and after and any(after.figures[view] > before.figures[view] + 3 for view in wholes)
    if not helps and not candidate.watched:
        return []
    effect = f"it does the outputs little harm on {len(measurer.samples)} samples"
    if any(measured.run.is_under(name, RUINED_DB) for name in measured.judged):
        effect = "its fix alone does not repair the outputs"
    return _findings(candidate, "warning", effect, fix)


def _findings(
    candidate: Candidate, severity: Severity, effect: str, fix: Fix | None, gains: Sequence[StatedGain] = ()
) -> list[Finding]:
    shown = list(candidate.evidence.items())[:_MOST_LAYERS]
    count = len(candidate.evidence)
    scope = f" (one of {count} such layers, fixed together)" if count > 1 and fix else ""
    common = {"kind": candidate.kind, "severity": severity, "fix": fix, "gains": list(gains)}
    return [
        Finding.model_validate({**common, "layer": layer, "message": f"{evidence}{scope}; {effect}."})
        for layer, evidence in shown
    ]
