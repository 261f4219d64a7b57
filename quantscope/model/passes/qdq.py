"""Takes the quantization out of a QDQ model, and records it.

Each activation's QuantizeLinear becomes a Clip to its range, since quantizers drop a Relu that the range implies.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from quantscope.core import Array, Encoding, InputError, Tensor
from quantscope.model.edit import GraphEdit
from quantscope.model.graph import Graph, Node, nested_graphs, permutation
from quantscope.model.operators import MOVES_DATA, QDQ, READS_SHAPE_ONLY, REARRANGES
from quantscope.model.passes.integer_operators import (
    DEQUANTIZE,
    QUANTIZE as QUANTIZE,
    expand_integer_operators,
    is_integer_operator,
)
from quantscope.model.passes.low_bits import four_bit_codes, is_low_bit, low_bit_weights
from quantscope.model.recorded import Recorded
from quantscope.model.session import OrtSession

# Besides those that only move codes. Each is computed on the real values, and its result put on the same grid.
_KEEPS_THE_GRID = frozenset({"Clip", "Pad", "Resize", "Concat", "ReduceMax", "ReduceMin"})
# The inputs that are codes too.
_CODE_SETTINGS = {"Clip": (1, 2), "Pad": (2,)}
_COMPARES = frozenset({"ArgMax", "ArgMin"})


def is_qdq(graph: Graph) -> bool:
    """In any of ONNX's forms."""
    operators = (*((node.op, node.domain) for node in graph.nodes), *_inside_bodies(graph))
    return any(_is_quantized(*operator) for operator in operators)


def rounding_points(graph: Graph) -> tuple[list[str], list[str]]:
    """The activations that nodes round, and what those nodes make of them."""
    known, nodes = set(graph.constants), []
    for node in graph.nodes:
        if known.issuperset(node.reads):
            known.update(node.writes)
        elif node.op in (QUANTIZE, "DynamicQuantizeLinear"):
            nodes.append(node)
    return [node.inputs[0] for node in nodes], [name for node in nodes for name in node.writes]


def _is_quantized(op: str, domain: str) -> bool:
    return op in QDQ or is_integer_operator(op, domain)


def _inside_bodies(graph: Graph) -> list[tuple[str, str]]:
    bodies = (inner for outer in graph.nodes for body in outer.bodies for inner in nested_graphs(body))
    return [(node.op_type, node.domain) for body in bodies for node in body.node]


def strip_qdq(graph: Graph) -> tuple[Graph, Recorded]:
    """The float graph, in which integer inputs and outputs that held codes hold real values."""
    if op := next((op for op, domain in _inside_bodies(graph) if _is_quantized(op, domain)), None):
        raise InputError(f"it has {op} nodes inside an If or Loop body. Use the fp32 model instead.")
    graph, dynamic = expand_integer_operators(graph)
    graph, constants = _dequantize_constants(_dequantize_tables_first(_with_shared_pairs(_without_idle_casts(graph))))
    coded = _coded_tensors(graph)
    graph = _clip_in_place_of_quantize(graph, coded)
    graph, renames = _drop_dequantize(graph)
    activations = {renames.get(name, name): encoding for name, encoding in coded.items()}
    aliases: dict[str, tuple[str, ...]] = {}
    for old, new in renames.items():
        aliases[new] = (*aliases.get(new, ()), old)
    graph = graph.pruned()
    activations = {name: encoding for name, encoding in activations.items() if name in graph.tensor_names}
    for name in activations:
        if (clip := graph.producers.get(name)) and clip.kind == "Clip":
            aliases[name] = (clip.inputs[0], *aliases.get(name, ()))
    return graph, Recorded(activations, constants, aliases, dynamic)


