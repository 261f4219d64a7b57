"""Picks and opens an engine."""

import os
from collections.abc import Iterable, Mapping

from quantscope.core.arrays import Shape
from quantscope.core.errors import InputError
from quantscope.engines.base import Engine, EngineKind
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.engines.tvm.engine import TvmEngine, find_obstacle
from quantscope.model.network import Network
from quantscope.quant.plan import Plan

MOST_SHAPES = 8
_NO_PROCESS = None if os.name == "posix" else "The tvm engine needs Linux or macOS"


def choose_engine(network: Network, shapes: Iterable[Mapping[str, Shape]]) -> tuple[EngineKind, str]:
    """What `engine: auto` means for this model and these input shapes, and why.

    `shapes` yields each sample's input shapes lazily, so stop reading once the answer is known.
    """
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


def open_engine(name: EngineKind, plan: Plan) -> Engine:
    return TvmEngine(plan) if name == "tvm" else OnnxRuntimeEngine(plan)
