"""Words a trace's diagnosis as findings, worst first."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantscope.device.diagnosis.diagnosis import Diagnosis
from quantscope.device.diagnosis.layer_check import LayerResult
from quantscope.device.diagnosis.symptoms import listing
from quantscope.device.matching.layouts import squeezed
from quantscope.device.matching.matched import MatchedTrace
from quantscope.results import Finding, Row

_LISTED_ENCODINGS = 5
_DAMAGE_DB = 1.0
_INTEGER_KERNEL_DB = 20.0


def _decibels(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.1f} dB"


def input_findings(diagnosis: Diagnosis, names: Mapping[str, str]) -> list[Finding]:
    """At most one: wrong inputs are one mistake, however many layers read them."""
    advice = "Until the inputs are the device's, the figures against the baseline mean nothing."
    for tensor, position in _wrong_integer_inputs(diagnosis):
        message = f"The device's {tensor!r} is not the inputs' on sample {diagnosis.matched.trace.samples[position]}."
        return [Finding(kind="input_mismatch", severity="error", layer=None, message=f"{message} {advice}")]
    for tensor, result in diagnosis.results.items():
        if result.blame != "inputs" or is_only_dumped_wrong(diagnosis, tensor):
            continue
        samples = [diagnosis.matched.trace.samples[position] for position in result.excess.samples]
        some = f" on sample(s) {listing(samples)}" if 0 < len(samples) < len(diagnosis.view.positions) else ""
        cause = result.remark or "Most likely it had other samples, or other preprocessing."
        if may_be_a_fault(diagnosis):
            cause += " The trace has no copy of the input, so a fault up to this layer cannot be ruled out."
        message = (
            f"The device's first tensor does not follow from the given inputs{some}: it is at "
            f"{_decibels(result.measured_db)} where quantization explains {_decibels(result.explained_db)}. "
            f"{cause} {advice}"
        )
        return [Finding(kind="input_mismatch", severity="error", layer=names[tensor], message=message)]
    return []


def model_findings(diagnosis: Diagnosis, names: Mapping[str, str]) -> list[Finding]:
    """At most one."""
    layers = [names[tensor] for tensor, result in diagnosis.results.items() if result.blame == "model"]
    message = (
        f"{len(layers)} layer(s) do not have this model's weights: {listing(layers)}. Where the trace has enough "
        "values to tell, other weights give their results to within rounding. Give the very model that was "
        "compiled. If it is this one, the compiler changed the weights: give its scheme as `expect`."
    )
    return [Finding(kind="model_mismatch", severity="error", layer=layers[0], message=message)] if layers else []


def may_be_a_fault(diagnosis: Diagnosis) -> bool:
    """Whether the inputs are blamed only because the trace has no earlier tensor to clear them."""
    blamed = (name for name, result in diagnosis.results.items() if result.blame == "inputs")
    first = next((name for name in blamed if not is_only_dumped_wrong(diagnosis, name)), None)
    if first is None or diagnosis.results[first].remark or any(_wrong_integer_inputs(diagnosis)):
        return False
    return diagnosis.matched.segment(first).has_weights


def _wrong_integer_inputs(diagnosis: Diagnosis) -> Iterator[tuple[str, int]]:
    matched = diagnosis.matched
    unjudged = matched.matches.keys() - matched.cuts.keys()
    for spec in (spec for spec in matched.network.graph.inputs if spec.name in unjudged):
        for position in range(len(matched.samples)):
            held, given = matched.read(spec.name, position).dequantize(), matched.feed(position)[spec.name]
            if squeezed(held.shape) != squeezed(given.shape) or not np.array_equal(held.ravel(), given.ravel()):
                yield spec.name, position


def is_only_dumped_wrong(diagnosis: Diagnosis, tensor: str) -> bool:
    """Whether later layers computed as if the tensor were right."""
    return any(tensor in result.bypasses for result in diagnosis.results.values())


def fault_message(diagnosis: Diagnosis, tensor: str) -> str:
    result, match = diagnosis.results[tensor], diagnosis.matched.matches[tensor]
    segment = diagnosis.matched.segment(tensor)
    layers = len(segment.layers)
    parts = [
        f"Computed from the device's own inputs, {match.entry.name!r} is at {_decibels(result.measured_db)} "
        f"where quantization explains {_decibels(result.explained_db)}.",
        result.remark or _where(diagnosis, result),
    ]
    if is_only_dumped_wrong(diagnosis, tensor):
        parts.append(
            "Later layers computed as if it were right, so suspect its recorded scale, its layout or a stale file."
        )
    if not diagnosis.view.gains.keys().isdisjoint(segment.sources):
        parts.append("Its input has fitted gains, so a wrong scale may also be the previous layer's.")
    is_float = not any(map(diagnosis.view.bits, (tensor, *segment.sources)))
    if is_float and segment.has_weights and not result.remark and (result.measured_db or 0) > _INTEGER_KERNEL_DB:
        parts.append("If the runtime computes this float layer on integers by design, give its scheme as `expect`.")
    if layers > 1:
        parts.append(f"The trace lacks the tensors in between, so the fault is in one of this row's {layers} layers.")
    if match.doubtful:
        parts.append("The match is doubtful: confirm it with `map`.")
    return " ".join(filter(None, parts))


def _where(diagnosis: Diagnosis, result: LayerResult) -> str | None:
    excess = result.excess
    if 0 < len(excess.samples) < len(diagnosis.view.positions) / 2:
        return f"It shows on sample(s) {listing([diagnosis.matched.trace.samples[one] for one in excess.samples])}."
    if excess.channels:
        return f"The worst channels are {listing(excess.channels)}."
    return f"It shows on the border ({listing(excess.edges)})." if excess.edges and not excess.whole else None


def nonfinite_findings(diagnosis: Diagnosis, layers: Sequence[Row], outputs: Sequence[Row]) -> Iterator[Finding]:
    """One for each tensor that has NaN or infinity although its inputs have none."""
    matched = diagnosis.matched
    rows = {row.tensor: row for row in (*outputs, *layers) if row.nonfinite_values}
    reached: set[str] = set()
    for tensor in matched.matches:
        is_inherited = bool(reached) and not reached.isdisjoint(matched.segment(tensor).sources)
        if tensor in rows or is_inherited:
            reached.add(tensor)
        if tensor not in rows or is_inherited:
            continue
        is_judged = any(row.tensor == tensor and row.nonfinite_values for row in layers)
        message = (
            f"The device's {rows[tensor].trace_name!r} holds {rows[tensor].nonfinite_values:,} NaN or infinite "
            f"value(s) where the baseline has none. {_first_nonfinite(matched, tensor, is_judged)} "
            f"In all, {len(rows)} tensor(s) of the trace have some."
        )
        yield Finding(kind="nonfinite", severity="error", layer=rows[tensor].name, message=message)


def _first_nonfinite(matched: MatchedTrace, tensor: str, is_judged: bool) -> str:
    for position, sample in enumerate(matched.trace.samples):
        values = matched.read(tensor, position).dequantize()
        masks = np.isneginf(values) & (tensor in matched.network.mask_levels)
        if len(places := np.argwhere(~np.isfinite(values) & ~masks)):
            return f"The first is {values[tuple(places[0])]} at {places[0].tolist()} on sample {sample}."
    return "All are minus infinity." if is_judged else "None is in the runs whose layers were compared."


def encoding_findings(diagnosis: Diagnosis, rows: Sequence[Row], scheme: str) -> Iterator[Finding]:
    mismatches = diagnosis.expectation.mismatches if diagnosis.expectation else {}
    wrong = [row for row in rows if row.tensor in mismatches]
    is_general = len(wrong) > _LISTED_ENCODINGS
    for row in wrong[:1] if is_general else wrong:
        message = f"{mismatches[row.tensor]} Codes are not counted where encodings differ."
        if is_general:
            message = f"{len(wrong)} tensors are not encoded as in the scheme {scheme}; this is the first. {message}"
        has_cost = any(
            one.sqnr_db is not None and one.sqnr_db < (one.expected_sqnr_db or 0) - _DAMAGE_DB
            for one in (wrong if is_general else [row])
        )
        yield Finding(
            kind="encoding_mismatch", severity="error" if has_cost else "warning", layer=row.name, message=message
        )
