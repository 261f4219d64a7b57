"""A probe quantizes one layer, or a part of it, and leaves the rest of the model in float."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quantscope.core import FP32, Array, Encoding, Precision
from quantscope.quant import LayerExecutor, LayerPlan, Plan
from quantscope.sensitivity.stepwise import Stepwise
from quantscope.targets.profile import Target

_FLOAT = Precision.named("fp32")


@dataclass(frozen=True, eq=False)
class Probe:
    """One layer's roundings, or some of them. For each (layer, tensor) in `spared`, that reader sees none."""

    planned: LayerPlan
    spared: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def of_layer(cls, planned: LayerPlan, plan: Plan) -> Self:
        """The layer's constants, its outputs, and its private copies of inputs. An input's own is its producer's."""
        inputs = {name: encoding for name, encoding in planned.inputs.items() if encoding != plan.encodings[name]}
        outputs = {name: encoding for name, encoding in planned.outputs.items() if encoding != FP32}
        return cls(replace(planned, inputs=inputs, outputs={} if passes_codes_on(planned, plan.target) else outputs))

    def weights_only(self) -> Self:
        return replace(self, planned=replace(self.planned, precision=_FLOAT, inputs={}, outputs={}, dynamic={}))

    def activations_only(self) -> Self:
        return replace(self, planned=replace(self.planned, constants={}))

    @property
    def recomputes(self) -> bool:
        """Whether the layer itself must run again, or only its outputs are rounded."""
        planned = self.planned
        return bool(planned.constants or planned.inputs or planned.dynamic or planned.rounds_inner_tensors)

    @property
    def is_empty(self) -> bool:
        return not (self.recomputes or self.planned.outputs)


def passes_codes_on(planned: LayerPlan, target: Target) -> bool:
    """An average that keeps its input's encoding still rounds."""
    return planned.shares_encoding and planned.layer.op not in target.shares_encoding


class LoadedProbe:
    """A probe, with an executor for its layer if it needs one."""

    def __init__(self, probe: Probe, stepwise: Stepwise, plan: Plan) -> None:
        self._probe = probe
        self._stepwise = stepwise
        recomputes = probe.recomputes and probe.planned.layer.name in stepwise.layers
        self._executor = LayerExecutor(plan, probe.planned, optimize=True) if recomputes else None

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """The tensors whose noise counts, given a sample's float tensors."""
        planned = self._probe.planned
        changes = {}
        if self._executor:
            copies = {name: rounded(values[name], encoding) for name, encoding in planned.inputs.items()}
            changes = self._executor.in_float({**values, **copies})
        for name, encoding in planned.outputs.items():
            if name in values:
                changes[name] = rounded(changes.get(name, values[name]), encoding)
        return self._stepwise.rerun(values, changes, self._probe.spared)


def rounded(values: Array, encoding: Encoding) -> Array:
    """QuantizeLinear and then DequantizeLinear, except that NaN stays NaN."""
    with np.errstate(over="ignore"):
        if not encoding.is_integer:
            return encoding.quantize(values).astype(values.dtype)
        scale, zero_point = (part.astype(np.float32) for part in encoding.broadcast(values.ndim))
        low, high = encoding.code_range
        steps = np.asarray(values / scale)
    np.rint(steps, out=steps)
    np.clip(steps, low - zero_point, high - zero_point, out=steps)
    steps *= scale
    return steps
