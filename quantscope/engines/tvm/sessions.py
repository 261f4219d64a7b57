"""What the child process does for the parent: it keeps programs, and builds each once for each input shape."""

import itertools
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import tvm

from quantscope.core.arrays import Array, Shape
from quantscope.engines.tvm.audit import audit
from quantscope.engines.tvm.cache import Cache
from quantscope.engines.tvm.executable import Executable
from quantscope.engines.tvm.frontend.module import NotImportable, import_program
from quantscope.engines.tvm.machine import Machine
from quantscope.engines.tvm.pipeline import build_passes
from quantscope.engines.tvm.program import Outcome, Program, Toolchain

# Each holds a copy of the weights. A shape that returns after it was dropped finds its kernels in the cache.
_MOST_SHAPES = 16
# TVM's Python builders keep global state.
building = threading.RLock()


@dataclass(frozen=True)
class _Session:
    program: Program
    machine: Machine
    cache: Cache
    threads: int
    built: dict[tuple[Shape, ...], Executable] = field(default_factory=dict)

    def executable(self, shapes: tuple[Shape, ...]) -> Executable:
        if executable := self.built.get(shapes):
            return executable
        with building:
            if shapes not in self.built:
                names = (spec.name for spec in self.program.graph.inputs)
                try:
                    imported = import_program(self.program, dict(zip(names, shapes, strict=True)))
                    audit(imported, self.machine, self.cache)
                except NotImportable as error:
                    raise NotImportable(f"{error}. Use `engine: onnxruntime` or `engine: auto`.") from error
                if len(self.built) == _MOST_SHAPES:
                    del self.built[next(iter(self.built))]
                self.built[shapes] = Executable(
                    imported, build_passes(self.machine), self.machine, self.cache, self.threads
                )
            return self.built[shapes]


_sessions: dict[int, _Session] = {}
_numbers = itertools.count()


def open_session(program: Program, toolchain: Toolchain) -> int:
    number = next(_numbers)
    _sessions[number] = _Session(program, Machine.chosen(toolchain.cpu), Cache(toolchain.cache), toolchain.threads)
    return number


def run(number: int, inputs: Sequence[Array], wanted: Collection[str] | None) -> Outcome:
    return _sessions[number].executable(tuple(values.shape for values in inputs)).run(inputs, wanted)


def close_session(number: int) -> str | None:
    """Returns the reason why kernels could not be cached, if any."""
    cache = _sessions.pop(number).cache
    tvm.get_global_func("vm.builtin.memory_manager.clear")()
    if cache.built:
        cache.drop_unused()
    return str(cache.failure) if cache.failure else None


def obstacle(program: Program, shapes: Sequence[Mapping[str, Shape]], toolchain: Toolchain) -> str | None:
    """Why TVM cannot compile this program at these input shapes, if it cannot."""
    with building:
        try:
            for one in shapes:
                audit(import_program(program, one), Machine.chosen(toolchain.cpu), Cache(toolchain.cache))
        except NotImportable as error:
            return str(error)
    return None
