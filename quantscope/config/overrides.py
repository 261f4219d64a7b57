"""Which settings of a run are not those that its config has written."""

import json
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

from quantscope.config.root import Config, document_of
from quantscope.core import InputError

# These change no figure.
_WITHOUT_EFFECT = ("output", "cache")


class SettingChange(NamedTuple):
    """A dotted key with its two values as JSON. None is a value that is not set."""

    key: str
    before: str | None
    after: str | None


def overridden(
    source: str | PathLike[str] | Mapping[str, Any] | Config, overrides: Sequence[str]
) -> list[SettingChange]:
    """What `load_config` makes differently for the overrides. One that repeats a value or a default is no change."""
    if not overrides:
        return []
    written = document_of(source)
    documents = written, written.override(overrides)
    try:
        before, after = (one.validate(Config, check_paths=False).model_dump(mode="json") for one in documents)
    except InputError:  # only the overrides make it whole
        before, after = (one.values for one in documents)
    return [change for change in changes(before, after) if change.key not in _WITHOUT_EFFECT]


def changes(before: Any, after: Any, key: str = "") -> Iterator[SettingChange]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for name in {**before, **after}:
            yield from changes(before.get(name), after.get(name), f"{key}.{name}" if key else str(name))
    elif before != after:
        yield SettingChange(key, _text(before), _text(after))


def _text(value: Any) -> str | None:
    return None if value is None else json.dumps(_without_unset(value), ensure_ascii=False, default=str)


def _without_unset(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_unset(inner) for key, inner in value.items() if inner is not None}
    return [_without_unset(inner) for inner in value] if isinstance(value, list) else value
