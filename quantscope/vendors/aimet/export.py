"""A plan as a float model, and the encodings of its tensors by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantscope.core import Array, Encoding, Tensor
from quantscope.core.formats import INT8
from quantscope.model import Graph, GraphEdit, Node, operators
from quantscope.model.recompose import as_one_node, gain_and_offset
from quantscope.quant import LayerPlan, Plan
from quantscope.quant.grid import Grid
from quantscope.vendors.aimet.placement import KEEPS_GRID, is_centred, place_activations
from quantscope.vendors.exporters import ExportRequest, WrittenFiles

FORMAT = "aimet"
_GAIN_FOLLOWS_OUTPUT = {"GroupNormalization", "InstanceNormalization", "RMSNormalization"}


def write(request: ExportRequest) -> WrittenFiles:
    plan = request.plan
    request.refuse("The AIMET export", "bf16", "block_size")
    graph, constants = with_named_encodings(plan, for_aimet=True)
    placement = place_activations(plan)
    added, rounded = _float_constants(graph, plan, constants)
    constants |= added
    gains = _norm_gains(graph, placement.encodings, constants)
    constants |= gains
    channels = _weight_channels(graph, constants)
    graph, bounds = _with_encoded_bounds(graph, placement.encodings)
    constants |= bounds
    activations = {name: _channels(one, name in placement.symmetric) for name, one in placement.encodings.items()}
    # To AIMET, a constant that is no weight is an activation.
    activations |= {name: _channels(one, False) for name, one in constants.items() if name not in channels}
    graph = _with_places_for_new_widths(graph, activations)
    graph = _with_untied_concats(graph, placement.holders, activations)
    weights = {
        name: _channels(constants[name], name not in gains and is_centred(constants[name]), count)
        for name, count in channels.items()
    }
    written = request.save_model(graph, "model_aimet.onnx")
    contents: dict[str, Any] = {"version": "0.6.1", "activation_encodings": activations, "param_encodings": weights}
    if single := _with_one_channel(graph, weights):
        written.notes.append(f"The encodings have version 1.0.0: 0.6.1 cannot mark {min(single)!r} as per channel.")
        listed = [[_in_version_1(*item, single) for item in part.items()] for part in (activations, weights)]
        contents = dict(zip(contents, ("1.0.0", *listed), strict=True))
    written.files.append(request.save_json(contents, "model_aimet.encodings"))
    written.tool = "aimet"
    written.notes.append(
        "The encodings belong to model_aimet.onnx, which has BatchNorm folded and the repairs applied."
    )
    others = {name: one for name, one in weights.items() if name not in gains}
    types = ({(one[0]["dtype"], one[0]["bitwidth"]) for one in part.values()} for part in (activations, others))
    if any(len(part) > 1 for part in types):
        written.notes.append(
            "The encodings mix widths, and a new simulation has one. Give its quantizers the file's precisions before "
            "a strict load, as quantscope/vendors/aimet/run_model.py does, or load with strict=False."
        )
    written.warnings += _warnings(plan, placement.encodings, [*placement.changed, *rounded])
    return written


def _float_constants(graph: Graph, plan: Plan, held: Mapping[str, Encoding]) -> tuple[dict[str, Encoding], list[str]]:
    """Encodings for gains and operands that the plan keeps in float and AIMET does not, and the layers that change."""
    encodings, changed = {}, []
    for planned in plan.layers:
        node = graph.producers.get(planned.layer.tensor)
        if node is None or not planned.precision.is_integer or node.kind not in {"Div", "Pow", *operators.NORMS}:
            continue
        format = INT8 if node.kind in operators.NORMS else planned.precision.activations
        for name in node.inputs[:2]:
            values = graph.constants.get(name)
            if values is not None and name not in held and values.dtype == np.float32 and np.isfinite(values).all():
                encodings[name] = Grid(format, symmetric=False).encode(values.min(initial=0), values.max(initial=0))
                changed += [planned.layer.name] * (values.size > 1)
    return encodings, changed


def _with_encoded_bounds(graph: Graph, encoded: Mapping[str, Encoding]) -> tuple[Graph, dict[str, Encoding]]:
    """AIMET quantizes a Clip's bounds. Each gets a copy, on a grid that holds it exactly."""
    edit, encodings = GraphEdit(graph), dict[str, Encoding]()
    for node in graph.nodes:
        source = encoded.get(node.outputs[0])
        if node.kind == "Clip" and source and source.is_integer:
            bounds = {name: graph.constants[name] for name in node.inputs[1:] if name in graph.constants}
            copies = {name: edit.constant(name, value) for name, value in bounds.items()}
            grid = Grid(source.format, symmetric=False)
            encodings |= {copies[name]: grid.encode(value, value) for name, value in bounds.items()}
            edit.replaced[node] = [node.renamed(copies)]
    return edit.finish().pruned(), encodings


