"""Holds a trace against the scheme that the device was meant to run: encodings first, then integer codes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from quantscope.core import Array, Encoding, Tensor, power
from quantscope.device.diagnosis.replay import LayerReplay
from quantscope.device.diagnosis.rounding import best_rule, candidate_rules, operator_of, pooled
from quantscope.device.diagnosis.view import DeviceView
from quantscope.device.matching.matched import MatchedTrace
from quantscope.model import Segment, operators
from quantscope.quant import LayerExecutor, LayerPlan, Plan
from quantscope.quant.tolerance import CheckedTensor, check_layer
from quantscope.results.trace import RoundingRule
from quantscope.runtime.shards import map_shards
from quantscope.vendors.grids import as_codes

# Vendors print scales with about six digits.
_SAME_SCALE = 1e-4
_RULE_SAMPLES = 8
# Truncation moves half of the codes by one step, and no rounding does more.
_MOST_CODES = 0.6
_FEW_VALUES = 16
# A device that strays by two steps at times does so by one far more often.
_FAR_SHARE = 0.25
_SIGMAS = 3.0
# How many times the scheme's own noise power a device may stray from it. A few codes scatter more.
_MARGIN, _MARGIN_OF_FEW, _MANY_CODES = 2.0, 8.0, 256
# Two ways to round differ by one step, on few codes unless one truncates.
_FEW_CODES = 0.02
# Weights that were rounded another way leave at most this share of the noise when fp32's replace the scheme's.
_NEARER = 0.9
# A few float32 roundings. A layer that computes in float may round a result this near a tie either way.
_FLOAT_ERROR = 2.0**-19


@dataclass
class CodeTally:
    """One tensor's codes against the target's arithmetic, and on the first samples against each candidate rule.

    `far` codes are more than one step off, and `power` is the sum of the squared steps.
    """

    codes: int = 0
    mismatched: int = 0
    far: int = 0
    largest: int = 0
    power: float = 0.0
    tried_codes: int = 0
    by_rule: Counter[str] = field(default_factory=Counter)

    def merge(self, other: "CodeTally") -> None:
        self.codes += other.codes
        self.mismatched += other.mismatched
        self.far += other.far
        self.power += other.power
        self.largest = max(self.largest, other.largest)
        self.tried_codes += other.tried_codes
        self.by_rule.update(other.by_rule)

    @property
    def is_reproduced(self) -> bool:
        """Whether the scheme gives these codes, rounding aside."""
        fewest = min(self.by_rule.values(), default=self.mismatched)
        return self.largest <= 1 and fewest <= max(1, _FEW_CODES * (self.tried_codes or self.codes))


@dataclass(frozen=True)
class Expectation:
    """How a trace compares with a scheme, by tensor.

    `mismatches` describes each wrong encoding. `tallies` cover tensors whose own encoding and
    whose inputs' are the scheme's. `weights` are the scheme's; `reweighted` layers lack them there, since the device
    evidently rounded its weights in another way.
    `exact_floats` are float tensors that the scheme gives, to within float32's rounding.
    """

    mismatches: Mapping[str, str]
    tallies: Mapping[str, CodeTally]
    rounding: dict[str, RoundingRule]
    weights: Mapping[str, tuple[Array, Array]]
    reweighted: list[str]
    exact_floats: list[str]
    plan: Plan

    def deviates(self, tensor: str, variance: float) -> bool:
        """Whether its codes rule out a healthy device. `variance` is the scheme's own noise there, in squared steps.

        No other layer has a say, or faults would excuse each other. A device that is not bit-exact may round its
        results and its weights in a way of its own, which adds less noise than the scheme has anyway.
        """
        tally = self.tallies.get(tensor)
        if tally is None or not tally.by_rule or tally.is_reproduced or tensor in self.reweighted:
            return False
        if self.plan.target.bit_exact:
            return True
        margin = _MARGIN if tally.codes >= _MANY_CODES else _MARGIN_OF_FEW
        if tally.power > (_MOST_CODES + margin * variance) * tally.codes:
            return True
        is_shifted = tally.mismatched > max(_MOST_CODES * tally.codes, _FEW_VALUES) and variance < 1
        has_outliers = tally.far > _FAR_SHARE * tally.mismatched and tally.largest**2 > _SIGMAS**2 * variance
        return self.plan.encodings[tensor].bits <= 8 and (is_shifted or has_outliers)


def hold_against(plan: Plan, view: DeviceView) -> Expectation:
    matched, positions = view.matched, view.positions
    tensors = [name for name in matched.cuts if name in plan.encodings]
    wrong = {name: text for name in tensors if (text := _mismatch(plan, name, matched.read(name, 0)))}
    sources = {name: Segment(plan.network, [name], tensors).sources for name in tensors}
    counted = {name for name in tensors if wrong.keys().isdisjoint((name, *sources[name]))}
    counter = _CodeCounter(plan, view, tensors, counted)
    tallies: dict[str, CodeTally] = defaultdict(CodeTally)
    for shard in map_shards(lambda shard: [counter.count(position) for position in shard], positions):
        for name, tally in (item for sample in shard for item in sample.items()):
            tallies[name].merge(tally)

    floats = {name: tallies.pop(name) for name in list(tallies) if not plan.encodings[name].is_integer}
    reproduced = {name for name, tally in tallies.items() if tally.is_reproduced}
    weights = _weights(plan, matched, counted - floats.keys())
    reweighted = [
        name
        for name in tallies
        if name in weights and name not in reproduced and _has_other_weights(view, name, weights[name][0])
    ]
    by_operator = defaultdict(list)
    for name, tally in tallies.items():
        if tally.by_rule and tally.largest <= 1 and name not in reweighted:
            by_operator[str(operator_of(plan.network.layer_of[name]))].append(tally)
    rounding = {
        operator: best_rule(pooled([one.by_rule for one in found]), sum(one.tried_codes for one in found))
        for operator, found in by_operator.items()
    }
    # A layer that only passes a wrong encoding on is not named again.
    passed_on = {
        name for name in wrong if _planned(plan, name).shares_encoding and not wrong.keys().isdisjoint(sources[name])
    }
    mismatches = {name: text for name, text in wrong.items() if name not in passed_on}
    weights = {name: held for name, held in weights.items() if name not in reweighted}
    exact = [name for name, tally in floats.items() if not tally.mismatched]
    return Expectation(mismatches, dict(tallies), rounding, weights, reweighted, exact, plan)


def _has_other_weights(view: DeviceView, tensor: str, weights: Array) -> bool:
    """Whether the device is nearer to the fp32 weights than to the scheme's. A fault adds as much to both distances."""
    replay, name = LayerReplay(view, view.matched.segment(tensor)), str(view.network.layer_of[tensor].weight)
    if name not in replay.segment.graph.constants:
        return False
    return replay.residual().noise < _NEARER * replay.residual(lambda _: {name: weights}).noise


