"""A trace as the model sees it: its tensors under the model's names and in the model's layout."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantscope.core import Array, Feed, InputError, Sample, Shape, Tensor
from quantscope.device.matching.layouts import squeezed
from quantscope.device.matching.matching import Scales, match_trace
from quantscope.model import Layer, Network, OrtSession, Segment, blaming, operators
from quantscope.vendors.trace import Trace


class MatchedTrace:
    """A trace under the model's names, read lazily from any thread. `samples` are prepared, and in the trace's order.

    `cuts` are the matched real tensors from which later layers can be replayed, in execution order.
    `expected` gives the scales of the scheme that the device should run, for a dump that holds codes without any.
    """

    def __init__(
        self,
        network: Network,
        trace: Trace,
        samples: Sequence[Sample],
        user_map: Mapping[str, str | None],
        expected: Scales | None = None,
    ) -> None:
        self.trace = trace
        self.samples = samples
        self.network = network
        self._lock = threading.Lock()
        self._shapes = {self._input_shapes(network.shapes): network.shapes}
        self._shapes_at: dict[int, Mapping[str, Shape]] = {}
        self.network = replace(network, shapes=self.shapes(0))
        matching = match_trace(self.network, trace, samples[0].inputs, user_map, expected)
        self.matches, self.unmatched = matching.matches, matching.unmatched
        self.unscaled, self.strays, self.borrowed = matching.unscaled, matching.strays, matching.borrowed
        self.vouched = matching.vouched
        weighted = (layer for layer in network.layers if layer.weight and layer.op in operators.WEIGHTED)
        self._products = {layer.nodes[0]: layer for layer in weighted}
        self.cuts = {
            name: match
            for name, match in self.matches.items()
            if match.layout and network.dtypes[name].kind == "f" and name not in network.data_dependent
        }

    def feed(self, position: int) -> Feed:
        return self.samples[position].inputs

    def holds(self, layer: Layer) -> bool:
        """Whether the trace has its output, or the product inside it."""
        return layer.tensor in self.cuts or bool(layer.weight and layer.nodes[0].writes[0] in self.cuts)

    def weighted_layers(self, tensor: str) -> list[Layer]:
        """Those whose weights its segment multiplies by, in order."""
        return [self._products[node] for node in self.segment(tensor).nodes if node in self._products]

    def segment(self, tensor: str) -> Segment:
        """What computes a tensor from the trace's nearest earlier ones."""
        return Segment(self.network, [tensor], self.cuts)

    def shapes(self, position: int) -> Mapping[str, Shape]:
        """Those of all tensors on one sample."""
        with self._lock:
            if position not in self._shapes_at:
                sample = self.samples[position]
                key = self._input_shapes(sample.shapes)
                if key not in self._shapes:
                    self._shapes[key] = self._measure_shapes(sample)
                self._shapes_at[position] = self._shapes[key]
            return self._shapes_at[position]

    def read(self, tensor: str, position: int) -> Tensor:
        match, shape = self.matches[tensor], self.shapes(position)[tensor]
        stored = match.entry.read(position)
        if match.layout is None:
            return Tensor(_in_rank(stored.codes, shape), stored.encoding)
        if not match.layout.holds(stored.codes.size, shape):
            raise InputError(
                f"tensor {match.entry.name!r} of sample {self.trace.samples[position]!r} has {stored.codes.size} "
                f"values, but the model gives {tensor!r} the shape {list(shape)} on that sample's inputs. "
                "Check that `inputs` holds the trace's samples in order, and that the file is whole."
            )
        return match.layout.restore(stored, shape)

    def _input_shapes(self, shapes: Mapping[str, Shape]) -> tuple[Shape, ...]:
        return tuple(shapes[spec.name] for spec in self.network.graph.inputs)

    def _measure_shapes(self, sample: Sample) -> dict[str, Shape]:
        graph = self.network.graph
        with blaming(sample):
            values = {**sample.inputs, **OrtSession(graph.extract(graph.producers), optimize=False).run(sample.inputs)}
        shapes = {name: array.shape for name, array in values.items() if isinstance(array, np.ndarray)}
        return {**self.network.shapes, **shapes}


def _in_rank(codes: Array, shape: Shape) -> Array:
    """Without the axes of size 1 that a vendor adds in front."""
    if squeezed(codes.shape) == squeezed(shape):
        return codes.reshape(shape)
    extra = codes.ndim - len(shape)
    return codes.reshape(codes.shape[extra:]) if extra > 0 and not squeezed(codes.shape[:extra]) else codes
