"""The second moments of the vectors that each layer's weights multiply, streamed from the calibration samples."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from quantscope.core import Array, InputError, Sample
from quantscope.model import Network, Node, blaming, operators
from quantscope.model.stepping import SampleSession
from quantscope.quant.calibration import floored
from quantscope.quant.integer.window import Window, spaced
from quantscope.quant.linalg import add_gram
from quantscope.runtime.cache_entry import CacheEntry, entry_of
from quantscope.runtime.shards import map_shards

# A pass over the samples serves one layer, or several neighbours whose Hessians together are no larger than this.
_PASS_VALUES = 2**24
# A longer sum is cut into equal parts that are rounded apart, since a Hessian grows with the square.
_LONGEST_SUM = 5120
# Past so many vectors for each of their elements, more hardly change the result.
_VECTORS_PER_ELEMENT = 32
_LEAST_VECTORS = 2**14
_BATCH_VECTORS = 1024


@dataclass(eq=False)
class Hessian:
    """The sum of x x^T over `count` vectors x, as the upper triangles of [parts, n, n].

    A part is a group of a convolution, or a piece of a very long sum. The elements of x are in the order of
    `operators.grouped`: by input channel, then by tap.
    """

    sums: Array
    count: int = 0
    _waiting: list[Array] = field(default_factory=list)

    def add(self, vectors: list[Array]) -> None:
        """Each is [parts, n, vectors]. A few are held back until a product is worth its pass over the sums."""
        self._waiting += vectors
        if sum(one.shape[2] for one in self._waiting) >= _BATCH_VECTORS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            add_gram(self.sums, batch := np.concatenate(self._waiting, axis=2))
            self.count += batch.shape[2]
            self._waiting = []


class Hessians:
    """A source of each weighted node's `Hessian` in the float network, which holds only those of its last pass."""

    def __init__(self, network: Network, samples: Sequence[Sample], floors: Mapping[str, float], label: str | None):
        self.network, self._samples, self._floors, self._label = network, samples, floors, label
        self._held: dict[Hashable, Hessian] = {}
        self._expected: set[Hashable] = set()
        # What was made of them, which layers that share their weights must agree on.
        self.codes: dict[Hashable, Array] = {}

    @cached_property
    def entry(self) -> CacheEntry:
        """The place in the cache for what is computed from them. They are too large to keep."""
        return entry_of(self._samples).given("hessians", self.network.graph, self._floors)

    def expect(self, nodes: Iterable[Node]) -> None:
        """Say which will be asked for, so that neighbours can share a pass."""
        self._expected = set(map(self._key, nodes))

    def release(self) -> None:
        """A small network's stay, for the next plan."""
        if self._held and len(self._passes) > 1:
            self._held = {}

    def of(self, node: Node) -> Hessian:
        if (key := self._key(node)) not in self._held:
            nodes = next(nodes for nodes in self._passes if key in nodes)
            self._held = {one: self._held[one] for one in nodes if one in self._held}
            self._held |= self._collect(nodes, (self._expected | {key}) - self._held.keys())
        if not np.isfinite(self._held[key].sums).all():
            raise InputError(
                f"The input of {node.name!r} has values whose squares overflow float32, so GPTQ cannot weigh them. "
                "Give that layer `weight_rounding: nearest` in a rule."
            )
        return self._held[key]

    def _key(self, node: Node) -> Hashable:
        """Nodes that read a tensor in the same way, as attention's three projections do, share a Hessian."""
        readers = self.readers(node)
        if node.kind in operators.MATRIX_PRODUCTS and len(readers) == 1:
            return node.inputs[0], self.network.summed_axis(node)
        return readers[0]

    def readers(self, node: Node) -> list[Node]:
        """Those that use its weights in the same way, as the steps of an unrolled LSTM do. They pool their inputs."""
        return self._readers[_use_of_weights(node)]

    @cached_property
    def _readers(self) -> Mapping[Hashable, list[Node]]:
        readers = defaultdict(list)
        for layer in self.network.layers:
            if self.network.input_axis(layer) >= 0:
                readers[_use_of_weights(layer.nodes[0])].append(layer.nodes[0])
        return dict(readers)

    def _shape(self, node: Node) -> tuple[int, int, int]:
        groups, _, inputs, taps = operators.grouped(node, self.network.graph.constants[node.inputs[1]]).shape
        length = inputs * taps
        pieces = next(count for count in range(1, length + 1) if not length % count and length <= count * _LONGEST_SUM)
        return groups * pieces, length // pieces, length // pieces

    @cached_property
    def _passes(self) -> list[dict[Hashable, list[Node]]]:
        """They depend on the network alone, since a tensor's last bits depend on which others a session returns."""
        passes: list[dict[Hashable, list[Node]]] = []
        room = 0
        for key, nodes in {self._key(nodes[0]): nodes for nodes in self._readers.values()}.items():
            if (size := math.prod(self._shape(nodes[0]))) > room:
                passes.append({})
                room = _PASS_VALUES
            passes[-1][key] = nodes
            room -= size
        return passes

    def _collect(self, readers: Mapping[Hashable, list[Node]], wanted: set[Hashable]) -> dict[Hashable, Hessian]:
        network, samples, change = self.network, self._samples, partial(floored, floors=self._floors)
        tensors = dict.fromkeys(node.inputs[0] for nodes in readers.values() for node in nodes)
        session = SampleSession(network.graph, network.state, tensors)
        shapes = {key: self._shape(nodes[0]) for key, nodes in readers.items() if key in wanted}

        def vectors_of(positions: range) -> list[list[Array]]:
            """In the order of `shapes`, since a node that comes back from a cluster is another object."""
            found: dict[Hashable, list[Array]] = {key: [] for key in shapes}
            for position in positions:
                sample, random = samples[position], {key: np.random.default_rng(position) for key in shapes}
                with blaming(sample):
                    for values in session.steps(sample, change):
                        for key, (parts, length, _) in shapes.items():
                            shares = len(samples) * (sample.steps or 1) * len(readers[key])
                            most = math.ceil(max(_VECTORS_PER_ELEMENT * length, _LEAST_VECTORS) / shares)
                            found[key] += [
                                _vectors(network, node, seen, most, random[key]).reshape(parts, length, -1)
                                for node in readers[key]
                                if (seen := values[node.inputs[0]]).size
                            ]
            return list(found.values())

        totals = {key: Hessian(np.zeros(shape, np.float32)) for key, shape in shapes.items()}
        for shard in map_shards(vectors_of, range(len(samples)), self._label and "fitting GPTQ", portable=True):
            for key, vectors in zip(shapes, shard, strict=True):
                totals[key].add(vectors)
        for total in totals.values():
            total.flush()
        return totals


