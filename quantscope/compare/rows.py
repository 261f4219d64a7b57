"""Turns statistics into a report's rows."""

from collections.abc import Mapping
from typing import Any

from quantscope.compare.comparison import RunStatistics
from quantscope.compare.statistics import ErrorStatistics
from quantscope.core import Encoding, claim
from quantscope.model import Network
from quantscope.quant import Plan
from quantscope.results import LayerArithmetic, Row


def figures(statistics: ErrorStatistics, data_dependent: bool = False, hidden_nonfinite: int = 0) -> dict[str, Any]:
    """The fields of a row that are measured."""
    status = statistics.status
    if (hidden_nonfinite or statistics.nonfinite) and not statistics.misshapen:
        status = "nonfinite"
    elif data_dependent:
        status = "data_dependent"
    axis, channel, channel_db = statistics.worst_on_any_axis or (None, None, None)
    sample_db, sample = (None if statistics.sqnr_db is None else statistics.worst_sample) or (None, None)
    has_signal = statistics.status != "zero_reference"
    is_real = not statistics.is_integer and statistics.elements and not statistics.misshapen
    return {
        "status": status,
        "samples": statistics.samples,
        "sqnr_db": statistics.sqnr_db,
        "cosine": statistics.cosine,
        "within_tolerance_pct": statistics.percent(statistics.within) if has_signal else None,
        "within_tolerance_ceiling_pct": statistics.percent(statistics.within_if_rounded) if has_signal else None,
        "max_abs_error": statistics.max_abs_error,
        "worst_channel": channel,
        "worst_channel_axis": axis,
        "worst_channel_sqnr_db": channel_db,
        "worst_sample": sample,
        "worst_sample_sqnr_db": sample_db,
        "clipped_pct": statistics.percent(statistics.clipped),
        "masked_pct": 100 * statistics.masked / statistics.elements if is_real else None,
        "equal_pct": 100 * statistics.equal / statistics.elements
        if statistics.is_integer and statistics.elements
        else None,
        "nonfinite_values": statistics.nonfinite + hidden_nonfinite,
    }


def encoding_fields(encoding: Encoding | None) -> dict[str, Any]:
    """A float tensor has no scale or zero point."""
    if encoding is None or not encoding.is_integer:
        return {"scale": None, "zero_point": None}
    return {"scale": encoding.scale.tolist(), "zero_point": encoding.zero_point.tolist()}


def row_names(network: Network) -> dict[str, str]:
    """A unique name for each tensor's row: its layer's, numbered from a layer's second output on."""
    taken = {layer.name for layer in network.layers}
    names = {}
    for layer in network.layers:
        names[layer.tensor] = layer.name
        for number, tensor in enumerate(layer.outputs[1:], 1):
            names[tensor] = claim(f"{layer.name}:{number}", taken)
    return names


def scheme_rows(
    plan: Plan, statistics: RunStatistics, arithmetic: Mapping[str, LayerArithmetic]
) -> tuple[list[Row], list[Row]]:
    """The rows of the layers, and those of the model's outputs."""
    network, names = plan.network, row_names(plan.network)

    def layer_row(tensor: str, measured: ErrorStatistics) -> Row:
        layer, encoding = network.layer_of[tensor], plan.encodings[tensor]
        planned = plan.by_name[layer.name]
        hidden = sum(statistics.nonfinite[name] for name in (*network.inner_tensors(layer), tensor))
        return Row(
            name=names[tensor],
            nodes=layer.node_names,
            module=layer.module,
            op=layer.op,
            tensor=tensor,
            precision=planned.precision.name,
            arithmetic=arithmetic[layer.name],
            dtype=encoding.type_name,
            **encoding_fields(encoding),
            **figures(measured, tensor in network.data_dependent, hidden),
            local_sqnr_db=statistics.local[tensor].sqnr_db if tensor in statistics.local else None,
            weight_sqnr_db=plan.weight_sqnr_db(planned),
            accumulator_overflows=statistics.overflows[layer.name] if arithmetic[layer.name] == "integer" else None,
        )

    layers = [layer_row(name, statistics.layers[name]) for name in network.layer_of if name in statistics.layers]
    outputs = [
        layer_row(name, measured) if name in network.layer_of else unquantized_output_row(network, name, measured)
        for name, measured in statistics.outputs.items()
    ]
    return layers, outputs


def unquantized_output_row(network: Network, tensor: str, measured: ErrorStatistics) -> Row:
    """For an output that is no layer's, such as a class index."""
    node = network.graph.producers.get(tensor)
    return Row(
        name=tensor,
        nodes=[name for name, _ in node.sources if name] if node else [],
        op=node.op if node else "Constant" if tensor in network.graph.constants else "Input",
        tensor=tensor,
        precision=None,
        arithmetic="float",
        dtype=network.dtypes[tensor].name,
        **encoding_fields(None),
        **figures(measured, tensor in network.data_dependent),
    )
