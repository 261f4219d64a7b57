"""Labels in a .npy or .npz file of their own, paired with the samples of an array file or a folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantscope.core import InputError, first_repeated, numeric_order
from quantscope.data.array_files import StoredArray, open_array_file
from quantscope.data.classes import Classes
from quantscope.data.folders import FileIndex
from quantscope.data.groups import Groups, groups_from_array, unnamed_group_warnings
from quantscope.data.keys import GROUP_KEYS, NAME_KEYS, SAMPLE_KEYS, find_key, fold_key
from quantscope.data.labels import SampleList, as_text, label_array, labels_from_array
from quantscope.data.pairing import IdColumn, SampleIds, pair_rows
from quantscope.runtime.in_memory import Stored


def read_ids(arrays: Mapping[str, StoredArray], count: int) -> dict[str, list[str]]:
    """The arrays that give each sample a name or number, as text."""
    return {
        key: [as_text(own) if isinstance(own, bytes | str) else str(own) for own in array.whole().ravel().tolist()]
        for key, array in arrays.items()
        if fold_key(key) in SAMPLE_KEYS and array.shape[:1] == (count,) and array.size == count
    }


def read_stack_labels(path: Stored, samples: SampleIds, classes: Classes | None, text: bool) -> SampleList:
    listing, ids = _read(path, samples.count, classes, text)
    rows, warnings = pair_rows(path, [IdColumn(f"the array {key!r}", key, own) for key, own in ids.items()], samples)
    return replace(_reordered(listing, rows, path), warnings=listing.warnings + warnings)


def read_folder_labels(path: Stored, files: FileIndex, classes: Classes | None, text: bool) -> SampleList:
    """By an array of file names if there is one, and else in the order of the names, where that means one thing."""
    listing, ids = _read(path, len(files.names), classes, text)
    for key, written in ids.items():
        if 2 * sum(bool(files.find(name)) for name in written) > len(written):
            names = [files.require(name, f"{path}, {key}[{row}]") for row, name in enumerate(written)]
            if repeated := first_repeated(names):
                raise InputError(f"{path}: the array {key!r} has {repeated} twice. List each file once.")
            return replace(listing, names=names)
    fix = "Give the labels as a table of file,label, or in a .npz file with the files' names as the array 'filename'."
    for other in _usual_orders(files.names):
        rows = {name: row for row, name in enumerate(other)}
        for row, name in enumerate(files.names):
            if not _are_alike(listing, row, rows[name]):
                raise InputError(
                    f"{path} does not say which file each label is for, and the order of the files in {files.folder} "
                    f"is ambiguous: label {row} is for {name} or {other[row]}, as the names are sorted. {fix}"
                )
    warning = (
        f"{path.name} names no files, so its labels are paired with those of {files.folder.name} in sorted order, "
        f"which is not that of os.listdir or glob. {fix}"
    )
    return replace(listing, warnings=(*listing.warnings, warning))


def _usual_orders(names: list[str]) -> list[list[str]]:
    """As Python, shells and file managers sort: by letters or numbers, with or without case, and folder by folder."""
    return [
        sorted(names, key=lambda name: [order(case(part)) for part in split(name)])
        for order in (list, numeric_order)
        for case in (str, str.casefold)
        for split in (lambda name: [name], lambda name: name.split("/"))
    ]


def _are_alike(listing: SampleList, row: int, other: int) -> bool:
    labels, groups = listing.labels, listing.groups.known if listing.groups else {}
    same_label = labels is None or (labels.scalar and labels.read and labels.read(row) == labels.read(other))
    return row == other or bool(same_label and groups.get(row) == groups.get(other))


def _read(path: Stored, count: int, classes: Classes | None, text: bool) -> tuple[SampleList, dict[str, list[str]]]:
    arrays = open_array_file(path)
    key = find_key(arrays, GROUP_KEYS)
    warnings = unnamed_group_warnings(arrays, path.name) if len(arrays) > 1 else ()
    groups = groups_from_array(arrays.pop(key), count, str(path)) if key else None
    # Names that repeat are those of classes, and an array on its own is the labels whatever its key.
    ids = {
        key: own
        for key, own in read_ids(arrays, count).items()
        if fold_key(key) not in NAME_KEYS or not first_repeated(own)
    }
    ids = ids if len(arrays) > 1 or groups else {}
    rest = {key: array for key, array in arrays.items() if key not in ids}
    if not rest and not groups:
        raise InputError(f"{path} holds the arrays {', '.join(arrays)}. Name the one with the labels 'label'.")
    labels = labels_from_array(label_array(path, rest), count, str(path), classes, text) if rest else None
    return SampleList(labels, groups, warnings), ids


def _reordered(listing: SampleList, rows: Sequence[int], path: Stored) -> SampleList:
    labels, groups = listing.labels, listing.groups
    if labels and (read := labels.read):
        labels = replace(labels, read=lambda index: read(rows[index]))
    if groups:
        groups = Groups.listed(map(groups.known.get, rows), lambda index: f"{path}, sample {rows[index]}")
    return replace(listing, labels=labels, groups=groups)
