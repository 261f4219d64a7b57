"""Runs a plan as compiled code, with the target's own integer arithmetic."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from quantscope.core.arrays import Feed, Shape
from quantscope.core.results import Arithmetic
from quantscope.core.trace import Frame, Tensor
from quantscope.engines.tvm.child import shared_child
from quantscope.engines.tvm.program import Outcome, Program, Toolchain
from quantscope.model.network import Network
from quantscope.quant.integer.layers import is_integer_layer
from quantscope.quant.plan import Plan


def find_obstacle(network: Network, shapes: Sequence[Mapping[str, Shape]]) -> str | None:
    """Why TVM cannot compile a network at these input shapes, if it cannot."""
    program, toolchain = Program.in_float(network), Toolchain.from_environment()
    obstacle: str | None = shared_child().call("sessions.obstacle", program, shapes, toolchain)
    return obstacle


class TvmEngine:
    name: Literal["tvm"] = "tvm"

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        network = plan.network
        ending = {network.layer_of[name] for name in network.graph.outputs if name in network.layer_of}
        self._final = [*network.graph.outputs, *(name for layer in ending for name in network.inner_tensors(layer))]
        self._child = shared_child()
        self._session: int | None = self._child.call(
            "sessions.open_session", Program.of(plan), Toolchain.from_environment()
        )

    def run(self, feed: Feed, traced: bool) -> Frame:
        inputs = [np.asarray(feed[spec.name], spec.dtype) for spec in self._plan.network.graph.inputs]
        outcome: Outcome = self._child.call("sessions.run", self._session, inputs, None if traced else self._final)
        encodings = self._plan.encodings
        tensors = {
            name: Tensor(codes, encodings[name]) if name in encodings else Tensor.plain(codes)
            for name, codes in outcome.tensors.items()
        }
        return Frame(tensors, outcome.nonfinite, outcome.overflows)

    def arithmetic(self, layer: str) -> Arithmetic:
        planned = self._plan.by_name[layer]
        if is_integer_layer(planned, self._plan.network.graph.constants):
            return "integer"
        return "simulated" if planned.precision.is_integer and not planned.layer.is_opaque else "float"

    def close(self) -> None:
        session, self._session = self._session, None
        if (
            session is not None
            and self._child.is_running
            and (failure := self._child.call("sessions.close_session", session))
        ):
            logging.getLogger(__name__).warning(
                "Compiled kernels were not cached (%s). Set XDG_CACHE_HOME to a folder that you can write to.", failure
            )
