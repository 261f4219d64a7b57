"""Finds, for each tensor of a quantized model, the tensor of its fp32 parent that it stands for.

Converters rename tensors, change layouts, and fuse or drop nodes, so names are only a hint. The model is walked in
order, and each layer is run in float on the parent's own values. Its result then differs from its twin by no more than
its own weights' rounding, however much the quantized model loses as a whole.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantscope.compare.views import Rearrangement, views
from quantscope.core import Array, Feed, InputError
from quantscope.model import Layer, Network, OrtSession, Segment, operators

# Even 4-bit weights stay above the first. Without weights, only a rounded constant or an approximation differs.
_WITH_WEIGHTS_DB, _WITHOUT_WEIGHTS_DB = 10, 30
# Above this, float error decides, so all are equally good.
_SAME_DB = 80
# A tensor of the same name yields only to one that is this much closer.
_NAME_DB = 3
_SCORED_VALUES = 8192
# The mean product of two weights' signs: 1 after any rounding, and about 0 between two trainings.
_SHARED_SIGNS = 0.5
_AFFINE = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
SAME_PARENT = "Give as `baseline` the fp32 model that it was quantized from."


@dataclass(frozen=True)
class Twin:
    """The parent's `tensor`, and the `view` that lays it out as the model's.

    It is first clipped to `bounds`, where the model's range cuts off only what the parent's next Relu or Clip does too.
    """

    tensor: str
    view: Rearrangement
    bounds: tuple[float, float] | None = None


@dataclass(frozen=True)
class _Trail:
    """The way from the last paired tensor, whose twin is `start`: the `products` on it, and all its `layers`."""

    start: str
    products: int = 0
    layers: int = 0


def find_twins(
    model: Network, rounded: Collection[str], parent: Network, inputs: Mapping[str, Twin], feeds: tuple[Feed, Feed]
) -> dict[str, Twin]:
    """By the model's tensor, in its order. `rounded` are those with a range. `feeds` are one sample for the two."""
    walk = _TwinSearch(model, rounded, parent, inputs, *feeds)
    for layer in model.layers:
        if layer.nodes:
            walk.add(layer)
    outputs = walk.outputs()
    _require_kinship(walk.strangers, model, parent)
    return walk.twins | outputs


def _require_kinship(strangers: Collection[Layer], model: Network, parent: Network) -> None:
    """`strangers` compute like no layer of the parent. Ruined or equalized weights do too, but keep their signs."""
    products = [layer for layer in model.layers if layer.weight and layer.op in operators.WEIGHTED]
    theirs = [parent.graph.constants[layer.weight] for layer in parent.layers if layer.weight]
    unrelated = [
        layer
        for layer in products
        if layer in strangers and not _shares_signs(model.graph.constants[str(layer.weight)], theirs)
    ]
    if 2 * len(unrelated) > len(products):
        raise InputError(
            f"The baseline is not this model's parent: {len(unrelated)} of the model's {len(products)} layers with "
            f"weights, first {unrelated[0].name!r}, are like none of the baseline's in their weights or their results. "
            f"The two seem to be from different trainings, so their difference is no quantization loss. {SAME_PARENT}"
        )


def _shares_signs(weights: Array, others: Iterable[Array]) -> bool:
    signs = np.sign(weights).ravel()
    layouts = (one for other in others if other.size == weights.size for one in (other, other.squeeze().T))
    return any(np.sum(signs * np.sign(one).ravel()) >= _SHARED_SIGNS * np.count_nonzero(signs) for one in layouts)


def _likeness(ours: Array, theirs: Array) -> float:
    """The SQNR of `ours`, on some of the elements."""
    places = np.random.default_rng(0).integers(ours.size, size=_SCORED_VALUES) if ours.size > _SCORED_VALUES else ...
    own, other = (np.nan_to_num(values.flat[places].astype(np.float32)).astype(np.float64) for values in (ours, theirs))
    signal, noise = np.sum(other**2), np.sum((own - other) ** 2)
    with np.errstate(divide="ignore"):
        return float(np.clip(10 * np.log10(signal / noise), -_SAME_DB, _SAME_DB)) if noise else _SAME_DB