def _without_idle_casts(graph: Graph) -> Graph:
    """PyTorch casts codes to their own type between QuantizeLinear and DequantizeLinear."""
    renames: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        source = graph.producers.get(node.input(0))
        if node.kind == "Cast" and source and source.op == QUANTIZE and node.outputs[0] not in graph.outputs:
            zero_point = graph.constants.get(source.input(2), np.uint8(0))
            if helper.np_dtype_to_tensor_dtype(zero_point.dtype) == node.attribute("to"):
                renames[node.outputs[0]] = node.inputs[0]
                continue
        nodes.append(node.renamed(renames))
    return replace(graph, nodes=tuple(nodes))


def _with_shared_pairs(graph: Graph) -> Graph:
    """TensorRT's style gives each reader a Q/DQ pair of its own, with the same scale. One pair does for all."""
    first: dict[tuple[object, ...], str] = {}
    renames: dict[str, str] = {}
    nodes = []
    for node in (node.renamed(renames) for node in graph.nodes):
        parameters = [graph.constants.get(name) for name in node.inputs[1:]]
        is_pair = node.op in QDQ and node.outputs[0] not in graph.outputs
        if is_pair and all(value is not None and value.size == 1 for value in parameters):
            values = [(value.dtype, value.item()) for value in parameters if value is not None]
            key = (node.op, node.inputs[0], node.attribute("output_dtype"), *values)
            if first.setdefault(key, node.outputs[0]) != node.outputs[0]:
                renames[node.outputs[0]] = first[key]
                continue
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _dequantize_tables_first(graph: Graph) -> Graph:
    """An embedding that gathers codes and then dequantizes them becomes one that gathers from the dequantized table."""
    swapped: dict[Node, Node] = {}
    for gather in graph.nodes:
        follower = graph.sole_consumer(gather.writes[0])
        if gather.kind != "Gather" or gather.inputs[0] not in graph.constants or not follower:
            continue
        if follower.op == DEQUANTIZE and np.size(graph.constants.get(follower.inputs[1], ())) == 1:
            table = gather.outputs[0]
            swapped[gather] = replace(follower, inputs=(gather.inputs[0], *follower.inputs[1:]), outputs=(table,))
            swapped[follower] = replace(gather, inputs=(table, gather.inputs[1]), outputs=follower.outputs)
    return replace(graph, nodes=tuple(swapped.get(node, node) for node in graph.nodes))


def _encoding(node: Node, graph: Graph, dtype: np.dtype[np.generic] | None, rank: int | None = None) -> Encoding:
    scale, zero_point = (graph.constants.get(node.input(position)) for position in (1, 2))
    if scale is None or (node.input(2) and zero_point is None):
        raise InputError(f"node {node.name!r} computes its scale at run time. Use the fp32 model instead.")
    if zero_point is not None:
        dtype = zero_point.dtype
    elif dtype is None:
        dtype = helper.tensor_dtype_to_np_dtype(node.attribute("output_dtype") or TensorProto.UINT8)
    if rank is None and (scale.size > 1 or dtype.kind not in "iu" or dtype.itemsize > 2):
        raise InputError(
            f"node {node.name!r} quantizes an activation to {dtype} with {scale.size} scale(s). "
            "Only 8 and 16 bits with one scale a tensor are supported; use the fp32 model instead."
        )
    try:
        return Encoding.of(
            dtype, scale, 0 if zero_point is None else zero_point, node.attribute("axis", 1) % (rank or 1)
        )
    except ValueError as error:
        raise InputError(f"node {node.name!r}: {error}. Quantize the model again.") from error


