"""YAML as people write it, parsed to plain values with the line of each."""

import re
from contextlib import suppress
from typing import Any, TypeAlias

import yaml

from quantscope.core import InputError

Location: TypeAlias = tuple[str | int, ...]

MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_CHARACTERS = 2**28

_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep, or an alias contains itself"
_TOO_MANY = f"there are more than {MAX_VALUES:,} values once aliases are expanded. Use fewer"
_TOO_LONG = f"there are more than {MAX_CHARACTERS:,} characters once aliases are expanded. Use fewer"
_MERGE = "tag:yaml.org,2002:merge"
_INTEGER = re.compile(r"[-+]?\d+(_\d{3})*")
_FLOAT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
# A line that ends with a value in braces, then a deeper indentation.
_BRACES_ABOVE = re.compile(r"^( *)[^\s#].*: +\{.*\} *(#.*)?\r?\n(\s*(#.*)?\n)?\1 +\Z", re.MULTILINE)
# These keys take a layer's name, which may be spelled 007 or 1.10.
_NAME_KEYS = ("match", "layers", "outputs")
_WORDS: dict[str, Any] = {"true": True, "false": False, "null": None, "~": None, "": None}


def parse_yaml(text: str, origin: str) -> tuple[Any, dict[Location, int]]:
    """The value in `text`, and the line of each key and item. `origin` starts any error message."""
    try:
        root = _compose(text, origin)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: this is not valid YAML: {error.problem}. {_advice(error, text)}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: this is not a YAML text file ({str(error).splitlines()[0]}).") from error
    reader = _NodeReader(origin)
    return (None if root is None else reader.read(root, ())), reader.lines


def _compose(text: str, origin: str) -> Any:
    # libyaml is ten times as fast, but refuses `{range:[0, 1]}`, and its errors do not name the character.
    if yaml.__with_libyaml__:
        with suppress(yaml.YAMLError, UnicodeError):
            return _compose_within_limits(text, origin, yaml.CSafeLoader)
    return _compose_within_limits(text, origin, yaml.SafeLoader)


def _compose_within_limits(text: str, origin: str, loader: Any) -> Any:
    """A first pass builds nothing: nodes take 600 bytes each, and deep nesting overflows libyaml's stack."""
    depth = nodes = 0
    for event in yaml.parse(text, loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        nodes += isinstance(event, yaml.NodeEvent)
        if depth > MAX_DEPTH + 1 or nodes > 2 * MAX_VALUES:  # each value may have a key
            raise _error(origin, event, _TOO_DEEP if depth > MAX_DEPTH + 1 else _TOO_MANY)
    return yaml.compose(text, loader)


def _error(origin: str, place: Any, problem: str) -> InputError:
    return InputError(f"{origin}, line {place.start_mark.line + 1}: {problem}.")


def _advice(error: yaml.MarkedYAMLError, text: str) -> str:
    start, found = (text[mark.index :][:1] if mark else "" for mark in (error.context_mark, error.problem_mark))
    if "\xa0" in text:
        line = text.count("\n", 0, text.index("\xa0")) + 1
        return f"Line {line} has a non-breaking space, as text copied from a web page may. Type a plain one."
    if found == "`":
        return "Remove the ``` lines that came with copying it."
    if found == "\t":
        return "Indent with spaces, not tabs."
    if (start or found) == "*":
        return 'Put a glob that starts with * in quotes, as in "*".'
    if start == '"' and error.problem_mark and "\\" in text[: error.problem_mark.index][-2:]:
        return "Write a Windows path with forward slashes, or in single quotes."
    if error.problem_mark and _BRACES_ABOVE.search(text[: error.problem_mark.index][-500:]):
        return "Lines cannot be added under a value in braces. Take the braces away, and write one key a line."
    if error.context_mark:
        return f"Check the indentation, brackets and quotes from line {error.context_mark.line + 1} on."
    return "Check the indentation, and put values that contain `: ` in quotes."


class _NodeReader:
    """A walk from nodes to values, by YAML 1.2: `1e-3` is a number, `010` is ten, and `no` or `12:30` is text."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.lines: dict[Location, int] = {}
        self.values_read = self.characters_read = 0

    def read(self, node: yaml.Node, location: Location) -> Any:
        self._count(node, len(location))
        self.lines.setdefault(location, node.start_mark.line + 1)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise _error(self.origin, node, f"the tag {node.tag} is not supported. Write a plain value")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*location, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            pairs = self._pairs(node, len(location))
            self.lines.update({(*location, name): key.start_mark.line + 1 for name, (key, _) in pairs.items()})
            return {name: self.read(value, (*location, name)) for name, (_, value) in pairs.items()}
        assert isinstance(node, yaml.ScalarNode)
        is_name = bool(location) and location[-1] in _NAME_KEYS and node.value not in ("", "null")
        return node.value if node.style or is_name else _plain_scalar(node.value)

    def _pairs(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise _error(self.origin, node, "`<<` merges mappings only")
        sources: list[yaml.Node] = []
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif not isinstance(key, yaml.ScalarNode):
                raise _error(self.origin, key, "a key must be plain text")
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                problem = f"the key {key.value!r} is already set on line {first}. Keep one of the two"
                raise _error(self.origin, key, problem)
            else:
                own[key.value] = key, value
                self.characters_read += len(key.value)
        merged = (self._pairs(source, depth + 1) for source in reversed(sources))
        return {name: pair for pairs in (*merged, own) for name, pair in pairs.items()}

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.values_read += 1
        self.characters_read += len(node.value)
        if depth > MAX_DEPTH:
            raise _error(self.origin, node, _TOO_DEEP)
        if self.values_read > MAX_VALUES or self.characters_read > MAX_CHARACTERS:
            raise _error(self.origin, node, _TOO_MANY if self.values_read > MAX_VALUES else _TOO_LONG)


def _plain_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
