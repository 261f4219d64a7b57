"""Opening the source that a config describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantscope.config.data import Source
from quantscope.config.objects import key_for
from quantscope.core import InputError, InputSpec
from quantscope.data.array_files import SUFFIXES, StoredArray
from quantscope.data.arrays import FolderReader, StackReader, find_array_files
from quantscope.data.classes import Classes, order_warnings, read_classes
from quantscope.data.coco import CocoReader
from quantscope.data.dataset import Dataset
from quantscope.data.folders import FileIndex
from quantscope.data.function import FunctionReader
from quantscope.data.groups import unnamed_group_warnings
from quantscope.data.images import ImageReader, find_images, labels_from_subfolders
from quantscope.data.label_arrays import read_folder_labels, read_ids, read_stack_labels
from quantscope.data.label_table import read_file_table, read_ordered_table
from quantscope.data.labels import (
    Labels,
    SampleList,
    as_text,
    labels_from_array,
    labels_from_folder,
    labels_from_text,
    transcript_labels,
)
from quantscope.data.pairing import SampleIds
from quantscope.data.preprocess import ArraySteps, HookSteps
from quantscope.data.reader import Reader
from quantscope.data.transcripts import read_file_transcripts, read_folder_transcripts, read_ordered_transcripts
from quantscope.runtime.in_memory import InMemory, Stored


def open_source(source: Source, inputs: Sequence[InputSpec]) -> Dataset:
    """The whole set in file order, checked for the faults that are quick to find. `limit` is not applied."""
    dataset = open_unchecked(source, inputs)
    dataset.check()
    return dataset


def open_arrays(
    path: str | Path, inputs: Sequence[InputSpec], labels: str | Path | None = None, text_labels: bool = False
) -> Dataset:
    """`open_source` for a .npy file, a .npz file, a folder of them, or samples in memory."""
    named = {key_for(path): path, "labels": labels}
    places: dict[str, Any] = {key: one if isinstance(one, InMemory) else Path(one) for key, one in named.items() if one}
    source = Source.model_construct(**places, text_labels=text_labels)
    return open_source(source, inputs)


def open_unchecked(source: Source, inputs: Sequence[InputSpec], with_labels: bool = True) -> Dataset:
    """Without labels, as for calibration, a label table only selects files."""
    classes = read_classes(source.classes) if source.classes and with_labels and not source.text_labels else None
    if (source.images or source.coco) and any(spec.is_stepped for spec in inputs):
        raise InputError(
            "With `model.state` a sample is a whole sequence, and an image is one step. Give the frames as `arrays`, "
            "or from a `python` function that returns each clip as [steps, ...]."
        )
    reader: Reader
    if source.coco:
        reader = CocoReader(source.coco, source.images, source.preprocess, inputs)
    elif (
        source.images
        and isinstance(source.labels, Path)
        and source.labels.suffix.lower() == ".json"
        and not source.text_labels
    ):
        reader = CocoReader(source.labels, source.images, source.preprocess, inputs)
    elif source.images:
        reader = _open_images(source.images, source, inputs, classes, with_labels)
    else:
        reader = _open_values(source, inputs, classes, with_labels)
    reader.warnings += order_warnings(reader.labels.classes if reader.labels else None)
    if with_labels and source.optional_labels and reader.label_advice:
        reader.warnings += (f"There are no labels, so metrics that need them are left out. {reader.label_advice}",)
    if any(held.kind != "values" for held in source.objects):
        reader.fed = {}
    reopen = partial(open_unchecked, source, inputs, with_labels)
    return Dataset(reader, tuple(inputs), tuple(range(len(reader))), source, reopen)


def _open_images(
    folder: Path, source: Source, inputs: Sequence[InputSpec], classes: Classes | None, with_labels: bool
) -> Reader:
    files, warnings = find_images(folder)
    listing = _listed_files(files, source, classes, with_labels)
    reader = ImageReader(folder, listing.names or files.names, source.preprocess, inputs)
    # A table chooses the files, so those that cannot be read are not missed.
    reader.warnings = () if listing.names else warnings
    _apply(listing, reader)
    if source.text_labels and reader.labels is None:
        reader.label_advice = "Set `labels` to a table of file and text, or to a folder with a .txt file an image."
    elif with_labels and (source.labels is None or (listing.groups and not listing.labels)):
        try:
            reader.labels = labels_from_subfolders(folder, listing.names or files.names, classes)
        except InputError as error:  # subfolders need not be classes: this matters only if a metric needs labels
            reader.label_advice = str(error)
    elif reader.labels is None:
        reader.label_advice = "Set `labels` to a CSV file with the columns file and label."
    return reader


def _apply(listing: SampleList, reader: Reader) -> None:
    reader.labels = listing.labels
    reader.warnings += listing.warnings
    if listing.groups and listing.groups.known:
        reader.groups = listing.groups


def _listed_files(files: FileIndex, source: Source, classes: Classes | None, with_labels: bool) -> SampleList:
    labels, text = source.labels, source.text_labels
    if isinstance(labels, Path) and not labels.is_dir() and labels.suffix.lower() not in SUFFIXES:
        return read_file_transcripts(labels, files) if text else read_file_table(labels, files, classes, with_labels)
    if labels is None or not with_labels:
        return SampleList()
    if isinstance(labels, Path) and labels.is_dir():
        if text:
            return read_folder_transcripts(labels, files.names)
        return SampleList(labels_from_folder(labels, files.names, classes))
    return read_folder_labels(labels, files, classes, text)


def _open_values(source: Source, inputs: Sequence[InputSpec], classes: Classes | None, with_labels: bool) -> Reader:
    """A source of arrays, from files or from a function."""
    for_hook = isinstance(source.preprocess, str)
    reader: Reader
    if source.arrays is None:
        assert source.python
        reader = FunctionReader(source.python, inputs)
        if with_labels and source.labels:
            _apply(_ordered_listing(reader, {}, source.labels, classes, source.text_labels), reader)
    elif isinstance(source.arrays, Path) and source.arrays.is_dir():
        files = find_array_files(source.arrays)
        listing = _listed_files(files, source, classes, with_labels)
        reader = FolderReader(source.arrays, listing.names or files.names, inputs, for_hook)
        _apply(listing, reader)
    else:
        reader = stack = StackReader(source.arrays, inputs, for_hook)
        if with_labels:
            _apply(_stack_listing(stack, source.labels, classes, source.text_labels), reader)
    if not len(reader):
        raise InputError(f"{reader.origin} has no samples. Add some.")
    if with_labels and not reader.groups.known:
        reader.warnings += unnamed_group_warnings(reader.spare_keys(), Path(reader.origin).name)
    if reader.labels is None:
        if with_labels and reader.read(0).label is not None:
            reader.labels = _own_labels(reader, classes, source.text_labels)
        else:
            reader.label_advice = f"Add them to {reader.origin} under the key 'label'."
    if isinstance(source.preprocess, str):
        reader.steps, reader.cheap = HookSteps(source.preprocess), False
    elif source.preprocess:
        reader.steps = ArraySteps(source.preprocess, inputs)
    return reader


def _ordered_listing(
    reader: Reader, spare: Mapping[str, StoredArray], path: Stored, classes: Classes | None, text: bool
) -> SampleList:
    """For samples that have an order, and perhaps ids among their `spare` arrays, but no files of their own."""
    samples = SampleIds(reader.origin, len(reader), read_ids(spare, len(reader)))
    if isinstance(path, Path) and path.is_dir():
        raise InputError(
            f"The samples in {reader.origin} have no names to find in {path}. Give the labels as an array."
        )
    if isinstance(path, InMemory) or path.suffix.lower() in SUFFIXES:
        return read_stack_labels(path, samples, classes, text)
    return read_ordered_transcripts(path, samples) if text else read_ordered_table(path, samples, classes)


def _stack_listing(stack: StackReader, path: Stored | None, classes: Classes | None, text: bool) -> SampleList:
    listing = _ordered_listing(stack, stack.stored.spare, path, classes, text) if path else SampleList()
    if listing.labels is None and stack.stored.label:
        return replace(listing, labels=labels_from_array(stack.stored.label, len(stack), stack.origin, classes, text))
    return listing


def _own_labels(reader: Reader, classes: Classes | None, text: bool) -> Labels:
    """For samples that carry their own labels. Names are gathered now, since their ids may depend on all of them."""

    def place(index: int) -> str:
        return f"{reader.origin}, sample {index}"

    if not isinstance(reader.read(0).label, str | bytes):
        return Labels(None, classes)
    texts = []
    for index in range(len(reader)):
        if not isinstance(label := reader.read(index).label, str | bytes):
            raise InputError(f"{place(index)}: the label is {label!r}, but the first is a name. Give each a name.")
        texts.append(as_text(label))
    return transcript_labels(texts) if text else labels_from_text(texts, place, classes)
