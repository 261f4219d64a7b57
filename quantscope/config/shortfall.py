"""By how much a vendor's own tool was seen to fall short of the simulation. Profiles state it, and reports keep it."""

from collections.abc import Iterable

from pydantic import Field

from quantscope.config.section import Number, Section
from quantscope.core.precision import PrecisionName


class Shortfall(Section):
    """The most output SQNR that was lost against the prediction, and where that was `seen`.

    It concerns a scheme with a layer in one of `precisions`, which must be one of `operators` if any are listed.
    """

    db: Number = Field(gt=0, le=200)
    precisions: tuple[PrecisionName, ...] = Field(min_length=1)
    operators: tuple[str, ...] = ()
    seen: str = Field(min_length=1)

    def sentence(self, target: str) -> str:
        return f"On target {target}, such a scheme's SQNR was up to {self.db:g} dB too high: {self.seen.rstrip('.')}."


def largest_shortfall(shortfalls: Iterable[Shortfall], layers: Iterable[tuple[str, str | None]]) -> Shortfall | None:
    """`layers` are a scheme's, each as its operator and its precision."""
    kinds = set(layers)
    concerned = (
        one
        for one in shortfalls
        if any(precision in one.precisions and op in (one.operators or (op,)) for op, precision in kinds)
    )
    return max(concerned, key=lambda one: one.db, default=None)
