"""Which engine runs each scheme of a config."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from quantscope.config.data import Source
from quantscope.config.scheme import Scheme
from quantscope.core import InputError, InputSpec, Shape
from quantscope.core.state import State
from quantscope.data import Dataset
from quantscope.engines.base import Engine
from quantscope.engines.tvm.child import shared_child
from quantscope.engines.tvm.engine import TvmEngine, check_options, find_obstacle
from quantscope.engines.tvm.program import Recipe
from quantscope.model import Network
from quantscope.quant import Plan
from quantscope.runtime.plugins import load_plugin, registered_engines

MOST_SHAPES = 8
_MOST_UNROLLED = 2000
_NO_PROCESS = None if os.name == "posix" else "The tvm engine needs Linux or macOS"
_ASKED_FOR = "the config asks for it"


class EngineChoice:
    """The engine of each scheme. `auto` is resolved once, on first use, from the model and the data's `shapes`."""

    def __init__(self, default: str, network: Network, shapes: Callable[[], Iterable[Mapping[str, Shape]]]) -> None:
        self._default, self._network, self._shapes = default, network, shapes

    def check(self, scheme: Scheme) -> None:
        """Refuse an engine that cannot run the model, and passes that TVM lacks."""
        self.chosen(scheme)
        if scheme.compile:
            check_options(scheme.compile)

    def open(self, scheme: Scheme, plan: Plan) -> Engine:
        if scheme.compile:
            return TvmEngine(plan, Recipe(scheme.compile))
        engine: Engine = load_plugin(registered_engines()[self.chosen(scheme)[0]])(plan)
        return engine

    def chosen(self, scheme: Scheme) -> tuple[str, str]:
        """The engine that runs a scheme, and why."""
        if scheme.compile:
            return self._required_tvm, "the scheme has a `compile` section"
        requested = scheme.engine or self._default
        if requested == "auto":
            return self._automatic
        return self._required_tvm if requested == "tvm" else requested, _ASKED_FOR

    @cached_property
    def _required_tvm(self) -> str:
        require_tvm(self._network)
        return "tvm"

    @cached_property
    def _automatic(self) -> tuple[str, str]:
        return choose_engine(self._network, self._shapes())


def start_early(default: str, schemes: Iterable[Scheme]) -> None:
    """TVM's process takes a second or two to start, which it can do while the model and the data load."""
    if not _NO_PROCESS and any((scheme.engine or default) in ("auto", "tvm") for scheme in schemes):
        shared_child()


def choose_engine(network: Network, shapes: Iterable[Mapping[str, Shape]]) -> tuple[str, str]:
    """What `engine: auto` means, and why. It reads the samples' `shapes` only until the answer is known."""
    if (unrolled := sum(map(len, network.tied_ranges))) > _MOST_UNROLLED:
        return "onnxruntime", f"the model unrolls to {unrolled:,} tensors, which TVM is slow to compile"
    distinct: list[Mapping[str, Shape]] = []
    for shape in shapes:
        if shape not in distinct:
            distinct.append(shape)
        if len(distinct) > MOST_SHAPES:
            return "onnxruntime", f"the data has more than {MOST_SHAPES} input shapes, and TVM compiles once for each"
    if obstacle := _NO_PROCESS or find_obstacle(network, distinct):
        return "onnxruntime", obstacle
    return "tvm", "TVM imports every operator"


def require_tvm(network: Network) -> None:
    """Refuse a model that TVM cannot compile, before any long work."""
    shapes = {spec.name: network.shapes[spec.name] for spec in network.graph.inputs}
    if obstacle := _NO_PROCESS or find_obstacle(network, [shapes]):
        raise InputError(f"{obstacle}. Use `engine: onnxruntime` or `engine: auto`.")


def input_shapes(
    inputs: Sequence[InputSpec], source: Source, samples: Dataset, state: State
) -> Iterator[Mapping[str, Shape]]:
    """Each sample's; only the first one's where all must have the same."""
    shapes = [spec.shape for spec in inputs]
    fixed = all(shape is not None and all(isinstance(size, int) for size in shape[1:]) for shape in shapes)
    # In a folder of arrays or from a function, even the first axis may vary: it need not be a batch.
    is_stacked = not (
        source.python
        or isinstance(source.preprocess, str)
        or (isinstance(source.arrays, Path) and source.arrays.is_dir())
    )
    fixed &= is_stacked or all(not shape or isinstance(shape[0], int) for shape in shapes)
    for position in range(1 if fixed else len(samples)):
        yield state.first(samples[position]).shapes
