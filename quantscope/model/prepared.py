"""A data set's samples as the normalized graph takes them."""

from dataclasses import replace
from typing import Protocol, overload

from quantscope.core import Sample
from quantscope.model.load import Model
from quantscope.runtime.cache_entry import CachedSamples, CacheEntry


class _Indexed(Protocol):
    """A data set, or a list of samples."""

    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> Sample: ...


class PreparedSamples(CachedSamples):
    """A data set's samples as the normalized graph takes them."""

    def __init__(self, dataset: _Indexed, model: Model, entry: CacheEntry | None = None) -> None:
        self.entry = entry or CacheEntry()
        self.dataset = dataset
        self._model = model

    def __len__(self) -> int:
        return len(self.dataset)

    @overload
    def __getitem__(self, position: int) -> Sample: ...
    @overload
    def __getitem__(self, position: slice) -> list[Sample]: ...
    def __getitem__(self, position: int | slice) -> Sample | list[Sample]:
        if isinstance(position, slice):
            return [self[one] for one in range(len(self))[position]]
        sample = self.dataset[position]
        inputs = self._model.prepare(sample.inputs)
        is_same = all(inputs.get(name) is values for name, values in sample.inputs.items())
        return sample if is_same else replace(sample, inputs=inputs)
