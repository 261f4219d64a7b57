"""The channel axis of each tensor: that of the node that made it, followed through layout changes."""

import math
from collections.abc import Mapping

from quantscope.core import Shape
from quantscope.model import operators
from quantscope.model.graph import Graph, Node, permutation

_KEEPS_CHANNELS = operators.ELEMENTWISE | operators.SOFTMAXES | operators.REARRANGES


def find_channel_axes(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int | None]:
    """None for a scalar."""
    axes = {spec.name: _input_axis(spec.name, graph, shapes) for spec in graph.inputs if spec.name in shapes}
    for node in graph.nodes:
        for name in node.writes:
            if name in shapes:
                axis = _output_axis(node, shapes[name], shapes, axes) if shapes[name] else None
                axes[name] = _usual_axis(shapes[name]) if axis is None else axis % len(shapes[name])
    return axes


def find_second_axes(graph: Graph, shapes: Mapping[str, Shape], axes: Mapping[str, int | None]) -> dict[str, int]:
    """The channel axis that a Concat's inputs had, where it joins them along another.

    A detector that joins its heads along the anchors still has boxes and scores side by side on the last axis.
    Where a Reshape folds a Concat's own axis into another, as of keypoints with their confidences, it is that one.
    """
    second: dict[str, int] = {}
    joined: dict[str, int] = {}
    for node in graph.nodes:
        name = node.writes[0]
        if not shapes.get(name):
            continue
        axis = None
        if node.kind == "Concat":
            known = (axis for source in node.inputs for axis in (axes.get(source), second.get(source)))
            axis = next((axis for axis in known if axis not in (None, axes[name])), None)
        elif node.kind in _KEEPS_CHANNELS and any(source in second for source in node.inputs):
            axis = _output_axis(node, shapes[name], shapes, second)
        if node.kind == "Concat":
            joined[name] = int(node.attribute("axis")) % len(shapes[name])
        elif node.kind in operators.RESHAPES and (source := node.inputs[0]) in joined:
            joined[name] = _holding_axis(shapes[source], joined[source], shapes[name])
            axis = joined[name] if axis is None or axis % len(shapes[name]) == axes[name] else axis
        elif node.kind in _KEEPS_CHANNELS and (kept := _output_axis(node, shapes[name], shapes, joined)) is not None:
            joined[name] = kept % len(shapes[name])
        if axis is not None and axis % len(shapes[name]) != axes[name]:
            second[name] = axis % len(shapes[name])
    return second


def _holding_axis(before: Shape, axis: int, after: Shape) -> int:
    """The axis of a reshaped tensor along which the index of `axis` changes."""
    stride = math.prod(before[axis + 1 :])
    return max((one for one in range(len(after)) if math.prod(after[one:]) > stride), default=0)


def _usual_axis(shape: Shape) -> int | None:
    if len(shape) < 4:
        return len(shape) - 1 if shape else None
    return len(shape) - 1 if shape[-1] <= 4 < shape[1] else 1


def _input_axis(name: str, graph: Graph, shapes: Mapping[str, Shape]) -> int | None:
    for node in graph.consumers(name):
        if operators.facts(node.kind).channel_axis == 1 and len(shapes[name]) > 1:
            return 1
        readers = graph.consumers(node.writes[0])
        if node.kind == "Transpose" and any(reader.kind == "Conv" for reader in readers):
            return permutation(node, len(shapes[name]))[1]
    return _usual_axis(shapes[name])


def _output_axis(node: Node, shape: Shape, shapes: Mapping[str, Shape], axes: Mapping[str, int | None]) -> int | None:
    if node.kind == "Concat":
        return int(node.attribute("axis"))
    if node.kind == "MatMul" and node.inputs[1] in axes and node.inputs[0] not in axes and len(shape) > 1:
        return -2  # the weights come first
    if (fixed := operators.facts(node.kind).channel_axis) is not None:
        return fixed
    operands = node.inputs if node.kind in operators.ELEMENTWISE else node.inputs[:1]
    known = [name for name in operands if axes.get(name) is not None]
    if not known:
        return -1 if node.kind == "Gather" else None
    source = max(known, key=lambda name: math.prod(shapes[name]))
    before, axis = shapes[source], axes[source] or 0
    if node.kind == "Transpose":
        return permutation(node, len(shape)).index(axis)
    if node.kind in operators.ELEMENTWISE or (len(before) == len(shape) and node.kind not in operators.RESHAPES):
        return axis - len(before)
    same_size = [candidate for candidate, size in enumerate(shape) if size == before[axis]]
    same_stride = [candidate for candidate in same_size if math.prod(shape[candidate:]) == math.prod(before[axis:])]
    return next(iter(same_stride or (same_size if node.kind not in operators.RESHAPES else [])), None)
