"""The device runner `litert`: a .tflite file on LiteRT's own interpreter."""

from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from quantscope.config.section import Integer, Section
from quantscope.core import Array, InputError, Tensor, claim
from quantscope.vendors.runners import read_options, requiring


class LiteRtOptions(Section):
    """The `options` of a LiteRT device. XNNPACK is what LiteRT uses unless told otherwise."""

    kernels: Literal["xnnpack", "reference"] = "xnnpack"
    threads: Integer = Field(1, ge=1)


class LiteRtRunner:
    """A .tflite file in two interpreters: as it is, and with every tensor as an output."""

    in_order = True

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._options, self._content = read_options(LiteRtOptions, options), model.read_bytes()
        if self._content[4:8] != b"TFL3":
            raise InputError(f"{model.name} is not a .tflite file. Give the device the converter's file as `model`.")
        with requiring("ai_edge_litert", "litert"):
            self._plain = self._open(self._content)
        self.runtime = f"ai-edge-litert {version('ai-edge-litert')}, {self._options.kernels} kernels"
        self.cpu_nodes = _undelegated(self._plain) if self._options.kernels == "xnnpack" else []
        self._is_moved: dict[int, bool] = {}
        # A converter keeps the source's names in the signature, and numbers the tensors themselves.
        self._names: dict[int, str] = {}
        for key in list(self._plain.get_signature_list())[:1]:
            signature = self._plain._get_full_signature_list()[key]
            self._names = {index: name for part in ("inputs", "outputs") for name, index in signature[part].items()}

    def run(self, inputs: dict[str, Array], all_layers: bool) -> dict[str, Tensor]:
        interpreter = self._tapped if all_layers else self._plain
        details = interpreter.get_input_details()
        given = zip(details, self._in_order(inputs, details), strict=True)
        fed = [_as_input(self._arranged(values, one), one) for one, values in given]
        if any(tuple(one["shape"]) != values.shape for one, values in zip(details, fed, strict=True)):
            for one, values in zip(details, fed, strict=True):
                interpreter.resize_tensor_input(one["index"], values.shape)
            interpreter.allocate_tensors()
        for one, values in zip(details, fed, strict=True):
            interpreter.set_tensor(one["index"], values)
        interpreter.reset_all_variables()  # a fused LSTM would start from the last sample's state
        interpreter.invoke()
        held = [*zip(details, fed, strict=True)] if all_layers else []
        held += [(one, interpreter.get_tensor(one["index"])) for one in interpreter.get_output_details()]
        held = [pair for pair in held if pair[1].dtype.kind != "c"]
        taken: set[str] = set()
        # Outputs claim their names first, so that they have the same ones in both interpreters.
        first = sorted(held, key=lambda pair: pair[0]["index"] not in self._output_indices)
        names = {one["index"]: claim(self._name(one) or str(one["index"]), taken) for one, _ in first}
        return {names[one["index"]]: _as_tensor(values, one) for one, values in held}

    @cached_property
    def _output_indices(self) -> set[int]:
        return {one["index"] for one in self._plain.get_output_details()}

    @cached_property
    def _tapped(self) -> Any:
        """The interpreter's own switch for keeping tensors would leave XNNPACK's unwritten."""
        import flatbuffers
        from ai_edge_litert import schema_py_generated as schema

        model = schema.ModelT.InitFromPackedBuf(self._content, 0)
        graph = model.subgraphs[0]
        varying = set(map(int, graph.inputs))
        computed: list[int] = []
        for operator in graph.operators:
            if not varying.isdisjoint(map(int, operator.inputs)):  # the others only unpack weights
                computed += map(int, operator.outputs)
                varying.update(map(int, operator.outputs))
        graph.outputs = list(dict.fromkeys([*computed, *map(int, graph.outputs)]))
        builder = flatbuffers.Builder(len(self._content))
        builder.Finish(model.Pack(builder), b"TFL3")
        return self._open(bytes(builder.Output()))

    def _open(self, content: bytes) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = OpResolverType.BUILTIN_REF if self._options.kernels == "reference" else OpResolverType.AUTO
        interpreter = Interpreter(
            model_content=content, experimental_op_resolver_type=resolver, num_threads=self._options.threads
        )
        interpreter.allocate_tensors()
        return interpreter

    def _name(self, details: dict[str, Any]) -> str:
        return self._names.get(details["index"], details["name"])

    def _in_order(self, inputs: dict[str, Array], details: list[dict[str, Any]]) -> list[Array]:
        if len(inputs) == len(details) == 1:
            return list(inputs.values())
        for names in ([self._name(one) for one in details], [one["name"] for one in details]):
            if sorted(names) == sorted(inputs):
                return [inputs[name] for name in names]
        raise InputError(
            f"the file's inputs are {[self._name(one) for one in details]}, but the baseline's are {list(inputs)}. "
            "Convert the model so that its inputs keep their names."
        )

    def _arranged(self, values: Array, details: dict[str, Any]) -> Array:
        """In the file's layout. A converter moves an image's channels last."""
        wanted = tuple(int(size) for size in details["shape_signature"])
        options = {False: values, True: np.moveaxis(values, 1, -1)} if values.ndim > 2 else {False: values}
        fitting = [
            is_moved
            for is_moved, one in options.items()
            if one.ndim == len(wanted) and all(size in (-1, own) for size, own in zip(wanted, one.shape, strict=True))
        ]
        if not fitting:
            raise InputError(
                f"the file's input {details['name']!r} is {list(wanted)}, but the sample is {list(values.shape)}. "
                "Give the device a file that was converted from this model."
            )
        # A sample as long as it has channels fits both ways, and goes as the earlier ones did.
        if len(fitting) == 1:
            self._is_moved[details["index"]] = fitting[0]
        return options[self._is_moved.get(details["index"], False)]


def _as_input(values: Array, details: dict[str, Any]) -> Array:
    """In the file's type."""
    if values.dtype.kind == "f" and np.dtype(details["dtype"]).kind != "f":
        if (encoding := _as_tensor(np.zeros(values.shape, details["dtype"]), details).encoding) is None:
            raise InputError(f"the file's input {details['name']!r} has no scale, but the model's takes floats.")
        return encoding.quantize(values)
    return np.ascontiguousarray(values, details["dtype"])


def _as_tensor(codes: Array, details: dict[str, Any]) -> Tensor:
    stored = details["quantization_parameters"]
    if codes.dtype.kind == "f" or not len(stored["scales"]) or not stored["scales"].all():
        return Tensor.plain(codes)
    return Tensor.of(codes, stored["scales"], stored["zero_points"], stored["quantized_dimension"])


def _undelegated(interpreter: Any) -> list[str]:
    """The operators that XNNPACK left to LiteRT's own kernels. It lists a delegate beside the nodes it replaces."""
    operators = interpreter._get_ops_details()
    own = [one for one in operators if one["op_name"] != "DELEGATE"]
    producers = {int(tensor): one for one in own for tensor in one["outputs"]}
    taken: set[int] = set()
    for delegate in (one for one in operators if one["op_name"] == "DELEGATE"):
        pending, inputs = list(map(int, delegate["outputs"])), set(map(int, delegate["inputs"]))
        while pending:
            tensor = pending.pop()
            if tensor not in inputs and tensor in producers and producers[tensor]["index"] not in taken:
                taken.add(producers[tensor]["index"])
                pending += map(int, producers[tensor]["inputs"])
    names = {one["index"]: one["name"] for one in interpreter.get_tensor_details()}
    return [f"{names[one['outputs'][0]]} ({one['op_name']})" for one in own if one["index"] not in taken]