def _use_of_weights(node: Node) -> Hashable:
    return node.inputs[1], operators.weight_axis(node, 1, 2), node.attribute("group", 1)


def _vectors(network: Network, node: Node, values: Array, most: int, random: np.random.Generator) -> Array:
    """At most so many of an input's vectors, as [channels, taps, vectors]. Non-finite values count as zero."""
    if node.kind in operators.MATRIX_PRODUCTS:
        taps = [np.moveaxis(values, network.summed_axis(node), 0)[..., None]]
    else:
        window, spread = Window.of_convolution(node, values.shape[2:], network.shapes[node.inputs[1]][2:])
        taps = list(window.taps(spaced(values, spread).swapaxes(0, 1)))
        taps = taps if node.kind == "Conv" else taps[::-1]  # the equivalent Conv has the kernel flipped
    count = math.prod(taps[0].shape[1:])
    chosen = np.sort(random.permutation(count)[:most])
    index: tuple[slice | Array, ...] = (slice(None), *np.unravel_index(chosen, taps[0].shape[1:]))
    vectors = np.stack([tap[index] for tap in taps], axis=1)
    # A long sample weighs as much as if all its vectors were there.
    return np.where(np.isfinite(vectors), vectors, 0) * np.float32(math.sqrt(count / len(chosen)))
