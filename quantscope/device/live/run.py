"""What makes a live device's run more than its trace's: outputs on the whole set, and how the runtime behaved."""

from collections.abc import Iterator, Mapping

from quantscope.core import listing
from quantscope.device.live.outputs import OutputMatch
from quantscope.results import Row, Run
from quantscope.results.trace import Cause, DeviceSummary, TraceSummary


def as_device_run(
    traced: Run, device: DeviceSummary, matches: Mapping[str, OutputMatch], closing_fault: str | None = None
) -> Run:
    assert traced.trace

    def matched(row: Row) -> Row:
        match = matches.get(row.tensor)
        return row.model_copy(update={"matched_by": match.matched_by, "trace_layout": match.reading}) if match else row

    cause, answer = _answer(traced.trace, device)
    summary = {"samples": device.samples, "cause": cause, "answer": answer}
    return traced.model_copy(
        update={
            "source": "device",
            "layers": [matched(row) for row in traced.layers],
            "outputs": [matched(row) for row in traced.outputs],
            "trace": traced.trace.model_copy(update=summary),
            "device": device,
            "notes": [*traced.notes, *_notes(device, traced, closing_fault)],
        }
    )


def _answer(trace: TraceSummary, device: DeviceSummary) -> tuple[Cause, str]:
    if trace.cause == "inputs":
        return "inputs", f"{trace.answer} The runner got the baseline's inputs, so check how it converts them."
    if trace.cause not in ("quantization", "unknown"):
        return trace.cause, trace.answer
    start = "No layer is at fault while the layers are exposed, but without that"
    if worse := [one.name for one in device.changed_by_taps if one.is_worse_untapped]:
        return "unknown", f"{start} {listing(worse)} is clearly worse. Suspect what the runtime fuses."
    # Indices and detections change with one step of rounding, and have no SQNR to say for better or worse.
    if others := [one.name for one in device.changed_by_taps if None in (one.tapped_sqnr_db, one.untapped_sqnr_db)]:
        return "unknown", f"{start} {listing(others)} differs, so the layers cannot vouch for it. Go by its figures."
    return trace.cause, trace.answer


def _notes(device: DeviceSummary, traced: Run, closing_fault: str | None) -> Iterator[str]:
    if closing_fault:
        yield f"All samples were answered, and count, but {closing_fault}"
    for one in device.changed_by_taps:
        figures = ""
        if one.tapped_sqnr_db is not None and one.untapped_sqnr_db is not None:
            figures = f" ({one.tapped_sqnr_db:.1f} dB there, against {one.untapped_sqnr_db:.1f} dB without)"
        yield (
            f"With its layers exposed, the device gives another {one.name!r} on {one.samples} compared sample(s)"
            f"{figures}. The layers' rows are of that tapped model, and the outputs and metrics of the untapped one."
        )
    if traced.has_fp32_outputs:
        yield (
            "The outputs are those of fp32. If the device should run a quantized or fp16 model, "
            "it was given the wrong file, or fell back to float on the CPU."
        )
    if device.reused:
        yield f"The results on {device.reused:,} of the {device.samples:,} samples are from an earlier command."