def _planned(plan: Plan, tensor: str) -> LayerPlan:
    return plan.by_name[plan.network.layer_of[tensor].name]


def _is_same(ours: Encoding, theirs: Encoding) -> bool:
    """A signed and an unsigned grid with the same values are the same."""
    if ours.bits != theirs.bits or ours.scale.shape != theirs.scale.shape:
        return False
    our_zero, their_zero = (encoding.zero_point - encoding.code_range[0] for encoding in (ours, theirs))
    return bool(np.allclose(ours.scale, theirs.scale, rtol=_SAME_SCALE, atol=0) and (our_zero == their_zero).all())


def _as_planned(plan: Plan, name: str, tensor: Tensor) -> Tensor | None:
    """The device's tensor in the scheme's encoding, if that is the one that it has."""
    wanted, held = plan.encodings[name], tensor.encoding
    if held is None or not wanted.is_integer:
        if held and held.is_integer:
            return Tensor.plain(tensor.as_operand()) if _is_read_as(plan, name, held) else None
        return Tensor.plain(tensor.codes) if name in plan.channel_factors else tensor
    if not held.is_integer:
        recovered = as_codes(tensor.dequantize(), wanted)
        return recovered if recovered.encoding == wanted else None
    if not (_is_same(held, wanted) or _is_same(held, plan.baseline_encoding(name))):
        return None
    shift = int(wanted.code_range[0] - held.code_range[0])
    return Tensor((tensor.codes.astype(np.int64) + shift).astype(wanted.dtype), wanted)


def _is_read_as(plan: Plan, name: str, encoding: Encoding) -> bool:
    """Whether a float tensor is only ever read rounded to this encoding, as the input of a QDQ file is."""
    readers = [one for one in plan.layers if name in one.inputs]
    grids = [one.outputs[one.layer.tensor] if _only_rounds(one) else one.inputs[name] for one in readers]
    return bool(grids) and all(grid.is_integer and _is_same(grid, encoding) for grid in grids)


def _only_rounds(planned: LayerPlan) -> bool:
    return operators.REARRANGES.union(operators.QDQ).issuperset(planned.layer.node_ops)


