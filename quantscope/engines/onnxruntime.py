"""Simulates a plan in float, by running its QDQ graph in onnxruntime. It is never bit-exact with a device."""

from typing import Literal

import numpy as np

from quantscope.core.arrays import Array, Feed
from quantscope.core.encoding import FP16
from quantscope.core.errors import EngineError
from quantscope.core.results import Arithmetic
from quantscope.core.trace import Frame, Tensor
from quantscope.model import operators
from quantscope.model.runner import SwitchingRunner
from quantscope.quant.plan import LayerPlan, Plan
from quantscope.quant.qdq import lower_to_qdq

_KEEPS_FINITE = operators.WEIGHTED | operators.MOVES_DATA | operators.POOLS | operators.SOFTMAXES
_KEEPS_FINITE |= {"Add", "Sub", "Mul", "Concat", "Relu", "Clip", "Sigmoid", "Tanh", "Erf"}


class OnnxRuntimeEngine:
    name: Literal["onnxruntime"] = "onnxruntime"

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        lowered = lower_to_qdq(plan)
        outputs = plan.network.graph.outputs
        held = {name: lowered.codes.get(name, name) for name in (*plan.encodings, *outputs)}
        watched = {planned: watched_tensors(planned, plan) for planned in plan.layers}
        # Both are keyed by `traced`, and map the network's names to the QDQ graph's.
        self._handed_over = {True: held, False: {name: held[name] for name in outputs}}
        self._watched = {
            traced: {name: lowered.computed[name] for planned in layers for name in watched[planned]}
            for traced, layers in ((True, plan.layers), (False, always_watched(plan)))
        }
        many, few = ([*self._handed_over[mode].values(), *self._watched[mode].values()] for mode in (True, False))
        self._runner = SwitchingRunner(lowered.graph.extract(many), few)

    def run(self, feed: Feed, traced: bool) -> Frame:
        try:
            values = self._runner.run(feed, traced)
        except EngineError as error:
            raise EngineError(
                f"{error} If quantization has changed an index or a size there, "
                "give the layers before that node `precision: fp32`."
            ) from error
        encodings = self._plan.encodings
        tensors = {
            name: Tensor(values[held], encodings[name]) if name in encodings else Tensor.plain(values[held])
            for name, held in self._handed_over[traced].items()
        }
        counts = {name: _nonfinite(values[held]) for name, held in self._watched[traced].items()}
        return Frame(tensors, {name: count for name, count in counts.items() if count})

    def arithmetic(self, layer: str) -> Arithmetic:
        planned = self._plan.by_name[layer]
        return "simulated" if planned.precision.is_integer and not planned.layer.is_opaque else "float"

    def close(self) -> None:
        self._runner.close()


def always_watched(plan: Plan) -> list[LayerPlan]:
    """Layers that are watched on every sample, not just the compared ones: an fp16 overflow is rare by nature."""
    outputs = set(plan.network.graph.outputs)
    return [
        planned for planned in plan.layers if planned.precision.activations == "fp16" or outputs & {*planned.outputs}
    ]


def _nonfinite(values: Array) -> int:
    # numpy has no fast fp16 arithmetic, but the bits tell: all of the exponent's are set.
    if values.dtype == np.float16:
        return int(np.count_nonzero(values.view(np.uint16) & 0x7C00 == 0x7C00))
    return values.size - int(np.count_nonzero(np.isfinite(values)))


def watched_tensors(planned: LayerPlan, plan: Plan) -> list[str]:
    """The tensors of a layer in which a NaN or an infinity could arise."""
    layer = planned.layer
    can_fail = any(node.kind not in _KEEPS_FINITE for node in layer.nodes)
    can_fail |= any(_nonfinite(tensor.codes) for tensor in planned.constants.values() if tensor.codes.dtype.kind == "f")
    reads_floats = bool(layer.nodes) and not all(plan.encodings[name].is_integer for name in layer.inputs)
    watched = plan.network.inner_tensors(layer) if can_fail or planned.precision.rounds_inside else []
    if can_fail or reads_floats:
        watched += [name for name, encoding in planned.outputs.items() if encoding.is_integer]
    if not planned.shares_encoding and layer.nodes:
        watched += [name for name, encoding in planned.outputs.items() if encoding == FP16]
    return watched
