"""Decides for each matched tensor whether quantization explains its error, and if not, whose fault it is."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from quantscope.analysis.device.coarse import Assumptions, Coarse
from quantscope.analysis.device.excuses import find_excuse
from quantscope.analysis.device.inputs import explain_inputs
from quantscope.analysis.device.masking import find_leak
from quantscope.analysis.device.patterns import has_wrong_scale, lacks_bias, own_bias
from quantscope.analysis.device.probe import WHOLE_MARGIN, Allowance, Excess, Probe, find_excess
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


def judge_tensors(view: DeviceView, assumptions: Assumptions, cleared: Collection[str] = ()) -> dict[str, Judgement]:
    """In execution order. Tensors in `cleared` are known to be right."""
    judgements: dict[str, Judgement] = {}
    # Faulty tensors, and those that only move their values, each with the faulty ones.
    tainted: dict[str, tuple[str, ...]] = {}
    # In an equalized trace, those at and after a fault, which may have spoilt the fit of their gains.
    unscaled: set[str] = set()
    for tensor in view.matched.cuts:
        segment = Segment(view.network, [tensor], view.matched.cuts)
        origins = tuple(dict.fromkeys(origin for name in segment.sources for origin in tainted.get(name, ())))
        is_unscaled = not unscaled.isdisjoint(segment.sources)
        trial = _passing_gains_on(view, segment, assumptions) or _Trial(view, segment, assumptions)
        if tensor in cleared or not trial.is_faulty(trial.residual):
            judgements[tensor] = (
                trial.judgement(None) if tensor in cleared else trial.check_details(not origins and not is_unscaled)
            )
        elif origins and (bypassing := _without(view, tensor, tainted, assumptions)):
            judgements[tensor] = replace(bypassing, bypasses=origins)
        elif is_unscaled:
            judgements[tensor] = replace(trial.judgement(None), explained_db=None, is_skipped=True)
        else:
            judgements[tensor] = trial.decide(any(one.blame == "inputs" for one in judgements.values()))
        if tensor in view.disputed and not judgements[tensor].blame:
            judgements[tensor] = replace(judgements[tensor], explained_db=None, is_skipped=True)
        if judgements[tensor].blame:
            tainted[tensor] = (tensor,)
        elif origins and not judgements[tensor].bypasses and _only_moves(segment):
            tainted[tensor] = origins
        if view.gains and (judgements[tensor].blame or is_unscaled or tensor in view.disputed):
            unscaled.add(tensor)
    # If later layers agree with the given inputs, those were the device's. A compiler can fold preprocessing away,
    # but nothing excuses the result of a layer with weights.
    for tensor in {name for one in judgements.values() for name in one.bypasses}:
        if judgements[tensor].blame == "inputs" and _has_weights(Segment(view.network, [tensor], view.matched.cuts)):
            judgements[tensor] = replace(judgements[tensor], blame="device", remark=None)
    return judgements


def _without(
    view: DeviceView, tensor: str, tainted: Mapping[str, object], assumptions: Assumptions
) -> Judgement | None:
    """A layer is clear if it is right once its faulty inputs are computed anew. Then only their dump is wrong."""
    trial = _Trial(view, Segment(view.network, [tensor], view.matched.cuts.keys() - tainted.keys()), assumptions)
    judgement = trial.judgement(None)
    return None if trial.is_faulty(trial.residual) or judgement.is_blind else judgement


def _passing_gains_on(view: DeviceView, segment: Segment, assumptions: Assumptions) -> "_Trial | None":
    """A sum or a pool between equalized layers is right as the device holds its tensors, whatever gains were fitted."""
    if view.gains.keys().isdisjoint(segment.sources) or _has_weights(segment):
        return None
    with view.without_gains((*segment.sources, *segment.outputs)):
        trial = _Trial(view, segment, assumptions)
    return None if trial.is_faulty(trial.residual) else trial


def _has_weights(segment: Segment) -> bool:
    return any(layer.weight for layer in segment.layers)


def _only_moves(segment: Segment) -> bool:
    constants = segment.network.graph.constants
    return all(
        node.kind in operators.MOVES_DATA | {"Cast"} and node.inputs[0] not in constants for node in segment.nodes
    )


class _Trial:
    def __init__(self, view: DeviceView, segment: Segment, assumptions: Assumptions) -> None:
        self._segment = segment
        self._probe = Probe(view, segment)
        coarse = Coarse(view, segment, assumptions)
        self._has_hidden_layers = bool(coarse.hidden)
        self._knows_weights = segment.outputs[0] in assumptions.weights
        self.residual: Residual
        self._allowance: Allowance
        self.residual, self._allowance = self._probe.measure(coarse)
        self._excess = find_excess(self.residual, self._allowance)

    def is_faulty(self, residual: Residual) -> bool:
        if find_excess(residual, self._allowance) or self._lacks_bias(residual):
            return True
        # Saturation in a hidden layer shrinks values too.
        return not self._has_hidden_layers and has_wrong_scale(residual, self._allowance)

    def judgement(self, blame: Literal["device", "inputs"] | None, remark: str | None = None) -> Judgement:
        residual = self.residual
        measured, explained = (decibels(residual.signal, noise) for noise in (residual.noise, self._allowance.total))
        return Judgement(blame, measured, explained, self._excess, int(np.argmax(residual.samples)), remark)

    def check_details(self, has_sound_inputs: bool) -> Judgement:
        """For a tensor whose error is within the allowance."""
        if (
            has_sound_inputs
            and not self._has_hidden_layers
            and (swap := find_swap(self._probe, self.residual, self._allowance))
        ):
            return self.judgement("device", "Channels {} and {} hold each other's values.".format(*swap))
        if (leak := find_leak(self._probe)) is None:
            return self.judgement(None)
        position, share = leak
        remark = (
            f"That leaves out its masked elements, which the device does not mask: a softmax would give them "
            f"{share:.0%} of its weight. Check that the device applies the mask, and that it had the same one."
        )
        return replace(self.judgement("device", remark), worst=position)

    def decide(self, inputs_are_wrong: bool) -> Judgement:
        """For a tensor that is faulty at first sight."""
        probe, residual, segment = self._probe, self.residual, self._segment
        if segment.model_inputs and (inputs_are_wrong or (_only_moves(segment) and not segment.sources)):
            return self.judgement("inputs", None if inputs_are_wrong else self._slip())
        may_be_excused = not self._lacks_bias(residual) and not self._knows_weights
        if may_be_excused and (excuse := find_excuse(probe, residual, self._allowance, self.is_faulty)):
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
        return explain_inputs(self._probe, self.residual, self.is_faulty)

    def _lacks_bias(self, residual: Residual) -> bool:
        bias = own_bias(self._segment)
        return bias is not None and lacks_bias(residual, self._segment.graph.constants[bias])
