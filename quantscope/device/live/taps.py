"""The compared samples' answers as a trace, and whether exposing the layers changed the outputs."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.core import Array, InputError, Powers, Tensor, left_out, quoted
from quantscope.device.live.recording import Recording
from quantscope.results.trace import TappedOutput
from quantscope.vendors.trace import Trace, TraceEntry

_FLOAT32_ERROR = 1e-5


def as_trace(recording: Recording, compared: int, runner: str, in_order: bool) -> Trace:
    """Its outputs are in the model's layout already. Without tapped samples, it holds only those."""
    samples = [recording.samples[position] for position in range(compared)]
    answers = [recording.answer(sample, bool(recording.tapped)) for sample in samples]
    for sample, answer in zip(samples, answers, strict=True):
        if odd := sorted(answer.places.keys() ^ answers[0].places.keys()):
            raise InputError(
                f"the runner returned {quoted(odd)} on only one of the samples {samples[0].id} and {sample.id}. "
                "Return the same tensors each time."
            )
    outputs = output_names(recording)
    has_one_shape = len({tuple(values.shape for values in sample.inputs.values()) for sample in samples}) == 1

    def read(name: str, position: int) -> Tensor:
        if name in outputs:
            return recording.outputs(answers[position], samples[position])[outputs[name]]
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
    names, first = {match.name: output for output, match in recording.matches.items()}, recording.samples[0]
    on_host = (
        name for name in recording.outputs(recording.answer(first, False), first) if name not in recording.matches
    )
    return names | {name: name for name in on_host}


def changed_outputs(recording: Recording, baseline: Baseline) -> list[TappedOutput]:
    """Those that differ with and without the layers exposed, by more than the order of float32 sums explains."""
    changed: dict[str, int] = {}
    powers = {(name, tapped): Powers() for name in baseline.model.graph.outputs for tapped in (False, True)}
    for position in range(recording.tapped):
        sample = recording.samples[position]
        fp32 = baseline.run(sample, all_layers=False)
        both = [recording.outputs(recording.answer(sample, tapped), sample) for tapped in (False, True)]
        for name in fp32:
            values = [tensors[name].as_operand() for tensors in both]
            if not _are_same(*values):
                changed[name] = changed.get(name, 0) + 1
            if name not in baseline.model.data_dependent and fp32[name].dtype.kind == "f":
                for tapped, one in zip((False, True), values, strict=True):
                    powers[name, tapped].update(fp32[name], one, left_out(fp32[name], None))
    return [
        TappedOutput(
            name=name,
            samples=count,
            untapped_sqnr_db=powers[name, False].sqnr_db,
            tapped_sqnr_db=powers[name, True].sqnr_db,
        )
        for name, count in changed.items()
    ]


def _are_same(one: Array, other: Array) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=_FLOAT32_ERROR * largest, equal_nan=True)
