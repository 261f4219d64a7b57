"""A .tflite file's tensors and operators as plain values. Only this module touches the schema package."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

from quantscope.core import Array, Encoding, InputError, InputSpec, Shape

POSTPROCESS = "TFLite_Detection_PostProcess"
TRANSPOSED_WITH_BIAS = "Convolution2DTransposeBias"
_MOST_SPARSE_ELEMENTS = 2**30
_DTYPES = ("FLOAT32", "FLOAT16", "INT8", "UINT8", "INT16", "INT32", "INT64", "BOOL")
_ENUM_OPTIONS = {
    "FusedActivationFunction": tflite.ActivationFunctionType,
    "Padding": tflite.Padding,
    "Mode": tflite.MirrorPadMode,
}


def damaged(what: str) -> InputError:
    return InputError(f"this .tflite file is damaged or was cut short: {what}. Copy it again, or convert it again.")


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor of the file. Only codes have an `encoding`, and only constants have `values`.

    `free_axes` may be resized. `obstacle` says why it cannot be read, as a phrase that follows its name.
    """

    name: str
    shape: Shape
    free_axes: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009
    encoding: Encoding | None = None
    values: Array | None = None
    obstacle: str | None = None

    @property
    def spec(self) -> InputSpec:
        shape = tuple(None if axis in self.free_axes else size for axis, size in enumerate(self.shape))
        return InputSpec(self.name, self.dtype, shape)


@dataclass(frozen=True, eq=False)
class FileOperator:
    """An operator of the file. An input that is left out is None. `options` have the schema's names."""

    kind: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class FileGraph:
    """The file's main subgraph, with `operators` in execution order."""

    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    operators: tuple[FileOperator, ...]


