"""A plan's QDQ graph, for the target's toolchain or in a form that onnxruntime's default optimizations leave alone.

Three of them would change the results. None of the remedies here changes a value.

- On x86 without VNNI, the kernels for uint8 x int8 saturate at 16 bits. Those for two uint8 operands do not.
- Between a DequantizeLinear and a QuantizeLinear, float weights are quantized and a float bias becomes int32. That
  spoils a layer that is meant to stay in fp32, and a 16-bit layer's bias overflows.
- A MatMul of 4-bit or blocked weights, or of 8-bit ones with wider activations, becomes MatMulNBits, which rounds
  the activations to 8 bits in its own way.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantscope.model import Graph, GraphEdit, Node, operators
from quantscope.model.passes.opset import WORKING_OPSET
from quantscope.quant import LayerPlan, Plan, lower_to_qdq
from quantscope.vendors.exporters import ExportRequest, WrittenFiles
from quantscope.vendors.onnx.fit import at_opset, with_static_shapes
from quantscope.vendors.onnx.gemm import with_gemms
from quantscope.vendors.onnx.units import as_node_units

FORMAT = "qdq"
_MODEL_FILE = "model_qdq.onnx"


def write(request: ExportRequest) -> WrittenFiles:
    """As the target's profile asks. In the native form, the graph has the target's own types and no remedies."""
    plan, rules = request.plan, request.plan.target.export
    lowered, is_for_vendor = lower_to_qdq(plan, packed=True), rules.form == "native"
    in_float: list[str] = []
    if request.native or is_for_vendor:
        graph, in_float = as_node_units(plan, lowered) if rules.node_units else (lowered.graph, [])
        graph = with_gemms(graph, plan, lowered.computed) if rules.matmul_bias_as_gemm else graph.pruned()
    else:
        graph = _with_unsigned_codes(_shielded(plan, lowered.graph, lowered.computed))
    graph, fixed = with_static_shapes(graph, plan) if rules.static_shapes else (graph, [])
    if rules.max_opset and rules.max_opset < WORKING_OPSET:
        request.refuse(
            f"Opset {rules.max_opset}, the newest that target {plan.target.name} takes,", "int4", "block_size"
        )
    if rules.max_opset:
        graph = at_opset(graph, plan, rules.max_opset)
    written = request.save_model(graph, _MODEL_FILE)
    written.runnable, written.is_for_onnxruntime, written.tool = _MODEL_FILE, not is_for_vendor, rules.tool
    written.notes += filter(None, [rules.advice])
    written.warnings += [*fixed, *in_float]
    if is_for_vendor:
        written.notes.append(
            f"The file has the types of target {plan.target.name}. To run it on onnxruntime's CPU provider, "
            "set the session entry session.disable_quant_qdq to 1."
        )
        if not rules.tool:
            written.notes.append("It was not tried in that target's converter.")
    elif request.native:
        written.warnings.append(
            "onnxruntime's default optimizations can spoil this file: on x86 without VNNI, its int8 kernels saturate. "
            "For onnxruntime, set the session entry session.disable_quant_qdq to 1, or export without --native. "
            "A vendor's toolchain can give garbage for a file that breaks its rules: export under that vendor's target."
        )
    elif any(encoding.dtype == np.int8 for encoding in plan.encodings.values()):
        written.notes.append(
            "8-bit codes are stored as uint8, with the same real values, so that no onnxruntime kernel saturates. "
            "For a tool that needs int8, add --native."
        )
    if request.native or is_for_vendor:
        written.warnings += _wide_bias_warnings(plan)
    return written


def _wide_bias_warnings(plan: Plan) -> list[str]:
    wide = [
        planned.layer.name
        for planned in plan.layers
        if planned.bias and planned.bias.codes.dtype == np.int64 and np.abs(planned.bias.codes).max() >= 2**31
    ]
    if not wide:
        return []
    return [
        f"The biases of {len(wide)} layer(s), first {wide[0]!r}, do not fit int32. A toolchain with 32-bit biases, "
        "such as Qualcomm's, gives garbage for this file. Analyze and export under that toolchain's own target."
    ]


def _shielded(plan: Plan, graph: Graph, computed: Mapping[str, str]) -> Graph:
    """With steps that change nothing, put before operands so that the optimizer's patterns do not match."""
    edit = GraphEdit(graph)
    for planned in plan.layers:
        if planned.layer.op not in operators.WEIGHTED or planned.precision.activations.is_half:
            continue
        for original in planned.layer.nodes:
            node, steps, reads = graph.producers[computed[original.writes[0]]], [], {}
            for position, name in enumerate(original.inputs):
                operand = node.input(position)
                if _would_be_quantized(name, planned):
                    # Add a dequantized zero, which is never folded.
                    zero = edit.constant(f"{operand}#nil", np.zeros((), np.uint8))
                    scale = edit.constant(f"{operand}#unit", np.ones((), np.float32))
                    argument = edit.name(f"{operand}#nothing")
                    steps.append(Node.make("DequantizeLinear", [zero, scale], [argument]))
                    op = "Add"
                elif name == planned.layer.weight and position == 1 and _would_round_activations(planned):
                    same_shape = np.array(plan.network.graph.constants[name].shape, np.int64)
                    op, argument = "Reshape", edit.constant(f"{operand}#shape", same_shape)
                else:
                    continue
                reads[operand] = edit.name(f"{operand}#kept")
                steps.append(Node.make(op, [operand, argument], [reads[operand]]))
            edit.replaced[node] = [*steps, node.renamed(reads)]
    return edit.finish().pruned()


def _would_be_quantized(name: str, planned: LayerPlan) -> bool:
    if name == planned.layer.weight:
        return planned.weight is None and any(encoding.is_integer for encoding in planned.inputs.values())
    if name != planned.layer.bias or not any(encoding.is_integer for encoding in planned.inputs.values()):
        return False
    # The conversion is in float32, which is why this stops short of 2^31.
    return planned.bias is None or (planned.bias.codes.itemsize > 4 and np.abs(planned.bias.codes).max() >= 2**30)


def _would_round_activations(planned: LayerPlan) -> bool:
    node, weight = planned.layer.nodes[0], planned.weight
    is_plain_product = node.kind in operators.MATRIX_PRODUCTS and not node.attribute("transB", 0)
    if not is_plain_product or not weight or weight.codes.itemsize > 1:
        return False
    has_integer_kernel = all(encoding.format.is_narrow for encoding in planned.inputs.values())
    has_integer_kernel &= weight.encoding is not None and not weight.encoding.width and not weight.encoding.blocks
    if node.kind == "Gemm":
        has_integer_kernel &= len(planned.layer.nodes) == 1 and planned.outputs[planned.layer.tensor].format.is_narrow
    return not has_integer_kernel


def _with_unsigned_codes(graph: Graph) -> Graph:
    """Add 128 to every int8 code and zero point."""
    read = {name for node in graph.nodes if node.kind in operators.QDQ for name in node.inputs}
    shifted = {
        name: np.asarray(graph.constants[name].astype(np.int16) + 128, np.uint8)
        for name in read
        if name in graph.constants and graph.constants[name].dtype == np.int8
    }
    return replace(graph, constants={**graph.constants, **shifted})
