"""What makes a live device's run more than its trace's: outputs on the whole set, and how the runtime behaved."""

from collections.abc import Iterator, Mapping

from quantscope.core import listing
from quantscope.device.live.outputs import OutputMatch
from quantscope.results import Row, Run
from quantscope.results.trace import DeviceSummary, TappedOutput

# Twice the noise.
_WORSE_DB = 3.0
# No 16-bit format comes this close to fp32.
_FLOAT32_DB = 100.0


def as_device_run(traced: Run, device: DeviceSummary, matches: Mapping[str, OutputMatch], expected: Run | None) -> Run:
    """`expected` is the run of the scheme that the device is held against."""
    assert traced.trace
    predicted = {row.tensor: row.sqnr_db for row in expected.outputs} if expected else {}

    def matched(row: Row) -> Row:
        match = matches.get(row.tensor)
        return row.model_copy(update={"matched_by": match.matched_by, "trace_layout": match.reading}) if match else row

    outputs = [
        matched(row).model_copy(update={"expected_sqnr_db": predicted.get(row.tensor)}) for row in traced.outputs
    ]
    cause, answer = traced.trace.cause, traced.trace.answer
    worse = [one.name for one in device.changed_by_taps if _is_worse_untapped(one)]
    if worse and cause in ("quantization", "unknown"):
        cause = "unknown"
        answer = (
            f"No layer is at fault while the layers are exposed, but without that {listing(worse)} is clearly worse. "
            "Suspect what the runtime fuses."
        )
    summary = {"samples": device.samples, "cause": cause, "answer": answer}
    return traced.model_copy(
        update={
            "source": "device",
            "layers": [matched(row) for row in traced.layers],
            "outputs": outputs,
            "trace": traced.trace.model_copy(update=summary),
            "device": device,
            "notes": [*traced.notes, *_notes(device, outputs)],
        }
    )


def _is_worse_untapped(output: TappedOutput) -> bool:
    if output.tapped_sqnr_db is None or output.untapped_sqnr_db is None:
        return True
    return output.untapped_sqnr_db < min(output.tapped_sqnr_db - _WORSE_DB, _FLOAT32_DB)


def _notes(device: DeviceSummary, outputs: list[Row]) -> Iterator[str]:
    for one in device.changed_by_taps:
        figures = ""
        if one.tapped_sqnr_db is not None and one.untapped_sqnr_db is not None:
            figures = f" ({one.tapped_sqnr_db:.1f} dB there, against {one.untapped_sqnr_db:.1f} dB without)"
        yield (
            f"With its layers exposed, the device gives another {one.name!r} on {one.samples} compared sample(s)"
            f"{figures}. The layers' rows are of that tapped model, and the outputs and metrics of the untapped one."
        )
    reals = [row for row in outputs if row.equal_pct is None]
    if reals and all(row.status == "exact" or (row.sqnr_db or 0) > _FLOAT32_DB for row in reals):
        yield (
            "The outputs are those of fp32. If the device should run a quantized or fp16 model, "
            "it was given the wrong file, or fell back to float on the CPU."
        )
    if device.reused:
        yield f"The results on {device.reused:,} of the {device.samples:,} samples are from an earlier command."
