"""An ordered subset of a source, fitted to a model's inputs."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from quantscope.config.data import Source
from quantscope.core import Array, InputError, InputSpec, Sample
from quantscope.core.sample import sample_id
from quantscope.data.classes import Classes
from quantscope.data.feeds import FeedError, build_feed
from quantscope.data.reader import Reader
from quantscope.data.sequences import build_sequence
from quantscope.runtime.cache_entry import fingerprint
from quantscope.runtime.files import FileHashes, stamp
from quantscope.runtime.hooks import hook_files


@dataclass(frozen=True, eq=False)
class Dataset:
    """An ordered subset of a source, decoded and validated at each read. `indices` are positions in the source."""

    reader: Reader
    inputs: tuple[InputSpec, ...]
    indices: tuple[int, ...]
    source: Source
    # Opens the whole source again, for a cluster's worker.
    reopen: Callable[[], "Dataset"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.reopen, self.indices, self._witness())

    def _witness(self) -> str:
        """What another machine must see too, for its samples to be these."""
        files = [(str(path), stamp(path).size, stamp(path).modified_ns) for path in self.files()]
        return fingerprint(len(self.reader), files, [sample.inputs for sample in self.take(1)])

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Sample]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: int) -> Sample:
        index = self.indices[position]
        item = self.reader.read(index)
        if self.reader.steps:
            item = self.reader.steps(item, index)
        labels = self.reader.labels
        label = labels.read(index) if labels and labels.read else item.label
        place = f"{self.reader.origin}, sample {sample_id(index, item.name)}"
        if self.labelled and label is None:
            raise InputError(f"{place}: it has no label, but others do. Add it.")
        try:
            if any(spec.is_stepped for spec in self.inputs):
                feed, repeats, steps = build_sequence(item.inputs, self.inputs)
            else:
                (feed, repeats), steps = build_feed(item.inputs, self.inputs), None
        except FeedError as error:
            raise InputError(f"{place}: {error}") from error
        group = self.reader.groups.note(index, item.group, place)
        sample = Sample(feed, label, index, item.name, item.meta, repeats, group, steps)
        if self.reader.fed is not None and index not in self.reader.fed:
            self.reader.fed[index] = content_hash(sample)
        return sample

    def fed_hashes(self) -> list[bytes] | None:
        """For samples that come from code in memory, the hash of each as it was first read."""
        if (fed := self.reader.fed) is None:
            return None
        return [fed.get(index) or content_hash(self[position]) for position, index in enumerate(self.indices)]

    def take(self, count: int | None) -> Self:
        """The first `count` samples; all of them if there are fewer, or for None."""
        return replace(self, indices=self.indices[:count])

    def select(self, positions: Iterable[int]) -> Self:
        """The samples at these positions, in this order."""
        return replace(self, indices=tuple(self.indices[position] for position in positions))

    @property
    def labelled(self) -> bool:
        return self.reader.label_advice is None

    @property
    def classes(self) -> Classes | None:
        return self.reader.labels.classes if self.reader.labels else None

    def names_by_class(self) -> dict[int, str]:
        """By the ids that metrics use, which for COCO are the categories' own."""
        if not self.classes:
            return {}
        ids = self[0].meta.get("category_ids") or range(len(self.classes.names))
        return dict(zip(ids, self.classes.names, strict=False))

    def listed_labels(self) -> Sequence[tuple[int, Any]]:
        """Each sample's index and label, where the labels are known without reading samples; else nothing."""
        labels = self.reader.labels
        if labels is None or labels.read is None or not labels.scalar:
            return []
        return [(index, labels.read(index)) for index in self.indices]

    def groups(self) -> list[str] | None:
        """Each sample's group, or None if the source has none. Samples are read only where nothing else tells."""
        groups = []
        for position, index in enumerate(self.indices):
            if index in self.reader.groups.known:
                group = self.reader.groups.known[index]
            elif (stored := self.reader.stored_group(index)) is not None:
                group = self.reader.groups.note(index, stored, f"{self.reader.origin}, sample {index}")
            else:
                group = self[position].group
            if group is None:  # then none has one, or reading the one that has is an error
                return None
            groups.append(group)
        return groups or None

    def files(self) -> list[Path]:
        """Every file that these samples depend on, sorted."""
        side_files = (self.source.coco, self.source.labels, self.source.classes, *hook_files(self.source.hooks))
        files = {file for file in side_files if isinstance(file, Path) and file.is_file()}
        files.update(file for file in map(self.reader.file, self.indices) if isinstance(file, Path))
        if self.reader.labels and self.reader.labels.files:
            files.update(self.reader.labels.files[index] for index in self.indices)
        return sorted(files)

    def cache_key(self, hashes: FileHashes) -> str | None:
        """A fingerprint of all that the samples depend on; None where that cannot be known."""
        if None in (objects := [hashes.of_object(held) for held in self.source.objects]):
            return None
        key = fingerprint(self.source.model_dump_json(exclude={"limit"}), objects, np.array(self.indices), self.classes)
        if not self.source.hooks:
            # Class ids, and a file's place in the order, depend on other files than those in use.
            order = "\0".join(str(self.reader.file(index)) for index in self.indices)
            files = [(str(path), hashes[path]) for path in self.files()]
            return fingerprint(key, files, order, repr(self.listed_labels()), self.groups())
        # A hook may read anything, so only its results can vouch for it, and only a list is quick to read.
        if not self.reader.cheap:
            return None
        for sample in self:
            try:
                key = fingerprint(key, sample)
            except TypeError:  # a label is an object of the user's own
                return None
        return key

    def check(self) -> None:
        """Raise InputError for any fault that is quick to find, so that it does not end a long run."""
        for index in sorted(self.indices):
            self.reader.inspect(index)
        _ = (self if self.reader.cheap else self.take(1)).content_hashes  # which reads them

    @cached_property
    def content_hashes(self) -> Array:
        """Each sample's, from one reading in the source's order."""
        hashes = np.zeros(len(self), "S16")
        for position in np.argsort(self.indices).tolist():
            hashes[position] = content_hash(self[position])
        return hashes


def content_hash(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for array in sample.inputs.values():
        digest.update(str(array.shape).encode())
        digest.update(str(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.digest()


def _reopened(reopen: Callable[[], Dataset], indices: tuple[int, ...], witness: str) -> Dataset:
    advice = "Put the data and hooks on a file system that all machines share under the same path."
    try:
        dataset = replace(reopen(), indices=indices)
        is_same = max(indices, default=0) < len(dataset.reader) and dataset._witness() == witness
    except (InputError, OSError) as error:
        raise InputError(f"A worker cannot open the data: {error} {advice}") from error
    if not is_same:
        raise InputError(f"A worker finds other data in {dataset.reader.origin} than this machine does. {advice}")
    return dataset
