"""Picks and opens an engine."""

from collections.abc import Iterable, Mapping
from typing import Literal

from quantscope.core.arrays import Shape
from quantscope.core.errors import InputError
from quantscope.engines.base import Engine
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model.network import Network
from quantscope.quant.plan import Plan


def choose_engine(network: Network, shapes: Iterable[Mapping[str, Shape]]) -> tuple[Literal["onnxruntime", "tvm"], str]:
    """What `engine: auto` means for this model and these input shapes, and why.

    `shapes` yields each sample's input shapes lazily, so stop reading once the answer is known.
    """
    return "onnxruntime", "it is the only engine"


def open_engine(name: Literal["onnxruntime", "tvm"], plan: Plan) -> Engine:
    if name == "tvm":
        raise InputError("This version has no tvm engine. Use `engine: onnxruntime`.")
    return OnnxRuntimeEngine(plan)
