"""Which layers compute on integer codes alone."""

from collections.abc import Mapping

from quantscope.core import Array
from quantscope.core.formats import INT16
from quantscope.model import Node, operators
from quantscope.quant.integer.functions import routine_of
from quantscope.quant.integer.kernels import kernel_of
from quantscope.quant.plan import LayerPlan
from quantscope.targets.arithmetic import Arithmetic

CLAMPS = operators.RECTIFIERS | {"Max", "Min"}
AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")


def is_integer_layer(planned: LayerPlan, constants: Mapping[str, Array], arithmetic: Arithmetic) -> bool:
    """Any other layer is dequantized, computed in float and quantized again."""
    nodes = planned.layer.nodes
    if not nodes or not all(encoding.is_integer for encoding in planned.outputs.values()):
        return False
    if kernel_of(planned, constants, arithmetic) or routine_of(planned, arithmetic):
        return True
    first = nodes[0]
    finishing = nodes[2:] if first.kind == "MatMul" and planned.layer.bias else nodes[1:]
    if not all(node.kind in CLAMPS and _has_fixed_settings(node, planned, constants) for node in finishing):
        return False
    if first.kind in operators.WEIGHTED:
        return _is_integer_product(planned)
    if first.kind in ("Add", "Sub", "Mul", "Concat"):
        return all(_is_codes(planned, name) for name in first.inputs)
    if first.kind in (*CLAMPS, *AVERAGES):
        return _has_fixed_settings(first, planned, constants) and _is_codes(planned, first.inputs[0])
    return moves_codes(first, constants) and _is_codes(planned, first.inputs[0])


def moves_codes(node: Node, constants: Mapping[str, Array]) -> bool:
    """Whether the node can run on codes. A Resize that crops would fill with code 0, not with the zero point."""
    crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    return operators.moves_data(node, constants) and not crops


def _is_codes(planned: LayerPlan, name: str, axis: int | None = None) -> bool:
    encoding = planned.operand_encoding(name)
    return bool(encoding and encoding.is_integer and encoding.bits <= INT16.bits and encoding.axis in (None, axis))


def _has_fixed_settings(node: Node, planned: LayerPlan, constants: Mapping[str, Array]) -> bool:
    fixed = [name in constants or name in planned.constants for name in node.inputs if name]
    return not fixed[0] and all(fixed[1:])


def _is_integer_product(planned: LayerPlan) -> bool:
    layer, node = planned.layer, planned.layer.nodes[0]
    if layer.bias or node.input(2):
        has_codes = planned.bias is not None and planned.bias.codes.dtype.kind in "iu"
        if not has_codes or node.attribute("beta", 1) != 1:
            return False
    if node.kind in operators.CONVOLUTIONS and layer.weight != node.inputs[1]:
        return False
    axes = {layer.weight: layer.weight_axis}
    return node.attribute("alpha", 1) == 1 and all(_is_codes(planned, name, axes.get(name)) for name in node.inputs[:2])
