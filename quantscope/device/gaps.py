"""What a trace holds and no layer check has vouched for. Any of it keeps the answer from being `quantization`."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantscope.device.diagnosis.diagnosis import Diagnosis, coverage
from quantscope.device.diagnosis.symptoms import listing
from quantscope.device.matching.forecast import computes
from quantscope.device.matching.layouts import layouts_between
from quantscope.results import Row
from quantscope.results.trace import TWICE_THE_NOISE_DB

_LITTLE_COVERAGE = 0.5
# Errors this small say nothing about a device.
_HARMLESS_DB = 60.0
# Rounding flips some of an output's integers, but seldom a fifth.
_LEAST_EQUAL_PCT = 80.0
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def find_gaps(
    diagnosis: Diagnosis, layers: Sequence[Row], outputs: Sequence[Row], missing_outputs: Sequence[str]
) -> Iterator[str]:
    """Each as a clause about the trace."""
    if (share := coverage(diagnosis.matched)) < _LITTLE_COVERAGE:
        yield f"it holds only {share:.0%} of the layers"
    if missing_outputs:
        yield f"it lacks the output(s) {listing(missing_outputs)}"
    if any(row.status == "shape_mismatch" for row in layers):
        yield "some tensors have the wrong shape"
    if any(row.doubtful for row in layers):
        yield "some matches are doubtful"
    if any(result.is_blind for result in diagnosis.results.values()):
        yield "some layers are too coarse to judge"
    if strays := list(_stray_tensors(diagnosis)):
        yield f"the tensor(s) {listing(strays)} match no layer"
    if unconfirmed := list(_unconfirmed_outputs(diagnosis)):
        yield f"the output(s) {listing(unconfirmed)} cannot be judged, and differ from their replay"
    if any((row.max_abs_error or 0) > _LARGEST_FLOAT32 for row in (*layers, *outputs)):
        yield "some values are beyond the range of float32"
    judged = {row.tensor: row for row in layers}
    if any(_is_worse_later(row, judged[row.tensor]) for row in outputs if row.tensor in judged):
        yield "the outputs are worse on the samples that were not judged"
    partly = (row for row in outputs if row.samples > len(diagnosis.view.positions))
    if flipped := [row.name for row in partly if row.equal_pct is not None and row.equal_pct < _LEAST_EQUAL_PCT]:
        yield f"many values of {listing(flipped)} are wrong, and not all samples were judged"


def _stray_tensors(diagnosis: Diagnosis) -> Iterator[str]:
    """Entries that fit nothing, although a computing layer that they could hold has no match."""
    matched, network = diagnosis.matched, diagnosis.matched.network
    absent = [layer for layer in network.layers if layer.tensor not in matched.matches and not matched.holds(layer)]
    # A mask alone is zero wherever it is compared, so it has no values to be matched by.
    masks = {network.shapes[one.tensor] for one in absent if one.tensor in network.mask_levels and len(one.inputs) < 2}
    lacking = [one.tensor for one in absent if computes(one) and one.tensor not in network.data_dependent]
    for entry in (entry for entry in matched.trace.entries if entry.name in matched.strays):
        # Codes without a scale were never looked at. Any other stray is no layer's that later tensors vouch for.
        wanted = lacking if entry.name in matched.unscaled else (one for one in lacking if one not in matched.vouched)
        stored, shapes = entry.read(0).codes.shape, {network.shapes[name] for name in wanted} - masks
        layouts = (layout for shape in shapes for layout in layouts_between(stored, shape, entry.layout))
        if any(layout.multiple == 1 or len(stored) > 1 for layout in layouts):
            yield entry.name


def _unconfirmed_outputs(diagnosis: Diagnosis) -> Iterator[str]:
    """Outputs that are not judged, such as indices and detections, and do not follow from the device's tensors."""
    matched, view = diagnosis.matched, diagnosis.view
    for name in matched.network.graph.outputs:
        if name not in matched.matches or name in matched.cuts:
            continue
        segment = matched.segment(name)
        for position in view.positions:
            replayed, held = segment.run(view.inputs(segment, position))[name], matched.read(name, position)
            step = float(held.encoding.scale.max()) if held.encoding and held.encoding.is_integer else 0.0
            values, rtol = held.dequantize(), 1e-3 if replayed.dtype.kind == "f" else 0
            if values.size != replayed.size or not np.allclose(values.ravel(), replayed.ravel(), rtol, step):
                yield name
                break


def _is_worse_later(output: Row, judged: Row) -> bool:
    """Whether it is clearly worse over all samples than on the judged ones, and than its scheme is on all."""
    if output.sqnr_db is None or judged.sqnr_db is None:
        return False
    usual = judged.sqnr_db if output.expected_sqnr_db is None else min(judged.sqnr_db, output.expected_sqnr_db)
    return output.sqnr_db < min(usual - TWICE_THE_NOISE_DB, _HARMLESS_DB)
