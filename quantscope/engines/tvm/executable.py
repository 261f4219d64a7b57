"""A built module, ready to run samples."""

import json
import math
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from quantscope.core import Array, EngineError
from quantscope.engines.tvm.codegen import link
from quantscope.engines.tvm.frontend.module import ImportedModule
from quantscope.engines.tvm.machine import Machine
from quantscope.engines.tvm.passes.layout import OUTPUT_AXES
from quantscope.engines.tvm.pipeline import Pass, apply
from quantscope.engines.tvm.program import RawFrames, Wanted
from quantscope.runtime.cache import Cache

# What TVM's kernels assume of a buffer, in bytes.
_ALIGNMENT = 64
# Threads that hand over the GIL at every short call spend most of their time on that. So only the model releases it:
# not this, as `results[place]` would, and not the search of flags, as numpy would.
_field = tvm_ffi.get_global_func("ffi.ArrayGetItem")
_field.release_gil = False


class Executable:
    """A linked module, for any thread. It computes every layer's outputs each time, so tracing changes nothing."""

    def __init__(
        self, imported: ImportedModule, passes: Sequence[Pass] | None, machine: Machine, cache: Cache, threads: int = 1
    ) -> None:
        """Without `passes`, stock `tvm.compile` does the whole build."""
        module = apply(imported.module, passes or (), machine)
        attributes = module["main"].attrs
        self._slots = imported.slots
        self._axes = json.loads(attributes[OUTPUT_AXES]) if OUTPUT_AXES in attributes else [None] * len(self._slots)
        self._linked = tvm.compile(module, machine.target) if passes is None else link(module, machine, cache, threads)
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A machine writes to a table of the shared executable as it starts, so two at once corrupt the heap.
        self._starting = threading.Lock()

    def run(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """Every tensor for one sample."""
        stacked = self.run_batch([np.asarray(values)[None] for values in inputs], 1).tensors
        return {name: values[0, ...] for name, values in stacked.items()}

    def run_batch(
        self, stacks: Sequence[Array], samples: int, wanted: Wanted | None = None, narrowed: Collection[str] = ()
    ) -> RawFrames:
        """Without `wanted`, everything is handed over and counted. Accumulator overflows always are.

        `narrowed` are tensors that a pass moved to fp16. The plan does not watch them, so their values are searched.
        """
        try:
            main = self._idle.get_nowait()
        except queue.Empty:
            with self._starting:
                main = relax.VirtualMachine(self._linked, tvm.cpu())["main"]
        slots = list(enumerate(self._slots))
        searched = [(place, slot) for place, slot in slots if slot.kind == "tensor" and slot.name in narrowed]
        slots = [
            (at, slot) for at, slot in slots if not wanted or slot.kind not in wanted or slot.name in wanted[slot.kind]
        ]
        inputs = [_aligned(stack) for stack in stacks]
        tensors: dict[str, Array] = {}
        counts: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for sample in range(samples):
            results = main(*(tvm.runtime.from_dlpack(stack[sample, ...]) for stack in inputs))
            for place, slot in searched:
                if count := np.count_nonzero(~np.isfinite(np.from_dlpack(_field(results, place)))):
                    counts["nonfinite"][sample][slot.name] = int(count)
            for place, slot in slots:
                values = np.from_dlpack(_field(results, place))
                if slot.kind == "tensor":
                    values = values.transpose(self._axes[place]) if self._axes[place] else values
                    if slot.name not in tensors:
                        tensors[slot.name] = np.empty((samples, *values.shape), values.dtype)
                    tensors[slot.name][sample] = values
                elif values.tobytes() != bytes(values.nbytes):
                    counts[slot.kind][sample][slot.name] += int(np.count_nonzero(values))
        self._idle.put(main)
        if by_node := next(iter(counts["index"].values()), None):
            raise EngineError(
                f"An index of node {next(iter(by_node))!r} is out of range. "
                "If quantization has changed it, give the layers before that node `precision: fp32`."
            )
        return RawFrames(tensors, counts["nonfinite"], counts["overflow"])


def _aligned(stack: Array) -> Array:
    """A copy whose every sample the kernels can read in place. Making a TVM tensor takes as long as a small model."""
    row = math.ceil(stack[0].nbytes / _ALIGNMENT) * _ALIGNMENT
    memory = np.empty(len(stack) * row + _ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % _ALIGNMENT
    rows = np.ndarray((len(stack), stack[0].size), stack.dtype, memory, start, (row, stack.itemsize))
    rows[...] = stack.reshape(rows.shape)
    return rows.reshape(stack.shape)
