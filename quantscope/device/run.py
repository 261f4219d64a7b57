"""Puts one trace's rows, findings and answer together as a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from quantscope.compare.measure import Measurements
from quantscope.config.root import BASELINE
from quantscope.device import findings as wording
from quantscope.device.answer import answer, notes
from quantscope.device.diagnosis.diagnosis import Diagnosis, coverage
from quantscope.device.diagnosis.reference import find_differences, reference_note, with_departures
from quantscope.device.reproducer import write_reproducer
from quantscope.device.rows import trace_row_names, trace_rows
from quantscope.device.traces import OpenedTrace
from quantscope.results import Finding, Run
from quantscope.results.trace import TraceSummary, UnmatchedTensor
from quantscope.vendors.native.writer import file_safe

_MAX_REPRODUCERS = 10


def describe_trace(
    name: str,
    trace: OpenedTrace,
    diagnosis: Diagnosis,
    reference: Diagnosis | None,
    measured: Measurements,
    seed: int,
    folder: Path | None,
    uneven: Sequence[Finding],
    expected: Run | None = None,
) -> Run:
    """Reproducers go into `folder`, where there is one.

    `expected` is the `expect` scheme's run, where `measured` has that scheme on only some of the samples.
    """
    matched, names = trace.matched, trace_row_names(diagnosis.matched)
    differences = find_differences(matched, reference.matched, diagnosis.view.positions) if reference else {}
    if reference:
        diagnosis = with_departures(diagnosis, reference, differences, str(trace.reference))
    layers, outputs = trace_rows(diagnosis, measured.statistics[name], measured.statistics.get(trace.expect or ""))
    if expected:
        predicted = {row.tensor: row.sqnr_db for row in expected.outputs}
        outputs = [row.model_copy(update={"expected_sqnr_db": predicted.get(row.tensor)}) for row in outputs]
    faults, reproducers = _faults(name, diagnosis, names, folder)
    findings = [
        *wording.input_findings(diagnosis, names),
        *wording.model_findings(diagnosis, names),
        *wording.nonfinite_findings(diagnosis, layers, outputs),
        *faults,
        *wording.encoding_findings(diagnosis, layers, str(trace.expect)),
    ]
    findings.sort(key=lambda finding: finding.severity != "error")

    scored = {row.tensor for row in (*layers, *outputs)}
    missing_outputs = [output for output in matched.network.graph.outputs if output not in scored]
    cause, text = answer(diagnosis, findings, layers, outputs, missing_outputs, len(trace.dataset))
    absent = f"the {'reference trace' if reference else 'baseline'} lacks it"
    unscored = {
        match.entry.name: absent if matched.network.dtypes[tensor].kind == "f" else "it is an integer input"
        for tensor, match in matched.matches.items()
        if tensor not in scored
    }
    first_difference = next(iter(differences), None)
    summary = TraceSummary(
        format=matched.trace.format,
        samples=len(matched.samples),
        compared=len(diagnosis.view.positions),
        cause=cause,
        answer=text,
        coverage_pct=100 * coverage(matched),
        unmatched_tensors=[
            UnmatchedTensor(name=key, reason=why) for key, why in {**matched.unmatched, **unscored}.items()
        ],
        unmatched_layers=[layer.name for layer in matched.network.layers if layer.tensor not in scored],
        missing_outputs=missing_outputs,
        unjudged_layers=[names[tensor] for tensor, result in diagnosis.results.items() if result.is_blind],
        rescaled_layers=[names[tensor] for tensor in diagnosis.matched.cuts if tensor in diagnosis.view.gains],
        reproducers=reproducers,
        expect=trace.expect,
        rounding=diagnosis.expectation.rounding if diagnosis.expectation else {},
        reference=trace.reference,
        first_difference=names[first_difference] if first_difference else None,
    )
    remarks = list(notes(diagnosis, names))
    if reference:
        remarks.append(reference_note(str(trace.reference), differences, names))
    return Run(
        source="trace",
        layers=layers,
        outputs=outputs,
        metrics=trace.scorer.summarize(
            measured.records[name], measured.records[BASELINE], seed=seed, sampling=trace.sampling
        ),
        findings=[*findings, *uneven],
        basis=measured.basis(name, trace.sampling),
        notes=[*remarks, *trace.notes],
        trace=summary,
    )


def _faults(
    run: str, diagnosis: Diagnosis, names: Mapping[str, str], folder: Path | None
) -> tuple[list[Finding], dict[str, str]]:
    """In execution order, and the folder of each one's reproducer."""
    findings = []
    reproducers: dict[str, str] = {}
    for tensor in (tensor for tensor, result in diagnosis.results.items() if result.blame == "device"):
        message, name = wording.fault_message(diagnosis, tensor), names[tensor]
        if folder and len(reproducers) < _MAX_REPRODUCERS and diagnosis.matched.segment(tensor).nodes:
            reproducers[name] = f"reproducers/{run}/{len(reproducers) + 1}_{file_safe(name)}"
            write_reproducer(folder / reproducers[name], diagnosis, tensor, message)
            message += f" To send to the vendor: {reproducers[name]}/"
        is_doubtful = diagnosis.matched.matches[tensor].doubtful
        findings.append(
            Finding(kind="device_fault", severity="warning" if is_doubtful else "error", layer=name, message=message)
        )
    return findings, reproducers
