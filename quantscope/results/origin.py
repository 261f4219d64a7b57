"""What a report needs beyond its own figures, to show its page and to give tensors. The commands provide it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

if TYPE_CHECKING:
    from quantscope.core import Array
    from quantscope.results.report import Report


class LayerTensors(NamedTuple):
    """One layer's output on one sample, as real values in the baseline's layout and units."""

    baseline: "Array"
    quantized: "Array"


class Origin(Protocol):
    """The evaluation, or the result folder, that a report came from."""

    def html(self, report: "Report") -> str: ...

    def compared_samples(self, run: str) -> list[int]: ...

    def tensors(self, run: str, tensor: str, sample: int) -> LayerTensors: ...


@dataclass(frozen=True)
class OriginLink:
    """A report's hold on its origin. It has no part in equality, and is shared by copies and left out of pickles."""

    origin: Origin | None = field(default=None, compare=False)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return OriginLink, ()
