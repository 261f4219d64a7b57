"""Remembers work on arrays and distributions, which cannot be hashed, for as long as plans are made from them."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Memo:
    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[object, Any]] = {}

    def call(self, function: Callable[..., Result], subject: object, *settings: Hashable) -> Result:
        """`function(subject, *settings)`, computed once for this very `subject`, which must never change."""
        key = function, id(subject), settings
        if key not in self._results:
            # Holding the subject keeps its id from being used again.
            self._results[key] = subject, function(subject, *settings)
        result: Result = self._results[key][1]
        return result
