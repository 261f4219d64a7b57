"""Turns a trace's statistics and diagnosis into a report's rows."""

from collections.abc import Mapping

from quantscope.compare.comparison import RunStatistics
from quantscope.compare.rows import encoding_fields, figures, row_names
from quantscope.compare.statistics import ErrorStatistics
from quantscope.core import claim
from quantscope.device.diagnosis.diagnosis import Diagnosis
from quantscope.device.matching.layouts import Layout
from quantscope.device.matching.matched import MatchedTrace
from quantscope.results import Row

_FLOATS = {"float16": "fp16", "float32": "fp32"}


def trace_row_names(matched: MatchedTrace) -> dict[str, str]:
    """A layer's output has the layer's name, and any other tensor its own."""
    names = row_names(matched.network)
    taken = set(names.values())
    return names | {tensor: claim(tensor, taken) for tensor in matched.matches if tensor not in names}


def trace_rows(
    diagnosis: Diagnosis, statistics: RunStatistics, expected: RunStatistics | None
) -> tuple[list[Row], list[Row]]:
    """The rows of the layers and of the model's outputs. `expected` is the `expect` scheme on the same inputs."""
    matched, network = diagnosis.matched, diagnosis.matched.network
    names = trace_row_names(matched)
    tallies = diagnosis.expectation.tallies if diagnosis.expectation else {}

    def row(tensor: str, measured: ErrorStatistics, of_scheme: Mapping[str, ErrorStatistics]) -> Row:
        match, held, segment = matched.matches[tensor], matched.read(tensor, 0), matched.segment(tensor)
        encoding = match.entry.grid or held.encoding
        is_integer = bool(encoding and encoding.is_integer)
        layer, result = network.layer_of.get(tensor), diagnosis.results.get(tensor)
        precision = _FLOATS.get(held.codes.dtype.name)
        if encoding and is_integer:
            precision = encoding.format.name
        elif match.entry.step:
            precision = f"int{diagnosis.view.bits(tensor)}"
        return Row(
            name=names[tensor],
            nodes=[name for node in segment.nodes for name, _ in node.sources if name],
            op=layer.op if layer else segment.nodes[-1].op if segment.nodes else "Input",
            tensor=tensor,
            module=layer.module if layer else None,
            precision=precision,
            arithmetic="integer" if is_integer or match.entry.step else "float",
            dtype=held.codes.dtype.name,
            **encoding_fields(encoding),
            **figures(measured, tensor in network.data_dependent),
            local_sqnr_db=statistics.local[tensor].sqnr_db if tensor in statistics.local else None,
            trace_name=match.entry.name,
            matched_by=match.matched_by,
            doubtful=match.doubtful,
            trace_layout=None if match.layout in (None, Layout()) else str(match.layout),
            explained_sqnr_db=result.explained_db if result else None,
            expected_sqnr_db=of_scheme[tensor].sqnr_db if tensor in of_scheme else None,
            mismatched_codes=tallies[tensor].mismatched if tensor in tallies else None,
        )

    compared = (name for name in matched.matches if name in statistics.layers)
    layers = [row(name, statistics.layers[name], expected.layers if expected else {}) for name in compared]
    outputs = [row(name, one, expected.outputs if expected else {}) for name, one in statistics.outputs.items()]
    return layers, outputs
