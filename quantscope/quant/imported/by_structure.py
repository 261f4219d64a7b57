"""Places the encodings of a QDQ model. Quantizers rename tensors, so layers pair up by what they read."""

import math
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from quantscope.core import Encoding, EngineError, InputError, Tensor
from quantscope.model import Layer, Model, Network, Recorded, build_network, load_model, operators
from quantscope.model.passes.qdq import QUANTIZE
from quantscope.model.repeats import find_repeats
from quantscope.quant.imported.by_name import before_activation
from quantscope.quant.imported.placed import Placed, QdqFile
from quantscope.quant.imported.weights import SAME_WEIGHTS_DB, Originals, sqnr_db, stands_for, with_folded_gain
from quantscope.targets.profile import Target

# Layers that one of the two graphs may have without the other.
_OPTIONAL = operators.REARRANGES | operators.RECTIFIERS
_AFFINE = ("Add", "Mul", "BatchNormalization")
_ACTIVATIONS = (operators.ELEMENTWISE - operators.ARITHMETIC) | {"Clip"}


def place_by_structure(path: Path, model: Model, network: Network, target: Target) -> Placed:
    quantized = load_model(path)
    if quantized.recorded is None:
        raise InputError(f"{path} has no QuantizeLinear nodes, so it holds no encodings. Give the QDQ model.")
    names = [[spec.name for spec in one.graph.inputs] for one in (quantized, model)]
    other = InputError(f"{path} does not take the inputs of {model.path.name}. Give a QDQ form of that model.")
    if len(names[0]) != len(names[1]):
        raise other
    inputs = dict(zip(names[0], names[0] if set(names[0]) == set(names[1]) else names[1], strict=True))
    feed = {spec.name: np.ones(network.shapes[inputs[spec.name]], spec.dtype) for spec in quantized.graph.inputs}
    try:
        theirs = build_network(quantized, target, feed)
    except EngineError as error:
        raise other from error
    pairing = _Pairing(theirs, quantized.recorded, network, Originals(model), inputs)
    for layer in theirs.layers:
        pairing.add(layer)
    pairing.share_with_repeats()
    pairing.placed.obstacles += [
        f"has more {op} nodes than {model.path.name}"
        for op in _activations(theirs) - _activations(network) - _spelt_out(network)
    ]
    return pairing.placed


def _activations(network: Network) -> Counter[str]:
    """A quantizer may drop one that a range implies. One that it adds or swaps in changes the function."""
    return Counter(op for layer in network.layers for op in layer.node_ops if op in _ACTIVATIONS)


def _spelt_out(network: Network) -> Counter[str]:
    """The functions, such as GELU, that several nodes stand for. A quantizer may fuse them into one."""
    return Counter(layer.op for layer in network.layers if layer.op not in layer.node_ops)


def _kind(op: str) -> str:
    return "MatMul" if op == "Gemm" else op


def _ops(layer: Layer) -> list[str]:
    """The user's operators, and those that a rewrite added, such as the Reshape after an old opset's Softmax."""
    return [*layer.node_ops, *(node.op for node in layer.nodes if not node.sources)]


def _covers(finer: Encoding, coarser: Encoding) -> bool:
    """Whether rounding to `coarser` alone loses all that rounding to both does, as with 16 bits and then 8."""
    (low, high), (least, most) = finer.real_range, coarser.real_range
    return bool(low <= least + coarser.scale and high >= most - coarser.scale)


