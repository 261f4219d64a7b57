"""LiteRT's operators that select, join or rearrange elements, and those that compute shapes."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from quantscope.model.tflite.builder import UnreadForm
from quantscope.model.tflite.call import Call, Translation


def _reshape(call: Call) -> str:
    is_given = call.has(1) and len(call.shape(1)) == 1
    wanted = call.integers(1) if is_given else call.option("NewShape", [])
    return _reshaped(call, np.broadcast_to(0, math.prod(call.shape())).reshape(wanted).shape)


def _reshaped(call: Call, shape: Sequence[int]) -> str:
    """After global pooling, both layouts have the elements in one order."""
    tensor, given = call.tensor(0), call.shape()
    is_either = call.graph.is_channels_first(tensor) and 1 in (given[3], given[1] * given[2])
    return call.graph.reshape(call.graph.read(tensor, is_either), shape)


def _squeeze(call: Call) -> str:
    axes = tuple(call.option("SqueezeDims", [])) or None
    return _reshaped(call, np.broadcast_to(0, call.shape()).squeeze(axes).shape)


def _expand_dims(call: Call) -> str:
    return _reshaped(call, np.expand_dims(np.broadcast_to(0, call.shape()), call.integers(1)[0]).shape)


def _transpose(call: Call) -> str:
    call.follow_layout()
    name, order = call.read(), [call.axis(axis) % len(call.shape()) for axis in call.integers(1)]
    call.channels_first = False
    return call.graph.transpose(name, order)


def _concatenate(call: Call) -> str:
    call.follow_layout(None)
    return call.graph.add("Concat", *call.read_all(), axis=call.axis(call.option("Axis")))


def _pack(call: Call) -> str:
    axis = call.option("Axis")
    shape = np.expand_dims(np.broadcast_to(0, call.shape()), axis).shape
    return call.graph.add("Concat", *(call.graph.reshape(name, shape) for name in call.read_all()), axis=axis)


def _unpack(call: Call) -> tuple[str, ...]:
    graph, axis = call.graph, call.option("Axis")
    return tuple(graph.add("Gather", call.read(), graph.constant(at), axis=axis) for at in range(call.shape()[axis]))


def _split(call: Call) -> tuple[str, ...]:
    count, is_even = len(call.operator.outputs), call.operator.kind == "SPLIT"
    source, axis = (1, call.integers(0)[0]) if is_even else (0, call.integers(2)[0])
    call.channels_first, length = call.graph.is_channels_first(call.tensor(source)), call.shape(source)[axis]
    sizes = [length // count] * count if is_even else call.integers(1)
    sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return call.graph.add_several("Split", [call.read(source), call.graph.constant(sizes)], count, axis=call.axis(axis))


def _sliced(call: Call, name: str, slices: Sequence[slice]) -> str:
    """`slices` are Python's, one for each axis of `name`."""
    sizes = call.graph.shapes[name]
    kept = {axis: range(size)[part] for axis, (size, part) in enumerate(zip(sizes, slices, strict=True))}
    # To ONNX, a stop of -1 is the last element.
    rows = [
        (part.start, part.stop if part.stop >= 0 else -sizes[axis] - 1, axis, part.step)
        for axis, part in kept.items()
        if part != range(sizes[axis])
    ]
    return call.graph.add("Slice", name, *map(call.graph.constant, zip(*rows, strict=True))) if rows else name


def _slice(call: Call) -> str:
    call.follow_layout()
    spans = zip(call.integers(1), call.integers(2), strict=True)
    return _sliced(call, call.read(), call.by_axis(slice(at, None if size < 0 else at + size) for at, size in spans))


def _strided_slice(call: Call) -> str:
    """Its masks are the parts of a numpy index."""
    if call.option("Offset"):
        raise UnreadForm("gives its ends as offsets")
    index: list[slice | int | None] = []
    rank, spans = len(call.shape()), list(zip(*map(call.integers, (1, 2, 3)), strict=True))
    for position, (start, stop, step) in enumerate(spans):
        masks = {key for key, value in call.operator.options.items() if key.endswith("Mask") and value >> position & 1}
        if "EllipsisMask" in masks:
            index += [slice(None)] * (rank - len(spans) + 1 + call.option("NewAxisMask").bit_count())
        elif "NewAxisMask" in masks:
            index.append(None)
        elif "ShrinkAxisMask" in masks:
            index.append(0 if "BeginMask" in masks else start)
        else:
            index.append(slice(None if "BeginMask" in masks else start, None if "EndMask" in masks else stop, step))
    if keeps_axes := all(isinstance(part, slice) for part in index):
        call.follow_layout()
    slices = [part if isinstance(part, slice) else slice(part, part + 1 or None) for part in index if part is not None]
    result = _sliced(call, call.read(), call.by_axis(slices + [slice(None)] * (rank - len(slices))))
    return (
        result if keeps_axes else call.graph.reshape(result, np.shape(np.broadcast_to(0, call.shape())[tuple(index)]))
    )


