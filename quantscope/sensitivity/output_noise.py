"""Signal and noise powers of a model's outputs, one sample at a time, as vectors that can be added."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantscope.core import Array, Frame, InputError, Sample, left_out, other_axes
from quantscope.engines.base import Engine
from quantscope.model import Network
from quantscope.quant import Plan


def judged_tensors(network: Network) -> tuple[str, ...]:
    """The outputs, with the last activations before any that has no SQNR: an index, or a result of NMS or TopK."""
    judged, seen = [], set()
    on_host = network.host.layers if network.host else ()
    from_host = {name for layer in on_host for name in layer.outputs if name in network.graph.outputs}
    pending = list(reversed(network.graph.outputs))
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        if (name in network.layer_of or name in from_host) and name not in network.data_dependent:
            judged.append(name)
        elif name in network.graph.producers:
            pending += reversed(network.graph.producers[name].reads)
    if not judged:
        raise InputError("No output of the model depends on a float activation, so there is no error to measure.")
    return tuple(judged)


def substitution_warnings(network: Network) -> list[str]:
    inner = [name for name in judged_tensors(network) if name not in network.graph.outputs]
    if not inner:
        return []
    return [f"An output holds indices or selected rows, which have no SQNR. Measured before it: {', '.join(inner)}."]


@dataclass(frozen=True, eq=False)
class OutputNoise:
    """The layout of noise vectors: one entry for each of `tensors`, and then one for each of the `channels`.

    `channels` gives their number for a tensor and an axis. A scalar's axis is None. A streaming model's tensors
    hold all steps of a sample, on a further first axis.
    """

    network: Network
    tensors: tuple[str, ...]
    channels: Mapping[tuple[str, int | None], int]

    @cached_property
    def size(self) -> int:
        return len(self.tensors) + sum(self.channels.values())

    def signal(self, reference: Mapping[str, Array]) -> Array:
        return self._sums(reference, {name: np.square(reference[name], dtype=np.float64) for name in self.tensors})

    def nonzero(self, reference: Mapping[str, Array]) -> Array:
        return self._sums(reference, {name: (reference[name] != 0).astype(np.float64) for name in self.tensors})

    def noise(self, reference: Mapping[str, Array], values: Mapping[str, Array]) -> Array:
        """Infinite throughout where a value is not finite or a shape differs."""
        if any(values[name].shape != reference[name].shape for name in self.tensors):
            return self.broken()
        with np.errstate(invalid="ignore", over="ignore"):
            errors = {name: np.square(reference[name].astype(np.float64) - values[name]) for name in self.tensors}
            sums = self._sums(reference, errors)
        return sums if np.isfinite(sums).all() else self.broken()

    def broken(self) -> Array:
        return np.full(self.size, np.inf)

    def _sums(self, reference: Mapping[str, Array], terms: Mapping[str, Array]) -> Array:
        totals, by_channel = [], []
        for name in self.tensors:
            excluded = left_out(reference[name], self.network.mask_levels.get(name))
            kept = terms[name] if excluded is None else np.where(excluded, 0.0, terms[name])
            totals.append(kept.sum())
            for axis in (axis for tensor, axis in self.channels if tensor == name):
                own = self.network.state.stacked_axis(axis)
                sums = np.ravel(kept.sum(axis=other_axes(own, kept.ndim)))
                by_channel.append(np.pad(sums, (0, self.channels[name, axis] - len(sums))))
        return np.concatenate([totals, *by_channel])


def engine_noise(
    engine: Engine, plan: Plan, output_noise: OutputNoise, sample: Sample, reference: Mapping[str, Array]
) -> tuple[Array, dict[str, Array], Mapping[str, int]]:
    """One sample's noise vector, the model's outputs, and the overflows by layer."""
    outputs = plan.network.graph.outputs
    frame = engine_frame(engine, plan, sample, {*outputs, *output_noise.tensors})
    values = {name: frame.tensors[name].as_operand() for name in outputs}
    return frame_noise(frame, output_noise, reference), values, frame.overflows


def engine_frame(engine: Engine, plan: Plan, sample: Sample, tensors: Collection[str]) -> Frame:
    """In the baseline's units, and over the whole of a sequence."""
    all_layers = not set(plan.network.graph.outputs).issuperset(tensors)
    return plan.network.state.whole_frame(
        sample, lambda step: plan.in_baseline_units(engine.run(step.inputs, all_layers)), tensors
    )


def frame_noise(frame: Frame, output_noise: OutputNoise, reference: Mapping[str, Array]) -> Array:
    # Rounding to integers turns a NaN into an ordinary code.
    if any(frame.nonfinite.get(name) and np.isfinite(reference[name]).all() for name in output_noise.tensors):
        return output_noise.broken()
    return output_noise.noise(reference, {name: frame.tensors[name].as_operand() for name in output_noise.tensors})
