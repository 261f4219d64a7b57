"""What the child process does for the parent: it keeps programs, and builds each once for each input shape."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import tvm

from quantscope.config.compile import Compile
from quantscope.core import Array, Shape
from quantscope.engines.tvm.audit import audit
from quantscope.engines.tvm.executable import Executable
from quantscope.engines.tvm.frontend.module import ImportedModule, NotImportable, import_program
from quantscope.engines.tvm.machine import Machine
from quantscope.engines.tvm.pipeline import prefix
from quantscope.engines.tvm.program import Program, RawFrames, Recipe, Toolchain, Wanted
from quantscope.engines.tvm.tools.catalog import passes_for
from quantscope.engines.tvm.tools.effects import blaming_own_passes, own_passes, run_own_passes
from quantscope.results import BuildSummary
from quantscope.runtime.cache import Cache
from quantscope.runtime.heap import release_memory

# Each holds a copy of the weights. A shape that returns after it was dropped finds its kernels in the cache.
_MOST_SHAPES = 16
# TVM's Python builders keep global state.
building = threading.RLock()


@dataclass(frozen=True)
class _Session:
    """A program with its builds, by input shapes."""

    program: Program
    recipe: Recipe
    machine: Machine
    cache: Cache
    threads: int
    built: dict[tuple[Shape, ...], tuple[Executable, BuildSummary]] = field(default_factory=dict)

    def build(self, shapes: tuple[Shape, ...]) -> tuple[Executable, BuildSummary]:
        if built := self.built.get(shapes):
            return built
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
                self.built[shapes] = self._compile(imported)
                del imported
                release_memory()
            return self.built[shapes]

    def _compile(self, imported: ImportedModule) -> tuple[Executable, BuildSummary]:
        if self.recipe.stock:
            return Executable(imported, None, self.machine, self.cache), BuildSummary()
        passes = passes_for(self.recipe.options, self.machine)
        if self.recipe.count is not None:
            passes = prefix(passes, self.recipe.count)
        own = own_passes(passes)
        module, summary = run_own_passes(imported, own, self.machine, self.program.graph.outputs)
        with blaming_own_passes(summary):
            rewritten = replace(imported, module=module)
            return Executable(rewritten, passes[len(own) :], self.machine, self.cache, self.threads), summary


_sessions: dict[int, _Session] = {}
_numbers = itertools.count()


def open_session(program: Program, toolchain: Toolchain, recipe: Recipe) -> int:
    number = next(_numbers)
    machine, cache = Machine.chosen(toolchain.cpu), Cache(toolchain.cache)
    _sessions[number] = _Session(program, recipe, machine, cache, toolchain.threads)
    return number


def run(number: int, stacks: Sequence[Array], samples: int, wanted: Wanted | None) -> RawFrames:
    executable, summary = _sessions[number].build(tuple(values.shape[1:] for values in stacks))
    with blaming_own_passes(summary):
        return executable.run_batch(stacks, samples, wanted, frozenset(summary.fp16_tensors))


def summarize(number: int, shapes: tuple[Shape, ...]) -> BuildSummary:
    return _sessions[number].build(shapes)[1]


def close_session(number: int) -> str | None:
    """Returns the reason why kernels could not be cached, if any."""
    cache = _sessions.pop(number).cache
    tvm.get_global_func("vm.builtin.memory_manager.clear")()
    release_memory()
    if cache.built:
        cache.drop_unused()
    return str(cache.failure) if cache.failure else None


def check_options(options: Compile, cpu: str | None) -> None:
    with building:  # a file of passes may build IR as it loads
        passes_for(options, Machine.chosen(cpu))


def obstacle(program: Program, shapes: Sequence[Mapping[str, Shape]], toolchain: Toolchain) -> str | None:
    """Why TVM cannot compile this program at these input shapes, if it cannot."""
    with building:
        try:
            for one in shapes:
                audit(import_program(program, one), Machine.chosen(toolchain.cpu), Cache(toolchain.cache))
        except NotImportable as error:
            return str(error)
    return None
