"""The group of each sample: the video, speaker or site whose samples are not independent of one another."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from quantscope.core import InputError
from quantscope.data.array_files import StoredArray
from quantscope.data.classes import fold_name
from quantscope.data.keys import GROUP_KEYS, GROUP_LIKE_KEYS, find_key

# What pandas, R, databases and spreadsheets write for a missing value.
_MISSING = ("", "nan", "NaN", "None", "<NA>", "NA", "N/A", "n/a", "#N/A", "NULL", "null")
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")


class Groups:
    """The groups of the samples that have been listed or read so far, each checked against those before it."""

    def __init__(self) -> None:
        self.known: dict[int, str | None] = {}
        self._first_places: dict[bool, str] = {}  # by whether that sample has a group
        self._spellings: dict[str, str] = {}

    @classmethod
    def listed(cls, values: Iterable[Any], place: Callable[[int], str]) -> Self:
        groups = cls()
        for index, value in enumerate(values):
            groups.note(index, value, place(index))
        return groups if any(groups.known.values()) else cls()

    def note(self, index: int, value: Any, place: str) -> str | None:
        """The sample's group as text, given what it carries itself, which is None if it is listed elsewhere."""
        group, listed = _as_text(value, place), self.known.get(index)
        if listed is not None:
            if group not in (None, listed):
                raise InputError(f"{place}: it is given the groups {listed!r} and {group!r}. Give its group once.")
            return listed
        self._first_places.setdefault(group is not None, place)
        if len(self._first_places) > 1:
            raise InputError(
                f"{self._first_places[False]}: the group is missing, but others have one. "
                "Add it; a sample that belongs with no other gets a group of its own."
            )
        if group is not None:
            folded = group.lstrip("0") if group.isdecimal() else fold_name(group)
            if (other := self._spellings.setdefault(folded, group)) != group:
                raise InputError(f"{place}: the group {group!r} is also written {other!r}. Write it one way.")
        self.known[index] = group
        return group


def groups_from_array(stored: StoredArray, count: int, origin: str) -> Groups:
    if stored.shape and (stored.shape[0], stored.size) != (count, count):
        raise InputError(
            f"{origin}: the groups have shape {list(stored.shape)}, but there are {count} samples. "
            "Give one name or whole number a sample."
        )
    values = np.broadcast_to(stored.whole().reshape(-1), count).tolist()
    return Groups.listed(values, lambda index: f"{origin}, sample {index}")


def unnamed_group_warnings(keys: Iterable[Any], origin: str) -> tuple[str, ...]:
    """A warning if one of a source's spare columns or keys seems to hold groups, and none is named so."""
    keys = list(keys)
    if find_key(keys, GROUP_KEYS) or (key := find_key(keys, GROUP_LIKE_KEYS)) is None:
        return ()
    return (
        f"{key!r} in {origin} is not used, so samples that share it count as independent, "
        "which makes intervals too narrow. Rename it 'group'.",
    )


def _as_text(value: Any, place: str) -> str | None:
    if value is None:
        return None
    if hasattr(value, "__array__") and np.asarray(value).size == 1:
        value = np.asarray(value).item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFC", str(value)).strip()
    if text in _MISSING:
        return None
    if not isinstance(value, str | int):
        shown = f"an array of shape {list(value.shape)}" if isinstance(value, np.ndarray) else text
        raise InputError(f"{place}: the group is {shown}. Give each sample one name or whole number.")
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text
