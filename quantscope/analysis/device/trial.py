"""Decides whether quantization explains one tensor's error, and if not, whose fault it is."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from quantscope.analysis.device.coarse import Assumptions, Coarse
from quantscope.analysis.device.excuses import find_excuse
from quantscope.analysis.device.inputs import explain_inputs
from quantscope.analysis.device.masking import MAX_LEAK
from quantscope.analysis.device.patterns import has_wrong_scale, lacks_bias, own_bias
from quantscope.analysis.device.probe import WHOLE_MARGIN, Excess, Probe, find_excess
from quantscope.analysis.device.residual import Residual
from quantscope.analysis.device.swaps import find_swap
from quantscope.analysis.device.symptoms import find_symptom
from quantscope.analysis.device.view import DeviceView
from quantscope.core.statistics import decibels
from quantscope.model import operators
from quantscope.traces.segment import Segment

# Under this, a first layer's result has nothing to do with the inputs.
_UNRELATED_DB = 8.0
_LARGE_ERROR_DB = 20.0
_PLAUSIBLE_GAINS = (1 / 8, 8)


@dataclass(frozen=True)
class Judgement:
    """`measured_db` leaves saturation out, and `explained_db` is what quantization alone would make of it.

    `remark` is the symptom of a fault, the slip in the inputs, or what excused a layer. `bypasses` are faulty
    tensors that this layer evidently did not read as the trace has them. `worst` is a sample's position.
    """

    blame: Literal["device", "inputs"] | None
    measured_db: float | None
    explained_db: float | None
    excess: Excess
    worst: int
    remark: str | None = None
    bypasses: tuple[str, ...] = ()
    is_skipped: bool = False

    @property
    def is_blind(self) -> bool:
        """Whether its error is large, and passed only because even a result of all zeros would."""
        if self.blame or self.explained_db is None or self.measured_db is None:
            return self.is_skipped
        return self.explained_db < 10 * math.log10(WHOLE_MARGIN) and self.measured_db < _LARGE_ERROR_DB

    def skipped(self) -> "Judgement":
        return replace(self, explained_db=None, is_skipped=True)


def only_moves(segment: Segment) -> bool:
    constants = segment.network.graph.constants
    return all(
        node.kind in operators.MOVES_DATA | {"Cast"} and node.inputs[0] not in constants for node in segment.nodes
    )


class Trial:
    def __init__(self, view: DeviceView, segment: Segment, assumptions: Assumptions) -> None:
        self._segment = segment
        self._probe = Probe(view, segment)
        coarse = Coarse(view, segment, assumptions)
        self._has_hidden_layers = bool(coarse.hidden)
        self._knows_weights = segment.outputs[0] in assumptions.weights
        self._residual, self._allowance = self._probe.measure(coarse)
        self._excess = find_excess(self._residual, self._allowance)
        self.passes = not self._is_faulty(self._residual)

    def _is_faulty(self, residual: Residual) -> bool:
        if find_excess(residual, self._allowance) or self._lacks_bias(residual):
            return True
        # Saturation in a hidden layer shrinks values too.
        return not self._has_hidden_layers and has_wrong_scale(residual, self._allowance)

    def judgement(self, blame: Literal["device", "inputs"] | None, remark: str | None = None) -> Judgement:
        residual = self._residual
        measured, explained = (decibels(residual.signal, noise) for noise in (residual.noise, self._allowance.total))
        return Judgement(blame, measured, explained, self._excess, residual.worst, remark)

    def check_details(self, has_sound_inputs: bool) -> Judgement:
        """For a tensor whose error is within the allowance."""
        if (
            has_sound_inputs
            and not self._has_hidden_layers
            and (swap := find_swap(self._probe, self._residual, self._allowance))
        ):
            return self.judgement("device", "Channels {} and {} hold each other's values.".format(*swap))
        if (share := max(self._residual.leaks)) <= MAX_LEAK:
            return self.judgement(None)
        remark = (
            f"That leaves out its masked elements, which the device does not mask: a softmax would give them "
            f"{share:.0%} of its weight. Check that the device applies the mask, and that it had the same one."
        )
        return replace(self.judgement("device", remark), worst=self._residual.leaks.index(share))

    def decide(self, inputs_are_wrong: bool) -> Judgement:
        """For a tensor that is faulty at first sight."""
        probe, residual, segment = self._probe, self._residual, self._segment
        if segment.model_inputs and (inputs_are_wrong or (only_moves(segment) and not segment.sources)):
            return self.judgement("inputs", None if inputs_are_wrong else self._slip())
        may_be_excused = not self._lacks_bias(residual) and not self._knows_weights
        if may_be_excused and (excuse := find_excuse(probe, residual, self._allowance, self._is_faulty)):
            return self.judgement(None, excuse)
        symptom = find_symptom(probe, residual, self._allowance, self._excess)
        low, high = _PLAUSIBLE_GAINS
        # Unrelated values have a gain of zero, which explains half of their noise.
        is_rescaled = residual.noise_from_gain > 0.7 * residual.noise and not low <= residual.gain <= high
        if segment.model_inputs and (symptom is None or is_rescaled):
            if slip := self._slip():
                return self.judgement("inputs", slip)
            signal = residual.signal / len(residual.samples)
            if not segment.sources and (decibels(signal, max(residual.samples)) or 0) < _UNRELATED_DB:
                return self.judgement("inputs")
        return self.judgement("device", symptom)

    def _slip(self) -> str | None:
        return explain_inputs(self._probe, self._residual, self._is_faulty)

    def _lacks_bias(self, residual: Residual) -> bool:
        bias = own_bias(self._segment)
        return bias is not None and lacks_bias(residual, self._segment.graph.constants[bias])
