"""Loading and calling users' Python code, named as `file.py:name`."""

import copy
import hashlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from quantscope.core.errors import InputError, nearest

# Users' code need not be thread-safe: only one call into it runs at a time.
_LOCK = threading.RLock()


def hook_file(reference: str) -> Path:
    return Path(reference.rpartition(":")[0]).absolute()


def load_hook(reference: str) -> Any:
    """The function or class that `reference` names. Hooks of one file share its module until the file changes."""
    file, name = hook_file(reference), reference.rpartition(":")[2]
    try:
        source = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the hook file {file}: {error.strerror}. Check the path.") from error
    with user_code(reference, "while loading"):
        members = vars(_load_module(file, source))
    if name not in members:
        closest = nearest(name, (key for key, value in members.items() if callable(value)))
        fix = f"Did you mean {closest}?" if closest else "Define it there."
        raise InputError(f"{file} has no function or class {name}. {fix}")
    if not callable(members[name]):
        raise InputError(f"{name} in {file} is of type {type(members[name]).__name__}. Name a function or a class.")
    return members[name]


def call_hook(reference: str, function: Callable[..., Any], *arguments: Any, sample: str | None = None) -> Any:
    """Call a loaded hook, or a method of one, for the sample with this id.

    The hook gets copies and its result is copied, so it may edit its arguments and reuse its own buffers.
    """
    private = copy.deepcopy(arguments)
    with user_code(reference, f"on sample {sample}" if sample is not None else "when called"):
        result = function(*private)
        return [copy.deepcopy(part) for part in result] if isinstance(result, Iterator) else copy.deepcopy(result)


@contextmanager
def user_code(reference: str, when: str) -> Iterator[None]:
    """Run a block that enters users' code: alone, able to import its neighbours, and with its errors as InputError."""
    file = hook_file(reference)
    folder = str(file.parent)
    with _LOCK:
        no_bytecode, added = sys.dont_write_bytecode, folder not in sys.path
        sys.dont_write_bytecode = True
        if added:
            sys.path = [folder, *sys.path]  # a new list, since another thread's import may be walking the old one
        try:
            yield
        except (Exception, SystemExit) as error:
            message = error.msg if isinstance(error, SyntaxError) else str(error)
            cause = f"{type(error).__name__}: {message}".rstrip(":. ")
            name = reference.rpartition(":")[2]
            raise InputError(f"{_place(error, file)}: the hook {name} failed {when}: {cause}. Fix the hook.") from error
        finally:
            sys.dont_write_bytecode = no_bytecode
            if added:
                sys.path = [entry for entry in sys.path if entry != folder]


def _load_module(file: Path, source: bytes) -> ModuleType:
    name = "quantscope_hook_" + hashlib.sha256(bytes(file) + b"\0" + source).hexdigest()[:16]
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(file)
        sys.modules[name] = module  # dataclasses look their module up while it loads
        try:
            exec(compile(source, str(file), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _place(error: BaseException, file: Path) -> str:
    """The innermost line of the hook's file that the error passed through."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}, line {error.lineno}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{file}, line {lines[-1]}" if lines else str(file)
