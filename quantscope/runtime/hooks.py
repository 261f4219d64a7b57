"""Loading and calling users' Python code, named as `file.py:name` or given as an object."""

import copy
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantscope.core import InputError, nearest
from quantscope.runtime.files import file_sha256
from quantscope.runtime.hook_modules import HookModules
from quantscope.runtime.in_memory import InMemory, stands_for_object
from quantscope.runtime.shards import stop_if_abandoned

# Users' code need not be thread-safe: only one call into it runs at a time.
_LOCK = threading.RLock()


@dataclass
class HookScope:
    """The modules of one command's hooks, by folder. `remote` are the files that other processes imported for it."""

    folders: dict[Path, HookModules] = field(default_factory=dict)
    remote: dict[Path, str] = field(default_factory=dict)

    def files(self) -> dict[Path, str]:
        with _LOCK:
            return self.remote | {path: sha256 for one in self.folders.values() for path, sha256 in one.files().items()}


_scope: ContextVar[HookScope] = ContextVar("hook_scope")


def is_hook(name: str) -> bool:
    """Whether it is the user's own code, and not the name of something built in."""
    return ":" in name or stands_for_object(name)


def hook_file(reference: str) -> Path:
    return Path(reference.rpartition(":")[0]).absolute()


def hook_files(references: Iterable[object]) -> list[Path]:
    """The files of those that name one."""
    return [hook_file(one) for one in references if isinstance(one, str) and ":" in one]


@contextmanager
def hook_scope() -> Iterator[HookScope]:
    """Hooks that are loaded within one block share their modules. Any other hook starts afresh from its files."""
    token = _scope.set(scope := HookScope())
    try:
        yield scope
    finally:
        _scope.reset(token)


def imported_files() -> dict[Path, str]:
    """The modules, libraries aside, that this scope's hooks have imported, with the SHA-256 that each had then."""
    return _scope.get(HookScope()).files()


def held_paths() -> set[Path]:
    """The files whose paths this scope's hooks hold in globals."""
    return {path for modules in _scope.get(HookScope()).folders.values() for path in modules.held_paths()}


def note_imported(files: Mapping[Path, str], process: str) -> None:
    """Record what hooks imported in another process. It must be the code that is here."""
    scope = _scope.get(HookScope())
    known = scope.files() if files else {}
    for path, sha256 in files.items():
        if path not in known and sha256 in known.values() and not path.is_file():
            continue  # the same module, installed elsewhere on that machine
        if sha256 != (known.get(path) or (path.is_file() and file_sha256(path))):
            raise InputError(
                f"{process} imported another {path} than this process has. Give every machine the same files, "
                "leave them alone while the command runs, and run it again."
            )
        scope.remote[path] = sha256


class LoadedHook:
    """The function or class that a reference names, as `member`."""

    def __init__(self, reference: str) -> None:
        self.reference = reference
        self._importable: Callable[[], AbstractContextManager[object]] = nullcontext
        if isinstance(reference, InMemory):
            self._name, self.member = reference.label, reference.value
        else:
            self._name = reference.rpartition(":")[2]
            self._load(hook_file(reference), self._name)

    def _load(self, file: Path, name: str) -> None:
        try:
            source = file.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the hook file {file}: {error.strerror}. Check the path.") from error
        with _LOCK:
            scope = _scope.get(HookScope()).folders
            modules = scope[file.parent] = scope.get(file.parent) or HookModules(file.parent)
            modules.prepare(file)
        self._importable = modules.importable
        with self.running("while loading"):
            members = vars(modules.load(file, source))
        if name not in members:
            closest = nearest(name, (key for key, value in members.items() if callable(value)))
            fix = f"Did you mean {closest}?" if closest else "Define it there."
            raise InputError(f"{file} has no function or class {name}. {fix}")
        self.member = members[name]
        if not callable(self.member):
            raise InputError(f"{name} in {file} is of type {type(self.member).__name__}. Name a function or a class.")

    def call(self, *arguments: Any, sample: str, method: Callable[..., Any] | None = None) -> Any:
        """Call the hook, or a method of an object that it made, for the sample with this id.

        It gets copies and its result is copied, so it may edit its arguments and reuse its own buffers.
        """
        private = copy.deepcopy(arguments)
        with self.running(f"on sample {sample}"):
            result = (method or self.member)(*private)
            return [copy.deepcopy(part) for part in result] if isinstance(result, Iterator) else copy.deepcopy(result)

    @contextmanager
    def running(self, when: str) -> Iterator[None]:
        """Run a block that enters the user's code: alone, able to import its neighbours, with errors as InputError."""
        with _LOCK, self._importable():
            stop_if_abandoned()
            try:
                yield
            except (Exception, SystemExit) as error:
                message = error.msg if isinstance(error, SyntaxError) else str(error)
                cause = f"{type(error).__name__}: {message}".rstrip(":. ")
                place = (
                    self.reference
                    if isinstance(self.reference, InMemory)
                    else place_in(error, hook_file(self.reference))
                )
                raise InputError(f"{place}: the hook {self._name} failed {when}: {cause}. Fix the hook.") from error


def place_in(error: BaseException, file: Path) -> str:
    """The innermost line of the hook's file that the error passed through."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{error.filename}, line {error.lineno}"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{file}, line {lines[-1]}" if lines else str(file)
