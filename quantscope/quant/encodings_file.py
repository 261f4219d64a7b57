"""A plan as the text of `encodings.json`."""

import json
from collections.abc import Mapping
from typing import Any

from quantscope.core import Encoding
from quantscope.quant.plan import LayerPlan, Plan


def encodings_json(schemes: Mapping[str, dict[str, Any]]) -> str:
    """Described plans by scheme name. Each tensor has a line of its own, however many channels it has."""
    return _indented({"format": "quantscope-encodings", "version": 1, "schemes": dict(schemes)}, depth=0) + "\n"


def describe_plan(plan: Plan) -> dict[str, Any]:
    layers = {planned.layer.name: _describe_layer(planned, plan) for planned in plan.layers}
    return {"target": plan.target.name, "plan_hash": plan.hash, "layers": layers}


def _describe_layer(planned: LayerPlan, plan: Plan) -> dict[str, Any]:
    layer = planned.layer
    roles = {layer.weight: "weight", layer.bias: "bias"}
    sections = {
        "outputs": {
            name: _describe(encoding) | _describe_map(name, plan) for name, encoding in planned.outputs.items()
        },
        "requantized_inputs": {
            name: _describe(encoding) for name, encoding in planned.inputs.items() if encoding != plan.encodings[name]
        },
        "constants": {
            name: {"role": roles.get(name, "operand"), **_describe(tensor.encoding)}
            for name, tensor in planned.constants.items()
            if tensor.encoding
        },
    }
    filled = {key: section for key, section in sections.items() if section}
    return {"op": layer.op, "nodes": layer.node_names, "precision": planned.precision.name, **filled}


def _describe_map(tensor: str, plan: Plan) -> dict[str, Any]:
    if tensor not in plan.channel_factors:
        return {}
    return {"channel_axis": plan.network.channel_axes[tensor], "channel_factors": plan.channel_factors[tensor].tolist()}


def _describe(encoding: Encoding) -> dict[str, Any]:
    if not encoding.is_integer:
        return {"dtype": encoding.type_name}
    if encoding.blocks:  # a large model has millions of these scales
        blocks = {"axis": encoding.axis, "block_size": encoding.blocks.size, "scales": encoding.scale.size}
        return {"dtype": encoding.type_name, **blocks, "scale_range": [encoding.scale.min(), encoding.scale.max()]}
    extent = {"axis": encoding.axis}
    return {
        "dtype": encoding.type_name,
        **({"range": [float(end) for end in encoding.real_range]} if encoding.axis is None else extent),
        "zero_point": encoding.zero_point.tolist() if encoding.zero_point.any() else 0,
        "scale": encoding.scale.tolist(),
    }


def _indented(value: Any, depth: int) -> str:
    if not isinstance(value, dict) or not value or isinstance(value.get("dtype"), str):
        return json.dumps(value, allow_nan=False, ensure_ascii=False)
    margin = "  " * depth
    items = (
        f"{margin}  {json.dumps(key, ensure_ascii=False)}: {_indented(item, depth + 1)}" for key, item in value.items()
    )
    return "{\n" + ",\n".join(items) + f"\n{margin}}}"
