"""Computes one layer of a plan without an engine: the definition of what engines and devices should give."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from quantscope.core import FP32, Array, Feed, Tensor
from quantscope.model import OrtSession, Segment
from quantscope.quant.integer.layers import is_integer_layer
from quantscope.quant.integer.reference import recode, rounded, run_layer
from quantscope.quant.plan import LayerPlan, Plan
from quantscope.quant.qdq import lower_to_qdq
from quantscope.targets.arithmetic import Arithmetic


class LayerExecutor:
    """One planned layer, ready to run on any run's tensors: on integers where it can, else in float."""

    def __init__(self, plan: Plan, planned: LayerPlan, optimize: bool = False) -> None:
        self.plan, self.planned = plan, planned
        self._optimize = optimize
        network, nodes = plan.network, planned.layer.nodes
        self.is_integer = is_integer_layer(planned, network.graph.constants, plan.target.arithmetic)
        own = {name for node in nodes for name in node.writes}
        outside = (name for node in nodes for name in node.reads if name not in own and name in network.dtypes)
        others = [name for name in outside if name not in network.layer_of and name not in network.graph.constants]
        # Indices, shapes and masks come from the tensors as they are held, not from this layer's private copies.
        self._others = Segment(network, others, network.layer_of)
        results = [name for name in nodes[-1].writes if name in network.dtypes] if nodes else planned.outputs
        self._body = Segment(network, results, ChainMap(dict.fromkeys(others), network.layer_of))  # type: ignore[arg-type]

    def operands(self, feed: Feed, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All that the layer reads beside constants. `held` has earlier activations as their producers hold them."""
        values = {**feed, **{name: held[name].as_operand() for name in self._others.reads}}
        operands = {name: Tensor(array, None) for name, array in {**feed, **self._others.run(values)}.items()}
        for name in self._body.reads:
            if name in self.plan.encodings:
                wanted = self.planned.inputs.get(name)
                operands[name] = recode(held[name], wanted, self.plan.target.arithmetic) if wanted else held[name]
        return operands

    def run(self, operands: Mapping[str, Tensor], arithmetic: Arithmetic | None = None) -> Mapping[str, Tensor]:
        """The outputs as the hardware holds them. `arithmetic` replaces the target's, to try another rounding rule."""
        if self.is_integer:
            return run_layer(self.plan, self.planned.layer.name, operands, arithmetic).tensors
        results, arithmetic = self.in_float(self.real(operands)), self.plan.target.arithmetic
        is_input = not self.planned.layer.nodes
        return {
            name: rounded(results[name], encoding, arithmetic, is_input)
            for name, encoding in self.planned.outputs.items()
        }

    def real(self, operands: Mapping[str, Tensor]) -> dict[str, Array]:
        """The operands as `in_float` takes them."""
        return {spec.name: operands[spec.name].as_operand() for spec in self._body.graph.inputs}

    def in_float(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """The results before they are rounded, with the plan's constants and its rounding inside the layer."""
        return self._session.run(values)

    @cached_property
    def _session(self) -> OrtSession:
        layer = self.planned.layer
        unrounded = replace(self.planned, inputs={}, outputs=dict.fromkeys(layer.outputs, FP32))
        network = replace(self.plan.network, graph=self._body.graph, layers=(layer,))
        return OrtSession(lower_to_qdq(Plan(network, self.plan.target, (unrounded,))).graph.pruned(), self._optimize)
