"""What the measuring loop needs of a run, whatever makes its tensors."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from quantscope.core.sample import Sample
from quantscope.core.tensor import Frame


class Runner(Protocol):
    """A source of a run's tensors: a scheme on an engine, or a device's trace. It is called from several threads."""

    @property
    def layers(self) -> tuple[str, ...]:
        """The tensors that it hands over with `all_layers`."""
        ...

    @property
    def cuts(self) -> tuple[str, ...]:
        """Those of `layers` from which the next ones can be replayed, for their local error."""
        ...

    def run(self, sample: Sample, all_layers: bool) -> Frame:
        """The model's outputs and, with `all_layers`, every one of `layers`: in the baseline's names and units.

        It takes the whole sample, not only its inputs, since a trace may hold two results for the same inputs.
        """
        ...


@runtime_checkable
class BatchRunner(Protocol):
    """A `Runner` that saves time by taking several samples at once. Each frame is what `run` gives for it alone."""

    def run_batch(self, samples: Sequence[Sample], all_layers: bool) -> list[Frame]:
        """The samples' inputs have the same shapes."""
        ...


def run_batch(runner: Runner, samples: Sequence[Sample], all_layers: bool) -> list[Frame]:
    if len(samples) > 1 and isinstance(runner, BatchRunner):
        return runner.run_batch(samples, all_layers)
    return [runner.run(sample, all_layers) for sample in samples]
