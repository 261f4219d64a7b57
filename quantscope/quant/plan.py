"""A plan says exactly how each layer is quantized. Engines and exporters read it, and decide nothing themselves."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from quantscope.core import FP32, Array, Encoding, Frame, Powers, Precision, Tensor
from quantscope.model import Layer, Network, Node
from quantscope.model.operators import WEIGHTED
from quantscope.model.recorded import DynamicRounding
from quantscope.targets.profile import Target

_PIECE_VALUES = 2**22

Range: TypeAlias = tuple[float, float]


@dataclass(frozen=True, eq=False)
class LayerPlan:
    """One layer's numbers.

    `inputs` gives the encoding in which it reads each activation. Where that is not the tensor's own, the layer
    requantizes a private copy. `constants` are its weights, bias and constant operands as the hardware holds them;
    a constant that is not there stays float32. Each layer has its own, since a shared bias has a scale for each use.
    A bias has the input's scale times the weights'.

    `shares_encoding` is set where the output holds codes of the input, or of the table that it reads from.
    `widened_channels` counts weight scales that were raised so that the bias fits its integers.

    For a compiler that derives its own scales: `ranges` are those that the outputs' encodings were chosen for, and
    `float_bias` and `weight_grid` are the bias to give it and the encoding that the weights were rounded on, where the
    target's `scaling` makes those differ from the ones held.
    """

    layer: Layer
    precision: Precision
    inputs: Mapping[str, Encoding]
    outputs: Mapping[str, Encoding]
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    shares_encoding: bool = False
    widened_channels: int = 0
    is_recorded: bool = False
    ranges: Mapping[str, Range] = field(default_factory=dict)
    float_bias: Array | None = None
    # By their position, the factors of its product that are rounded over their range in each run.
    dynamic: Mapping[int, DynamicRounding] = field(default_factory=dict)
    weight_grid: Encoding | None = None

    @classmethod
    def in_fp32(cls, layer: Layer) -> Self:
        return cls(
            layer, Precision.named("fp32"), dict.fromkeys(layer.inputs, FP32), dict.fromkeys(layer.outputs, FP32)
        )

    @property
    def weight(self) -> Tensor | None:
        return self.constants.get(self.layer.weight or "")

    @property
    def bias(self) -> Tensor | None:
        return self.constants.get(self.layer.bias or "")

    @property
    def rounds_inner_tensors(self) -> bool:
        return self.precision.rounds_inside and len(self.layer.nodes) > 1

    def dynamic_at(self, node: Node) -> Mapping[int, DynamicRounding]:
        return self.dynamic if node.kind in WEIGHTED else {}

    def operand_encoding(self, name: str) -> Encoding | None:
        return self.constants[name].encoding if name in self.constants else self.inputs.get(name)

    @property
    def integer_factors(self) -> list[Encoding]:
        """The encodings of the two factors of a layer that multiplies integers; else none."""
        names = self.layer.nodes[0].inputs[:2] if self.layer.op in WEIGHTED else ()
        factors = [encoding for encoding in map(self.operand_encoding, names) if encoding and encoding.is_integer]
        return factors if len(factors) == 2 else []


def by_node(layers: Iterable[LayerPlan]) -> dict[Node, LayerPlan]:
    return {node: planned for planned in layers for node in planned.layer.nodes}


@dataclass(frozen=True, eq=False)
class Plan:
    """The result of scheme + target + calibration. `layers` are in the order of `network.layers`.

    `network` is the model after any transforms. A tensor in `channel_factors` holds the baseline's values times a
    factor for each channel; every encoding here is the hardware's own, in those units.
    """

    network: Network
    target: Target
    layers: tuple[LayerPlan, ...]
    notes: tuple[str, ...] = ()
    channel_factors: Mapping[str, Array] = field(default_factory=dict)
    # For each clamped mask, the first activation that holds it.
    clamped_masks: frozenset[str] = frozenset()
    # Tensors that a transform added inside a layer, each with that layer's output.
    added_tensors: Mapping[str, str] = field(default_factory=dict)
    # Whether the scheme as a whole, its rules aside, has an integer precision or a file's encodings.
    asks_integers: bool = False
    # For the part before a model's cut, the plan of the whole, whose hash it goes by.
    whole: "Plan | None" = None

    @classmethod
    def in_fp32(cls, network: Network, target: Target) -> Self:
        """The network as it is, without any transform or rounding."""
        return cls(network, target, tuple(map(LayerPlan.in_fp32, network.layers)))

    def before_cut(self) -> Self:
        return replace(self, network=self.network.before_cut(), whole=self) if self.network.host else self

    @cached_property
    def encodings(self) -> Mapping[str, Encoding]:
        """Each activation's one encoding: its producer's."""
        return {name: encoding for planned in self.layers for name, encoding in planned.outputs.items()}

    @cached_property
    def by_name(self) -> Mapping[str, LayerPlan]:
        return {planned.layer.name: planned for planned in self.layers}

    @cached_property
    def plain_constants(self) -> frozenset[str]:
        """The constants that some node reads as the graph has them, and not as its layer holds them."""
        graph, owners = self.network.graph, by_node(self.layers)
        reads = ((node, name) for node in graph.nodes for name in node.reads if name in graph.constants)
        return frozenset(name for node, name in reads if not (node in owners and name in owners[node].constants))

    def baseline_encoding(self, tensor: str, encoding: Encoding | None = None) -> Encoding:
        """The encoding that reads a tensor's codes in the baseline's units. It is per channel if that was rescaled."""
        encoding = encoding or self.encodings[tensor]
        if tensor not in self.channel_factors:
            return encoding
        scale = encoding.scale / self.channel_factors[tensor]
        return Encoding.of(encoding.dtype, scale, encoding.zero_point, self.network.channel_axes[tensor])

    def in_baseline_units(self, frame: Frame) -> Frame:
        """A frame of this plan, ready to compare with the baseline. Its codes stay as they are."""
        if not self.channel_factors and not frame.nonfinite:
            return frame
        tensors = {
            name: Tensor(tensor.codes, self.baseline_encoding(name, tensor.encoding))
            for name, tensor in frame.tensors.items()
            if name in self.channel_factors
        }
        nonfinite: Counter[str] = Counter()
        for name, count in frame.nonfinite.items():
            known = self.added_tensors.get(name, name)
            nonfinite[known] = max(nonfinite[known], count)
        return replace(frame, tensors={**frame.tensors, **tensors}, nonfinite=nonfinite)

    def weight_sqnr_db(self, planned: LayerPlan) -> float | None:
        """None without weights, and for recorded ones, whose float originals are not known."""
        if planned.layer.weight is None or planned.is_recorded:
            return None
        original = self.network.graph.constants[planned.layer.weight]
        powers = Powers()
        weight = planned.weight or Tensor.plain(original)
        # Real values take 8 bytes each, which is too much for a whole embedding table at once.
        is_whole = weight.encoding is not None and (weight.encoding.axis == 0 or bool(weight.encoding.blocks))
        pieces = 1 if is_whole else original.size // _PIECE_VALUES + 1
        originals, rounded = (np.array_split(np.atleast_1d(part), pieces) for part in (original, weight.codes))
        for values, codes in zip(originals, rounded, strict=True):
            powers.update(values, Tensor(codes, weight.encoding).as_operand())
        return powers.sqnr_db

    @cached_property
    def hash(self) -> str:
        """SHA-256 of all that decides the plan's results: graph, weights, encodings and the target's arithmetic."""
        if self.whole:
            return self.whole.hash
        digest = hashlib.sha256(self.target.arithmetic.model_dump_json().encode())
        graph = self.network.graph
        for node in graph.nodes:
            attributes = [node.attributes[name].SerializeToString() for name in sorted(node.attributes)]
            digest.update(repr((node.kind, node.inputs, node.outputs)).encode() + b"".join(attributes))
        tensors = [Tensor(value, None) for _, value in sorted(graph.constants.items()) if value.dtype.kind != "O"]
        encodings: list[Encoding | None] = []
        for planned in self.layers:
            digest.update(f"({planned.layer.name!r}, {_hashed(planned.precision)}, {list(planned.constants)})".encode())
            digest.update(repr(dict(planned.dynamic)).encode() if planned.dynamic else b"")
            tensors += planned.constants.values()
            encodings += [*planned.inputs.values(), *planned.outputs.values()]
        for tensor in tensors:
            digest.update(repr(tensor.codes.shape).encode())
            digest.update(np.ascontiguousarray(tensor.codes).reshape(-1).view(np.uint8).data)
            encodings.append(tensor.encoding)
        for encoding in filter(None, encodings):
            kind = f"{encoding.type_name}{encoding.axis}{encoding.blocks or ''}"
            digest.update(kind.encode() + encoding.scale.tobytes() + encoding.zero_point.tobytes())
        return digest.hexdigest()


def _hashed(precision: Precision) -> str:
    """Stored reports hold plan hashes, so this text must never change."""
    weights, activations = precision.weights.name, precision.activations.name
    return f"Precision(weights={weights!r}, activations={activations!r}, rounds_inside={precision.rounds_inside})"
