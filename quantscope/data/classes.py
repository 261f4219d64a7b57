"""Class names and their ids."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from quantscope.core import InputError, nearest, numeric_order, parse_json, read_text
from quantscope.runtime.in_memory import InMemory, Stored, as_numpy

_NUMBERED_LINE = re.compile(r"(\d+)\s*[\s:,;]\s*(\S.*)")
_SYNSET = re.compile(r"(n\d{8})\s+(.*)")
_MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Classes:
    """The class names, by id. `file` is None where the ids are just the alphabetical order of the labels.

    `as_written` reads lines such as "1 poor" as whole names, for labels that are written so too.
    """

    names: tuple[str, ...]
    file: Stored | None = None
    as_written: "Classes | None" = None

    def id_of(self, name: str, place: str) -> int:
        """The id of a name: as written, else apart from case and underscores, else as a synonym or WordNet id."""
        exact, folded, synonyms = self._lookup
        ids = exact.get(name) or folded.get(fold_name(name)) or synonyms.get(fold_name(name))
        if not ids:
            raise InputError(
                f"{place}: the label {name!r} is not in {self.file}. Did you mean {nearest(name, self.names)!r}?"
            )
        if len(ids) > 1:
            raise InputError(
                f"{place}: the label {name!r} could be class {ids[0]} or {ids[1]} of {self.file}. "
                "Write the class id instead, or make the names unique."
            )
        return ids[0]

    @cached_property
    def _lookup(self) -> tuple[dict[str, list[int]], ...]:
        exact: dict[str, list[int]] = {}
        folded: dict[str, list[int]] = {}
        synonyms: dict[str, list[int]] = {}
        for class_id, name in enumerate(self.names):
            exact.setdefault(name, []).append(class_id)
            folded.setdefault(fold_name(name), []).append(class_id)
            parts = synset.groups() if (synset := _SYNSET.fullmatch(name)) else (name,)
            for synonym in {fold_name(part) for part in (*parts, *parts[-1].split(","))}:
                synonyms.setdefault(synonym, []).append(class_id)
        return exact, folded, synonyms


def order_warnings(classes: Classes | None) -> tuple[str, ...]:
    """A warning where ids come from sorting names with numbers, which people and programs do differently."""
    if classes is None or classes.file:
        return ()
    return tuple(
        f"Class names are numbered in alphabetical order, which puts {first!r} before {second!r}. "
        "List them in the model's order in a file, and name it as `classes`."
        for first, second in pairwise(classes.names)
        if numeric_order(first) > numeric_order(second)
    )[:1]


def fold_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def read_classes(path: Stored) -> Classes:
    """One name a line, perhaps after its id; or JSON: a list, a mapping either way, or a config with `id2label`."""
    if isinstance(path, InMemory):
        listed = as_numpy(path.value, path)
        if listed.ndim != 1 or not listed.size:
            raise InputError(f"{path} is not a list of names. Give one name a class, in the model's order.")
        return Classes(tuple(map(str, listed)), path)
    text = read_text(path)
    pairs = _from_json(text, path) if path.suffix.lower() == ".json" else _from_lines(text, path)
    names = dict(pairs)
    if not names or len(names) < len(pairs) or not 0 <= min(names) <= max(names) < _MAX_CLASSES:
        raise InputError(f"{path} has no classes, or ids that repeat or are out of range. List each class once.")
    lines = tuple(line.strip() for line in text.split("\n") if line.strip())
    as_written = Classes(lines, path) if all(map(_NUMBERED_LINE.fullmatch, lines)) else None
    return Classes(tuple(names.get(class_id, str(class_id)) for class_id in range(max(names) + 1)), path, as_written)


def _from_lines(text: str, path: Path) -> list[tuple[int, str]]:
    lines = [line.strip() for line in text.strip().split("\n")]
    numbered = [_NUMBERED_LINE.fullmatch(line) for line in lines if line]
    if all(numbered):
        pairs = [(int(match[1]), match[2].strip("\"'")) for match in numbered if match]
        # Names such as "20 km/h" also start with a number, but ids count up from 0 or 1.
        counts_up = sorted(class_id for class_id, _ in pairs) in (
            list(range(len(pairs))),
            list(range(1, len(pairs) + 1)),
        )
        # So do "1 star" and "2 stars", where only the number tells the classes apart.
        if counts_up and 2 * len({fold_name(name).removesuffix("s") for _, name in pairs}) > len(pairs):
            return pairs
    if "" in lines:
        line = text[: len(text) - len(text.lstrip())].count("\n") + lines.index("") + 1
        raise InputError(f"{path}, line {line}: an empty line makes later class ids unclear. Remove it or name it.")
    return [(class_id, line.strip('"')) for class_id, line in enumerate(lines)]


def _from_json(text: str, path: Path) -> list[tuple[int, str]]:
    content = parse_json(text, path)
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return list(enumerate(content))
    if isinstance(content, dict) and all(isinstance(class_id, int) for class_id in content.values()):
        return [(class_id, name) for name, class_id in content.items()]
    if isinstance(content, dict) and all(key.isdecimal() for key in content):
        return [
            (int(key), " ".join(map(str, name)) if isinstance(name, list) else str(name))
            for key, name in content.items()
        ]
    raise InputError(f'{path} is not a list of class names. Write it as ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.')
