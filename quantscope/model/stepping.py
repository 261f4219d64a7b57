"""Runs a graph over a whole sample: once, or step by step with its own state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from quantscope.core import Array, Feed, Sample
from quantscope.core.state import State, Values
from quantscope.model.graph import Graph
from quantscope.model.network import Network
from quantscope.model.session import OrtSession, blaming


class SampleSession:
    """The part of a graph that computes `tensors` and the state, loaded in onnxruntime."""

    def __init__(self, graph: Graph, state: State, tensors: Iterable[str], optimize: bool = True) -> None:
        self._state, self._tensors = state, tuple(tensors)
        self._session = OrtSession(graph.extract((*self._tensors, *state.outputs)), optimize)

    def steps(self, sample: Sample, change: Callable[[Feed], Feed] = dict) -> Iterator[Values]:
        """`change` is applied to each step's feed."""
        return self._state.values(sample, lambda feed: self._session.run(change(feed)), self._tensors)

    def whole(self, sample: Sample) -> dict[str, Array]:
        """A streaming model's tensors have steps on a further first axis."""
        return self._state.whole(self.steps(sample))


def spread(sample: Sample, count: int) -> slice:
    """At most `count` of a sample's steps, evenly spaced up to the last."""
    steps = sample.steps or 1
    stride = -(-steps // count)
    return slice((steps - 1) % stride, None, stride)


def float_steps(network: Network, samples: Sequence[Sample]) -> Sequence[Sample]:
    """For a check of one step's arithmetic: some steps of the first sequences, with the float model's state."""
    if not network.state:
        return samples
    session, steps = OrtSession(network.graph.extract(network.state.outputs)), []
    for sample in samples[:4]:
        played, kept = network.state.play(sample, lambda step: session.run(step.inputs), dict.get), spread(sample, 8)
        with blaming(sample):
            steps += [step for step, _ in islice(played, kept.start, None, kept.step)]
    return steps
