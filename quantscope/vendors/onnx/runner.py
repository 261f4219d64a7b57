"""The device runner `onnxruntime`: an ONNX file on any execution provider, with onnxruntime's default optimizations."""

import json
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from pydantic import Field

from quantscope.config.section import Integer, Section
from quantscope.core import Array, InputError, Tensor, nearest
from quantscope.vendors.onnx.taps import Tap, expose, interface_encodings
from quantscope.vendors.runners import read_options

CPU = "CPUExecutionProvider"
_KERNEL = "_kernel_time"


class OrtOptions(Section):
    """The `options` of an onnxruntime device. `session` holds session config entries."""

    provider: str = CPU
    provider_options: dict[str, str] = {}
    session: dict[str, str] = {}
    threads: Integer = Field(1, ge=1)


class SessionRunner(ABC):
    """An ONNX file in two sessions: as it is, and with its activations exposed. A subclass says on which provider."""

    in_order = True
    provider = CPU
    # Operators whose results the provider cannot hand over.
    hides: tuple[str, ...] = ()

    def __init__(self, model: Path) -> None:
        self._path = model
        self.cpu_nodes: list[str] = []
        self._folder = TemporaryDirectory(prefix="quantscope-")
        # Only a profile shows where the nodes ran.
        self._is_profiling = self.provider != CPU
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = self._is_profiling, f"{self._folder.name}/profile"
        self._plain = self.open(model, options)
        stored = onnx.load(model)
        self._types = {value.name: value.type.tensor_type.elem_type for value in stored.graph.input}
        self._encodings = interface_encodings(stored)

    @abstractmethod
    def open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession: ...

    def run(self, inputs: dict[str, Array], all_layers: bool) -> dict[str, Tensor]:
        session, taps = self._tapped if all_layers else (self._plain, self._outputs)
        values = session.run([tap.source for tap in taps], self._feed(inputs))
        if self._is_profiling and not all_layers:
            self._find_cpu_nodes()
        return {tap.name: self._on_grid(tap.name, tap.read(one)) for tap, one in zip(taps, values, strict=True)}

    def close(self) -> None:
        self._folder.cleanup()

    @cached_property
    def _outputs(self) -> list[Tap]:
        return [Tap(one.name, one.name) for one in self._plain.get_outputs()]

    @cached_property
    def _tapped(self) -> tuple[ort.InferenceSession, list[Tap]]:
        model, path = onnx.load(self._path), Path(self._folder.name, "tapped.onnx")
        taps = expose(model, self.hides)
        onnx.save(model, path)
        return self.open(path, ort.SessionOptions()), taps

    def _feed(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """In the file's own types, such as fp16."""
        names = [one.name for one in self._plain.get_inputs()]
        if len(names) == len(inputs) == 1:
            inputs = dict(zip(names, inputs.values(), strict=True))
        if sorted(names) != sorted(inputs):
            raise InputError(f"the file's inputs are {names}, but the baseline's are {list(inputs)}. Rename them.")
        return {name: self._as_input(name, values) for name, values in inputs.items()}

    def _as_input(self, name: str, values: Array) -> Array:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self._types[name])
        if values.dtype.kind != "f" or dtype.kind == "f":
            return values.astype(dtype, copy=False)
        if name not in self._encodings:
            raise InputError(
                f"the file's input {name!r} takes {dtype} values with no scale, but the model's takes floats. "
                "Give the device a file that was made from this model."
            )
        return self._encodings[name].quantize(values)

    def _on_grid(self, name: str, tensor: Tensor) -> Tensor:
        """An output as the codes that it was made of. Values off their grid stay as they are."""
        encoding, values = self._encodings.get(name), tensor.codes
        if encoding is None or not np.isfinite(values).all():
            return tensor
        if values.dtype == encoding.dtype:
            return Tensor(values, encoding)
        codes = Tensor(encoding.quantize(values), encoding)
        return codes if np.allclose(codes.as_operand(), values, rtol=1e-6, atol=0) else tensor

    def _find_cpu_nodes(self) -> None:
        self._is_profiling = False
        events = json.loads(Path(self._plain.end_profiling()).read_text("utf-8"))
        kernels = [event for event in events if event["name"].endswith(_KERNEL)]
        on_cpu = [event for event in kernels if event["args"]["provider"] == CPU]
        if len(on_cpu) == len(kernels):
            raise InputError(
                f"{self.provider} took no node of {self._path.name}, and onnxruntime fell back to the CPU for all. "
                "Check the provider's options, drivers and supported operators."
            )
        self.cpu_nodes = [f"{event['name'].removesuffix(_KERNEL)} ({event['args']['op_name']})" for event in on_cpu]


class OrtRunner(SessionRunner):
    """An ONNX file on a provider that the installed onnxruntime has."""

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._options, available = read_options(OrtOptions, options), ort.get_available_providers()
        self.provider = self._options.provider
        if self.provider not in available:
            raise InputError(
                f"this onnxruntime has no {self.provider}, and would fall back to the CPU. Install the build that has "
                f"it, or use one of {', '.join(available)} (the nearest is {nearest(self.provider, available)})."
            )
        self.runtime = f"onnxruntime {ort.__version__}, {self.provider}"
        super().__init__(model)

    def open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        options.intra_op_num_threads = self._options.threads
        for key, value in self._options.session.items():
            options.add_session_config_entry(key, value)
        providers = [(self.provider, self._options.provider_options)]
        return ort.InferenceSession(str(model), options, providers, enable_fallback=False)
