"""Spells QONNX's integer quantizer in ONNX's own operators: QuantizeLinear, Clip and DequantizeLinear."""

from dataclasses import replace

import numpy as np

from quantscope.core import Array, InputError
from quantscope.model.edit import GraphEdit
from quantscope.model.graph import Graph, Node
from quantscope.model.passes.opset import upgrade_opset

_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")


def expand_qonnx(graph: Graph) -> Graph:
    if not any(node.domain in _DOMAINS for node in graph.nodes):
        return graph
    graph = upgrade_opset(replace(graph, opsets={**dict.fromkeys(_DOMAINS, 1), **graph.opsets}))
    edit = GraphEdit(graph)
    edit.replaced = {node: _expanded(node, edit) for node in graph.nodes if node.domain in _DOMAINS}
    opsets = {domain: version for domain, version in graph.opsets.items() if domain not in _DOMAINS}
    return replace(edit.finish(), opsets=opsets).pruned()


def _refusal(node: Node, reason: str) -> InputError:
    return InputError(
        f"node {node.name!r} is QONNX's {node.op}, {reason}. Only Quant nodes are read that round to the nearest "
        "integer, with constant settings. Export such a model from Brevitas with `export_qonnx` or `export_onnx_qcdq`."
    )


def _expanded(node: Node, edit: GraphEdit) -> list[Node]:
    constants = edit.constants
    if node.op not in ("Quant", "IntQuant"):
        raise _refusal(node, "which quantscope does not read")
    if len(node.inputs) != 4 or not all(name in constants for name in node.inputs[1:]):
        raise _refusal(node, "with settings that are computed at run time")
    scale, zero_point = np.broadcast_arrays(*(constants[name] for name in node.inputs[1:3]))
    widths, values = constants[node.inputs[3]], constants.get(node.inputs[0])
    signed, narrow = node.attribute("signed", 1), node.attribute("narrow", 0)
    if node.attribute("rounding_mode", "ROUND").upper() not in ("ROUND", "HALF_EVEN"):
        raise _refusal(node, f"with the rounding mode {node.attribute('rounding_mode')}")
    if widths.size != 1 or widths.item() not in range(2, 17 if values is None else 32 + signed):
        raise _refusal(node, f"with {widths.tolist()} bits")
    bits = int(widths.item())
    low, high = (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)
    dtype = np.dtype(np.int32 if bits > 16 else f"{'i' if signed else 'u'}{1 if bits <= 8 else 2}")
    axes = [axis - scale.ndim for axis, size in enumerate(scale.shape) if size > 1]
    if len(axes) > 1 or (zero_point != np.clip(np.rint(zero_point), low, high)).any() or not (scale > 0).all():
        raise _refusal(node, "with scales along several axes, or a scale or zero point that no code can have")

    def constant(role: str, array: Array) -> str:
        return edit.constant(f"{node.outputs[0]}#{role}", array)

    shape, axis = (-1,) if axes else (), axes[0] if axes else 0
    grid = (
        constant("scale", scale.astype(np.float32).reshape(shape)),
        constant("zero", zero_point.astype(dtype).reshape(shape)),
    )
    if values is not None:
        steps = np.rint(values / scale + zero_point).astype(np.float64)
        codes, nodes = constant("codes", np.asarray(np.clip(steps, low, high)).astype(dtype)), []
    else:
        wide, codes = edit.name(f"{node.outputs[0]}#wide"), edit.name(f"{node.outputs[0]}#codes")
        quantize = Node.make("QuantizeLinear", [node.inputs[0], *grid], [wide], axis=axis)
        nodes = [replace(quantize, sources=tuple((name, quantize.op) for name, _ in node.sources))]
        if (low, high) == (np.iinfo(dtype).min, np.iinfo(dtype).max):
            codes = wide
        else:
            bounds = (constant("bound", np.array(end, dtype)) for end in (low, high))
            nodes.append(Node.make("Clip", [wide, *bounds], [codes]))
    dequantize = Node.make("DequantizeLinear", [codes, *grid], node.outputs, axis=axis)
    return [*nodes, replace(dequantize, sources=(("", dequantize.op),))]
