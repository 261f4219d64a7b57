"""Labels that are kept apart from the samples, and turning written labels into values."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantscope.core import Array, InputError
from quantscope.data.array_files import SUFFIXES, StoredArray, open_array_file
from quantscope.data.classes import Classes, fold_name
from quantscope.data.feeds import LABEL_KEYS
from quantscope.data.folders import list_files
from quantscope.data.groups import Groups
from quantscope.data.pixels import IMAGE_SUFFIXES, read_label_image
from quantscope.runtime.in_memory import Stored

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Labels:
    """A source's labels. `read` takes a sample's index, and is None where each sample carries its own label.

    `scalar` labels are single numbers or texts in memory. `files`, if any, has one label file a sample.
    """

    read: Callable[[int], Any] | None
    classes: Classes | None = None
    scalar: bool = False
    files: Sequence[Path] = ()


@dataclass(frozen=True)
class SampleList:
    """What a source's `labels` says of its samples. `names` are the files that it chooses, in its order, if it does."""

    labels: Labels | None = None
    groups: Groups | None = None
    warnings: tuple[str, ...] = ()
    names: list[str] | None = None


def parse_number(text: str) -> int | float | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text)):
        return None
    return int(number) if number.is_integer() else number


def labels_from_text(texts: Sequence[str], place: Callable[[int], str], classes: Classes | None) -> Labels:
    """Numbers stand for themselves, and names for their class ids. `place` says where label i is written."""
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    first_use = {text: index for index, text in reversed(list(enumerate(texts)))}
    numbers = {text: parse_number(text) for text in first_use}
    names = sorted((text for text, number in numbers.items() if number is None), key=first_use.__getitem__)
    values: dict[str, Any] = dict(numbers)
    if classes and classes.as_written and names and set(names) <= set(classes.as_written.names):
        classes = classes.as_written
    if classes is None and names:
        classes = _alphabetical(names, len(numbers), lambda name: place(first_use[name]))
    # A label such as "7" is a name, not an id, where the classes file lists it and is needed to read the others.
    if classes and (names or all(parse_number(name) is not None for name in classes.names)):
        for text in sorted(first_use, key=first_use.__getitem__):
            if numbers[text] is None or text in classes.names or not names:
                values[text] = classes.id_of(text, place(first_use[text]))
    return Labels([values[text] for text in texts].__getitem__, classes, scalar=True)


def transcript_labels(texts: Sequence[str], files: Sequence[Path] = ()) -> Labels:
    """Text as it is written: 007 stays 007. A tab or a no-break space is a space, as no model tells them apart."""
    return Labels([re.sub(r"\s", " ", text).strip() for text in texts].__getitem__, scalar=True, files=files)


def labels_from_array(stored: StoredArray, count: int, origin: str, classes: Classes | None, text: bool) -> Labels:
    """With `text`, strings are transcripts and not class names."""
    if stored.shape[:1] != (count,):
        raise InputError(
            f"{origin}: the labels have shape {list(stored.shape)}, but there are {count} samples. "
            "Give one label a sample, along the first axis."
        )
    if stored.size != count:
        return Labels(stored.row, classes)
    values = stored.whole().reshape(count)
    if values.dtype.kind in "US":
        texts = [as_text(value) for value in values.tolist()]
        if text:
            return transcript_labels(texts)
        return labels_from_text(texts, lambda index: f"{origin}, sample {index}", classes)
    return Labels(values.tolist().__getitem__, classes, scalar=True)


def labels_from_folder(folder: Path, names: Sequence[str], classes: Classes | None) -> Labels:
    """For each sample's file, the image or array in `folder` that has the same path apart from its extension."""
    by_stem: dict[str, list[str]] = {}
    for name in list_files(folder):
        if name.lower().endswith(IMAGE_SUFFIXES + SUFFIXES):
            by_stem.setdefault(name.rpartition(".")[0], []).append(name)
    files = []
    for name in names:
        stem = name.rpartition(".")[0]
        matches = by_stem.get(stem, [])
        if len(matches) != 1:
            found = " and ".join(matches) or "none"
            raise InputError(f"{folder} needs exactly one label file for {name}, such as {stem}.png, but has {found}.")
        files.append(folder / matches[0])
    return labels_from_files(files, classes)


def labels_from_files(files: Sequence[Path], classes: Classes | None) -> Labels:
    def read(index: int) -> Array:
        path = files[index]
        return (
            label_array(path, open_array_file(path)).whole()
            if path.suffix.lower() in SUFFIXES
            else read_label_image(path)
        )

    return Labels(read, classes, files=files)


def as_text(name: str | bytes) -> str:
    return (name.decode(errors="replace") if isinstance(name, bytes) else name).strip()


def plain_label(label: Any) -> Any:
    """A label with one element as a Python number or string; any other as it is."""
    return label.item() if isinstance(label, np.ndarray | np.generic) and label.size == 1 else label


def label_array(path: Stored, arrays: Mapping[str, StoredArray]) -> StoredArray:
    keys = [key for key in LABEL_KEYS if key in arrays] or list(arrays)
    if len(keys) > 1:
        raise InputError(f"{path} holds the arrays {', '.join(arrays)}. Name the one with the labels 'label'.")
    return arrays[keys[0]]


def _alphabetical(names: list[str], distinct_labels: int, place: Callable[[str], str]) -> Classes:
    fix = "Correct it, or list the class names in the model's order in a file and name it as `classes`."
    if len(names) < distinct_labels:
        raise InputError(f"{place(names[0])}: the label {names[0]!r} is a name, but others are numbers. {fix}")
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(fold_name(name).rstrip(".,;") or name, name)) != name:
            raise InputError(f"{place(name)}: the label {name!r} is also written {other!r}. {fix}")
    return Classes(tuple(sorted(names)))
