"""Ranges and biases that a vendor's compiler finds in its own way, in place of those from the float pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from quantscope.core import Sample
from quantscope.quant.plan import Plan
from quantscope.quant.settings import LayerSettings

Settings: TypeAlias = Mapping[str, LayerSettings]


class Calibrator(Protocol):
    """A compiler's way to give layers a `range` and a `bias`. It is hashable, and `title` names it in a note."""

    @property
    def title(self) -> str: ...

    def calibrated(self, start: Settings, plan: Callable[[Settings], Plan], samples: Sequence[Sample]) -> Settings: ...


@dataclass(frozen=True)
class CompilerCalibration:
    """A calibrator, and the settings that the compile options alone give, by layer name.

    It always starts from those, so that `tune` and the findings, which plan many variants of a scheme, run it once.
    """

    calibrator: Calibrator
    start: tuple[tuple[str, LayerSettings], ...]

    def covered(self, settings: Settings) -> list[str]:
        """The layers that the scheme's own keys and rules leave as the options have them."""
        if any(one.rewrites_graph for one in settings.values()):
            return []  # these change the values of other layers too
        return [name for name, one in self.start if replace(settings[name], ruled=one.ruled) == one]
