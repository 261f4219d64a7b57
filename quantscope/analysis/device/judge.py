"""Judges a trace's tensors in execution order, so that a fault is not blamed again on the layers after it."""

from collections.abc import Collection
from dataclasses import replace

from quantscope.analysis.device.coarse import Assumptions
from quantscope.analysis.device.trial import Judgement, Trial, only_moves
from quantscope.analysis.device.view import DeviceView
from quantscope.traces.segment import Segment


def judge_tensors(view: DeviceView, assumptions: Assumptions, cleared: Collection[str] = ()) -> dict[str, Judgement]:
    """Tensors in `cleared` are known to be right."""
    judge = _Judge(view, assumptions, cleared)
    for tensor in view.matched.cuts:
        judge.add(tensor)
    judgements = judge.judgements
    # If later layers agree with the given inputs, those were the device's. A compiler can fold preprocessing away,
    # but nothing excuses the result of a layer with weights.
    for tensor in {name for one in judgements.values() for name in one.bypasses}:
        if judgements[tensor].blame == "inputs" and view.matched.segment(tensor).has_weights:
            judgements[tensor] = replace(judgements[tensor], blame="device", remark=None)
    return judgements


class _Judge:
    def __init__(self, view: DeviceView, assumptions: Assumptions, cleared: Collection[str]) -> None:
        self._view, self._assumptions, self._cleared = view, assumptions, cleared
        self.judgements: dict[str, Judgement] = {}
        # For each tensor with wrong values, the blamed ones that they come from: itself, or those that it only moves.
        self._origins: dict[str, tuple[str, ...]] = {}
        # In an equalized trace, the tensors at and after a fault, which may have spoilt the fit of their gains.
        self._unsure_gains: set[str] = set()

    def add(self, tensor: str) -> None:
        segment = self._view.matched.segment(tensor)
        origins = tuple(dict.fromkeys(origin for name in segment.sources for origin in self._origins.get(name, ())))
        reads_unsure_gains = not self._unsure_gains.isdisjoint(segment.sources)
        is_disputed = tensor in self._view.disputed

        judgement = self._judge(segment, origins, reads_unsure_gains)
        self.judgements[tensor] = judgement.skipped() if is_disputed and not judgement.blame else judgement

        if judgement.blame:
            self._origins[tensor] = (tensor,)
        elif origins and not judgement.bypasses and only_moves(segment):
            self._origins[tensor] = origins
        if self._view.gains and (judgement.blame or reads_unsure_gains or is_disputed):
            self._unsure_gains.add(tensor)

    def _judge(self, segment: Segment, origins: tuple[str, ...], reads_unsure_gains: bool) -> Judgement:
        tensor = segment.outputs[0]
        trial = self._passing_gains_on(segment) or Trial(self._view, segment, self._assumptions)
        if tensor in self._cleared:
            return trial.judgement(None)
        if trial.passes:
            return trial.check_details(has_sound_inputs=not origins and not reads_unsure_gains)
        if origins and (bypassing := self._bypassing_faults(tensor)):
            return replace(bypassing, bypasses=origins)
        if reads_unsure_gains:
            return trial.judgement(None).skipped()
        return trial.decide(inputs_are_wrong=any(one.blame == "inputs" for one in self.judgements.values()))

    def _passing_gains_on(self, segment: Segment) -> Trial | None:
        """A sum or a pool between equalized layers is right as the device holds its tensors, whatever their gains."""
        if self._view.gains.keys().isdisjoint(segment.sources) or segment.has_weights:
            return None
        with self._view.without_gains((*segment.sources, *segment.outputs)):
            trial = Trial(self._view, segment, self._assumptions)
        return trial if trial.passes else None

    def _bypassing_faults(self, tensor: str) -> Judgement | None:
        """A layer is clear if it is right once its faulty inputs are computed anew. Then only their dump is wrong."""
        sound = self._view.matched.cuts.keys() - self._origins.keys()
        trial = Trial(self._view, Segment(self._view.network, [tensor], sound), self._assumptions)
        judgement = trial.judgement(None)
        return judgement if trial.passes and not judgement.is_blind else None
