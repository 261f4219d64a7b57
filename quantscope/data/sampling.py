"""Which evaluated samples are evidence of their own, and which belong together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from quantscope.core import Array
from quantscope.data.dataset import Dataset
from quantscope.data.images import ImageReader
from quantscope.runtime.cache_entry import fingerprint
from quantscope.runtime.files import file_sha256

# What a sample is: new, a copy of an earlier one, or one that also calibrated or tuned.
FRESH, COPY, SEEN = range(3)
# So many fresh samples are worth judging on, even where most were seen.
_ENOUGH_FRESH = 20


@dataclass(frozen=True, eq=False)
class Sampling:
    """Each evaluated sample's standing and group, by position. `groups` index `group_names`, and are empty without."""

    standing: Array
    groups: Array
    group_names: Array

    @classmethod
    def of(cls, dataset: Dataset, others: Sequence[Dataset] = ()) -> Self:
        """`others` are the sets that calibrated or tuned."""
        own, *theirs = _identities([dataset, *others])
        # A hook may change a sample each time that it is read, so its place in the source counts too.
        places = [index for other in others if _is_same_source(dataset, other) for index in other.indices]
        is_seen = np.isin(own, np.concatenate([own[:0], *theirs])) | np.isin(dataset.indices, places)
        alike = _identities([dataset])[0] if dataset.source.arrays and dataset.source.hooks else own
        standing, firsts = np.full(len(dataset), COPY, np.int8), np.unique(alike, return_index=True)[1]
        standing[firsts] = np.where(is_seen[firsts], SEEN, FRESH)
        names, groups = np.unique(np.array(dataset.groups() or [], np.str_), return_inverse=True)
        return cls(standing, groups, names)

    def count(self, standing: int) -> int:
        return int(np.count_nonzero(self.standing == standing))

    @property
    def counts_seen(self) -> bool:
        """Whether too few samples are fresh to stand for the set. The seen ones then give figures, but no pass."""
        return self.count(FRESH) < min(_ENOUGH_FRESH, self.count(SEEN))

    @property
    def counted(self) -> Array:
        """Whether each sample enters the intervals and the rules."""
        return np.asarray(self.standing != COPY if self.counts_seen else self.standing == FRESH)

    def with_fresh(self, *standings: int) -> Self:
        """As if these were fresh too. They cannot earn a pass, but what goes wrong on them is real."""
        return replace(self, standing=np.where(np.isin(self.standing, standings), FRESH, self.standing))

    def reordered(self, positions: Array) -> Self:
        groups = self.groups[positions] if len(self.groups) else self.groups
        return type(self)(self.standing[positions], groups, self.group_names)

    def to_arrays(self, prefix: str = "") -> dict[str, Array]:
        return {f"{prefix}sampling/{key}": values for key, values in vars(self).items()}

    @classmethod
    def from_arrays(cls, details: Mapping[str, Array], prefix: str = "") -> Self | None:
        """None for a result from before samples were told apart."""
        keys = [f"{prefix}sampling/{key}" for key in ("standing", "groups", "group_names")]
        return cls(*(details[key] for key in keys)) if keys[0] in details else None


def _identities(datasets: Sequence[Dataset]) -> list[Array]:
    """Digests that are equal for identical samples. Image files are not decoded, and read only if two share a size."""
    first = datasets[0].source
    if isinstance(first.preprocess, str) and all(
        one.source.arrays and one.source.preprocess == first.preprocess for one in datasets
    ):
        # As they are stored, since the hook may add noise to each.
        stored = ((one.reader.read(index).inputs for index in one.indices) for one in datasets)
        return [np.fromiter((bytes.fromhex(fingerprint(values)) for values in own), "S16") for own in stored]
    if not all(isinstance(dataset.reader, ImageReader) for dataset in datasets):
        return [dataset.content_hashes for dataset in datasets]
    files = [[(file, file.stat().st_size) for file in map(Path, map(one.reader.file, one.indices))] for one in datasets]
    sizes = Counter(size for own in files for _, size in own)
    return [np.array([file_sha256(file) if sizes[size] > 1 else size for file, size in own], "S32") for own in files]


def _is_same_source(first: Dataset, second: Dataset) -> bool:
    """Whether an index means one sample in both. In a folder, a label table could choose other files."""
    ours, theirs = (one.source.python or one.source.arrays for one in (first, second))
    return ours == theirs and (isinstance(ours, str) or bool(ours and ours.is_file()))
