"""Samples in numpy files: all in one file, or one file a sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantscope.core import InputError, InputSpec, numeric_order
from quantscope.data.array_files import SUFFIXES, UNNAMED, StoredArray, open_array_file
from quantscope.data.feeds import FeedError, group_key, label_key, match_keys
from quantscope.data.folders import FileIndex, list_files
from quantscope.data.groups import groups_from_array
from quantscope.data.labels import plain_label
from quantscope.data.reader import Item, Reader
from quantscope.runtime.in_memory import Stored


@dataclass(frozen=True)
class _SortedArrays:
    """A file's arrays by their use. `spare` has those with one value a sample that are neither input nor label."""

    inputs: dict[str, StoredArray]
    label: StoredArray | None
    group: StoredArray | None
    spare: dict[str, StoredArray]


class StackReader(Reader):
    """One file whose arrays count samples along their first axis. A 0-d array is the same for all samples.

    If `for_hook`, a hook makes the model's inputs, and gets every array but the labels.
    """

    cheap = True

    def __init__(self, path: Stored, inputs: Sequence[InputSpec], for_hook: bool) -> None:
        super().__init__(str(path))
        self._path, self.stored = path, _sort_arrays(path, inputs, for_hook, stacked=True)
        self._arrays = self.stored.inputs
        self._rank_unknown = {spec.name for spec in inputs if spec.shape is None and not (for_hook or spec.is_stepped)}
        counts = {key: array.shape[0] for key, array in self._arrays.items() if array.shape}
        if len(set(counts.values())) > 1:
            raise InputError(
                f"{path}: the arrays differ in their first axis, which counts samples "
                f"({', '.join(f'{key!r} has {count}' for key, count in counts.items())}). "
                "Give each the same count, or save a value that all samples share as a 0-d array."
            )
        self._count = next(iter(counts.values()), 1)
        if self.stored.group:
            self.groups = groups_from_array(self.stored.group, self._count, self.origin)

    def __len__(self) -> int:
        return self._count

    def file(self, index: int) -> Stored:
        return self._path

    def read(self, index: int) -> Item:
        rows = {key: array.row(index) for key, array in self._arrays.items()}
        for key in self._rank_unknown:
            rows[key] = rows[key][None] if self._arrays[key].shape else rows[key]
        return Item(rows[UNNAMED] if list(rows) == [UNNAMED] else rows, group=self.stored_group(index))

    def stored_group(self, index: int) -> Any:
        return self.stored.group.row(index) if self.stored.group else None

    def spare_keys(self) -> list[str]:
        return list(self.stored.spare)


class FolderReader(Reader):
    """A source with one file a sample, so that shapes may differ. `for_hook` is as for StackReader."""

    cheap = True

    def __init__(self, folder: Path, names: Sequence[str], inputs: Sequence[InputSpec], for_hook: bool) -> None:
        super().__init__(str(folder))
        self._folder, self._names, self._inputs, self._for_hook = folder, names, inputs, for_hook

    def __len__(self) -> int:
        return len(self._names)

    def file(self, index: int) -> Path:
        return self._folder / self._names[index]

    def read(self, index: int) -> Item:
        stored = self._open(index)
        values = {key: array.whole() for key, array in stored.inputs.items()}
        inputs = values[UNNAMED] if list(values) == [UNNAMED] else values
        label = plain_label(stored.label.whole()) if stored.label else None
        return Item(inputs, label, self._names[index], group=stored.group.whole() if stored.group else None)

    def stored_group(self, index: int) -> Any:
        group = self._open(index).group
        return group.whole() if group else None

    def spare_keys(self) -> list[str]:
        return list(self._open(0).spare)

    def _open(self, index: int) -> _SortedArrays:
        return _sort_arrays(self.file(index), self._inputs, self._for_hook, stacked=False)


def find_array_files(folder: Path) -> FileIndex:
    names = sorted((name for name in list_files(folder) if name.lower().endswith(SUFFIXES)), key=numeric_order)
    if not names:
        raise InputError(f"{folder} has no .npy or .npz files. Name a folder with one file a sample.")
    return FileIndex(folder, names)


def _sort_arrays(path: Stored, inputs: Sequence[InputSpec], for_hook: bool, stacked: bool) -> _SortedArrays:
    arrays = open_array_file(path)
    single = [key for key, array in arrays.items() if math.prod(array.shape[stacked:]) == 1]
    label, group = label_key(arrays, () if for_hook else inputs), group_key(arrays, inputs)
    try:
        keys = {key: key for key in arrays if key != label} if for_hook else match_keys(arrays, inputs, single)
    except FeedError as error:
        raise InputError(f"{path}: {error}") from error
    fed = {spec.name for spec in inputs} if for_hook else set(keys.values())
    return _SortedArrays(
        {name: arrays[key] for name, key in keys.items()},
        arrays[label] if label else None,
        arrays[group] if group else None,
        {key: arrays[key] for key in single if key != label and key not in fed},
    )
