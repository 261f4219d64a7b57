"""What every engine provides, and a scheme on an engine as a runner."""

from dataclasses import dataclass
from typing import Protocol

from quantscope.core import EngineError, Feed, Frame, Sample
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
            message = f"schemes.{self.name} fails on sample {sample.id}, which the baseline runs: {error}"
            raise EngineError(message) from error

    def close(self) -> None:
        self.engine.close()


def float_arithmetic(planned: LayerPlan) -> LayerArithmetic:
    """What to call a layer that is not computed on integers."""
    return "simulated" if (planned.precision.is_integer or planned.dynamic) and not planned.layer.is_opaque else "float"