def _with_untied_concats(graph: Graph, holders: Mapping[str, str], entries: dict[str, list[dict[str, Any]]]) -> Graph:
    """AIMET gives a Concat's inputs its output's encoding. One that has another is first multiplied by 1.

    The product is then what AIMET ties, and rounding it is the plan's requantization. `entries` gains the new tensors.
    """
    edit = GraphEdit(graph)
    for node in graph.nodes:
        joined, copies = entries.get(node.outputs[0]) if node.kind == "Concat" else None, {}
        steps = []
        for name in dict.fromkeys(node.inputs):
            if joined and joined[0]["dtype"] == "int" and entries.get(holders.get(name, name)) != joined:
                copies[name] = edit.name(f"{name}#joined")
                entries[copies[name]] = joined
                steps.append(_times_one(name, copies[name], edit, entries))
        edit.replaced[node] = [*steps, node.renamed(copies)]
    return edit.finish()


def _with_places_for_new_widths(graph: Graph, entries: dict[str, list[dict[str, Any]]]) -> Graph:
    """AIMET has no quantizer after a node that only moves data. Where the width changes there, a product gets it."""
    edit = GraphEdit(graph)
    for node in graph.nodes:
        rounded = [name for name in node.writes if name in entries] if node.kind in KEEPS_GRID else []
        moved = {name: edit.name(f"{name}#moved") for name in rounded}
        products = [_times_one(source, name, edit, entries) for name, source in moved.items()]
        edit.replaced[node] = [node.renamed({}, moved), *products]
    return edit.finish()


def _times_one(source: str, result: str, edit: GraphEdit, entries: dict[str, list[dict[str, Any]]]) -> Node:
    """`edit` and `entries` gain the factor, in the type of the result."""
    one = edit.constant(f"{source}#one", np.ones((), np.float32))
    entries[one] = like = entries[result]
    if like[0]["dtype"] == "int":
        entries[one] = _channels(Grid(replace(INT8, bits=like[0]["bitwidth"]), symmetric=False).encode(0, 1), False)
    return Node.make("Mul", [source, one], [result])


