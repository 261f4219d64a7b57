"""Reading an .onnx file with its external data, or a .tflite file, into a `Graph` as it stands."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from quantscope.core import Array, InputError, InputSpec
from quantscope.model.graph import Graph, Node, nested_graphs
from quantscope.model.passes.qonnx import expand_qonnx
from quantscope.model.proto import CONVERSION_ERRORS, from_proto
from quantscope.model.recorded import Recorded
from quantscope.runtime.in_memory import InMemory, Stored

OLDEST_OPSET = 7
# They end the names of the Transpose nodes that a .tflite file does not have: to channels last, and to first.
LAYOUT_SUFFIXES = ("#nhwc", "#nchw")


@dataclass(frozen=True)
class ParsedModel:
    """A graph, and the `files` that it came from.

    A .tflite file holds its quantization beside its operators, as `recorded`; an ONNX graph has it among its nodes.
    `inner` tensors lie inside what is one operator in the file.
    """

    graph: Graph
    files: tuple[Path, ...]
    recorded: Recorded | None = None
    inner: frozenset[str] = frozenset()


def read_model(path: Stored, sized: Callable[[tuple[InputSpec, ...]], tuple[InputSpec, ...]]) -> ParsedModel:
    """`sized` fixes free dimensions of the inputs. Error messages leave the model's path to the caller."""
    if is_tflite(path):
        from quantscope.model.tflite.translate import translate  # the schema package is slow to import

        graph, recorded, inner = translate(_content(path), sized)
        return ParsedModel(graph, _files(path), recorded, inner)
    graph, files = read_graph(path)
    return ParsedModel(expand_qonnx(replace(graph, inputs=sized(graph.inputs))), files)


def tflite_inputs(path: Stored) -> tuple[InputSpec, ...]:
    """With None for each free size."""
    from quantscope.model.tflite.flatbuffer import parse

    try:
        return tuple(tensor.spec for tensor in parse(_content(path)).inputs)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def is_tflite(path: Stored) -> bool:
    return isinstance(path, Path) and _content(path, 8)[4:] == b"TFL3"


def read_graph(path: Stored) -> tuple[Graph, tuple[Path, ...]]:
    """An ONNX model's graph, and the files that it came from."""
    model = parse_model(path)
    files = dict.fromkeys(_files(path))

    def read_tensor(tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            file, values = _read_external(tensor, path)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"tensor {tensor.name!r} is damaged ({error}). Copy or export the model again.") from error
        files[file] = None
        return values

    functions = {(function.domain, function.name) for function in model.functions}
    calls = [node for node in model.graph.node if node.name and (node.domain, node.op_type) in functions]
    if functions:
        try:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        except (*CONVERSION_ERRORS, onnx.checker.ValidationError) as error:
            raise InputError(
                f"its local functions cannot be inlined ({str(error).strip()}). Export them with the graph's opset."
            ) from error
    for tensor in _tensors_inside_nodes(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor), tensor.name))
    graph = _named_after_calls(from_proto(model, read_tensor), calls)
    if graph.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
        raise InputError(f"opset {graph.opsets['']} is too old. Export the model with opset {OLDEST_OPSET} or later.")
    if not graph.inputs or not graph.outputs:
        raise InputError("the graph has no inputs or no outputs. Export the model again.")
    return replace(graph, opsets={"": OLDEST_OPSET, **graph.opsets}).pruned(), tuple(files)


def model_files(path: Path) -> tuple[Path, ...]:
    """The file itself, and those that hold its external data."""
    try:
        return read_graph(path)[1]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _named_after_calls(graph: Graph, calls: Sequence[onnx.NodeProto]) -> Graph:
    """A node from a local function is `call/node`, where the inliner has numbered it `node__1`."""
    renamed: dict[Node, Node] = {}
    for call in calls:
        pending = list(call.output)
        while pending:
            node = graph.producers.get(name) if (name := pending.pop()) not in call.input else None
            if node and node not in renamed:
                own = re.sub(r"__\d+$", "", node.sources[0][0]) or node.op
                renamed[node] = replace(node, sources=((f"{call.name}/{own}", node.op),))
                pending += node.reads
    return replace(graph, nodes=tuple(renamed.get(node, node) for node in graph.nodes))


def _files(path: Stored) -> tuple[Path, ...]:
    return (path,) if isinstance(path, Path) else ()


def _content(path: Stored, count: int = -1) -> bytes:
    if isinstance(path, InMemory):
        return path.model_bytes()
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        message = f"it cannot be read ({error.strerror}). Give the path of an .onnx or .tflite file."
        raise InputError(message) from error


def parse_model(path: Stored) -> onnx.ModelProto:
    """Without its external data. One in memory is copied, so that the caller's stays as it is."""
    content = _content(path)
    if content.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer, not the model. Run `git lfs pull`.")
    not_onnx = InputError("this is not an ONNX model, or it was cut short. Copy it again, or export it to ONNX.")
    if isinstance(path, InMemory):
        not_onnx = InputError("it has no graph or no opset. Give a whole model, as onnx.load returns it.")
    elif path.suffix.lower() in (".yaml", ".yml"):
        not_onnx = InputError("this is a config, where a model is wanted. Give the .onnx or .tflite file.")
    elif path.suffix.lower() == ".tflite":
        not_onnx = InputError(
            "this is not a .tflite model, or its start is damaged. Copy it again, or convert it again."
        )
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise not_onnx from error
    if not model.HasField("graph") or not model.opset_import:
        raise not_onnx
    return model


def _tensors_inside_nodes(main: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Tensors that stay in protobuf form: those of If and Loop bodies, and attributes."""
    tensors = []
    for depth, graph in enumerate(nested_graphs(main)):
        nodes = [node for node in graph.node if depth or node.op_type != "Constant"]
        tensors += [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
        tensors += graph.initializer if depth else []
    return tensors


def _read_external(tensor: onnx.TensorProto, model: Stored) -> tuple[Path, Array]:
    if isinstance(model, InMemory):
        raise InputError(
            "its weights are still in files of their own. Give its path, or load it with its external data."
        )
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = Path(entries["location"]), int(entries.get("offset", 0))
    if location.is_absolute() or ".." in location.parts:
        raise InputError(
            f"its weights are at {location}, outside its folder. Save the model again with them beside it."
        )
    file = model.parent / location
    if not file.is_file() and model.is_symlink():
        file = model.resolve().parent / location
    if not file.is_file():
        raise InputError(f"its weights file {file} is missing. Copy it beside the model.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    count = math.prod(tensor.dims)
    size = int(entries.get("length", count * dtype.itemsize))
    if file.stat().st_size < offset + size:
        raise InputError(f"its weights file {file} ends before tensor {tensor.name!r} does. Copy it again.")
    if size == count * dtype.itemsize:
        return file, np.fromfile(file, dtype, count, offset=offset).reshape(tuple(tensor.dims))
    packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)  # several elements a byte
    packed.raw_data = np.fromfile(file, np.uint8, size, offset=offset).tobytes()
    return file, numpy_helper.to_array(packed)
