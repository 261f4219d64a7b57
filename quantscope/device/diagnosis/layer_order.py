"""Checks a trace's tensors in execution order, so that a fault is not blamed again on the layers after it."""

from collections.abc import Collection
from dataclasses import replace

from quantscope.device.diagnosis.attribution import beyond_budget, leaking_mask, swapped_channels, within_budget
from quantscope.device.diagnosis.layer_check import LayerCheck, LayerResult, only_moves
from quantscope.device.diagnosis.noise_model import Assumptions
from quantscope.device.diagnosis.view import DeviceView
from quantscope.model import Segment


def check_tensors(view: DeviceView, assumptions: Assumptions, cleared: Collection[str] = ()) -> dict[str, LayerResult]:
    """Tensors in `cleared` are known to be right."""
    check = _TraceCheck(view, assumptions, cleared)
    for tensor in view.matched.cuts:
        check.add(tensor)
    results = check.results
    # Wrong inputs are one mistake, however many layers read them.
    readers = [name for name, one in results.items() if one.blame and view.matched.segment(name).model_inputs]
    first = next((place for place, name in enumerate(readers) if results[name].blame == "inputs"), len(readers))
    results |= {name: replace(results[name], blame="inputs", remark=None) for name in readers[first + 1 :]}
    # If later layers agree with the given inputs, those were the device's. A compiler can fold preprocessing away,
    # but no rewrite explains the result of a layer with weights.
    for tensor in {name for one in results.values() for name in one.bypasses}:
        if results[tensor].blame == "inputs" and view.matched.segment(tensor).has_weights:
            results[tensor] = replace(results[tensor], blame="device", remark=None)
    return results


class _TraceCheck:
    """The layer checks so far, and where their faults began."""

    def __init__(self, view: DeviceView, assumptions: Assumptions, cleared: Collection[str]) -> None:
        self._view, self._assumptions, self._cleared = view, assumptions, cleared
        self.results: dict[str, LayerResult] = {}
        # For each tensor with wrong values, the blamed ones that they come from: itself, or those that it only moves.
        self._origins: dict[str, tuple[str, ...]] = {}
        # In an equalized trace, the tensors at and after a fault, which may have spoilt the fit of their gains.
        self._unsure_gains: set[str] = set()

    def add(self, tensor: str) -> None:
        segment = self._view.matched.segment(tensor)
        origins = tuple(dict.fromkeys(origin for name in segment.sources for origin in self._origins.get(name, ())))
        reads_unsure_gains = not self._unsure_gains.isdisjoint(segment.sources)
        is_disputed = tensor in self._view.disputed

        check = self._passing_gains_on(segment) or LayerCheck(self._view, segment, self._assumptions)
        if tensor in self._cleared:
            result = check.result(None)
        elif check.passes:
            # Wrong inputs make channels look swapped.
            swap = None if origins or reads_unsure_gains else swapped_channels(check)
            result = swap or leaking_mask(check) or within_budget(check)
        else:
            result = self._bypassing(tensor, origins) or (
                _unjudged(check.result(None)) if reads_unsure_gains else beyond_budget(check)
            )
        self.results[tensor] = _unjudged(result) if is_disputed and not result.blame else result

        if result.blame:
            self._origins[tensor] = (tensor,)
        elif origins and not result.bypasses and only_moves(segment):
            self._origins[tensor] = origins
        if self._view.gains and (result.blame or reads_unsure_gains or is_disputed):
            self._unsure_gains.add(tensor)

    def _passing_gains_on(self, segment: Segment) -> LayerCheck | None:
        """A sum or a pool between equalized layers is right as the device holds its tensors, whatever their gains."""
        if self._view.gains.keys().isdisjoint(segment.sources) or segment.has_weights:
            return None
        with self._view.without_gains((*segment.sources, *segment.outputs)):
            check = LayerCheck(self._view, segment, self._assumptions)
        return check if check.passes else None

    def _bypassing(self, tensor: str, origins: tuple[str, ...]) -> LayerResult | None:
        """A layer is clear if it is right once its faulty inputs are computed anew. Then only their dump is wrong."""
        if not origins:
            return None
        sound = self._view.matched.cuts.keys() - self._origins.keys()
        check = LayerCheck(self._view, Segment(self._view.network, [tensor], sound), self._assumptions)
        return replace(check.result(None), bypasses=origins) if check.passes and not check.is_too_coarse else None


def _unjudged(result: LayerResult) -> LayerResult:
    return replace(result, explained_db=None, is_blind=True)