def _mismatch(plan: Plan, name: str, tensor: Tensor) -> str | None:
    if _as_planned(plan, name, tensor) is not None or not np.isfinite(tensor.codes).all():
        return None
    return f"The device holds it as {_in_words(tensor.encoding)}, and the scheme as {_in_words(plan.encodings[name])}."


def _in_words(encoding: Encoding | None) -> str:
    if encoding is None or not encoding.is_integer:
        return "floats on another grid or on none" if encoding is None or encoding.bits > 16 else "float16"
    if encoding.axis is not None:
        return f"{encoding.dtype} with a scale for each channel"
    return f"{encoding.dtype} with scale {float(encoding.scale):.6g} and zero point {int(encoding.zero_point)}"


def _weights(plan: Plan, matched: MatchedTrace, tensors: Collection[str]) -> dict[str, tuple[Array, Array]]:
    """The scheme's dequantized weights and their steps, for layers that no PTQ transform has changed."""
    found = {}
    for name in tensors:
        planned, layer = _planned(plan, name), matched.network.layer_of.get(name)
        weight = planned.weight
        if layer is None or weight is None or weight.encoding is None or not weight.encoding.is_integer:
            continue
        ours, theirs = plan.network.graph.constants, matched.network.graph.constants
        if all(np.array_equal(ours.get(key, ()), theirs[key]) for key in (layer.weight, layer.bias) if key):
            found[name] = weight.as_operand(), weight.encoding.broadcast(weight.codes.ndim)[0]
    return found


class _CodeCounter:
    """A count of the codes that differ from the scheme's, each layer run on the device's own codes where it has any."""

    def __init__(self, plan: Plan, view: DeviceView, tensors: Collection[str], counted: Collection[str]) -> None:
        self._plan, self._view, self._tensors, self._counted = plan, view, set(tensors), counted
        network = plan.network
        needed = set(network.graph.extract(counted).producers) | {spec.name for spec in network.graph.inputs}
        self._executors = [LayerExecutor(plan, one) for one in plan.layers if not needed.isdisjoint(one.outputs)]

    def count(self, position: int) -> dict[str, CodeTally]:
        feed, tallies = self._view.matched.feed(position), {}
        held: dict[str, Tensor] = {}
        for executor in self._executors:
            operands, outputs, counted = executor.operands(feed, held), executor.planned.outputs, {}
            if not self._tensors.issuperset(outputs):
                held |= executor.run(operands)
            for name in self._tensors.intersection(outputs):
                stored = self._view.matched.read(name, position)
                device = _as_planned(self._plan, name, stored)
                held[name] = device or Tensor.plain(np.nan_to_num(stored.as_operand()))
                if device and name in self._counted:
                    counted[name] = device
            for name, checked in check_layer(executor, operands, counted, _FLOAT_ERROR).items() if counted else ():
                tallies[name] = self._tally(executor, operands, name, checked, position)
        return tallies

    def _tally(
        self, executor: LayerExecutor, operands: Mapping[str, Tensor], name: str, checked: CheckedTensor, position: int
    ) -> CodeTally:
        planned, theirs = executor.planned, checked.actual.codes
        if not planned.outputs[name].is_integer:
            return CodeTally(theirs.size, int(checked.has_moved))
        ours = planned.outputs[name].quantize(np.asarray(np.nan_to_num(checked.expected)))
        steps = np.abs(ours.astype(np.int64) - theirs) * checked.moved
        moved, far = (int(np.count_nonzero(steps > least)) for least in (0, 1))
        tally = CodeTally(steps.size, moved, far, int(steps.max(initial=0)), power(steps.astype(np.float64)))
        operator = operator_of(planned.layer)
        if operator and position < _RULE_SAMPLES and executor.is_integer and self._has_own_inputs(planned):
            tally.tried_codes = steps.size
            for rule, arithmetic in candidate_rules(operator, self._plan.target.arithmetic).items():
                tally.by_rule[rule] = int(np.count_nonzero(executor.run(operands, arithmetic)[name].codes != theirs))
        return tally

    def _has_own_inputs(self, planned: LayerPlan) -> bool:
        """Whether no other rounding lies between the trace's tensors and this one, as far as the trace shows."""
        inner = set(self._plan.network.inner_tensors(planned.layer))
        if any(self._view.bits(name) for name in inner):
            return False
        layers = Segment(self._plan.network, planned.layer.outputs, self._tensors).layers
        return all(
            layer is planned.layer or layer.op in operators.MOVES_DATA | operators.RECTIFIERS for layer in layers
        )
