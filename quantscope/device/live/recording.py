"""Takes the evaluation set through a runner in order, on a thread of its own, while its answers are measured."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.config.devices import DeviceSource
from quantscope.core import Array, Frame, InputError, Sample, Shape, Tensor
from quantscope.device.live.journal import Answer, Journal
from quantscope.device.live.outputs import OutputMatch, holds, match_outputs
from quantscope.device.live.process import RunnerChannel
from quantscope.model.host import HostSession
from quantscope.runtime.shards import progress_bar, stop_if_abandoned


class Recording:
    """A device's answers on `samples`. As a `Runner` it gives the outputs of the untapped model, and no layers.

    The first `tapped` samples are also run with all layers. `reused` has the samples that an earlier command ran.
    """

    layers: tuple[str, ...] = ()
    cuts: tuple[str, ...] = ()

    def __init__(
        self,
        source: DeviceSource,
        process: RunnerChannel,
        journal: Journal,
        baseline: Baseline,
        samples: Sequence[Sample],
        tapped: int,
    ) -> None:
        self.journal, self.samples, self.tapped = journal, samples, tapped
        self._source, self._process, self._baseline = source, process, baseline
        self.matches: dict[str, OutputMatch] = {}
        self.cpu_nodes: dict[str, None] = {}
        self.reused: set[int] = set()
        self.closing_fault: str | None = None
        self._fp32: dict[tuple[Shape, ...], dict[str, Array]] = {}
        self._host: HostSession | None = None
        self._done: set[int] = set()
        self._failure: BaseException | None = None
        self._progress = threading.Condition()

    @property
    def count(self) -> int:
        """Of the samples that are done."""
        return len(self._done)

    @contextmanager
    def running(self, label: str | None) -> Iterator[None]:
        """The device works throughout the block, and is closed at its end. With a `label`, it shows its progress."""
        with ThreadPoolExecutor(1) as thread:
            recorded = thread.submit(self._record, label)
            try:
                yield
                recorded.result()
                self.closing_fault = self._process.finish()
            except BaseException as error:
                self._end(error)
                self._process.stop()
                raise

    def run(self, sample: Sample, all_layers: bool) -> Frame:
        return Frame(self.outputs(self.answer(sample, False), sample))

    def steps(self, sample: Sample, all_layers: bool) -> Iterator[tuple[Sample, Frame]]:
        """Each step as the device was fed it, with the outputs. A model without a state has one."""
        state = self._baseline.model.state
        return state.frames(sample, lambda step: Frame(self.outputs(self.answer(step, all_layers), step)))

    def answer(self, sample: Sample, all_layers: bool) -> Answer:
        """It waits for the device to get there."""
        with self._progress:
            while sample.index not in self._done:
                if self._failure:
                    raise self._failure
                stop_if_abandoned()
                self._progress.wait()
        if answer := self.journal.find(Journal.key(sample, all_layers)):
            return answer
        raise InputError(
            f"sample {sample.id} is different each time it is read, so the device and the baseline had other inputs. "
            "Take the randomness out of the preprocessing."
        )

    def outputs(self, answer: Answer, sample: Sample) -> dict[str, Tensor]:
        """Under the model's names. After a cut, they include those that the host makes of them."""
        tensors = self._restored(
            {one.name: self.journal.read(answer, one.name) for one in self.matches.values()}, sample
        )
        return tensors | self._host.run(sample.inputs, tensors) if self._host else tensors

    def _record(self, label: str | None) -> None:
        try:
            with progress_bar(label, len(self.samples)) as bar:
                for position in range(len(self.samples)):
                    if self._failure:
                        return
                    sample = self.samples[position]
                    self._play(sample, False)
                    if position < self.tapped:
                        self._play(sample, True)
                    self._done.add(sample.index)
                    bar.update()
            self._wake()
        except BaseException as error:
            self._end(error)
            raise

    def _play(self, sample: Sample, all_layers: bool) -> None:
        """A streaming model is fed the device's own state."""
        state = self._baseline.model.state

        def run(step: Sample) -> dict[str, Tensor]:
            answer = self._ask(step, all_layers)
            if not all_layers:
                self.cpu_nodes |= dict.fromkeys(answer.cpu_nodes)
                if answer.key in self.journal.earlier:
                    self.reused.add(sample.index)
            return self.outputs(answer, step) if state else {}

        deque(state.play(sample, run, lambda tensors, name: tensors[name].as_operand()), maxlen=0)

    def _wake(self) -> None:
        """While the device works. Woken between two samples, the measuring threads would keep it waiting."""
        with self._progress:
            self._progress.notify_all()

    def _end(self, error: BaseException) -> None:
        with self._progress:
            self._failure = self._failure or error
            self._progress.notify_all()

    def _ask(self, sample: Sample, all_layers: bool) -> Answer:
        if answer := self.journal.find(key := Journal.key(sample, all_layers)):
            if not self.matches:
                self._match({name: self.journal.read(answer, name) for name in answer.places}, sample)
            return answer
        reply = self._process.run(replace(sample, inputs=self._baseline.feed(sample.inputs)), all_layers, self._wake)
        if not self.matches:
            self._match(reply.tensors, sample)
        self._restored(reply.tensors, sample)  # a wrong answer is not kept, or a resumed run would meet it again
        wanted = reply.tensors if all_layers else (match.name for match in self.matches.values())
        return self.journal.add(key, {name: reply.tensors[name] for name in wanted}, reply.cpu_nodes)

    def _match(self, tensors: Mapping[str, Tensor], sample: Sample) -> None:
        network, user_map, fp32 = self._baseline.model, self._source.map, self._like(sample)
        wanted = {name: fp32[name] for name in network.graph.outputs}
        aliases = {self._baseline.names[name]: name for name in fp32}
        if host := network.host:  # the device may also run the whole model
            cut = {name: fp32[name] for name in host.handed_over if name in fp32}
            named = {aliases.get(name, name) for name in (*tensors, *filter(None, user_map.values()))}
            is_cut = named.isdisjoint(host.tensors) and (not named.isdisjoint(host.cut) or holds(tensors, cut))
            if is_cut and len(cut) == len(host.handed_over):
                wanted, self._host = cut, HostSession(network.graph, host, network.dtypes)
        self.matches = match_outputs(tensors, wanted, aliases, user_map, network.data_dependent)

    def _restored(self, tensors: Mapping[str, Tensor], sample: Sample) -> dict[str, Tensor]:
        like = self._like(sample)
        return {name: match.restore(tensors, name, like[name], sample.id) for name, match in self.matches.items()}

    def _like(self, sample: Sample) -> dict[str, Array]:
        """The baseline's outputs, and its tensors at the cut, on the first sample that had these shapes."""
        shapes, network = tuple(sample.shapes.values()), self._baseline.model
        if shapes not in self._fp32:
            fp32 = self._baseline.run(sample, all_layers=bool(network.host))
            kept = {name: fp32[name] for name in (*network.graph.outputs, *network.handed_over) if name in fp32}
            # Only the first sample's values are read, and a set may have many shapes.
            self._fp32[shapes] = {name: _hollow(one) for name, one in kept.items()} if self._fp32 else kept
        return self._fp32[shapes]


def _hollow(values: Array) -> Array:
    return np.broadcast_to(np.zeros((), values.dtype), values.shape)
