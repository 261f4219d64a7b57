"""A .tflite file as a float graph and its encodings, in the form that `strip_qdq` gives a QDQ model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from quantscope.core import FP32, Encoding, EngineError, InputError, InputSpec, Shape, Tensor, listing, one_line
from quantscope.model.graph import Graph
from quantscope.model.recorded import Recorded
from quantscope.model.stand_in import unsized_inputs
from quantscope.model.tflite.audio import AUDIO, LSTM, stood_in_for
from quantscope.model.tflite.builder import OPSETS, GraphBuilder, UnreadForm
from quantscope.model.tflite.call import Call
from quantscope.model.tflite.detection import postprocess
from quantscope.model.tflite.flatbuffer import POSTPROCESS, FileGraph, FileOperator, FileTensor, damaged, parse
from quantscope.model.tflite.functions import FUNCTIONS, activated
from quantscope.model.tflite.moves import MOVES
from quantscope.model.tflite.products import PRODUCTS

TRANSLATIONS = PRODUCTS | FUNCTIONS | MOVES | AUDIO | {POSTPROCESS: postprocess}
_KNOWN_AS = {"QUANTIZE": "QuantizeLinear", LSTM: "LSTM"}
# Besides those that only move data, these kernels pay no attention to scales.
_JOINS_CODES = ("MAXIMUM", "MINIMUM")
_COPIES_CODES = (*_JOINS_CODES, "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "PADV2", "TOPK_V2")
_OTHER_WAY = "Convert the model without it, or measure its ONNX export."
# What numpy, onnx and onnxruntime raise where an operator's inputs or options do not fit each other.
_MISFITS = (
    *(ValueError, IndexError, KeyError, TypeError, ZeroDivisionError, OverflowError, MemoryError),
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, EngineError),
)


class Translated(NamedTuple):
    """A .tflite file's graph. `recorded` is None for an fp32 file. `inner` tensors lie inside one of its operators."""

    graph: Graph
    recorded: Recorded | None
    inner: frozenset[str]


def translate(content: bytes, sized: Callable[[tuple[InputSpec, ...]], tuple[InputSpec, ...]]) -> Translated:
    """`sized` gets the inputs with None for each free size. It must fill those in, apart from the batch."""
    file = parse(content)
    _refuse_unread(file)
    used = (tensor for operator in file.operators for tensor in (*operator.outputs, *operator.inputs) if tensor)
    graph = GraphBuilder((*file.inputs, *file.outputs, *used))
    specs = sized(tuple(replace(one.spec, name=graph.names[one]) for one in file.inputs))
    if unsized := unsized_inputs(specs):
        name, sizes = unsized[0].name, unsized[0].shape_text
        raise InputError(
            f"input {name!r} is {sizes}, and a .tflite file is read at one size. Give that in the config's "
            "`model.shapes` or with --shape, or convert the model with fixed sizes."
        )
    shapes = [tuple(int(size or 1) for size in spec.shape or ()) for spec in specs]
    inputs = tuple(map(graph.add_input, file.inputs, shapes))
    translator = _Translator(file, graph, is_resized=shapes != [tensor.shape for tensor in file.inputs])
    for operator in file.operators:
        translator.add(operator)
    return translator.finish(inputs)


def _refuse_unread(file: FileGraph) -> None:
    if unread := sorted({operator.kind for operator in file.operators} - {*TRANSLATIONS}):
        raise InputError(
            f"quantscope does not read its operator(s) {listing(unread, len(unread))}. Convert the model without them, "
            "for example without its pre- or postprocessing, or measure its ONNX export."
            + " A Keras LSTM or GRU needs no WHILE with `unroll=True`."
            * ("WHILE" in unread)
        )
    if not file.inputs or not file.outputs or not all(operator.outputs for operator in file.operators):
        raise damaged("its graph, or an operator, has no inputs or no outputs")
    unneeded = stood_in_for(file)
    computed = (*file.inputs, *(tensor for one in file.operators if one.kind != "DENSIFY" for tensor in one.outputs))
    for tensor in (*file.inputs, *(tensor for one in file.operators for tensor in (*one.outputs, *one.inputs))):
        if tensor and tensor.obstacle and tensor not in unneeded:
            raise InputError(f"tensor {tensor.name!r} {tensor.obstacle}, which quantscope does not read. {_OTHER_WAY}")
    for tensor in computed:
        is_wide = tensor.encoding and (tensor.dtype.itemsize > 2 or tensor.encoding.axis is not None)
        if is_wide or tensor.dtype == np.float16:
            raise InputError(
                f"tensor {tensor.name!r} is a {tensor.dtype} activation{' with scales' * bool(is_wide)}. Only float32, "
                "and 8 or 16 bits with one scale, are read. Convert the model to one of those."
            )


