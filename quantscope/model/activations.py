"""Which tensors are activations, as opposed to shape and index arithmetic, and what else is known of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantscope.model import operators
from quantscope.model.graph import Graph, Node

# A float constant above this size holds learned values, not a few scales or sizes.
_TABLE_ELEMENTS = 8
# Masks in use run from -1e4 to -inf. A softmax's real scores come nowhere near.
_MASK_MAGNITUDE = 1e3
_MASK_CARRIERS = operators.MOVES_DATA | {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Sum",
    "Where",
    "Max",
    "Min",
    "Neg",
    "Cast",
    "Concat",
}
_MASK_READERS = operators.SOFTMAXES | {"Exp", "Sigmoid", "ReduceMax", "ReduceLogSumExp", "ArgMax", "TopK"}


def value_inputs(node: Node) -> list[str]:
    """The tensors whose values flow into a node's result, as opposed to its settings."""
    settings = operators.SETTING_INPUTS.get(node.kind)
    if settings is None:
        return list(node.reads)
    return [name for position, name in enumerate(node.inputs) if name and position not in settings]


def find_activations(graph: Graph, dtypes: Mapping[str, np.dtype[Any]]) -> frozenset[str]:
    """Float32 tensors that carry the model's signal.

    Those that come from a float input or a table of weights do. Those made from other inputs, such as an attention
    mask cast to float, do unless they only turn back into integers. Those made from shapes or indices alone do not.
    """

    def is_float(name: str) -> bool:
        return name in dtypes and dtypes[name] == np.float32

    def is_table(name: str) -> bool:
        return name in graph.constants and is_float(name) and graph.constants[name].size > _TABLE_ELEMENTS

    signal = {spec.name for spec in graph.inputs if is_float(spec.name)}
    data = {spec.name for spec in graph.inputs}
    for node in graph.nodes:
        sources = value_inputs(node)
        if node.bodies or any(name in signal or is_table(name) for name in sources):
            # A sequence has no dtype, and fp64 is not quantized, but both pass the signal on.
            signal.update(name for name in node.writes if name not in dtypes or dtypes[name].kind == "f")
        if node.kind not in operators.YIELDS_INDICES and any(name in data or name in signal for name in sources):
            data.update(node.writes)

    reaches_output = {name for name in graph.outputs if is_float(name)}
    used = set(graph.outputs)
    for node in reversed(graph.nodes):
        if any(name in reaches_output or (name in signal and name in used) for name in node.writes):
            reaches_output.update(filter(is_float, value_inputs(node)))
        used.update(value_inputs(node))
    return frozenset(name for name in (signal & used) | (data & reaches_output) if is_float(name))


def find_data_dependent(graph: Graph) -> frozenset[str]:
    """Tensors whose size or order depends on values: those at and after NMS, TopK and the like.

    NonZero on a mask that the model is fed as integers is the same in every run, so it does not count.
    """
    inexact = {spec.name for spec in graph.inputs if spec.dtype.kind == "f"}
    inexact |= {name for name, value in graph.constants.items() if value.dtype.kind == "f" and value.size > 1}
    dependent: set[str] = set()
    for node in graph.nodes:
        selector = node.inputs[1:2] if node.kind == "Compress" else node.inputs[:1]
        starts = node.kind in operators.DATA_DEPENDENT and any(name in inexact for name in selector)
        if starts or any(name in dependent for name in node.reads):
            dependent.update(node.writes)
        if any(name in inexact for name in value_inputs(node)):
            inexact.update(node.writes)
    return frozenset(dependent)


def find_masks(graph: Graph) -> dict[str, float]:
    """Tensors that carry an additive mask to a softmax, each with the level at and below which an element is masked.

    The mask comes from a huge constant, which is included, or from a model input. A tensor that merely has large
    negative values is no mask: leaving those out would flatter its figures.
    """
    toward_softmax: set[str] = set()
    for node in reversed(graph.nodes):
        carries = node.kind in _MASK_CARRIERS and any(name in toward_softmax for name in node.writes)
        if carries or node.kind in _MASK_READERS:
            toward_softmax.update(value_inputs(node))

    levels: dict[str, float] = {}
    computed: set[str] = set()
    from_inputs = {spec.name for spec in graph.inputs}
    for node in graph.nodes:
        sources = value_inputs(node)
        if node.kind in operators.WEIGHTED or (
            node.kind not in operators.PREDICATES and computed.intersection(sources)
        ):
            computed.update(node.writes)
        if node.kind not in _MASK_CARRIERS or not toward_softmax.intersection(node.writes):
            continue
        if node.kind in ("Add", "Sum") and computed.intersection(sources):
            levels |= {name: -5 * _MASK_MAGNITUDE for name in sources if name in from_inputs and name not in levels}
        elif from_inputs.issuperset(sources[:1]) and node.kind in operators.MOVES_DATA:
            from_inputs.update(node.writes)
        scales_signal = node.kind in ("Mul", "Div") and computed.intersection(sources)
        for name in sources:
            if name in graph.constants and not scales_signal and (level := _mask_level(node, graph.constants[name])):
                levels[name] = level
        if carried := [levels[name] for name in sources if name in levels]:
            levels |= dict.fromkeys(node.writes, max(carried))
    return levels


def _mask_level(node: Node, constant: np.ndarray[Any, Any]) -> float | None:
    if constant.dtype.kind != "f" or not constant.size or node.kind == "Div":
        return None
    # (mask - 1) * 1e9 and scores - 1e9 * (1 - mask) have a positive constant.
    magnitude = float(np.abs(constant).max() if node.kind in ("Mul", "Sub") else -constant.min())
    return -min(magnitude / 2, 1e4) if magnitude >= _MASK_MAGNITUDE else None
