"""What the detectors look at, and what they hand back."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.compare.comparison import RunStatistics
from quantscope.config.scheme import Scheme
from quantscope.core import Array, EngineError, InputError, Sample
from quantscope.findings.evaluation import Evaluation
from quantscope.model import Layer, Network, operators
from quantscope.model.stepping import SampleSession
from quantscope.quant import Plan
from quantscope.quant.distribution import Distribution
from quantscope.results import FindingKind
from quantscope.sensitivity.output_noise import judged_tensors

Fix: TypeAlias = dict[str, Any]


def combined(fixes: Sequence[Fix]) -> Fix:
    """One fix that does what these do. Ranges go first, since a layer that is in float already takes none."""
    ordered = sorted(fixes, key=lambda fix: not sets_ranges(fix))
    rules = [rule for fix in ordered for rule in fix.get("layers", ())]
    return {key: value for fix in ordered for key, value in fix.items()} | ({"layers": rules} if rules else {})


def sets_ranges(fix: Fix | None) -> bool:
    return any("range" in rule for rule in (fix or {}).get("layers", ()))


@dataclass(frozen=True, eq=False)
class Candidate:
    """One kind of fault, with each layer where it starts and the evidence there, worst first.

    `fixes` go from the cheapest to the surest, and each covers all of the layers. A `certain` fault is reported even
    if no measurement shows that it reaches the outputs. `watched` tensors must be finite for a fix to count.
    `control` is the part of the surest fix that concerns other layers: what it gains alone is not this fault's doing.
    """

    kind: FindingKind
    evidence: Mapping[str, str]
    fixes: Sequence[Fix]
    certain: bool = False
    watched: Sequence[str] = ()
    control: Sequence[Fix] = ()


@dataclass(frozen=True, eq=False)
class MeasuredScheme:
    """A scheme's run. The first `compared` of `samples` were compared.

    `replan` plans a changed scheme, and `calibrated_on` this one from other samples than its `calibration`.
    `evaluate` runs a scheme's plan as `eval` would, and compares the given layers' tensors.
    `failing` are the positions of some later samples on which NaN or infinity arose.
    """

    scheme: Scheme
    plan: Plan
    run: Evaluation
    baseline: Baseline
    samples: Sequence[Sample]
    compared: int
    replan: Callable[[Scheme], Plan]
    evaluate: Callable[[Scheme, Plan, Sequence[str]], Evaluation]
    calibration: Sequence[Sample]
    calibrated_on: Callable[[Sequence[Sample]], Plan]
    failing: tuple[int, ...] = ()
    _evaluations: dict[str, Evaluation | None] = field(default_factory=dict, init=False)

    @property
    def statistics(self) -> RunStatistics:
        return self.run.statistics

    def planned(self, fixes: Sequence[Fix]) -> Plan | None:
        """None if the scheme with these fixes is refused, as a transform that would change the model is."""
        try:
            return self.replan(self.scheme.merged(combined(fixes))) if fixes else self.plan
        except InputError:
            return None

    def evaluated(self, fixes: Sequence[Fix]) -> Evaluation | None:
        """What `eval` shows with these fixes; None if it would refuse them, or fail."""
        if not fixes:
            return self.run
        if (key := repr(fix := combined(fixes))) not in self._evaluations:
            plan = self.planned(fixes)
            shown = [name for name in self.statistics.layers if name in self.ends or name in self.judged]
            try:
                self._evaluations[key] = self.evaluate(self.scheme.merged(fix), plan, shown) if plan else None
            except (InputError, EngineError):
                self._evaluations[key] = None
        return self._evaluations[key]

    def with_fixes(self, fixes: Sequence[Fix]) -> "MeasuredScheme":
        """For writing further fixes. Its figures stay those of the scheme without these."""
        if not fixes:
            return self
        scheme = self.scheme.merged(combined(fixes))
        return replace(self, scheme=scheme, plan=self.replan(scheme))

    @property
    def network(self) -> Network:
        """The model without any PTQ transform."""
        return self.baseline.model

    def distributions(
        self, network: Network, tensors: Collection[str], positions: Iterable[int]
    ) -> dict[str, Distribution]:
        """The extremes in fp32, over the samples at these positions."""
        if not tensors:
            return {}
        state, seen = network.state, {name: Distribution() for name in tensors}
        session = SampleSession(network.graph, state, tensors)
        for position in positions:
            for block in state.blocks(session.steps(self.samples[position])):
                for name, values in block.items():
                    seen[name].update(values, state.stacked_axis(network.channel_axes[name]))
        return seen

    def peaks(self, network: Network, tensors: Collection[str]) -> dict[str, Array]:
        """Each channel's largest finite magnitude in fp32, over the compared and the failing samples."""
        seen = self.distributions(network, tensors, (*self.failing, *range(self.compared)))
        return {name: np.maximum(-values.channel_low, values.channel_high) for name, values in seen.items()}

    def values(self, tensors: Collection[str], count: int) -> dict[str, list[Array]]:
        """In fp32, on each step of the first samples."""
        if not tensors:
            return {}
        session = SampleSession(self.network.graph, self.network.state, sorted(tensors))
        steps = [
            one for position in range(min(count, len(self.samples))) for one in session.steps(self.samples[position])
        ]
        return {name: [step[name] for step in steps] for name in tensors}

    @cached_property
    def readers(self) -> Mapping[str, list[Layer]]:
        readers: dict[str, list[Layer]] = {name: [] for name in self.network.layer_of}
        for layer in self.network.layers:
            for name in layer.inputs:
                readers[name].append(layer)
        return readers

    @cached_property
    def last_layers(self) -> frozenset[Layer]:
        """Those after which no weights mix the channels."""
        last: set[Layer] = set()
        for layer in reversed(self.network.layers):
            readers = [reader for name in layer.outputs for reader in self.readers[name]]
            if all(reader in last and reader.op not in operators.WEIGHTED for reader in readers):
                last.add(layer)
        return frozenset(last)

    @cached_property
    def ends(self) -> list[str]:
        """The activations that decide the results: outputs, or what NMS, TopK or ArgMax makes the outputs from."""
        network, dependent = self.network, self.network.data_dependent

        def is_end(name: str) -> bool:
            nodes = network.graph.consumers(name)
            selected = any(node.kind in operators.YIELDS_INDICES or node.writes[0] in dependent for node in nodes)
            return name in network.graph.outputs or selected or not self.readers[name]

        computed = (name for name, layer in network.layer_of.items() if layer.nodes and name not in dependent)
        return [name for name in computed if name in self.baseline.names and is_end(name)]

    @cached_property
    def judged(self) -> list[str]:
        """The tensors whose SQNR says how good the results are: those of `sensitivity`, without a model's state.

        An inner one that is computed from a chosen index is left out, since a near tie changes it outright.
        """
        graph, state = self.network.graph, self.network.state
        chosen: set[str] = set()
        for node in graph.nodes:
            if node.kind in operators.YIELDS_INDICES or not chosen.isdisjoint(node.reads):
                chosen.update(node.writes)
        left_out = (chosen | set(graph.outputs)) - set(state.results(graph.outputs))
        return [name for name in judged_tensors(self.network) if name not in left_out] if self.ends else []

    @cached_property
    def steps(self) -> Mapping[str, Array]:
        """For each profiled tensor: how many steps of its grid each channel's typical value spans, or NaN."""
        profiles = self.statistics.profiles
        profiled = (name for name in self.network.layer_of if name in profiles and profiles[name].counts.any())
        return {
            name: profiles[name].typical / self._step(name, len(profiles[name].counts))
            for name in profiled
            if name not in self.network.data_dependent
        }

    def _step(self, tensor: str, channels: int) -> Array:
        scale = self.plan.baseline_encoding(tensor).scale
        return scale if scale.size == channels else np.asarray(scale.max())

    def descendants(self, tensors: Iterable[str], stop: Callable[[Layer], bool] = lambda _: False) -> list[Layer]:
        """The layers that depend on these tensors, in order. A layer that meets `stop` is the last on its path."""
        reached, layers = set(tensors), []
        for layer in self.network.layers:
            if not reached.isdisjoint(layer.inputs):
                layers.append(layer)
                reached.update(() if stop(layer) else layer.outputs)
        return layers

    def first_of(self, layers: Collection[Layer]) -> list[Layer]:
        """Those that depend on none of the others."""
        later = set(self.descendants(name for layer in layers for name in layer.outputs))
        return [layer for layer in self.network.layers if layer in layers and layer not in later]

    def encoder(self, tensor: str) -> Layer:
        """The layer that chose a tensor's encoding."""
        layer = self.network.layer_of[tensor]
        while self.plan.by_name[layer.name].shares_encoding and layer.inputs:
            layer = self.network.layer_of[layer.inputs[0]]
        return layer

    def reading(self, layers: Iterable[Layer]) -> list[Layer]:
        """The layers that compute on these layers' outputs, and any that only pass them on."""
        outputs = [name for layer in layers for name in layer.outputs]
        return self.descendants(outputs, stop=lambda layer: not self.plan.by_name[layer.name].shares_encoding)
