"""The compared samples' answers as a trace, and whether exposing the layers changed the outputs."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.core import Array, InputError, Powers, Sample, Tensor, finite_peak, left_out, quoted
from quantscope.device.live.recording import Recording
from quantscope.results.trace import TappedOutput
from quantscope.vendors.trace import Trace, TraceEntry, read_together

_FLOAT32_ERROR = 1e-5


class TracedSteps:
    """What a device was fed for the compared samples: those themselves, or every step of them with its state.

    The first `len(compared)` are judged for faults. Of sequences, they are one step each, from the first to the last.
    """

    def __init__(self, recording: Recording, compared: Sequence[Sample], has_state: bool) -> None:
        self.samples = compared
        if has_state:
            judged, rest = [], []
            for number, sequence in enumerate(compared, 1):
                steps = [step for step, _ in recording.steps(sequence, bool(recording.tapped))]
                judged.append(steps.pop((len(steps) - 1) * number // len(compared)))
                rest += steps
            self.samples = [*judged, *rest]
        self.answers = [recording.answer(sample, bool(recording.tapped)) for sample in self.samples]
        self._positions = {answer.key: position for position, answer in enumerate(self.answers)}
        self._recording = recording

    def position_of(self, step: Sample) -> int:
        return self._positions[self._recording.answer(step, bool(self._recording.tapped)).key]


def as_trace(recording: Recording, steps: TracedSteps, runner: str, in_order: bool) -> Trace:
    """Its outputs are in the model's layout already. Without tapped samples, it holds only those."""
    samples, answers = steps.samples, steps.answers
    for position, answer in enumerate(answers):
        if odd := sorted(answer.places.keys() ^ answers[0].places.keys()):
            raise InputError(
                f"the runner returned {quoted(odd)} on only one of the samples {samples[0].id} and "
                f"{samples[position].id}. Return the same tensors each time."
            )
    outputs = output_names(recording)
    has_one_shape = len({tuple(sample.shapes.values()) for sample in samples}) == 1
    read_output = read_together(lambda position: recording.outputs(answers[position], samples[position]))

    def read(name: str, position: int) -> Tensor:
        if name in outputs:
            return read_output(outputs[name], position)
        return recording.journal.read(answers[position], name)

    def entry(name: str) -> TraceEntry:
        first = read(name, 0)
        grid = first.encoding if first.encoding and first.encoding.is_integer else None
        return TraceEntry(name, partial(read, name), first.codes.shape if has_one_shape else None, grid=grid)

    names = tuple(str(sample.index) for sample in samples)
    return Trace(runner, names, tuple(map(entry, {**answers[0].places, **outputs})), is_ordered=in_order)


def trace_map(recording: Recording, user_map: Mapping[str, str | None]) -> dict[str, str | None]:
    return {**(user_map if recording.tapped else {}), **output_names(recording)}


def output_names(recording: Recording) -> dict[str, str]:
    """From each one's name in the trace to its name in the model."""
    outputs = next(recording.steps(recording.samples[0], False))[1].tensors
    names = {match.name: output for output, match in recording.matches.items()}
    return names | {name: name for name in outputs if name not in recording.matches}


def changed_outputs(recording: Recording, baseline: Baseline) -> list[TappedOutput]:
    """Those that differ with and without the layers exposed, by more than the order of float32 sums explains."""
    network, changed = baseline.model, dict[str, set[int]]()
    powers = {(name, tapped): Powers() for name in network.graph.outputs for tapped in (False, True)}
    for position in range(recording.tapped):
        sample = recording.samples[position]
        played = baseline.steps(sample, False), recording.steps(sample, False), recording.steps(sample, True)
        for (_, fp32), (_, untapped), (_, exposed) in zip(*played, strict=True):
            for name in network.graph.outputs:
                values = untapped.tensors[name].as_operand(), exposed.tensors[name].as_operand()
                if not _are_same(*values):
                    changed.setdefault(name, set()).add(position)
                if name not in network.data_dependent and fp32[name].dtype.kind == "f":
                    for tapped, one in zip((False, True), values, strict=True):
                        powers[name, tapped].update(fp32[name], one, left_out(fp32[name], None))
    return [
        TappedOutput(
            name=name,
            samples=len(positions),
            untapped_sqnr_db=powers[name, False].sqnr_db,
            tapped_sqnr_db=powers[name, True].sqnr_db,
        )
        for name, positions in changed.items()
    ]


def _are_same(one: Array, other: Array) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    return np.allclose(one, other, rtol=0, atol=_FLOAT32_ERROR * finite_peak(one), equal_nan=True)
