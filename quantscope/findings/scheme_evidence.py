"""What the detectors look at, and what they hand back."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.compare.comparison import RunStatistics
from quantscope.config.scheme import Scheme
from quantscope.core import Array, Sample
from quantscope.model import Layer, Network, operators
from quantscope.model.stepping import SampleSession
from quantscope.quant import Plan
from quantscope.quant.distribution import Distribution
from quantscope.results import FindingKind

Fix: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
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
    """A scheme's run. The first `compared` of `samples` were compared. `replan` plans a changed scheme.

    `failing` are the positions of some later samples on which NaN or infinity arose.
    """

    scheme: Scheme
    plan: Plan
    statistics: RunStatistics
    baseline: Baseline
    samples: Sequence[Sample]
    compared: int
    replan: Callable[[Scheme], Plan]
    failing: tuple[int, ...] = ()

    @property
    def network(self) -> Network:
        """The model without any PTQ transform."""
        return self.baseline.model

    def peaks(self, network: Network, tensors: Collection[str]) -> dict[str, Array]:
        """Each channel's largest finite magnitude in fp32, over the compared and the failing samples."""
        if not tensors:
            return {}
        state, seen = network.state, {name: Distribution() for name in tensors}
        session = SampleSession(network.graph, state, tensors)
        for position in (*self.failing, *range(self.compared)):
            for block in state.blocks(session.steps(self.samples[position])):
                for name, values in block.items():
                    seen[name].update(values, state.stacked_axis(network.channel_axes[name]))
        return {name: np.maximum(-values.channel_low, values.channel_high) for name, values in seen.items()}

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
