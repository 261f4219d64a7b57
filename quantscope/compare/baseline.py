"""The float model that every run is compared with."""

import threading
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from quantscope.core import Array, Feed, Sample, left_out
from quantscope.model import Network, OrtSession, SwitchingSession, blaming


class Baseline:
    """The float model that runs are compared with. It gives its tensors under the names that runs use.

    Runs execute `model`. The baseline is that network too, unless `reference` gives the fp32 parent of a quantized
    model, as `aligned_parent` makes it. `names` has each tensor that the two share, with its name in `network`.
    """

    def __init__(self, model: Network, reference: Network | None = None) -> None:
        self.model = model
        self.network = reference or model
        shapes, tensors = self.network.shapes, (*model.layer_of, *model.graph.outputs)
        self.names = {name: name for name in tensors if shapes.get(name) == model.shapes.get(name)}
        self._session = SwitchingSession(self.network.graph.extract(self.names), model.graph.outputs)
        self._inner_lock = threading.Lock()

    def feed(self, inputs: Feed) -> dict[str, Array]:
        """A prepared sample as `network` takes it."""
        return dict(inputs)

    def steps(self, sample: Sample, all_layers: bool) -> Iterator[tuple[Sample, dict[str, Array]]]:
        """Each step as it was fed, with its tensors. A model without a state has one."""
        return self.model.state.play(sample, lambda step: self.run(step, all_layers), dict.get)

    def run(self, sample: Sample, all_layers: bool) -> dict[str, Array]:
        """For a streaming model, `sample` is one step."""
        with blaming(sample):
            values = self._session.run(self.feed(sample.inputs), all_layers)
        return {name: values[self.names[name]] for name in (self.names if all_layers else self.model.graph.outputs)}

    def unexpected_nonfinite(self, counts: Mapping[str, int], inputs: Feed) -> dict[str, int]:
        """Of a run's non-finite values by tensor, those that the model's own, or its masks, do not account for."""
        if not counts:
            return {}
        with self._inner_lock:
            session = self._all_tensors
        values = session.run(inputs)
        unexpected = {}
        for name, count in counts.items():
            own = left_out(values[name], self.model.mask_levels.get(name))
            unexpected[name] = count - (0 if own is None else int(np.count_nonzero(own)))
        return {name: count for name, count in unexpected.items() if count > 0}

    @cached_property
    def _all_tensors(self) -> OrtSession:
        inner = (name for layer in self.model.layers for name in self.model.inner_tensors(layer))
        return OrtSession(self.model.graph.extract((*self.model.layer_of, *inner)))

    def close(self) -> None:
        self._session.close()
