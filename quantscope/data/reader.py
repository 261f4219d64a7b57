"""What every kind of source provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantscope.data.groups import Groups
from quantscope.data.labels import Labels
from quantscope.runtime.in_memory import Stored


@dataclass(frozen=True)
class Item:
    """A sample as its source holds it. `inputs` is an array, or a mapping of arrays, not yet fitted to the model."""

    inputs: Any
    label: Any = None
    name: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    group: Any = None


class Reader(ABC):
    """A whole source with random access, safe to use from several threads.

    `origin` names the source in messages. `labels` that can be read replace the items' own.
    `label_advice` says how to add labels, and is None for a source that has them.
    """

    steps: Callable[[Item, int], Item] | None = None  # preprocessing that is still to be applied to what `read` gives
    labels: Labels | None = None
    label_advice: str | None = None
    warnings: tuple[str, ...] = ()
    fed: dict[int, bytes] | None = None  # by index, a hash of what was first fed, where no file vouches for it
    cheap: bool = False  # whether reading every sample takes little time beside running a model on it

    def __init__(self, origin: str) -> None:
        self.origin, self.groups = origin, Groups()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Item: ...

    @abstractmethod
    def file(self, index: int) -> Stored:
        """The file or the object that holds this sample."""

    def stored_group(self, index: int) -> Any:
        """The group that `read` gives this sample."""
        return self.read(index).group

    def spare_keys(self) -> list[str]:
        """The names of the single values that a sample holds beside its inputs."""
        return []

    def inspect(self, index: int) -> None:
        """Raise InputError for a fault that shows without reading the whole sample."""
        return