def _dequantize_constants(graph: Graph) -> tuple[Graph, dict[str, Tensor]]:
    """Weights become the floats that their codes stand for, through any Transpose or Reshape that follows."""
    values, nodes = dict(graph.constants), []
    recorded: dict[str, Tensor] = {}
    for node in graph.nodes:
        source = node.input(0)
        rearranges = source in recorded and node.kind in REARRANGES
        works_on_codes = source in values and values[source].dtype.kind in "iu"
        if not (rearranges or works_on_codes or node.op in QDQ) or not all(name in values for name in node.reads):
            nodes.append(node)
            continue
        known = replace(graph, nodes=(node,), constants=values)
        narrow = four_bit_codes(node, known) if node.op == QUANTIZE else None
        values[node.outputs[0]] = _evaluate(node, known) if narrow is None else narrow
        if rearranges:
            recorded[node.outputs[0]] = _rearranged(node, recorded[source], known)
        elif node.op == DEQUANTIZE and is_low_bit(node, values[source]):
            recorded[node.outputs[0]] = low_bit_weights(node, values)
        elif node.op == DEQUANTIZE:
            codes = values[source]
            if codes.dtype.kind not in "iu":
                raise InputError(
                    f"weights {source!r} are {codes.dtype}. Only integers of 4 bits or more are supported; "
                    "use the fp32 model."
                )
            recorded[node.outputs[0]] = Tensor(codes, _encoding(node, known, codes.dtype, codes.ndim or 1))
    return replace(graph, nodes=tuple(nodes), constants=values), recorded


def _evaluate(node: Node, graph: Graph) -> Array:
    return OrtSession(graph.extract(node.outputs), optimize=False).run({})[node.outputs[0]]


def _rearranged(node: Node, tensor: Tensor, graph: Graph) -> Tensor:
    assert tensor.encoding
    encoding, shape = tensor.encoding, graph.constants[node.outputs[0]].shape
    if node.kind == "Transpose":
        return tensor.transposed(permutation(node, tensor.codes.ndim))
    if shape == tensor.codes.shape:
        return tensor
    if encoding.blocks:
        raise InputError(f"node {node.name!r} reshapes weights that have a scale for each block. Use the fp32 model.")
    if encoding.axis is not None:
        leading = np.prod(tensor.codes.shape[: encoding.axis])
        axes = [a for a, size in enumerate(shape) if size == encoding.scale.size and np.prod(shape[:a]) == leading]
        if not axes:
            raise InputError(f"node {node.name!r} reshapes weights across their channels. Use the fp32 model instead.")
        encoding = replace(encoding, axis=axes[0])
    return Tensor(tensor.codes.reshape(shape), encoding)


def _coded_tensors(graph: Graph) -> dict[str, Encoding]:
    """Every tensor that holds an activation's codes: from a QuantizeLinear or an input, through layout changes."""
    coded: dict[str, Encoding] = {}
    for spec in graph.inputs:
        reader = _first_dequantize(spec.name, graph)
        if reader:
            coded[spec.name] = _encoding(reader, graph, spec.dtype)
    for node in graph.nodes:
        sources = [name for name in node.reads if name in coded]
        if node.op == QUANTIZE:
            coded[node.outputs[0]] = _encoding(node, graph, None)
        elif node.op == DEQUANTIZE:
            if not sources or _encoding(node, graph, coded[sources[0]].dtype) != coded[sources[0]]:
                raise InputError(
                    f"node {node.name!r} dequantizes codes that no QuantizeLinear made with the same scale. "
                    "Use a model in plain QDQ form, or the fp32 model."
                )
        elif sources == [node.input(0)] and node.kind in MOVES_DATA:
            coded |= dict.fromkeys(node.writes if node.kind == "Split" else node.writes[:1], coded[sources[0]])
        elif sources and _keeps_the_grid(node, graph, coded):
            coded[node.outputs[0]] = coded[sources[0]]
        elif sources and node.kind not in READS_SHAPE_ONLY | _COMPARES:
            raise InputError(
                f"node {node.name!r} ({node.op}) computes on integer codes. Use a model in plain QDQ form, or in fp32."
            )
    return coded


def _keeps_the_grid(node: Node, graph: Graph, coded: Mapping[str, Encoding]) -> bool:
    if node.kind == "Concat":
        return len({coded.get(name) for name in node.inputs}) == 1
    is_fixed = all(node.input(position) in ("", *graph.constants) for position in _CODE_SETTINGS.get(node.kind, ()))
    crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_plain = node.attribute("mode") != "cubic" and not crops and not node.attribute("antialias", 0)
    return node.kind in _KEEPS_THE_GRID and node.inputs[0] in coded and is_fixed and is_plain


