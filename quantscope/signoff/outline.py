"""The names in a model that sign-off rules select by. A result keeps them, so that new rules need no model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel

from quantscope.core import Array, InputError, nearest
from quantscope.core.name_index import NameIndex
from quantscope.model import Network
from quantscope.quant.selection import names_of

_KEY = "outline"


class LayerNames(BaseModel):
    """One layer's tensors, and all `names` that select it. Only a device's trace may hold the `inner` ones."""

    name: str
    tensors: list[str]
    inner: list[str] = []
    names: list[str] = []


@dataclass(frozen=True)
class Selection:
    """The `tensors` that a rule needs in a run, and `optional` ones it may have. `is_named` is false for a glob."""

    tensors: tuple[str, ...]
    is_named: bool
    optional: tuple[str, ...] = ()


class Outline(BaseModel):
    """The names of a model's layers and outputs."""

    layers: list[LayerNames]
    outputs: list[str]

    @classmethod
    def of(cls, network: Network) -> Self:
        layers = [
            LayerNames(
                name=layer.name,
                tensors=list(layer.outputs),
                inner=network.inner_tensors(layer),
                names=list(dict.fromkeys(names_of(layer, network))),
            )
            for layer in network.layers
        ]
        return cls(layers=layers, outputs=list(network.graph.outputs))

    def to_arrays(self) -> dict[str, Array]:
        return {_KEY: np.frombuffer(self.model_dump_json().encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, details: Mapping[str, Array]) -> Self:
        return cls.model_validate_json(details[_KEY].tobytes())

    @cached_property
    def _output_index(self) -> NameIndex:
        return NameIndex([name] for name in self.outputs)

    @cached_property
    def _layer_index(self) -> NameIndex:
        return NameIndex([layer.name, *layer.names] for layer in self.layers)

    @cached_property
    def _tensors(self) -> set[str]:
        return {name for layer in self.layers for name in (*layer.tensors, *layer.inner)}

    def select_outputs(self, pattern: str, where: str) -> Selection:
        if self._output_index.named(pattern):
            return Selection((pattern,), is_named=True)
        if matches := tuple(self.outputs[position] for position in self._output_index.matching(pattern)):
            return Selection(matches, is_named=False)
        raise InputError(
            f"{where}: {pattern!r} matches no output of the model. The nearest is {nearest(pattern, self.outputs)!r}."
        )

    def select_layers(self, pattern: str, where: str) -> Selection:
        """As a scheme's `match` does: a layer's name, else a node's or a tensor's, else a glob over all three."""
        named = [self.layers[position] for position in self._layer_index.named(pattern)]
        itself = [layer for layer in named if layer.name == pattern]
        if not itself and pattern in self._tensors:
            return Selection((pattern,), is_named=True)
        layers = itself or named or [self.layers[position] for position in self._layer_index.matching(pattern)]
        if not layers:
            owners = {name: layer.name for layer in reversed(self.layers) for name in layer.names}
            closest = owners[str(nearest(pattern, owners))]
            raise InputError(f"{where}: {pattern!r} matches no layer. The nearest layer is {closest!r}.")
        inner = tuple(name for layer in layers for name in layer.inner)
        return Selection(tuple(name for layer in layers for name in layer.tensors), bool(named), inner)
