"""What a plan costs to run and to store."""

import math

from quantscope.core import Tensor
from quantscope.core.formats import FP32, INT8
from quantscope.model import Network
from quantscope.quant.plan import LayerPlan, Plan


def _factor_bits(planned: LayerPlan) -> list[int]:
    """The widths of the two factors in a layer's multiply-accumulates."""
    if planned.layer.is_opaque:
        return [FP32.bits] * 2
    if planned.dynamic:
        return [INT8.bits] * 2
    floats = FP32 if planned.precision.is_integer else planned.precision.activations
    return [factor.bits for factor in planned.integer_factors] or [floats.bits] * 2


def layer_cost(planned: LayerPlan, network: Network) -> int:
    """MACs x both operands' bits + output elements x bits x 8."""
    traffic = sum(math.prod(network.shapes[name]) * encoding.bits for name, encoding in planned.outputs.items())
    return network.macs(planned.layer) * math.prod(_factor_bits(planned)) + traffic * 8


def all_int8_cost(network: Network) -> int:
    """An opaque layer multiplies in float even then."""
    macs = sum(network.macs(layer) * (FP32 if layer.is_opaque else INT8).bits ** 2 for layer in network.layers)
    return macs + sum(math.prod(network.shapes[name]) * INT8.bits * 8 for name in network.layer_of)


def relative_cost(plan: Plan) -> float:
    return sum(layer_cost(planned, plan.network) for planned in plan.layers) / all_int8_cost(plan.network)


def int8_mac_share(plan: Plan) -> float | None:
    """None for a model that has no multiply-accumulates."""
    macs = {planned: plan.network.macs(planned.layer) for planned in plan.layers}
    narrow = sum(count for planned, count in macs.items() if max(_factor_bits(planned)) <= INT8.bits)
    return narrow / plan.network.total_macs if plan.network.total_macs else None


def _packed_bytes(tensor: Tensor, has_scales: bool) -> int:
    """A scale is a float32, and a zero point is a code, unless all are zero. A bias's scales follow from others."""
    if not (encoding := tensor.encoding):
        return tensor.codes.nbytes
    scales = encoding.scale.size if has_scales and encoding.is_integer else 0
    codes = tensor.codes.size + scales * bool(encoding.zero_point.any())
    return math.ceil(codes * encoding.bits / 8) + scales * FP32.bits // 8


def weight_bytes(plan: Plan) -> int:
    """The size of all float constants as the plan stores them, with their scales. Layers that agree on one share it."""
    constants = plan.network.graph.constants
    stored: dict[object, int] = {}
    for planned in plan.layers:
        for name in (name for node in planned.layer.nodes for name in node.reads):
            if tensor := planned.constants.get(name):
                stored[name, tensor.encoding] = _packed_bytes(tensor, has_scales=name != planned.layer.bias)
            elif name in constants and constants[name].dtype.kind == "f":
                stored[name] = constants[name].nbytes
        if bodies := [body for node in planned.layer.nodes for body in node.bodies]:
            stored[planned] = sum(body.ByteSize() for body in bodies)
    return sum(stored.values())
