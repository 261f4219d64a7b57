"""The second moments of the vectors that each layer's weights multiply, streamed from the calibration samples."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantscope.core import Array, InputError, Sample
from quantscope.model import Network, Node, OrtSession, blaming, operators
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


class Hessians:
    """A source of each weighted node's `Hessian` in the float network, which holds only those of its last pass."""

    def __init__(self, network: Network, samples: Sequence[Sample], floors: Mapping[str, float], label: str | None):
        self.network, self._samples, self._floors, self._label = network, samples, floors, label
        self._held: dict[Hashable, Hessian] = {}
        self._expected: set[Hashable] = set()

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
        return (node.inputs[0], self.network.summed_axis(node)) if node.kind in operators.MATRIX_PRODUCTS else node

    def _shape(self, node: Node) -> tuple[int, int, int]:
        groups, _, inputs, taps = operators.grouped(node, self.network.graph.constants[node.inputs[1]]).shape
        length = inputs * taps
        pieces = next(count for count in range(1, length + 1) if not length % count and length <= count * _LONGEST_SUM)
        return groups * pieces, length // pieces, length // pieces

    @cached_property
    def _passes(self) -> list[dict[Hashable, Node]]:
        """They depend on the network alone, since a tensor's last bits depend on which others a session returns."""
        layers = (layer for layer in self.network.layers if self.network.input_axis(layer) >= 0)
        passes: list[dict[Hashable, Node]] = []
        room = 0
        for key, node in {self._key(layer.nodes[0]): layer.nodes[0] for layer in layers}.items():
            if (size := math.prod(self._shape(node))) > room:
                passes.append({})
                room = _PASS_VALUES
            passes[-1][key] = node
            room -= size
        return passes

    def _collect(self, nodes: Mapping[Hashable, Node], wanted: set[Hashable]) -> dict[Hashable, Hessian]:
        session = OrtSession(self.network.graph.extract(dict.fromkeys(node.inputs[0] for node in nodes.values())))
        samples, floors = self._samples, self._floors
        nodes = {key: node for key, node in nodes.items() if key in wanted}
        tensors = {node.inputs[0] for node in nodes.values()}

        def run(positions: range) -> list[tuple[int, dict[str, Array]]]:
            results = []
            for position in positions:
                with blaming(sample := samples[position]):
                    values = session.run(floored(sample.inputs, floors))
                results.append((position, {name: values[name] for name in tensors}))
            return results

        totals = {key: Hessian(np.zeros(self._shape(node), np.float32)) for key, node in nodes.items()}
        waiting: dict[Hashable, list[Array]] = {key: [] for key in nodes}
        for shard in map_shards(run, range(len(samples)), self._label and "weighing inputs for GPTQ", portable=True):
            for position, values in shard:
                for key, node in nodes.items():
                    total, batch = totals[key], waiting[key]
                    parts, length, _ = total.sums.shape
                    most = math.ceil(max(_VECTORS_PER_ELEMENT * length, _LEAST_VECTORS) / len(samples))
                    if values[node.inputs[0]].size:
                        vectors = self._vectors(node, values[node.inputs[0]], most, seed=position)
                        batch.append(vectors.reshape(parts, length, -1))
                    count = sum(one.shape[2] for one in batch)
                    if count >= _BATCH_VECTORS or (count and position == len(samples) - 1):
                        add_gram(total.sums, np.concatenate(batch, axis=2))
                        total.count += count
                        batch.clear()
        return totals

    def _vectors(self, node: Node, values: Array, most: int, seed: int) -> Array:
        """At most so many of a sample's vectors, as [channels, taps, vectors]. Non-finite values count as zero."""
        if node.kind in operators.MATRIX_PRODUCTS:
            taps = [np.moveaxis(values, self.network.summed_axis(node), 0)[..., None]]
        else:
            window, spread = Window.of_convolution(node, values.shape[2:], self.network.shapes[node.inputs[1]][2:])
            taps = list(window.taps(spaced(values, spread).swapaxes(0, 1)))
            taps = taps if node.kind == "Conv" else taps[::-1]  # the equivalent Conv has the kernel flipped
        count = math.prod(taps[0].shape[1:])
        chosen = np.sort(np.random.default_rng(seed).permutation(count)[:most])
        index: tuple[slice | Array, ...] = (slice(None), *np.unravel_index(chosen, taps[0].shape[1:]))
        vectors = np.stack([tap[index] for tap in taps], axis=1)
        # A long sample weighs as much as if all its vectors were there.
        return np.where(np.isfinite(vectors), vectors, 0) * np.float32(math.sqrt(count / len(chosen)))
