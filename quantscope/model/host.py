"""The part of a model that follows its cut."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from quantscope.core import Feed, InputSpec, Tensor, listing
from quantscope.model.graph import Graph
from quantscope.model.layers import Layer
from quantscope.model.session import OrtSession

if TYPE_CHECKING:
    from quantscope.model.network import Network


@dataclass(frozen=True, eq=False)
class HostPart:
    """What runs on the host, in float, after the tensors `cut`.

    `handed_over` are the accelerator's outputs: those tensors, and the model's outputs that do not depend on them.
    `tensors` are all that the host writes, and `layers` what its nodes would be without the cut. `share` is that of
    the whole model's MACs. `learned` names the nodes that are more than decoding: they multiply by learned values.
    `uncut` is the network with all its layers.
    """

    cut: tuple[str, ...]
    handed_over: tuple[str, ...]
    tensors: frozenset[str]
    layers: tuple[Layer, ...]
    macs: int
    share: float
    learned: tuple[str, ...]
    uncut: "Network"

    @property
    def note(self) -> str:
        work = f"{self.share:.1%}" if self.share >= 0.001 else "under 0.1%" if self.macs else "none"
        return (
            f"The model is cut at {listing(self.cut, limit=12)}. The {len(self.layers)} layer(s) after that, with "
            f"{work} of the MACs, run on the host in float: they have no error and no cost here."
        )


class HostSession:
    """A runner of the host's part, which completes what a device hands over to the model's outputs."""

    def __init__(self, graph: Graph, host: HostPart, dtypes: Mapping[str, np.dtype[np.generic]]) -> None:
        given = [InputSpec(name, dtypes[name], None) for name in host.handed_over]
        self._graph = graph.extract([name for name in graph.outputs if name in host.tensors], given)
        self._session = OrtSession(self._graph)

    def run(self, inputs: Feed, handed_over: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs that the host computes, from a prepared sample and the device's tensors."""
        known = {**inputs, **{name: tensor.as_operand() for name, tensor in handed_over.items()}}
        feed = {spec.name: np.asarray(known[spec.name], spec.dtype) for spec in self._graph.inputs}
        return {name: Tensor.plain(values) for name, values in self._session.run(feed).items()}
