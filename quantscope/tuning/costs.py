"""What a plan would cost with other precisions for some layers, without planning it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from quantscope.core import Precision
from quantscope.quant import Plan
from quantscope.quant.cost import all_int8_cost
from quantscope.tuning.sources import CodeReaders

Levels = Mapping[str, Precision]


class CostModel:
    """A predictor of `quant.cost`'s figures. `levels` has each layer's precision in the plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._flow = CodeReaders(plan)
        self._unit = all_int8_cost(plan.network)
        self.levels: Levels = {planned.layer.name: planned.precision for planned in plan.layers}
        self._elements: dict[str, int] = defaultdict(int)
        for tensor in plan.encodings:
            self._elements[self._flow.owner(tensor)] += math.prod(plan.network.shapes[tensor])

    def added(self, levels: Levels, changed: Levels) -> float:
        """Relative to all-int8."""
        traffic = sum(
            self._elements[name] * 8 * (one.activations.bits - levels[name].activations.bits)
            for name, one in changed.items()
        )
        return traffic / self._unit + self.added_to_products(levels, changed)

    def added_to_products(self, levels: Levels, changed: Levels) -> float:
        after = {**levels, **changed}
        layers = self.with_readers(changed)
        return sum(self._products(name, after) - self._products(name, levels) for name in layers) / self._unit

    def added_bytes(self, levels: Levels, changed: Levels) -> float:
        constants = self._plan.network.graph.constants
        weights = {name: weight for name in changed if (weight := self._plan.by_name[name].layer.weight)}
        return sum(
            constants[weight].size * (changed[name].weights.bits - levels[name].weights.bits) / 8
            for name, weight in weights.items()
        )

    def with_readers(self, layers: Iterable[str]) -> set[str]:
        names = set(layers)
        tensors = (name for layer in names for name in self._plan.by_name[layer].outputs)
        return names | {reader.layer.name for name in tensors for reader, _ in self._flow.reads[name]}

    def _products(self, name: str, levels: Levels) -> int:
        layer, precision = self._plan.by_name[name].layer, levels[name]
        if layer.is_opaque or not (macs := self._plan.network.macs(layer)):
            return 0

        def bits(operand: str) -> int:
            if operand not in self._flow.origin:
                return precision.weights.bits
            held = levels[self._flow.owner(operand)].activations.bits
            return min(held, precision.activations.bits) if precision.is_integer else precision.activations.bits

        return macs * math.prod(map(bits, layer.nodes[0].inputs[:2]))