class _TwinSearch:
    """The pairs so far. `values` has the model's tensors: the twin's values where there is one, else its own."""

    def __init__(
        self,
        model: Network,
        rounded: Collection[str],
        parent: Network,
        inputs: Mapping[str, Twin],
        feed: Feed,
        parent_feed: Feed,
    ) -> None:
        self.model, self.rounded, self.parent = model, rounded, parent
        inner = (name for layer in parent.layers for name in parent.inner_tensors(layer))
        wanted = (*parent.layer_of, *inner, *parent.graph.outputs)
        self.theirs = OrtSession(parent.graph.extract(wanted), optimize=False).run(parent_feed)
        self.values, self.unclipped = dict(feed), dict[str, Array]()
        self.twins, self.strangers = dict(inputs), set[Layer]()
        self.trails = {name: _Trail(twin.tensor) for name, twin in inputs.items()}
        self.may_reshape = any(
            all(spec.shape is not None and all(isinstance(size, int) for size in spec.shape) for spec in graph.inputs)
            for graph in (model.graph, parent.graph)
        )

    def add(self, layer: Layer) -> None:
        if layer.tensor in self.model.data_dependent:  # the two may have picked other rows
            for name in layer.outputs:
                twin = self._named(name)
                self.twins |= {name: twin} if twin and self.parent.shapes[twin.tensor] == twin.view.source else {}
            return
        trail = self._trail(layer)
        for name, (own, unclipped) in self._run(layer, self.values).items():
            self.values[name], self.unclipped[name], self.trails[name] = own, unclipped, trail
            likeness, twin = self._best(name, unclipped, self._reachable(trail))
            is_alike = likeness >= (_WITH_WEIGHTS_DB if trail.products else _WITHOUT_WEIGHTS_DB)
            named = self._named(name)
            if not is_alike:
                self.strangers.add(layer)
                likeness, twin = self._in_its_place(layer, trail, unclipped)
            if named and (not is_alike or self._likeness(unclipped, named) > likeness - _NAME_DB):
                twin = named
            elif not twin or self._is_unfinished(name, twin, likeness):
                continue
            twin = self.twins[name] = replace(twin, bounds=self._bounds(name, twin.tensor))
            self.trails[name] = _Trail(twin.tensor)
            self.values[name] = twin.view.apply(np.clip(self.theirs[twin.tensor], *twin.bounds or (-np.inf, np.inf)))

    def _in_its_place(self, layer: Layer, trail: _Trail, values: Array) -> tuple[float, Twin | None]:
        """Ruined weights give a result like no other, and that row must show. So the product after a twin is one."""
        if layer.op not in operators.WEIGHTED or not layer.weight or trail.layers > 1:
            return -_SAME_DB, None
        parent, near = self.parent, set(self._reachable(trail))
        size, shape = self.model.graph.constants[layer.weight].size, self.model.shapes[layer.tensor]
        alike = [one for one in parent.layers if one.weight and parent.graph.constants[one.weight].size == size]
        later = [one for one in alike if self._position(one.nodes[0].outputs[0]) > self._position(trail.start)]
        tensors = [name for one in later for name in (*parent.inner_tensors(one), one.tensor) if name in near]
        twins = [Twin(name, Rearrangement.plain(shape)) for name in tensors if parent.shapes[name] == shape]
        scored = [(self._likeness(values, twin), twin) for twin in twins]
        return max(scored, key=lambda pair: pair[0]) if scored else self._best(layer.tensor, values, tensors)

    def outputs(self) -> dict[str, Twin]:
        """Each output gets one of the parent's own, the surest pair first."""
        ours, left = list(self.model.graph.outputs), list(self.parent.graph.outputs)
        if len(ours) != len(left):
            raise InputError(f"The model's outputs are {ours}, but the baseline's are {left}. {SAME_PARENT}")
        pairs = []
        for name, other in itertools.product(ours, left):
            likeness, twin = 0.0, Twin(other, Rearrangement.plain(self.model.shapes[name]))
            if name not in self.model.data_dependent:
                likeness, found = self._best(name, self._output(name), [other])
                if found is None:
                    continue
                is_plain = self.model.shapes[name] == self.parent.shapes[other] and likeness < _WITH_WEIGHTS_DB
                twin = twin if is_plain else found
            pairs.append((max(likeness, _WITH_WEIGHTS_DB) + _NAME_DB if name == other else likeness, name, twin))
        twins: dict[str, Twin] = {}
        while pairs:
            likeness, name, twin = max(pairs, key=lambda pair: pair[0])
            if likeness < _WITH_WEIGHTS_DB and sum(pair[1] == name for pair in pairs) > 1:
                raise InputError(
                    f"Output {name!r} has the name and the values of none of the baseline's, {left}. {SAME_PARENT}"
                )
            twins[name] = twin
            left.remove(twin.tensor)
            pairs = [pair for pair in pairs if pair[1] != name and pair[2].tensor in left]
        if name := next((name for name in ours if name not in twins), ""):
            raise InputError(
                f"Output {name!r} is {list(self.model.shapes[name])} in the model and "
                f"{list(self.parent.shapes[name if name in left else left[0]])} in the baseline. {SAME_PARENT}"
            )
        return twins

    def _output(self, name: str) -> Array:
        known = self.unclipped.get(name, self.values.get(name))
        return Segment(self.model, [name], self.model.layer_of).run(self.values)[name] if known is None else known

    def _run(self, layer: Layer, values: Mapping[str, Array]) -> dict[str, tuple[Array, Array]]:
        """Each output, and what it was before the Clip to its range."""
        last = layer.nodes[-1]
        before = {name: last.inputs[0] if self._range(name) else name for name in layer.outputs}
        computed = [name for name in before.values() if name not in layer.inputs]
        results = Segment(self.model, [*layer.outputs, *computed], self.model.layer_of).run(values)
        return {name: (results[name], results.get(source, values.get(source))) for name, source in before.items()}  # type: ignore[misc]

    def _range(self, name: str) -> tuple[float, float] | None:
        clip, constants = self.model.graph.producers[name], self.model.graph.constants
        if name not in self.rounded or clip.kind != "Clip":
            return None
        return constants[clip.inputs[1]].item(), constants[clip.inputs[2]].item()

    def _position(self, tensor: str) -> int:
        graph = self.parent.graph
        return graph.positions[graph.producers[tensor]] if tensor in graph.producers else -1

    def _trail(self, layer: Layer) -> _Trail:
        """A twin comes after the twins of all the layer's inputs, so the search starts at the last of them."""
        trails = [self.trails[name] for name in layer.inputs if name in self.trails]
        last = max(trails, key=lambda trail: self._position(trail.start), default=_Trail(""))
        products = max((trail.products for trail in trails), default=0) + bool(
            layer.weight or layer.op in operators.WEIGHTED
        )
        return _Trail(last.start, products, last.layers + 1)

    def _reachable(self, trail: _Trail) -> list[str]:
        """The parent's tensors that are no more products away. A layer with no twin may have been one there."""
        graph, start = self.parent.graph, trail.start
        while (node := graph.producers.get(start)) and node.kind in operators.REARRANGES:
            start = node.inputs[0]
        reached = dict.fromkeys([start] if start else [spec.name for spec in graph.inputs], 0)
        for node in graph.nodes[self._position(start) + 1 :]:
            if counts := [reached[name] for name in node.reads if name in reached]:
                count = min(counts) + (node.kind in operators.WEIGHTED)
                if count < trail.products + trail.layers:
                    reached.update(dict.fromkeys(node.writes, count))
        return [name for name in reached if name in self.theirs and self.theirs[name].dtype.kind == "f"]

    def _likeness(self, values: Array, twin: Twin) -> float:
        theirs = self.theirs[twin.tensor]
        return _likeness(values, twin.view.unshaped(theirs)) if theirs.size == values.size else -_SAME_DB

    def _best(self, name: str, values: Array, tensors: Iterable[str]) -> tuple[float, Twin | None]:
        """The earliest of equals."""
        twins = (
            Twin(tensor, view)
            for tensor in tensors
            for view in views(self.parent.shapes[tensor], self.model.shapes[name])
            if self.may_reshape or not view.reshapes
        )
        scored = ((self._likeness(values, twin), twin) for twin in twins)
        return max(scored, key=lambda pair: pair[0], default=(-_SAME_DB, None))

    def _named(self, name: str) -> Twin | None:
        shape = self.model.shapes[name]
        alike = (one for one in (name, *self.model.aliases.get(name, ())) if self.parent.shapes.get(one) == shape)
        return next((Twin(one, Rearrangement.plain(shape)) for one in alike if one in self.theirs), None)

    def _is_unfinished(self, name: str, twin: Twin, likeness: float) -> bool:
        """Whether a bias or gain that follows brings it closer: the parent has folded that, and lacks this tensor."""
        values = self.values
        for layer in self._affine_followers(name) if likeness < _SAME_DB else ():
            own, unclipped = self._run(layer, values)[layer.tensor]
            if self._likeness(unclipped, twin) > likeness:
                return True
            values = {**values, layer.tensor: own}
        return False

    def _affine_followers(self, name: str) -> Iterator[Layer]:
        model = self.model
        while (node := model.graph.sole_consumer(name)) and node.kind in _AFFINE:
            layer = next((layer for layer in model.layers if node in layer.nodes), None)
            if layer is None or layer.inputs != (name,) or model.shapes[layer.tensor] != model.shapes[name]:
                return
            yield layer
            name = layer.tensor

    def _bounds(self, name: str, tensor: str) -> tuple[float, float] | None:
        """A quantizer fits the range to the Relu or Clip that follows, whether it then drops that node or keeps it."""
        graph, own = self.parent.graph, self._range(name)
        while (node := graph.sole_consumer(tensor)) and node.kind in operators.MOVES_DATA and len(node.writes) == 1:
            tensor = node.outputs[0]
        if not own or not node or node.kind not in operators.RECTIFIERS or node.inputs[0] != tensor:
            return None
        if not all(bound in graph.constants for bound in node.reads[1:]):
            return None
        low = 0 if node.kind == "Relu" else graph.constants.get(node.input(1), np.array(-np.inf)).item()
        return min(own[0], low), max(own[1], graph.constants.get(node.input(2), np.array(np.inf)).item())