class _Translator:
    """A walk over the file's operators. Each becomes one layer under the name of its output, if it computes."""

    def __init__(self, file: FileGraph, graph: GraphBuilder, is_resized: bool) -> None:
        self.file, self.graph, self.is_resized = file, graph, is_resized
        self.inner: set[str] = set()

    def add(self, operator: FileOperator) -> None:
        self.graph.stem = self.graph.names[operator.outputs[0]]
        title = f"{operator.kind} {self.graph.stem!r}"
        try:
            self._add(Call(operator, self.graph))
        except UnreadForm as form:
            raise InputError(f"operator {title} {form}, which quantscope does not read. {_OTHER_WAY}") from form
        except _MISFITS as error:
            misfit = f"operator {title} does not fit its tensors ({one_line(error).rstrip('.')})"
            if self.is_resized:
                raise InputError(f"{misfit}. Give input sizes that the model runs on.") from error
            raise damaged(misfit) from error

    def _add(self, call: Call) -> None:
        graph, operator = self.graph, call.operator
        start, given = len(graph.nodes), TRANSLATIONS[operator.kind](call)
        results = [given] if isinstance(given, str) else list(given)
        # A result that an earlier operator made, or an input, needs a node to take this one's name.
        made = {name for node in graph.nodes[start:] if not node.sources for name in node.outputs}
        results = [name if name in made or name in graph.constants else graph.add("Identity", name) for name in results]
        outputs = dict(zip(results, operator.outputs, strict=True))
        computes = self._name_nodes(start, outputs, call)
        source = next((one.encoding for one in operator.inputs if one and one.encoding), None)
        copies_codes = operator.kind in _COPIES_CODES or not (computes or operator.kind == "QUANTIZE")
        if operator.kind in _JOINS_CODES and len({one and one.encoding for one in operator.inputs}) > 1:
            raise UnreadForm("has inputs with different scales")
        for name, tensor in outputs.items():
            if copies_codes and source and tensor.encoding and tensor.encoding != source:
                self.inner.add(name)
                name = self._reinterpreted(name, source, tensor.encoding)
            is_in_range = (operator.kind == "QUANTIZE" and not source) or (
                source == tensor.encoding and (not computes or operator.kind == "TOPK_V2")
            )
            self._keep(call, tensor, name, is_in_range)

    def _name_nodes(self, start: int, outputs: Mapping[str, FileTensor], call: Call) -> bool:
        """Whether the operator's nodes compute. Those that only move data keep their codes, in layers of their own."""
        graph = self.graph
        own = {at: graph.nodes[at] for at in range(start, len(graph.nodes)) if not graph.nodes[at].sources}
        computing = [at for at, node in own.items() if call.is_one_layer and not graph.only_moves(node)]
        for at, node in own.items():
            if at in computing:
                self.inner.update(node.outputs)
                label = graph.stem
            else:
                label = graph.names[outputs[node.outputs[0]]] if node.outputs[0] in outputs else node.outputs[0]
            if at not in computing[1:]:
                graph.nodes[at] = replace(node, sources=((label, _KNOWN_AS.get(call.operator.kind, node.op)),))
        return bool(computing)

    def _reinterpreted(self, name: str, source: Encoding, output: Encoding) -> str:
        """The kernel writes the input's codes, though the converter gave the output another scale. That is a loss."""
        graph, shift = self.graph, (source.zero_point - output.zero_point) * output.scale
        self.inner.add(scaled := graph.add("Mul", name, graph.constant(output.scale / source.scale, np.float32)))
        return graph.add("Add", scaled, graph.constant(shift, np.float32))

    def _keep(self, call: Call, tensor: FileTensor, name: str, is_in_range: bool) -> None:
        """Ends the layer with its fused activation, and with a Clip to the range of its codes."""
        graph, steps = self.graph, [name]
        if call.operator.kind != LSTM:  # whose activation is that of its cell
            steps.append(activated(graph, name, call.option("FusedActivationFunction", "NONE")))
        if tensor.encoding and not is_in_range:
            steps.append(graph.clip(steps[-1], *tensor.encoding.real_range))
        name = steps[-1]
        if held := graph.constants.get(name):
            if tensor.encoding and held.encoding != tensor.encoding:
                name = graph.constant(Tensor(tensor.encoding.quantize(held.as_operand()), tensor.encoding))
        else:
            self.inner.update(steps)
            # A model output has its name in the file's layout.
            is_last = call.channels_first and tensor in self.file.outputs
            name = f"{graph.names[tensor]}#nchw" if is_last else graph.names[tensor]
            graph.rename(steps[-1], name)
        graph.hold(tensor, name, call.channels_first)
        self._check(tensor, graph.shape_of(tensor), graph.dtypes[name])

    def _check(self, tensor: FileTensor, shape: Shape, dtype: np.dtype[np.generic]) -> None:
        """The converter's own shapes guard against damage, and against a wrong translation."""
        if dtype != (np.float32 if tensor.encoding or tensor.dtype.kind == "f" else tensor.dtype):
            raise ValueError(f"it gives {dtype}, where the file has {tensor.dtype}")
        # A converter that did not know a tensor's rank wrote no shape.
        declared = tensor.spec.shape or shape
        fits = len(shape) == len(declared) and all(
            one in (None, size) for one, size in zip(declared, shape, strict=True)
        )
        if min(shape, default=1) < 0 or not (fits or self.is_resized):
            raise ValueError(f"it gives the shape {list(shape)}, where the file has {list(tensor.shape)}")

    def finish(self, inputs: tuple[InputSpec, ...]) -> Translated:
        builder = self.graph
        outputs = tuple(builder.read(one, called=builder.names[one]) for one in dict.fromkeys(self.file.outputs))
        dynamic = {builder.nodes[at].outputs[0]: {0: rounding} for at, rounding in builder.dynamic.items()}
        read = {*outputs, *(name for node in builder.nodes for name in node.inputs)}
        held = {name: tensor for name, tensor in builder.constants.items() if name in read}
        values = {name: tensor.as_operand() for name, tensor in held.items()}
        graph = Graph(tuple(builder.nodes), inputs, outputs, values, OPSETS).pruned()
        coded = {name: tensor for name, tensor in held.items() if tensor.encoding not in (None, FP32)}
        recorded = Recorded(builder.encodings, coded, dynamic=dynamic) if builder.encodings or coded else None
        return Translated(graph, recorded, frozenset(self.inner))