def _first_dequantize(tensor: str, graph: Graph) -> Node | None:
    for node in graph.consumers(tensor):
        if node.input(0) == tensor and node.op == DEQUANTIZE:
            return node
        if node.input(0) == tensor and node.kind in MOVES_DATA and (found := _first_dequantize(node.outputs[0], graph)):
            return found
    return None


def _clip_in_place_of_quantize(graph: Graph, coded: Mapping[str, Encoding]) -> Graph:
    """Nodes that worked on codes then work on real values."""
    edit = GraphEdit(graph)

    def constant(node: Node, role: str, value: ArrayLike) -> str:
        return edit.constant(f"{node.outputs[0]}#{role}", np.asarray(value, np.float32))

    def real(node: Node, position: int, default: float) -> Array:
        code = graph.constants[node.inputs[position]] if node.input(position) else np.array(default)
        return coded[node.outputs[0]].dequantize(code.reshape(()))

    for node in graph.nodes:
        encoding = coded.get(node.outputs[0])
        if encoding and (node.op == QUANTIZE or node.kind == "Clip"):
            ends = [real(node, at, end) for at, end in enumerate(encoding.code_range, 1)] if node.kind == "Clip" else []
            bounds = (constant(node, *pair) for pair in zip(("low", "high"), ends or encoding.real_range, strict=True))
            # A Clip that narrows a QuantizeLinear's codes, as Brevitas writes it, takes that node's place.
            source = graph.producers.get(node.inputs[0])
            narrows = ends and source and source.op == QUANTIZE and graph.sole_consumer(node.inputs[0]) is node
            first = source if source and narrows else node
            edit.replaced[node] = [Node("Clip", (first.inputs[0], *bounds), node.outputs, sources=first.sources)]
        elif encoding and node.kind == "Pad" and node.attribute("mode", "constant") == "constant":
            fill = constant(node, "fill", real(node, 2, 0))
            edit.replaced[node] = [replace(node, inputs=(*node.inputs[:2], fill, *node.inputs[3:]))]
        elif encoding and node.kind == "Resize" and node.attribute("mode") == "linear":
            # onnxruntime drops the fraction of each code, which is to round it after half a step towards code 0.
            exact, centred, shrunk = (edit.name(f"{node.outputs[0]}#{one}") for one in ("exact", "centred", "shrunk"))
            origin, half = constant(node, "origin", encoding.dequantize(np.array(0))), float(encoding.scale) * 0.499
            edit.replaced[node] = [
                replace(node, outputs=(exact,)),
                Node.make("Sub", [exact, origin], [centred]),
                Node.make("Shrink", [centred], [shrunk], bias=half, lambd=half),
                Node.make("Add", [shrunk, origin], node.outputs),
            ]
    inputs = (replace(spec, dtype=np.dtype(np.float32)) if spec.name in coded else spec for spec in graph.inputs)
    return replace(edit.finish(), inputs=tuple(inputs))


def _drop_dequantize(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """A tensor takes its DequantizeLinear's output name, under which the file has the same values."""
    fixed = {*graph.outputs, *(spec.name for spec in graph.inputs)}
    renames: dict[str, str] = {}
    for node in graph.nodes:
        # One that stands for a part of an integer operator has no name in the file.
        if node.op == DEQUANTIZE and node.sources and node.inputs[0] not in fixed:
            renames.setdefault(node.inputs[0], node.outputs[0])
    nodes = []
    for node in graph.nodes:
        if node.op != DEQUANTIZE:
            nodes.append(node)
        elif (name := renames.get(node.inputs[0], node.inputs[0])) == node.outputs[0]:
            continue
        elif node.outputs[0] in fixed:
            nodes.append(Node("Identity", node.inputs[:1], node.outputs, sources=node.sources))
        else:
            renames[node.outputs[0]] = name
    return replace(graph, nodes=tuple(node.renamed(renames, renames) for node in nodes)), renames
