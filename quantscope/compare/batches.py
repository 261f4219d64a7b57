"""Batches of samples, which share Python's cost for each call. A model still runs one sample at a time."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from quantscope.core import Array, Sample
from quantscope.model import Network
from quantscope.runtime.shards import stop_if_abandoned

MOST_SAMPLES, _TINY = 256, 128
# A batch takes some tens of milliseconds, and its inputs and outputs little memory.
_MOST_MACS = 2**29
_MOST_BYTES = 2**20
# What it costs to start a layer, or to write one of its values, in MACs.
_MACS_A_LAYER, _MACS_A_VALUE = 2**15, 8


def batch_size(network: Network) -> int:
    """1 for a large model, and for a streaming one, whose steps are gathered instead."""
    graph, shapes = network.graph, network.shapes
    macs = network.total_macs + sum(
        _MACS_A_LAYER + _MACS_A_VALUE * math.prod(shapes[name]) for name in network.layer_of
    )
    ends = (*(spec.name for spec in graph.inputs), *graph.outputs)
    size = sum(math.prod(shapes[name]) * network.dtypes[name].itemsize for name in ends)
    return 1 if network.state else max(1, min(MOST_SAMPLES, _MOST_MACS // max(macs, 1), _MOST_BYTES // max(size, 1)))


def is_tiny(network: Network) -> bool:
    """Whether Python's work on a sample outweighs the model's."""
    return batch_size(network) >= _TINY


class Turns:
    """A lock that keeps threads out of each other's Python work, if `is_on`. Those that wait for an engine step aside.

    numpy and onnxruntime release the GIL at each call. For a tiny model, handing it over costs more than the call.
    """

    def __init__(self, is_on: bool) -> None:
        self._lock = threading.Lock() if is_on else None

    def taken(self) -> AbstractContextManager[object]:
        return self._lock or nullcontext()

    @contextmanager
    def given_up(self) -> Iterator[None]:
        if self._lock:
            self._lock.release()
        try:
            yield
        finally:
            if self._lock:
                self._lock.acquire()


def batches(
    samples: Sequence[Sample], positions: range, size: int, split: int | None
) -> Iterator[tuple[int, list[Sample]]]:
    """Runs of at most `size` samples with the same shapes, each with its first position. One starts at `split`."""
    batch: list[Sample] = []
    shapes, room = None, size
    for position in positions:
        stop_if_abandoned()
        sample = samples[position]
        own = sample.shapes
        if batch and (own != shapes or position == split):
            yield position - len(batch), batch
            batch = []
        if not batch:  # it may be far larger than the sample that `size` was chosen on
            shapes, room = own, min(size, _MOST_BYTES // max(1, sum(one.nbytes for one in sample.inputs.values())))
        batch.append(sample)
        if len(batch) >= room or position == positions[-1]:
            yield position + 1 - len(batch), batch
            batch = []


def with_outputs(
    batch: list[Sample], position: int, run: Callable[[int, Sample], dict[str, Array]]
) -> Iterator[tuple[int, list[Sample], list[dict[str, Array]]]]:
    """A batch with what `run` gives for it, in parts where that is large. An input's size does not tell."""
    start, held, outputs = 0, 0, []
    for at, sample in enumerate(batch):
        outputs.append(run(position + at, sample))
        held += sum(values.nbytes for values in outputs[-1].values())
        if held >= _MOST_BYTES or at == len(batch) - 1:
            yield position + start, batch[start : at + 1], outputs
            start, held, outputs = at + 1, 0, []
