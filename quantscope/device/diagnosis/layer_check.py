"""Holds one tensor's own error against what quantization explains."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from quantscope.core import decibels
from quantscope.device.diagnosis.noise_model import Assumptions, NoiseModel
from quantscope.device.diagnosis.patterns import has_wrong_scale, lacks_bias, own_bias
from quantscope.device.diagnosis.replay import WHOLE_MARGIN, Excess, LayerReplay, find_excess
from quantscope.device.diagnosis.residual import Residual
from quantscope.device.diagnosis.view import DeviceView
from quantscope.model import Segment, operators

LARGE_ERROR_DB = 20.0

Blame: TypeAlias = Literal["device", "inputs", "model"]


@dataclass(frozen=True)
class LayerResult:
    """The outcome of one `LayerCheck`.

    `measured_db` leaves saturation out, and `explained_db` is what quantization alone would make of it.
    `variance` is that noise for one value, in squared steps. `typical_excess` is the median channel's noise over
    its budget, a gain aside.
    `remark` is the symptom of a fault, the slip in the inputs, or a compiler rewrite. `bypasses` are faulty
    tensors that this layer evidently did not read as the trace has them. `worst` is a sample's position.
    `is_blind` says that it is neither blamed nor cleared.
    """

    blame: Blame | None
    measured_db: float | None
    explained_db: float | None
    excess: Excess
    worst: int
    variance: float
    typical_excess: float
    remark: str | None = None
    bypasses: tuple[str, ...] = ()
    is_blind: bool = False

    @property
    def has_symptom(self) -> bool:
        return self.blame == "device" and self.remark is not None


def only_moves(segment: Segment, also: Collection[str] = ("Cast",)) -> bool:
    """Shape arithmetic aside."""
    network = segment.network
    nodes = (node for node in segment.nodes if network.dtypes[node.writes[0]].kind == "f")
    return all(
        (node.kind in operators.MOVES_DATA and node.inputs[0] not in network.graph.constants) or node.kind in also
        for node in nodes
    )


class LayerCheck:
    """One tensor's own error and its error budget. It measures; `attribution` says whose the error is."""

    def __init__(self, view: DeviceView, segment: Segment, assumptions: Assumptions) -> None:
        self.segment = segment
        self.replay = LayerReplay(view, segment)
        self.noise_model = NoiseModel(view, segment, assumptions)
        self.residual, self.budget = self.replay.measure(self.noise_model)
        self.excess = find_excess(self.residual, self.budget)
        self.passes = not self.is_faulty(self.residual)

    def is_faulty(self, residual: Residual) -> bool:
        if find_excess(residual, self.budget) or self.lacks_bias(residual):
            return True
        # Saturation in a hidden layer shrinks values too.
        return not self.budget.is_rough and has_wrong_scale(residual, self.budget)

    def lacks_bias(self, residual: Residual) -> bool:
        bias = own_bias(self.segment)
        return bias is not None and lacks_bias(residual, self.segment.graph.constants[bias])

    @property
    def is_too_coarse(self) -> bool:
        """Whether its error is large, and within the budget only because even a result of all zeros would be."""
        measured, explained = self._decibels()
        if measured is None or explained is None:
            return False
        return explained < 10 * math.log10(WHOLE_MARGIN) and measured < LARGE_ERROR_DB

    def result(self, blame: Blame | None, remark: str | None = None) -> LayerResult:
        allowed, residual = self.budget.by_channel, self.residual
        rest = residual.totals[2] - np.nan_to_num((residual.gains - 1) ** 2) * residual.linear[2]
        ratios = rest[allowed > 0] / allowed[allowed > 0]
        typical = float(np.median(ratios)) if len(ratios) else 0.0
        return LayerResult(
            blame, *self._decibels(), self.excess, self.residual.worst, self.budget.variance, typical, remark
        )

    def _decibels(self) -> tuple[float | None, float | None]:
        return decibels(self.residual.signal, self.residual.noise), decibels(self.residual.signal, self.budget.total)
