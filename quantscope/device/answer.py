"""The one-paragraph answer for a trace, and the notes on what it cannot show."""

from collections.abc import Iterator, Mapping, Sequence

from quantscope.device.diagnosis.diagnosis import Diagnosis
from quantscope.device.diagnosis.expect import Expectation
from quantscope.device.diagnosis.layer_check import LayerResult
from quantscope.device.diagnosis.rounding import describe_rules
from quantscope.device.diagnosis.symptoms import listing
from quantscope.device.findings import is_only_dumped_wrong, may_be_a_fault
from quantscope.device.gaps import find_gaps
from quantscope.device.matching.matching import NO_SCALE
from quantscope.results import Finding, Row
from quantscope.results.trace import Cause

_NOTABLE_CLIPPING_PCT = 0.01


def answer(
    diagnosis: Diagnosis,
    findings: Sequence[Finding],
    layers: Sequence[Row],
    outputs: Sequence[Row],
    missing_outputs: Sequence[str],
    samples: int,
) -> tuple[Cause, str]:
    def at(*kinds: str) -> list[str]:
        return list(dict.fromkeys(str(finding.layer) for finding in findings if finding.kind in kinds))

    faults = at("device_fault", "nonfinite")
    if at("input_mismatch"):
        also = f" The device also miscomputes {listing(faults)}." if faults else ""
        if may_be_a_fault(diagnosis):
            return "inputs", f"The device had other inputs, or miscomputes before its first dumped tensor.{also}"
        return "inputs", f"The device did not run on these inputs.{also}"
    if at("model_mismatch") and not faults:
        return "model", "The model differs: the device computes properly, but with other weights than this file's."
    if faults and all(finding.severity != "error" for finding in findings):
        return "device", f"The device seems to be at fault, at {listing(faults)}, but the match there is doubtful."
    if faults:
        return (
            "device",
            f"The device is at fault, at {listing(faults)}. Other layers only inherit the error.{_doubt(diagnosis)}",
        )
    if at("encoding_mismatch"):
        return "encodings", "No layer miscomputes, but the device does not use the expected scheme's encodings."

    judged, compared = diagnosis.results, len(diagnosis.view.positions)
    # The local error of these is that of a wrong file.
    spoilt = {name for name, result in judged.items() if result.blame or result.bypasses}
    source = _largest_error([row for row in layers if row.tensor not in spoilt])
    if compared < samples:
        source += (
            f" Only the first {compared} of {samples} samples were judged: for all, set `compare.samples: all`, "
            "or give `quantscope compare` the flag `--samples all`."
        )
    if reasons := list(find_gaps(diagnosis, layers, outputs, missing_outputs)):
        return "unknown", f"No fault shows, but the trace cannot rule one out: {'; '.join(reasons)}.{source}"
    return "quantization", f"No device fault: every layer's own error is within what quantization explains.{source}"


def _doubt(diagnosis: Diagnosis) -> str:
    """What to rule out before blaming the vendor for most layers. It clears none of them."""
    results = diagnosis.results
    if any(result.blame == "model" for result in results.values()):
        return " It also has other weights than this model."
    weighted = [name for name in results if diagnosis.matched.weighted_layers(name)]
    if sum(results[name].blame == "device" and not results[name].remark for name in weighted) > max(
        len(weighted) / 2, 1
    ):
        return " Most layers with weights are off, so first check that the dump is from this very model."
    return ""


def _largest_error(layers: Sequence[Row]) -> str:
    row = min(
        (row for row in layers if row.local_sqnr_db is not None), key=lambda row: row.local_sqnr_db or 0, default=None
    )
    if row is None or row.status == "exact":
        return ""
    clipped = row.clipped_pct or 0
    saturates = f", where {clipped:.3g}% of values are out of range" if clipped >= _NOTABLE_CLIPPING_PCT else ""
    return f" The largest is at {row.name} ({row.local_sqnr_db:.1f} dB){saturates}."


def notes(diagnosis: Diagnosis, names: Mapping[str, str]) -> Iterator[str]:
    matched, results = diagnosis.matched, diagnosis.results
    yield from matched.trace.warnings
    if unscaled := matched.unscaled:
        yield f"{len(unscaled)} tensor(s) hold integers with no scale, and were not compared: {listing(unscaled)}."
        yield NO_SCALE
    if matched.borrowed:
        yield (
            f"{len(matched.borrowed)} tensor(s) hold codes with no scale, and were read with the expected scheme's. "
            "A device that uses other scales shows as faulty."
        )
    if diagnosis.view.gains:
        yield (
            f"{len(diagnosis.view.gains)} tensor(s) carry a gain for each channel that the next layers undo, as after "
            "equalization. Their figures are those with the fitted gains divided out."
        )
    for rewrite in dict.fromkeys(one.remark for one in results.values() if one.remark and not one.blame):
        layers = [names[name] for name, one in results.items() if one.remark == rewrite and not one.blame]
        yield f"{len(layers)} layer(s) differ from their replay as {rewrite} would explain: {listing(layers)}."
    for name, result in results.items():
        if result.blame == "inputs" and is_only_dumped_wrong(diagnosis, name):
            yield (
                f"The trace's copy of {names[name]} is not the given input, but the next layers agree with the given "
                "one. The device may fold its preprocessing into them, or the file is stale."
            )
    if diagnosis.expectation:
        yield from _expectation_notes(diagnosis.expectation, results, names)


def _expectation_notes(
    expectation: Expectation, results: Mapping[str, LayerResult], names: Mapping[str, str]
) -> Iterator[str]:
    if others := [names[name] for name in expectation.reweighted]:
        yield (
            f"{len(others)} layer(s) are nearer to the fp32 weights than to the scheme's, so the device rounds its "
            f"weights in another way. They were judged as without `expect`: {listing(others)}."
        )
    sound = (name for name in expectation.tallies if name not in expectation.reweighted and not results[name].blame)
    tallies = [expectation.tallies[name] for name in sound]
    if not expectation.plan.target.bit_exact and (moved := sum(tally.mismatched for tally in tallies)):
        codes, steps = sum(tally.codes for tally in tallies), max(tally.largest for tally in tallies)
        yield (
            f"{moved / codes:.2%} of the sound layers' codes ({moved:,} of {codes:,}) differ from the scheme's, "
            f"by up to {steps} step(s). The target is not bit-exact, so a healthy device may differ a little."
        )
    if expectation.rounding:
        yield describe_rules(expectation.rounding)
