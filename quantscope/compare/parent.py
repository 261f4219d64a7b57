"""The fp32 parent of a quantized model, rewritten to take that model's inputs and give its tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import helper

from quantscope.compare.twins import SAME_PARENT, Twin, find_twins
from quantscope.compare.views import Rearrangement
from quantscope.core import Feed, InputError, InputSpec, Shape
from quantscope.data.feeds import fits
from quantscope.model import Model, Namer, Network, Node, build_network, load_model
from quantscope.model.read import is_tflite, tflite_inputs
from quantscope.runtime.in_memory import Stored
from quantscope.targets.profile import Target


def load_parent(path: Stored, network: Network) -> Model:
    """A .tflite file is read at one size, so it takes the model's where its own are free."""
    shapes = {}
    if isinstance(path, Path) and path.is_file() and is_tflite(path):
        shapes = {twin.tensor: twin.view.source for twin in _input_twins(network, tflite_inputs(path)).values()}
    return load_model(path, shapes, shapes_key="as the baseline")


def aligned_parent(model: Model, network: Network, parent: Model, target: Target, feeds: Mapping[str, Feed]) -> Network:
    """The parent's computation, in which each twin has the name and the layout of the model's tensor.

    No other tensor has the name of one of the model's layers. `feeds` are prepared samples, by id.
    """
    first = next(iter(feeds.values()))
    inputs = _input_twins(network, parent.inputs)
    theirs = {
        sample: {twin.tensor: feed[name].transpose(twin.view.inverse.order) for name, twin in inputs.items()}
        for sample, feed in feeds.items()
    }
    parent = parent.verified(theirs)
    feed = parent.prepare(next(iter(theirs.values())))
    reference = build_network(parent, target, feed)
    rounded = model.recorded.activations if model.recorded else {}
    return _AlignedParent(network, reference, find_twins(network, rounded, reference, inputs, (first, feed))).run()


def _input_twins(network: Network, inputs: Sequence[InputSpec]) -> dict[str, Twin]:
    """By name, as it is or as LiteRT's converter changes it; the others by shape, where that leaves no choice."""
    ours, left = [spec.name for spec in network.graph.inputs], {spec.name: spec for spec in inputs}
    other = InputError(f"The model's inputs are {ours}, but the baseline's are {list(left)}. {SAME_PARENT}")
    if len(ours) != len(left):
        raise other
    twins = {}
    for key in (str, _plain_name, None):
        for name in (name for name in ours if name not in twins):
            shape = network.shapes[name]
            specs = [spec for spec in left.values() if (key(spec.name) == key(name) if key else _view(shape, spec))]
            if len(specs) == 1 or (len(left) == 1 and not key):
                spec = left.pop((specs or list(left.values()))[0].name)
                if (view := _view(shape, spec)) is None:
                    raise InputError(
                        f"Input {name!r} is {list(shape)} in the model and {spec.shape_text} in the baseline. "
                        + SAME_PARENT
                    )
                twins[name] = Twin(spec.name, view)
    if left:
        raise other
    return {name: twins[name] for name in ours}


def _plain_name(name: str) -> str:
    return re.sub(r"^serving_default_|:0$", "", name)


def _view(shape: Shape, spec: InputSpec) -> Rearrangement | None:
    """The parent may take its channels first where the model takes them last, or the other way round."""
    axes = list(range(len(shape)))
    orders = [axes, [0, axes[-1], *axes[1:-1]], [0, *axes[2:], 1]] if len(axes) > 2 else [axes]
    fed = (Rearrangement.transposing(shape, order) for order in orders)
    return next((view.inverse for view in fed if fits(view.result, spec)), None)


class _AlignedParent:
    """The parent's nodes, with the model's tensors in between. Later nodes read those, so a replay can cut there."""

    def __init__(self, model: Network, parent: Network, twins: Mapping[str, Twin]) -> None:
        self.model, self.parent, self.twins = model, parent, twins
        graph = parent.graph
        taken = {*model.layer_of, *twins}
        self.namer = Namer(replace(graph, constants={**graph.constants, **dict.fromkeys(taken, np.empty(0))}))
        self.own = {name: self.namer(f"{name}#parent") for name in sorted(graph.tensor_names & taken)}
        # What the parent's nodes read for each of its tensors.
        self.latest = dict(self.own)
        self.constants = {self.own.get(name, name): values for name, values in graph.constants.items()}
        self.nodes: list[Node] = []
        self.by_tensor: dict[str, list[str]] = defaultdict(list)
        for name, twin in twins.items():
            self.by_tensor[twin.tensor].append(name)

    def run(self) -> Network:
        model, parent = self.model, self.parent
        for spec in model.graph.inputs:
            twin, source = self.twins[spec.name], spec.name
            if (dtype := parent.dtypes[twin.tensor]) != spec.dtype:
                source = self.namer(f"{spec.name}#cast")
                self.nodes.append(Node.make("Cast", [spec.name], [source], to=helper.np_dtype_to_tensor_dtype(dtype)))
            self._lead_back(source, twin)
            self._add_twins(twin.tensor, spec.name)
        for name in parent.graph.constants.keys() & self.by_tensor.keys():
            self._add_twins(name)
        for node in parent.graph.nodes:
            self.nodes.append(node.renamed(self.latest, self.own))
            for name in node.writes:
                self._add_twins(name)
        graph = replace(
            parent.graph,
            nodes=tuple(self.nodes),
            inputs=model.graph.inputs,
            outputs=model.graph.outputs,
            constants=self.constants,
        )
        shapes = {self.own.get(name, name): shape for name, shape in parent.shapes.items()}
        dtypes = {self.own.get(name, name): dtype for name, dtype in parent.dtypes.items()}
        shapes |= {name: model.shapes[name] for name in self.twins}
        dtypes |= {name: parent.dtypes[twin.tensor] for name, twin in self.twins.items()}
        dtypes |= {spec.name: spec.dtype for spec in graph.inputs}
        return replace(parent, graph=graph, layers=(), shapes=shapes, dtypes=dtypes)

    def _add_twins(self, tensor: str, previous: str | None = None) -> None:
        """Several of the model's may stand for one, such as a tensor before and after it is rounded again."""
        for name in self.by_tensor.get(tensor, ()):
            if name not in self.model.graph.producers and name not in self.model.graph.constants:
                continue
            twin, source = self.twins[name], self.latest.get(tensor, tensor)
            if twin.bounds:
                bounds = [self.namer(f"{name}#bound") for _ in twin.bounds]
                self.constants.update(zip(bounds, (np.array(end, np.float32) for end in twin.bounds), strict=True))
                self.nodes.append(Node.make("Clip", [source, *bounds], [source := self.namer(f"{name}#clipped")]))
            self.nodes += twin.view.nodes(source, name, self.namer, self.constants)
            layer = self.model.layer_of.get(name)
            readers = self.model.graph.consumers(previous or "")
            if layer and all(node in layer.nodes or node.kind == "Shape" for node in readers):
                self._lead_back(name, twin)
                previous = name

    def _lead_back(self, name: str, twin: Twin) -> None:
        self.latest[twin.tensor] = self.namer(f"{name}#back")
        self.nodes += twin.view.inverse.nodes(name, self.latest[twin.tensor], self.namer, self.constants)
