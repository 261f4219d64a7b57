"""Decides whether quantization explains one tensor's error, and if not, whose fault it is."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from quantscope.core import decibels
from quantscope.device.diagnosis.compiler_rewrites import find_rewrite
from quantscope.device.diagnosis.inputs import explain_inputs
from quantscope.device.diagnosis.noise_model import Assumptions, NoiseModel
from quantscope.device.diagnosis.patterns import find_swap, has_wrong_scale, lacks_bias, own_bias
from quantscope.device.diagnosis.replay import WHOLE_MARGIN, Excess, LayerReplay, find_excess
from quantscope.device.diagnosis.residual import MAX_LEAK, Residual
from quantscope.device.diagnosis.symptoms import find_symptom
from quantscope.device.diagnosis.view import DeviceView
from quantscope.model import Segment, operators

# Under this, a first layer's result has nothing to do with the inputs.
_UNRELATED_DB = 8.0
_LARGE_ERROR_DB = 20.0
_PLAUSIBLE_GAINS = (1 / 8, 8)


@dataclass(frozen=True)
class LayerResult:
    """The outcome of one `LayerCheck`.

    `measured_db` leaves saturation out, and `explained_db` is what quantization alone would make of it.
    `remark` is the symptom of a fault, the slip in the inputs, or a compiler rewrite. `bypasses` are faulty
    tensors that this layer evidently did not read as the trace has them. `worst` is a sample's position.
    `variance` is the explained noise of one value, in squared steps.
    """

    blame: Literal["device", "inputs"] | None
    measured_db: float | None
    explained_db: float | None
    excess: Excess
    worst: int
    variance: float
    remark: str | None = None
    bypasses: tuple[str, ...] = ()
    is_skipped: bool = False

    @property
    def is_blind(self) -> bool:
        """Whether its error is large, and passed only because even a result of all zeros would."""
        if self.blame or self.explained_db is None or self.measured_db is None:
            return self.is_skipped
        return self.explained_db < 10 * math.log10(WHOLE_MARGIN) and self.measured_db < _LARGE_ERROR_DB

    def skipped(self) -> "LayerResult":
        return replace(self, explained_db=None, is_skipped=True)


def only_moves(segment: Segment) -> bool:
    constants = segment.network.graph.constants
    return all(
        node.kind in operators.MOVES_DATA | {"Cast"} and node.inputs[0] not in constants for node in segment.nodes
    )


class LayerCheck:
    """One tensor's own error, held against its error budget."""

    def __init__(self, view: DeviceView, segment: Segment, assumptions: Assumptions) -> None:
        self._segment = segment
        self._replay = LayerReplay(view, segment)
        noise_model = NoiseModel(view, segment, assumptions)
        self._has_hidden_layers = bool(noise_model.hidden)
        self._knows_weights = segment.outputs[0] in assumptions.weights
        self._residual, self._budget = self._replay.measure(noise_model)
        self._excess = find_excess(self._residual, self._budget)
        self.passes = not self._is_faulty(self._residual)

    def _is_faulty(self, residual: Residual) -> bool:
        if find_excess(residual, self._budget) or self._lacks_bias(residual):
            return True
        # Saturation in a hidden layer shrinks values too.
        return not self._has_hidden_layers and has_wrong_scale(residual, self._budget)

    def result(self, blame: Literal["device", "inputs"] | None, remark: str | None = None) -> LayerResult:
        residual = self._residual
        measured, explained = (decibels(residual.signal, noise) for noise in (residual.noise, self._budget.total))
        return LayerResult(blame, measured, explained, self._excess, residual.worst, self._budget.variance, remark)

    def check_details(self, has_sound_inputs: bool) -> LayerResult:
        """For a tensor whose error is within the budget."""
        shows_swaps = has_sound_inputs and not self._has_hidden_layers
        if shows_swaps and (swap := find_swap(self._replay, self._residual, self._budget)):
            return self.result("device", "Channels {} and {} hold each other's values.".format(*swap))
        if (share := max(self._residual.leaks)) <= MAX_LEAK:
            return self.result(None)
        remark = (
            f"That leaves out its masked elements, which the device does not mask: a softmax would give them "
            f"{share:.0%} of its weight. Check that the device applies the mask, and that it had the same one."
        )
        return replace(self.result("device", remark), worst=self._residual.leaks.index(share))

    def decide(self, inputs_are_wrong: bool) -> LayerResult:
        """For a tensor that is faulty at first sight."""
        replay, residual, segment = self._replay, self._residual, self._segment
        if segment.model_inputs and (inputs_are_wrong or (only_moves(segment) and not segment.sources)):
            return self.result("inputs", None if inputs_are_wrong else self._slip())
        may_be_rewritten = not self._lacks_bias(residual) and not self._knows_weights
        if may_be_rewritten and (rewrite := find_rewrite(replay, residual, self._budget, self._is_faulty)):
            return self.result(None, rewrite)
        symptom = find_symptom(replay, residual, self._budget, self._excess)
        low, high = _PLAUSIBLE_GAINS
        # Unrelated values have a gain of zero, which explains half of their noise.
        is_rescaled = residual.noise_from_gain > 0.7 * residual.noise and not low <= residual.gain <= high
        if segment.model_inputs and (symptom is None or is_rescaled):
            if slip := self._slip():
                return self.result("inputs", slip)
            signal = residual.signal / len(residual.samples)
            if not segment.sources and (decibels(signal, max(residual.samples)) or 0) < _UNRELATED_DB:
                return self.result("inputs")
        return self.result("device", symptom)

    def _slip(self) -> str | None:
        return explain_inputs(self._replay, self._residual, self._is_faulty)

    def _lacks_bias(self, residual: Residual) -> bool:
        bias = own_bias(self._segment)
        return bias is not None and lacks_bias(residual, self._segment.graph.constants[bias])