class _Pairing:
    """A walk over the file's layers, in order, that finds each in the model. `twins` maps tensors likewise."""

    def __init__(
        self, theirs: Network, recorded: Recorded, ours: Network, originals: Originals, inputs: dict[str, str]
    ) -> None:
        self.theirs, self.recorded, self.ours, self.originals = theirs, recorded, ours, originals
        self.twins = dict(inputs)
        self.placed = Placed("QDQ model", QdqFile(theirs, recorded, inputs))
        self.owners = {name: layer for layer in ours.layers for name in (*ours.inner_tensors(layer), *layer.outputs)}
        self.repeats = find_repeats(ours)
        self.readers: dict[frozenset[str], list[Layer]] = defaultdict(list)
        for layer in ours.layers:
            self.readers[frozenset(map(self._root, layer.inputs))].append(layer)
        self.taken: set[Layer] = set()
        # The model's layers whose bias is more than the constant of a later Add.
        self.biased: set[Layer] = set()

    def _root(self, tensor: str) -> str:
        layer = self.ours.layer_of.get(tensor)
        while layer and layer.op in _OPTIONAL and len(layer.inputs) == 1:
            tensor = layer.inputs[0]
            layer = self.ours.layer_of.get(tensor)
        return self.repeats.get(tensor, tensor)

    def share_with_repeats(self) -> None:
        """Where the file has merged layers that compute the same, the one that it kept stands for all."""
        activations = self.placed.activations
        kept = {self.repeats.get(name, name): encoding for name, encoding in activations.items()}
        for name in (*self.repeats, *self.repeats.values()):
            if (encoding := kept.get(self.repeats.get(name, name))) and self.owners[name] not in self.taken:
                activations.setdefault(name, encoding)

    def add(self, layer: Layer) -> None:
        only_quantizes = set(layer.node_ops) == {QUANTIZE}
        twin = None if only_quantizes or not layer.nodes else self._pair(layer)
        if twin:
            # An earlier part of the twin was rounded, on a grid that does not suit what this part makes of it.
            if twin in self.taken and layer.op not in operators.RECTIFIERS and twin.tensor in self.placed.activations:
                del self.placed.activations[twin.tensor]
                self._drop(self._name(layer.inputs[0]), twin)
            self.taken.add(twin)
            self._place_constants(layer, twin)
        elif layer.op in _OPTIONAL | {QUANTIZE} and len(layer.inputs) == 1 and layer.inputs[0] in self.twins:
            self.twins[layer.tensor] = self.twins[layer.inputs[0]]
            if only_quantizes and self._has_other_readers(layer):
                self.placed.copied += {self._name(layer.inputs[0])} - {*self.placed.copied}
        elif layer.weight in self.recorded.constants:
            self.placed.listed += 1
            self.placed.unmatched.append(str(layer.weight))
        for tensor in layer.outputs:
            if tensor in self.recorded.activations:
                self._place_activation(tensor, is_own=twin is not None)

    def _has_other_readers(self, layer: Layer) -> bool:
        readers = self.theirs.graph.consumers(layer.inputs[0])
        return any(node not in layer.nodes and node.kind not in operators.READS_SHAPE_ONLY for node in readers)

    def _pair(self, layer: Layer) -> Layer | None:
        sources = [self.twins.get(name) for name in layer.inputs]
        roots = frozenset(self._root(name) for name in sources if name)
        named = {tensor: self._same_name(tensor, layer, roots) for tensor in layer.outputs}
        if all(named.values()):
            self.twins |= {tensor: str(name) for tensor, name in named.items()}
            return self.owners[self.twins[layer.tensor]]
        if not all(sources):
            return None
        candidates = [
            other
            for other in self.readers.get(roots, [])
            if other not in self.taken and _kind(other.op) == _kind(layer.op) and self._same_sizes(layer, other)
        ]
        twin = max(candidates, key=lambda other: self._weight_likeness(layer, other), default=None)
        if twin := twin or self._continued(layer, sources):
            self.twins |= dict(zip(layer.outputs, twin.outputs, strict=True))
        return twin

    def _same_name(self, tensor: str, layer: Layer, roots: frozenset[str]) -> str | None:
        """The model's tensor of the same name, if it is computed alike: exporters reuse numbered names."""
        for name in (tensor, *self.recorded.aliases.get(tensor, ())):
            other = self.owners.get(name)
            if other is None or self.ours.shapes[name] != self.theirs.shapes[tensor]:
                continue
            reads = {*map(self._root, other.inputs), *self.ours.inner_tensors(other), *other.outputs}
            if roots <= reads and _kind(layer.op) in map(_kind, (other.op, *_ops(other))):
                return name
        return None

    def _same_sizes(self, layer: Layer, other: Layer) -> bool:
        sizes = [math.prod(self.theirs.shapes[name]) for name in layer.outputs]
        return sizes == [math.prod(self.ours.shapes[name]) for name in other.outputs]

    def _continued(self, layer: Layer, sources: list[str | None]) -> Layer | None:
        """The model's layer of which this is a later part, such as a Relu that the file quantizes on both sides."""
        other = self.owners.get(sources[0] or "") if len(sources) == 1 else None
        return other if other and layer.op in _ops(other)[1:] and self._same_sizes(layer, other) else None

    def _place_activation(self, tensor: str, is_own: bool) -> None:
        """Unless `is_own`, no layer of the model stands for the one that made it, and its twin may have a grid."""
        placed, encoding, twin = self.placed, self.recorded.activations[tensor], self.twins.get(tensor)
        placed.listed += 1
        owner = self.owners.get(twin or "")
        if twin is None or owner is None:
            placed.unmatched.append(self._name(tensor))
        elif twin in owner.outputs or twin in before_activation(owner):
            output = twin if twin in owner.outputs else owner.tensor
            earlier = placed.activations.get(output, encoding)
            if earlier != encoding and is_own:
                self._drop(self._name(tensor), owner)
            elif earlier != encoding:
                finer, encoding = sorted((earlier, encoding), key=lambda one: float(one.scale))
                if not _covers(finer, encoding):
                    placed.obstacles.append(f"rounds {twin!r} with two scales, where a tensor has one here")
            placed.activations[output] = encoding
        else:
            self._drop(twin, owner)

    def _name(self, tensor: str) -> str:
        """The file's name for a tensor, before its QuantizeLinear."""
        return next(iter(self.recorded.aliases.get(tensor, ())), tensor)

    def _drop(self, name: str, owner: Layer) -> None:
        self.placed.inner.append(name)
        self.placed.split.append(owner)

    def _weight(self, layer: Layer, other: Layer) -> Tensor | None:
        """The file's weights, laid out as the model's."""
        if not layer.weight or not other.weight:
            return None
        tensor = self.recorded.constants.get(layer.weight) or Tensor.plain(self.theirs.graph.constants[layer.weight])
        if tensor.encoding and tensor.codes.ndim == 2 and layer.weight_axis != other.weight_axis:
            tensor = tensor.transposed((1, 0))
        return tensor if tensor.codes.shape == self.ours.shapes[other.weight] else None

    def _weight_likeness(self, layer: Layer, other: Layer) -> float:
        if (tensor := self._weight(layer, other)) is None:
            return -math.inf
        forms = (self.ours.graph.constants[str(other.weight)], self.originals.before_folding(str(other.weight)))
        return max(sqnr_db(form, tensor.as_operand()) for form in forms if form is not None)

    def _place_constants(self, layer: Layer, other: Layer) -> None:
        if layer.weight and other.weight:
            self._place_weight(layer, other)
        elif layer.op in _AFFINE and other.op in operators.WEIGHTED:
            # The file's bias lacks what the model has folded into its own.
            self.placed.biases.pop(other.bias or "", None)
        values = self.ours.graph.constants
        is_bias = layer.op == "Add" and other not in self.biased
        if layer.bias or layer.op in ("Add", "BatchNormalization"):
            self.biased.add(other)
        reserved = (other.weight, None if is_bias else other.bias)
        ours = [name for node in other.nodes for name in node.inputs if name in values and name not in reserved]
        for name in (name for node in layer.nodes for name in node.inputs if name not in (layer.weight, layer.bias)):
            if tensor := self.recorded.constants.get(name):
                alike = [
                    one for one in ours if values[one].shape == tensor.codes.shape and values[one].dtype.kind == "f"
                ]
                scores = {one: sqnr_db(values[one], tensor.as_operand()) for one in alike}
                best = max(scores, key=lambda one: scores[one], default=None)
                if best is None or scores[best] < SAME_WEIGHTS_DB:
                    self._drop(name, other)
                elif best == other.bias:
                    self.placed.biases[best] = tensor.as_operand()
                else:
                    self._hold(best, tensor)

    def _place_weight(self, layer: Layer, other: Layer) -> None:
        assert other.weight
        placed, tensor = self.placed, self._weight(layer, other)
        placed.checked += 1
        if tensor is None:
            raise InputError(
                f"The weights of {other.name!r} have the shape {list(self.ours.shapes[other.weight])}, but "
                f"{list(self.theirs.shapes[str(layer.weight)])} in the QDQ file. Give a QDQ form of this model."
            )
        folded, original = self.ours.graph.constants[other.weight], self.originals.before_folding(other.weight)
        if original is not None and sqnr_db(original, tensor.as_operand()) > sqnr_db(folded, tensor.as_operand()):
            tensor = with_folded_gain(tensor, original, folded, other)
            placed.unfolded.append(other.name)
        elif layer.bias and other.bias:
            bias, shape = self.theirs.graph.constants[layer.bias], self.ours.shapes[other.bias]
            if bias.size == math.prod(shape):
                placed.biases[other.bias] = bias.reshape(shape)
        if not stands_for(tensor, folded):
            placed.misfits.append(other.name)
        if layer.weight in self.recorded.constants or not np.array_equal(tensor.codes, folded):
            self._hold(other.weight, tensor)

    def _hold(self, constant: str, tensor: Tensor) -> None:
        earlier = self.placed.constants.get(constant)
        if earlier and not np.allclose(earlier.as_operand(), tensor.as_operand(), rtol=1e-3, atol=0):
            self.placed.obstacles.append(f"rounds the shared constant {constant!r} in two ways, where it has one here")
        self.placed.constants[constant] = tensor
