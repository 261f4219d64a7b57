"""What an exporter is given, saves and hands back. A vendor's is its `export` module, with `FORMAT` and `write`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Literal

import onnx
from onnx import helper, numpy_helper

from quantscope.core import EngineError, InputError, claim
from quantscope.model import Graph, Model, Network, Node
from quantscope.model.passes.opset import WORKING_OPSET
from quantscope.model.proto import to_proto
from quantscope.model.read import is_tflite, parse_model
from quantscope.quant import LayerSettings, Plan
from quantscope.quant.fallback import steps_on_cpu
from quantscope.results import ExportFormat
from quantscope.runtime.in_memory import Stored

# Protobuf's limit is 2 GB, and the nodes need some of it.
_LARGEST_INLINE_BYTES = 1900 * 2**20


@dataclass
class WrittenFiles:
    """The names of the files that an exporter wrote, and what the user must know of them.

    `runnable` is a model among them that onnxruntime should run with the plan's results: with its default
    optimizations, if it `is_for_onnxruntime`. `tool` is the vendor whose tool should run the first file too.
    """

    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    runnable: str | None = None
    is_for_onnxruntime: bool = True
    tool: str | None = None


@dataclass(frozen=True, eq=False)
class ExportRequest:
    """A plan to write into `folder`, with what it was made from. `network` is `model` before any PTQ transform."""

    plan: Plan
    settings: Mapping[str, LayerSettings]
    model: Model
    network: Network
    calibration_samples: int
    native: bool
    folder: Path

    def __post_init__(self) -> None:
        if dynamic := [planned.layer.name for planned in self.plan.layers if planned.dynamic]:
            raise InputError(
                f"Layer {dynamic[0]!r} takes its input's range at run time, and an export needs fixed ones. "
                "Use the model file itself, or export a scheme with a `precision`."
            )

    def save_model(self, graph: Graph, name: str) -> WrittenFiles:
        """With the user's node names and interface."""
        files = _save_graph(graph, self.plan, self.model.path, self.folder / name)
        pairs = zip(self.model.inputs, self.model.graph.inputs, strict=True)
        types = [(ours, (theirs.encoding or theirs).dtype) for theirs, ours in pairs]
        retyped = [f"{ours.name!r} was {dtype}" for ours, dtype in types if dtype != ours.dtype]
        warnings = [f"{name} takes and gives real values in float32. Input {retyped[0]}."] if retyped else []
        return WrittenFiles(files, warnings=warnings)

    def refuse(self, holder: str, *lacked: Literal["int4", "bf16", "block_size"]) -> None:
        """Raise if the plan uses something that `holder`, the subject of the message, has no place for."""
        for planned in self.plan.layers:
            held = [*planned.outputs.values(), *(one.encoding for one in planned.constants.values() if one.encoding)]
            used = {one.format.name for one in held} | {"block_size" for one in held if one.blocks}
            if name := next((name for name in lacked if name in used), None):
                raise InputError(
                    f"{holder} cannot hold {name}, which layer {planned.layer.name!r} uses. "
                    "Leave that out of the scheme, or export with `--to qdq` under `target: generic`."
                )

    def save_json(self, contents: object, name: str) -> str:
        (self.folder / name).write_text(json.dumps(contents, indent=1, allow_nan=False) + "\n", "utf-8")
        return name


def exporters() -> dict[ExportFormat, Callable[[ExportRequest], WrittenFiles]]:
    packages = sorted(path.parent.name for path in Path(__file__).parent.glob("*/export.py"))
    modules = (import_module(f"{__package__}.{package}.export") for package in packages)
    return {module.FORMAT: module.write for module in modules}


def node_names(graph: Graph) -> dict[Node, str]:
    """Unique names: the user's where they are, else the node's first tensor."""
    taken: set[str] = set()
    named_first = sorted(graph.nodes, key=lambda node: not any(name for name, _ in node.sources))
    return {node: claim(node.name, taken, "_") for node in named_first}


def _save_graph(graph: Graph, plan: Plan, original: Stored, path: Path) -> list[str]:
    """Write and check the file. It keeps the output shapes and metadata of `original`. Returns the files' names."""
    model = to_proto(graph)
    source = onnx.ModelProto() if is_tflite(original) else parse_model(original)
    names = node_names(graph)
    for proto, node in zip(model.graph.node, graph.nodes, strict=True):
        proto.name = names[node]
    declared = {value.name: value.type.tensor_type for value in source.graph.output}
    is_static = plan.target.export.static_shapes and all(
        spec.shape == plan.network.shapes[spec.name] for spec in graph.inputs
    )
    varying = plan.network.data_dependent
    for value in model.graph.output:
        _set_type(value, plan.network, declared.get(value.name), is_static and value.name not in varying)
    for value in model.graph.input:
        if not value.type.tensor_type.HasField("shape"):
            _set_type(value, plan.network, None, is_static=False)
    # A tool that needs an old opset may refuse a newer IR version too.
    if graph.opsets[""] < WORKING_OPSET:
        model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    if plan.target.export.form == "native":
        _unpack_pads(model)
    metadata = {item.key: item.value for item in source.metadata_props}
    if steps_on_cpu(plan.network, plan.target):
        metadata["quantscope.needs_cpu"] = "1"
    helper.set_model_props(model, metadata | {"quantscope.plan_hash": plan.hash})

    is_large = graph.constant_bytes > _LARGEST_INLINE_BYTES
    weights = f"{path.name}.data"
    onnx.save(model, path, save_as_external_data=is_large, location=weights)
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise EngineError(f"The exported model fails onnx.checker: {error}. Please report this.") from error
    return [path.name, weights] if is_large else [path.name]


def _unpack_pads(model: onnx.ModelProto) -> None:
    """Raw bytes load as a read-only array, and rknn-toolkit2 fails when it merges such pads into a convolution."""
    pads = {node.input[1] for node in model.graph.node if node.op_type == "Pad"}
    for tensor in model.graph.initializer:
        if tensor.name in pads:
            tensor.int64_data[:] = numpy_helper.to_array(tensor).tolist()
            tensor.ClearField("raw_data")


def _set_type(
    value: onnx.ValueInfoProto, network: Network, declared: onnx.TypeProto.Tensor | None, is_static: bool
) -> None:
    """Files often declare a batch of 1, or wrong sizes. A size is kept only if a sample bore it out."""
    seen = network.shapes[value.name]
    shape: list[int | str | None] = [size if is_static else None for size in seen]
    if not is_static and declared and len(declared.shape.dim) == len(seen):
        sizes = zip(declared.shape.dim, seen, strict=True)
        shape = [size if dim.dim_value == size > 0 else dim.dim_param or None for dim, size in sizes]
    value.type.CopyFrom(
        helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(network.dtypes[value.name]), shape)
    )