def _norm_gains(graph: Graph, outputs: Mapping[str, Encoding], held: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """AIMET gives the gain of these norms their output's width. They keep their range."""
    gains = {}
    for node in graph.nodes:
        output, gain = outputs.get(node.outputs[0]), held.get(node.input(1))
        if node.kind in _GAIN_FOLLOWS_OUTPUT and output and output.is_integer and gain and gain.is_integer:
            gains[node.inputs[1]] = Grid(output.format, symmetric=False).encode(*gain.real_range)
    return gains


def _with_one_channel(graph: Graph, weights: Mapping[str, object]) -> set[str]:
    """The weights of layers with one output channel. To AIMET, their one scale is still a channel's."""
    nodes = (node for node in graph.nodes if node.kind in operators.WEIGHTED and node.inputs[1] in weights)
    shapes = {node: graph.constants[node.inputs[1]].shape for node in nodes if node.attribute("group", 1) == 1}
    axes = {node: operators.weight_axis(node, 1, len(shape)) for node, shape in shapes.items()}
    return {node.inputs[1] for node, axis in axes.items() if axis is not None and shapes[node][axis] == 1}


def _in_version_1(name: str, channels: list[dict[str, Any]], per_channel: set[str]) -> dict[str, Any]:
    first, kind = channels[0], "PER_CHANNEL" if len(channels) > 1 or name in per_channel else "PER_TENSOR"
    entry = {"name": name, "bw": first["bitwidth"], "dtype": first["dtype"].upper(), "enc_type": kind}
    if first["dtype"] == "float":
        return entry | {"enc_type": "PER_TENSOR"}
    numbers = {key: [channel[key] for channel in channels] for key in ("scale", "offset")}
    return entry | {"is_sym": first["is_symmetric"] == "True", **numbers}


def _weight_channels(graph: Graph, constants: Mapping[str, Encoding]) -> dict[str, int]:
    """The weights, each with the number of scales that AIMET expects for it."""
    channels = {}
    for node in graph.nodes:
        if node.kind in operators.WEIGHTED and (name := node.inputs[1]) in constants:
            shape = graph.constants[name].shape
            axis = operators.weight_axis(node, 1, len(shape))
            has_one = axis is None or (node.kind == "ConvTranspose" and node.attribute("group", 1) > 1)
            channels[name] = 1 if has_one else shape[axis or 0]
        elif node.kind in operators.NORMS and node.input(1) in constants:
            channels[node.inputs[1]] = 1
    return {name: 1 for name, encoding in constants.items() if encoding.axis is not None} | channels


def with_named_encodings(plan: Plan, for_aimet: bool = False) -> tuple[Graph, dict[str, Encoding]]:
    """The float graph with corrected biases, and its constants' encodings. A converter derives each bias's itself.

    A name has one encoding, so a constant that two layers hold differently is copied. `for_aimet` copies every shared
    one, which AIMET may refuse, and writes a decomposed GELU or LayerNorm as one node, with one encoding.
    """
    graph = plan.network.graph
    edit = GraphEdit(graph)
    constants = edit.constants
    parameters: dict[str, Encoding] = {}
    uses: dict[str, list[str]] = {}
    for planned in plan.layers:
        renamed = {}
        for name, tensor in planned.constants.items():
            values = _float_values(name, tensor, planned, plan)
            encoding = None if _is_bias(name, planned, plan) else tensor.encoding
            known = uses.setdefault(name, [])
            same = (one for one in known if parameters.get(one) == encoding and np.array_equal(constants[one], values))
            renamed[name] = (not for_aimet and next(same, None)) or (
                edit.name(name) if known or name in plan.plain_constants else name
            )
            known.append(renamed[name])
            constants[renamed[name]] = values
            if encoding:
                parameters[renamed[name]] = encoding
        layer = planned.layer
        read = (name for node in layer.nodes for name in node.inputs if name in graph.constants)
        for name in read if for_aimet and not planned.precision.is_integer else ():
            if name not in renamed and len(graph.consumers(name)) > 1:
                constants[renamed.setdefault(name, edit.name(name))] = graph.constants[name]
        edit.replaced |= {node: [node.renamed(renamed)] for node in layer.nodes}
        if for_aimet and layer.op == "HardSwish" and len(layer.nodes) > 1:
            edit.replaced[layer.nodes[-1]] = [replace(layer.nodes[-1], op="HardSwish", inputs=layer.inputs)]
        elif for_aimet and (whole := as_one_node(layer, plan.network)):
            edit.replaced[layer.nodes[-1]] = [whole.renamed(renamed)]
    return edit.finish().pruned(), parameters


def _is_bias(name: str, planned: LayerPlan, plan: Plan) -> bool:
    """A norm's offset is one too."""
    gain, offset = gain_and_offset(planned.layer, plan.network)
    return name == planned.layer.bias or name == offset != gain


def _float_values(name: str, tensor: Tensor, planned: LayerPlan, plan: Plan) -> Array:
    """Values that round to the plan's codes."""
    if _is_bias(name, planned, plan) or tensor.encoding is None:
        return tensor.as_operand()
    original = plan.network.graph.constants[name]
    # A clipped weight stops at -127 in the plan, where a converter would go on to -128.
    return np.where(tensor.encoding.quantize(original) == tensor.codes, original, tensor.as_operand())


def _warnings(plan: Plan, written: Mapping[str, Encoding], changed: list[str]) -> list[str]:
    warnings = []
    narrowing = [
        planned.layer.name
        for planned in plan.layers
        if any(encoding not in (plan.encodings[name], written.get(name)) for name, encoding in planned.inputs.items())
    ]
    if narrowing:
        warnings.append(
            f"{len(narrowing)} layer(s), first {narrowing[0]!r}, read a narrower copy of a wide tensor. AIMET's format "
            "has one encoding a tensor, so the converter chooses that copy's range. `--to qdq` holds it exactly."
        )
    if changed:
        warnings.append(
            f"{len(changed)} layer(s), first {changed[0]!r}, have another encoding in the file than was analyzed. "
            "AIMET gives one encoding to both sides of an AveragePool, a Resize and the like, a symmetric one to a "
            "MatMul's second operand, and one to every constant and to a SiLU's gate. "
            " To analyze the file itself, give it to a scheme as "
            "`encodings`."
        )
    if any(planned.rounds_inner_tensors for planned in plan.layers):
        warnings.append("The file marks each layer's output as fp16, and not the tensors inside fused layers.")
    return warnings


def _channels(encoding: Encoding, is_symmetric: bool, count: int = 1) -> list[dict[str, Any]]:
    """Version 0.6.1: `real = (code + offset) * scale` on an unsigned grid. One scale is given `count` times."""
    if not encoding.is_integer:
        return [{"bitwidth": encoding.bits, "dtype": "float"}]
    offsets = int(encoding.code_range[0]) - encoding.zero_point
    return [
        {
            "bitwidth": encoding.bits,
            "dtype": "int",
            "is_symmetric": str(is_symmetric),
            "min": offset * scale,
            "max": (offset + 2**encoding.bits - 1) * scale,
            "offset": offset,
            "scale": scale,
        }
        for scale, offset in zip(np.ravel(encoding.scale).tolist(), np.ravel(offsets).tolist(), strict=True)
    ] * (count if encoding.axis is None else 1)
