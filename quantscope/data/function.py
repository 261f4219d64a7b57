"""Samples from a user's Python function, or from a sequence in memory."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from quantscope.core import InputError, InputSpec
from quantscope.data.feeds import group_key, label_key
from quantscope.data.labels import plain_label
from quantscope.data.reader import Item, Reader
from quantscope.runtime.hooks import LoadedHook, hook_file
from quantscope.runtime.in_memory import InMemory, Stored


class FunctionReader(Reader):
    """A source of a hook's samples. A sequence is read one at a time, so it may be lazy; a generator all at once."""

    def __init__(self, reference: str, inputs: Sequence[InputSpec]) -> None:
        super().__init__(reference)
        self._inputs = inputs
        self._hook = LoadedHook(reference)
        is_given = isinstance(reference, InMemory) and reference.kind == "samples"
        with self._hook.running("when called"):
            samples = self._hook.member if is_given else self._hook.member()
            indexable = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
            if not indexable and isinstance(samples, Iterable):
                samples, indexable = [copy.deepcopy(sample) for sample in samples], True
            self._count = len(samples) if indexable else 0
        if not indexable or isinstance(samples, Mapping | str):
            raise InputError(
                f"{reference} returned {type(samples).__name__}. "
                "Return a list of samples, each as {'inputs': ..., 'label': ...}."
            )
        self._samples = samples
        self.cheap = isinstance(samples, list | tuple | np.ndarray)

    def __len__(self) -> int:
        return self._count

    def file(self, index: int) -> Stored:
        return self.origin if isinstance(self.origin, InMemory) else hook_file(self.origin)

    def read(self, index: int) -> Item:
        with self._hook.running(f"on sample {index}"):
            return copy.deepcopy(self._as_item(self._samples[index]))

    def spare_keys(self) -> list[str]:
        with self._hook.running("on sample 0"):
            sample = self._samples[0]
            entries = dict(sample if isinstance(sample, Mapping) else getattr(sample, "__dict__", {}))
            entries |= self._as_item(sample).meta
        fed = {spec.name for spec in self._inputs}
        return [key for key, value in entries.items() if key not in fed and np.isscalar(plain_label(value))]

    def _as_item(self, sample: Any) -> Item:
        if hasattr(sample, "inputs"):
            sample = {key: getattr(sample, key, None) for key in ("inputs", "label", "name", "meta", "group")}
        elif isinstance(sample, tuple) and len(sample) == 2:
            sample = {"inputs": sample[0], "label": sample[1]}
        elif not isinstance(sample, Mapping):
            sample = {"inputs": sample}
        key = label_key(sample, self._inputs)
        label = sample[key] if key else None
        label = plain_label(np.asarray(label) if hasattr(label, "__array__") else label)
        group = sample[own] if (own := group_key(sample, self._inputs)) else None
        # A model may itself have an input named `inputs`, among others.
        flat = len(self._inputs) > 1 and all(spec.name in sample for spec in self._inputs)
        if flat or "inputs" not in sample:
            return Item({name: value for name, value in sample.items() if name != key}, label, group=group)
        name, meta = sample.get("name"), dict(sample.get("meta") or {})
        group = meta.get("group") if group is None else group
        return Item(sample["inputs"], label, None if name is None else str(name), meta, group)