def _reverse(call: Call) -> str:
    rank = len(call.shape())
    axes = {range(rank)[axis] for axis in call.integers(1)}
    return _sliced(call, call.read(), [slice(None, None, -1 if axis in axes else 1) for axis in range(rank)])


def _pad(call: Call) -> str:
    call.follow_layout()
    graph, name, mode = call.graph, call.read(), call.option("Mode", "CONSTANT")
    widths = np.array(call.by_axis(np.reshape(call.integers(1), (-1, 2))))
    if mode == "SYMMETRIC":  # ONNX has no such mode
        for axis in np.flatnonzero(widths.any(axis=1)).tolist():
            places = np.pad(np.arange(graph.shapes[name][axis]), widths[axis], "symmetric")
            name = graph.add("Gather", name, graph.constant(places), axis=axis)
        return name
    fill = graph.setting(call.tensor(2)).reshape(()) if call.has(2) else np.zeros(())
    fills = [graph.constant(fill, fill.dtype)] if fill else []
    return graph.add("Pad", name, graph.constant(widths.T.ravel()), *fills, mode=mode.lower())


def _space_to_batch(call: Call) -> str:
    graph, blocks = call.graph, call.integers(1)
    widths = np.array([(0, 0), *np.reshape(call.integers(2), (-1, 2)), (0, 0)])
    padded = graph.add("Pad", call.read(), graph.constant(widths.T.ravel()))
    batch, *sizes, channels = graph.shapes[padded]
    pairs = [(size // block, block) for size, block in zip(sizes, blocks, strict=True)]
    split = graph.reshape(padded, (batch, *(size for pair in pairs for size in pair), channels))
    last = 2 * len(blocks) + 1
    moved = graph.transpose(split, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return graph.reshape(moved, (batch * math.prod(blocks), *(count for count, _ in pairs), channels))


def _batch_to_space(call: Call) -> str:
    graph, blocks, (stacked, *sizes, channels) = call.graph, call.integers(1), call.shape()
    batch, count = stacked // math.prod(blocks), len(blocks)
    split = graph.reshape(call.read(), (*blocks, batch, *sizes, channels))
    spatial = (axis for block in range(count) for axis in (count + 1 + block, block))
    moved, full = graph.transpose(split, (count, *spatial, 2 * count + 1)), np.multiply(sizes, blocks).tolist()
    crops = [slice(before, -after or None) for before, after in np.reshape(call.integers(2), (-1, 2)).tolist()]
    return _sliced(call, graph.reshape(moved, (batch, *full, channels)), [slice(None), *crops, slice(None)])


def _gather(call: Call) -> str:
    if call.option("BatchDims"):
        raise UnreadForm("has batch_dims")
    return call.graph.add("Gather", call.read(0), call.read(1), axis=call.option("Axis"))


def _gather_nd(call: Call) -> str:
    return call.graph.add("GatherND", call.read(0), call.graph.add("Cast", call.read(1), to=TensorProto.INT64))


def _with_sizes(call: Call, op: str, source: int, sizes: int) -> str:
    return call.graph.add(op, call.read(source), call.graph.constant(call.integers(sizes)))


MOVES: dict[str, Translation] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenate,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split,
    "SPLIT_V": _split,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": _reverse,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _pad,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "EMBEDDING_LOOKUP": lambda call: call.graph.add("Gather", call.read(1), call.read(0)),
    "TILE": lambda call: _with_sizes(call, "Tile", 0, 1),
    "BROADCAST_TO": lambda call: _with_sizes(call, "Expand", 0, 1),
    "FILL": lambda call: _with_sizes(call, "Expand", 1, 0),
    "RANGE": lambda call: call.graph.add("Range", *call.read_all()),
    "SHAPE": lambda call: call.graph.constant(call.shape(), call.operator.outputs[0].dtype),
    "ZEROS_LIKE": lambda call: call.graph.constant(np.zeros(call.shape()), call.graph.dtypes[call.read()]),
    "BROADCAST_ARGS": lambda call: call.graph.constant(
        np.broadcast_shapes(*(tuple(call.integers(at)) for at in (0, 1))), call.operator.outputs[0].dtype
    ),
}
