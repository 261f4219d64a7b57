"""A scheme's keys as a user would write them."""

from collections.abc import Mapping
from typing import Any

_SELECTORS = ("match", "op")


def short_form(value: Any) -> Any:
    """With nothing that is unset, a method by its name, and a rule's selectors first."""
    if isinstance(value, list | tuple):
        return [short_form(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    keys = sorted((key for key in value if value[key] is not None), key=lambda key: key not in _SELECTORS)
    return value["method"] if keys == ["method"] else {key: short_form(value[key]) for key in keys}