def parse(content: bytes) -> FileGraph:
    try:
        return _graph(tflite.Model.GetRootAs(content), content)
    # The schema package checks no offset, so a wrong one fails wherever it leads.
    except (struct.error, IndexError, KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise damaged("its tables point outside it, or at the wrong place") from error


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


def _vector(table: Any, field: str) -> list[Any]:
    return list(getattr(table, f"{field}AsNumpy")().tolist()) if getattr(table, f"{field}Length")() else []


def _graph(model: Any, content: bytes) -> FileGraph:
    if not model.SubgraphsLength():
        raise damaged("it has no graph")
    if model.SignatureDefsLength() > 1:
        keys = [model.SignatureDefs(index).SignatureKey().decode() for index in range(model.SignatureDefsLength())]
        raise InputError(f"it has several signatures, {keys}. Convert the one to measure, with `signature_keys`.")
    main = model.Subgraphs(0)
    tensors = {index: _tensor(main.Tensors(index), index, model, content) for index in range(main.TensorsLength())}
    kinds = {index: _kind(model.OperatorCodes(index)) for index in range(model.OperatorCodesLength())}
    operators = (
        FileOperator(
            kinds[operator.OpcodeIndex()],
            tuple(None if index == -1 else tensors[index] for index in _vector(operator, "Inputs")),
            tuple(tensors[index] for index in _vector(operator, "Outputs")),
            _options(operator, kinds[operator.OpcodeIndex()]),
        )
        for operator in map(main.Operators, range(main.OperatorsLength()))
    )
    inputs, outputs = (tuple(tensors[index] for index in _vector(main, end)) for end in ("Inputs", "Outputs"))
    return FileGraph(inputs, outputs, tuple(operators))


def _kind(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    name = _names(tflite.BuiltinOperator).get(number, f"number {number}")
    return str(code.CustomCode().decode()) if name == "CUSTOM" else name


def _options(operator: Any, kind: str) -> dict[str, Any]:
    if kind == POSTPROCESS:  # other custom operators have options in forms of their own
        return dict(flexbuffers.Loads(bytes(_vector(operator, "CustomOptions"))))
    if kind == TRANSPOSED_WITH_BIAS:
        padding, width, height = struct.unpack_from("<3i", bytes(_vector(operator, "CustomOptions")))
        return {"Padding": {1: "SAME", 2: "VALID"}[padding], "StrideW": width, "StrideH": height}
    table, name = operator.BuiltinOptions(), _names(tflite.BuiltinOptions).get(operator.BuiltinOptionsType(), "NONE")
    if table is None or name == "NONE":
        return {}
    options = getattr(tflite, name)()
    options.Init(table.Bytes, table.Pos)
    members, values = vars(type(options)), dict[str, Any]()
    for field, member in members.items():
        if f"{field}AsNumpy" in members:
            values[field] = _vector(options, field)
        elif callable(member) and member.__code__.co_argcount == 1:
            value = member(options)
            values[field] = _names(_ENUM_OPTIONS[field])[value] if field in _ENUM_OPTIONS else value
    return values


def _tensor(tensor: Any, index: int, model: Any, content: bytes) -> FileTensor:
    name, shape = (tensor.Name() or b"").decode() or f"tensor_{index}", tuple(_vector(tensor, "Shape"))
    kind, parameters = _names(tflite.TensorType).get(tensor.Type(), f"type {tensor.Type()}"), tensor.Quantization()
    obstacles = {
        f"is {kind}": kind not in _DTYPES,
        "is a variable": tensor.IsVariable(),
        "has a scale for each block, or a custom one": parameters is not None and parameters.DetailsType(),
    }
    free = tuple(axis for axis, size in enumerate(_vector(tensor, "ShapeSignature")) if size < 0)
    if obstacle := next((phrase for phrase, holds in obstacles.items() if holds), None):
        return FileTensor(name, shape, free, obstacle=obstacle)
    if min(shape, default=0) < 0 or not 0 <= tensor.Buffer() < model.BuffersLength() or "\0" in name:
        raise damaged(f"tensor {name!r} has no valid name, shape or buffer")
    dtype, buffer = np.dtype(kind.lower()), model.Buffers(tensor.Buffer())
    # Beyond 2 GB, the data follows the flatbuffer.
    is_outside = buffer.Offset() > 1
    values = np.zeros(shape, dtype) if 0 in shape else None
    if is_outside or buffer.DataLength():
        data = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset()) if is_outside else buffer.DataAsNumpy()
        if (sparsity := tensor.Sparsity()) is not None:
            data = _dense(sparsity, data.view(dtype), shape).ravel().view(np.uint8)
        if data.size != math.prod(shape) * dtype.itemsize:
            raise damaged(f"tensor {name!r} has {data.size} bytes, which do not fit its shape {list(shape)}")
        values = data.view(dtype).reshape(shape).copy()
    return FileTensor(name, shape, free, dtype, _encoding(parameters, name, shape, dtype), values)


def _dense(sparsity: Any, values: Array, shape: Shape) -> Array:
    """The axes, and then those within a block, are levels of a tree. A level has all places, or lists those in use."""
    levels = [sparsity.DimMetadata(index) for index in range(sparsity.DimMetadataLength())]
    order, blocked = _vector(sparsity, "TraversalOrder"), _vector(sparsity, "BlockMap")
    if math.prod(shape) > _MOST_SPARSE_ELEMENTS or max(level.DenseSize() for level in levels) > max(shape):
        raise ValueError("no sparse tensor is that large")
    places, count = dict[int, Array](), 1
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            children, own = np.full(count, level.DenseSize()), np.tile(np.arange(level.DenseSize()), count)
        else:
            children, own = np.diff(_indices(level, "ArraySegments")), _indices(level, "ArrayIndices")
        if children.sum() != own.size:
            raise ValueError("a level's lists disagree")
        places, count = {other: np.repeat(at, children) for other, at in places.items()} | {axis: own}, own.size
    for inner, axis in enumerate(blocked, len(shape)):
        places[axis] = places[axis] * levels[order.index(inner)].DenseSize() + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values
    return dense


def _indices(level: Any, field: str) -> Array:
    kind = _names(tflite.SparseIndexVector)[getattr(level, f"{field}Type")()]
    table, vector = getattr(level, field)(), getattr(tflite, kind)()
    vector.Init(table.Bytes, table.Pos)
    return np.array(_vector(vector, "Values"), np.int64)


def _encoding(parameters: Any, name: str, shape: Shape, dtype: np.dtype[Any]) -> Encoding | None:
    scales = np.array(_vector(parameters, "Scale") if parameters and dtype.kind in "iu" else [])
    if not scales.any():
        return None
    # Old converters left the weights' axis on their bias.
    axis = parameters.QuantizedDimension() if len(shape) > 1 else 0
    zero_points, limits = np.array(_vector(parameters, "ZeroPoint") or [0]), np.iinfo(dtype)
    fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
    fits &= zero_points.size in (1, scales.size) and limits.min <= zero_points.min() <= zero_points.max() <= limits.max
    if not fits or not (np.isfinite(scales) & (scales > 0)).all():
        raise damaged(f"tensor {name!r} has scales or zero points that cannot be its own")
    return Encoding.of(dtype, scales, zero_points, axis)
