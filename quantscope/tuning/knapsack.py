"""Which layers to raise, predicted from the sources' noise powers, which add. Nothing is run here.

A tensor's rounding goes away only if its producer writes it wider and its readers read it so. A move therefore
raises a set of layers, and moves overlap: a layer that is raised to read one tensor also writes its own wider.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantscope.core import Array, Precision
from quantscope.core.formats import INT4, INT8
from quantscope.model import operators
from quantscope.quant import Plan
from quantscope.quant.cost import relative_cost, weight_bytes
from quantscope.tuning.costs import CostModel
from quantscope.tuning.sources import NoiseSource

# Each rule counts as this much cost when moves are compared, so that few rules win over many.
_RULE_COST = 0.0005


@dataclass(frozen=True, eq=False)
class Move:
    """A set of layers raised for the sake of `source`. It removes the noise of all of `removes`."""

    source: NoiseSource
    raised: Mapping[str, Precision]
    removes: tuple[NoiseSource, ...]
    cost: float
    weight_bytes: float


class Knapsack:
    """The choice of moves. `loads` has each source's noise over what the goal allows, for each output or channel."""

    def __init__(self, plan: Plan, loads: Mapping[NoiseSource, Array]) -> None:
        self._plan = plan
        self._costs = CostModel(plan)
        self._loads = loads
        self._start = self._costs.levels
        self._needs = {source: self._wide_layers(source) for source in loads}
        self._involving: dict[str, list[NoiseSource]] = defaultdict(list)
        for source, needs in self._needs.items():
            for layer in needs:
                self._involving[layer].append(source)

    def between_products(self) -> list[Move]:
        """Every move that leaves all products as narrow as they are. Their outputs come last, as a wide one's input
        must be narrow, and sums and norms matter more."""
        levels, moves = dict(self._start), []
        outputs = (source for source in self._loads if source.tensor)
        for source in sorted(outputs, key=lambda one: one.probe.planned.layer.op in operators.WEIGHTED):
            move = self._move(source, levels)
            if move and not move.weight_bytes and not self._costs.added_to_products(levels, move.raised):
                moves.append(move)
                levels |= move.raised
        return moves

    def solve(self, limit: float, max_cost: float | None, max_bytes: int | None) -> list[Move]:
        """Moves that bring every load down to `limit`, or as near as they can, best gain per cost first."""
        budget = math.inf if max_cost is None else max_cost - relative_cost(self._plan) + 1e-12
        room = math.inf if max_bytes is None else max(max_bytes - weight_bytes(self._plan), 0)
        levels, remaining = dict(self._start), self._remaining([])
        pending = {source for source, load in self._loads.items() if load.any()}
        options: dict[NoiseSource, tuple[Move, Array] | None] = {}
        chosen: list[NoiseSource] = []

        def value(option: tuple[Move, Array]) -> float:
            move, removed = option
            useful = np.minimum(removed, np.maximum(remaining - limit, 0)).sum()
            return float(useful / (move.cost + _RULE_COST * len(move.raised)))

        while remaining.max() > limit:
            for source in pending - options.keys():
                move = self._move(source, levels)
                options[source] = (move, self._removed(move)) if move else None
            ordered = (options[source] for source in self._loads if source in pending)
            affordable = (one for one in ordered if one and one[0].cost <= budget and one[0].weight_bytes <= room)
            best = max(affordable, key=value, default=None)
            if best is None or value(best) <= 0:
                break
            move = best[0]
            chosen.append(move.source)
            levels |= move.raised
            budget, room = budget - move.cost, room - move.weight_bytes
            pending -= set(move.removes)
            remaining = sum((self._loads[one] for one in self._loads if one in pending), np.zeros_like(remaining))
            options = {source: one for source, one in options.items() if not self._is_near(source, move)}
        return self._without_needless(chosen, limit)

    def _removed(self, move: Move) -> Array:
        return np.asarray(sum(self._loads[source] for source in move.removes))

    def _remaining(self, moves: Sequence[Move]) -> Array:
        gone = {source for move in moves for source in move.removes}
        return np.asarray(np.sum([load * (source not in gone) for source, load in self._loads.items()], axis=0))

    def _without_needless(self, chosen: list[NoiseSource], limit: float) -> list[Move]:
        """A late, large gain can make earlier small ones needless."""
        moves = self._replay(chosen)
        if self._remaining(moves).max() > limit:
            return moves
        for candidate in sorted(moves, key=lambda move: -move.cost):
            fewer = self._replay([move.source for move in moves if move.source is not candidate.source])
            if self._remaining(fewer).max() <= limit:
                moves = fewer
        return moves

    def _replay(self, sources: Sequence[NoiseSource]) -> list[Move]:
        levels, moves = dict(self._start), []
        for source in sources:
            if move := self._move(source, levels):
                moves.append(move)
                levels |= move.raised
        return moves

    def _wide_layers(self, source: NoiseSource) -> dict[str, bool]:
        """The layers that must have wide activations, or wide weights (True), for a source's noise to go."""
        # A Concat reads its inputs as they are, whatever its own precision.
        readers = (name for name in source.readers if self._plan.by_name[name].layer.op != "Concat")
        of_weights = source.tensor is None and source.probe.planned.layer.weight is not None
        return {source.layer: of_weights} | dict.fromkeys(readers, False)

    def _move(self, source: NoiseSource, levels: Mapping[str, Precision]) -> Move | None:
        """None if the noise is gone already, or if the target offers no precision that removes it."""
        raised = {}
        for layer, of_weights in self._needs[source].items():
            if not self._is_wide(layer, levels[layer], of_weights):
                wider = (one for one in self._ladder(levels[layer]) if self._is_wide(layer, one, of_weights))
                if (precision := next(wider, None)) is None:
                    return None
                raised[layer] = precision
        if not raised:
            return None
        after = {**levels, **raised}
        touched = dict.fromkeys(other for layer in raised for other in self._involving[layer])
        removes = tuple(one for one in touched if self._is_gone(one, after) and not self._is_gone(one, levels))
        return Move(source, raised, removes, self._costs.added(levels, raised), self._costs.added_bytes(levels, raised))

    def _is_gone(self, source: NoiseSource, levels: Mapping[str, Precision]) -> bool:
        return all(self._is_wide(layer, levels[layer], of_weights) for layer, of_weights in self._needs[source].items())

    def _is_near(self, source: NoiseSource, move: Move) -> bool:
        """Whether `move` can change the cost or the effect of the move for `source`."""
        nearby = self._costs.with_readers(move.raised)
        nearby |= {layer for raised in move.raised for one in self._involving[raised] for layer in self._needs[one]}
        return not nearby.isdisjoint(self._costs.with_readers(self._needs[source]))

    def _is_wide(self, layer: str, precision: Precision, of_weights: bool) -> bool:
        """For 4-bit weights, 8 bits are wide."""
        if not of_weights:
            return not precision.activations.is_narrow
        return precision.weights.bits > min(self._start[layer].weights.bits, INT8.bits)

    def _ladder(self, current: Precision) -> list[Precision]:
        """The precisions that are no narrower, cheapest first. 4-bit weights stay beside any integer activations."""
        target = self._plan.target
        offered = [Precision.named(name) for name in target.tune_precisions]
        kept = (replace(one, weights=INT4) for one in offered if one.is_integer)
        wider = (one for one in (*offered, *kept) if _covers(one, current))
        usable = (one for one in wider if one in offered or one.name in target.precisions)
        return sorted(usable, key=lambda one: (one.weights.bits * one.activations.bits, not one.is_integer))


def _covers(wider: Precision, current: Precision) -> bool:
    return wider.weights.bits >= current.weights.bits and wider.activations.bits >= current.activations.bits
