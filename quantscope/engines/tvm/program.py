"""What passes between the parent and the child process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from quantscope.config.compile import Compile
from quantscope.core import Array
from quantscope.engines.watching import watched_tensors
from quantscope.model import Graph, Network
from quantscope.quant import LayerPlan, Plan
from quantscope.results.compilation import BuildSummary, Kernel, PassStep
from quantscope.runtime.cache import Cache
from quantscope.runtime.shards import thread_count
from quantscope.targets.arithmetic import Arithmetic

CPU_VARIABLE = "QUANTSCOPE_TVM_CPU"
# By kind of slot, the names to hand over or to count. A kind that is not listed is wanted whole.
Wanted: TypeAlias = Mapping[str, frozenset[str]]


@dataclass(frozen=True, eq=False)
class Program:
    """A plan as the child takes it. `graph` lacks the weights that are codes; NaN is counted in `watched`."""

    graph: Graph
    dtypes: Mapping[str, np.dtype[Any]]
    layers: tuple[LayerPlan, ...]
    arithmetic: Arithmetic
    watched: frozenset[str]

    @classmethod
    def of(cls, plan: Plan) -> Self:
        graph = plan.network.graph
        # Small ones may be settings, such as a Clip's bounds, that are read in both forms.
        kept = {
            name: value
            for name, value in graph.constants.items()
            if name in plan.plain_constants or name in graph.outputs or value.size == 1
        }
        watched = frozenset(name for planned in plan.layers for name in watched_tensors(planned, plan))
        return cls(replace(graph, constants=kept), plan.network.dtypes, plan.layers, plan.target.arithmetic, watched)

    @classmethod
    def in_float(cls, network: Network) -> Self:
        """The network as it is, with every layer in fp32."""
        layers = tuple(map(LayerPlan.in_fp32, network.layers))
        return cls(network.graph, network.dtypes, layers, Arithmetic(), frozenset())


@dataclass(frozen=True)
class Recipe:
    """How to build. With `count`, only that many passes run, and then the required ones.

    With `stock`, TVM's own `tvm.compile` builds the imported module, in place of all passes and `codegen.link`.
    """

    options: Compile = field(default_factory=Compile)
    count: int | None = None
    stock: bool = False


@dataclass(frozen=True)
class RawFrames:
    """A batch's results, as `Frame`s have them but without encodings. Tensors are stacked, and counts by position."""

    tensors: Mapping[str, Array]
    nonfinite: Mapping[int, Mapping[str, int]]
    overflows: Mapping[int, Mapping[str, int]]


@dataclass(frozen=True)
class Snapshots:
    """A build's index, with the text of each file that it names."""

    steps: list[PassStep]
    files: Mapping[str, str]
    kernels: list[Kernel]
    summary: BuildSummary


@dataclass(frozen=True)
class Toolchain:
    """Settings from the parent's environment, which may change while the child lives. `cpu` is None for the host's."""

    cache: Path
    cpu: str | None
    threads: int

    @classmethod
    def from_environment(cls) -> Self:
        return cls(Cache.named("kernels").folder, os.environ.get(CPU_VARIABLE) or None, thread_count())
