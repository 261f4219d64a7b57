"""What every engine provides, and a scheme on an engine as a runner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from quantscope.core import EngineError, Feed, Frame, Sample, listing
from quantscope.quant import LayerPlan, Plan
from quantscope.results import LayerArithmetic


class Engine(Protocol):
    """An executor of one whole plan. `run` is called from several threads at once, and each should use one core."""

    def run(self, inputs: Feed, all_layers: bool) -> Frame:
        """Run one prepared sample. The frame has the model's outputs and, with `all_layers`, every layer's."""

    def arithmetic(self, layer: str) -> LayerArithmetic:
        """How the layer of this name computes: on integers, in float between Q and DQ, or in float."""

    def close(self) -> None:
        """Free its memory and processes."""


@runtime_checkable
class BatchEngine(Protocol):
    """An `Engine` for which a call costs more than a small model takes, such as one in another process."""

    def run_batch(self, feeds: Sequence[Feed], all_layers: bool) -> list[Frame]:
        """What `run` gives for each of these samples, whose shapes are the same."""


class EngineCrash(EngineError):
    """The failure of an engine that can run nothing more."""


@dataclass(frozen=True, eq=False)
class SchemeRunner:
    """The `Runner` of a scheme: its plan on an engine."""

    name: str
    plan: Plan
    engine: Engine
    layers: tuple[str, ...]
    cuts: tuple[str, ...]

    def run(self, sample: Sample, all_layers: bool) -> Frame:
        try:
            return self.plan.in_baseline_units(self.engine.run(sample.inputs, all_layers))
        except EngineError as error:
            raise self._failure(f"sample {sample.id}", error) from error

    def run_batch(self, samples: Sequence[Sample], all_layers: bool) -> list[Frame]:
        if not isinstance(self.engine, BatchEngine):
            return [self.run(sample, all_layers) for sample in samples]
        try:
            frames = self.engine.run_batch([sample.inputs for sample in samples], all_layers)
        except EngineError as error:
            for sample in () if isinstance(error, EngineCrash) else samples:
                self.run(sample, all_layers)  # to name the one that fails
            raise self._failure(f"one of the samples {listing([one.id for one in samples])}", error) from error
        return [self.plan.in_baseline_units(frame) for frame in frames]

    def _failure(self, place: str, error: EngineError) -> EngineError:
        return EngineError(f"schemes.{self.name} fails on {place}, which the baseline runs: {error}")

    def close(self) -> None:
        self.engine.close()


def float_arithmetic(planned: LayerPlan) -> LayerArithmetic:
    """What to call a layer that is not computed on integers."""
    return "simulated" if (planned.precision.is_integer or planned.dynamic) and not planned.layer.is_opaque else "float"
