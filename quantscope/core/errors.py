"""The errors that end a command, each with its exit code."""

import difflib
from collections.abc import Iterable


class QuantscopeError(Exception):
    """A failure whose message names its cause and its fix, so that no traceback is needed."""

    exit_code = 4


class InputError(QuantscopeError):
    """A fault in a config, model, data file or hook."""

    exit_code = 2


class EngineError(QuantscopeError):
    """A failure of an engine, or of quantscope itself, on valid input."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` most likely meant; None only if there are no names."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1, cutoff=0)
    return by_lower_case[matches[0]] if matches else None


def one_line(text: object, longest: int | None = None) -> str:
    """What a library or a tool said, to go inside a message."""
    return " ".join(str(text).split())[:longest]


def cause_of(error: BaseException, longest: int | None = None) -> str:
    """An error that is not ours, by its type and its text, without a full stop."""
    return f"{type(error).__name__}: {one_line(error, longest)}".rstrip(":. ")


def unreadable(path: object, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


def install_advice(extra: str) -> str:
    return f"Install it: pip install 'quantscope[{extra}]'"
