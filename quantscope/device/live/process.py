"""A runner's process or thread, seen from the command: every call has a time limit, and every failure a cause."""

import os
import signal
import socket
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from quantscope.config.devices import DeviceSource
from quantscope.core import InputError, Sample
from quantscope.device.live.worker import LIST_IMPORTS, Reply, serve
from quantscope.runtime import codec
from quantscope.runtime.children import last_line, start_python
from quantscope.runtime.hooks import note_imported
from quantscope.runtime.in_memory import InMemory

_START = "from quantscope.device.live.worker import main; main()"
_STANDARD_ERROR = 2
_CLOSING_SECONDS = 30
# Ctrl-C nearly always comes during a call.
_LAST_CALL_SECONDS = 3


class RunnerChannel(ABC):
    """An open runner. `opened` is what it said of itself. One thread may call `run` while another stops it."""

    def __init__(self, source: DeviceSource, model: Path) -> None:
        self._source, self._busy = source, threading.Lock()
        self._is_stopping = False
        self._channel, theirs = socket.socketpair()
        self._start(theirs)
        try:
            self.opened = self._call(
                (source.runner, model, source.options), f"while loading {model.name}", "load_timeout"
            )
            note_imported(self.opened.imported, "The runner")
        except BaseException:
            self.release()
            raise

    def run(self, sample: Sample, all_layers: bool, meanwhile: Callable[[], None]) -> Reply:
        """`meanwhile` is called once the runner has the sample."""
        when = f"on sample {sample.id}" + (", asked for all layers" if all_layers else "")
        if self._is_stopping:  # or the steps of a sequence would keep `stop` from its turn
            raise InputError(f"the runner was stopped {when}.")
        return self._call((dict(sample.inputs), all_layers), when, "timeout", meanwhile)

    def finish(self) -> str | None:
        """Close a runner that has done its work. Its answers stand even if that fails, so the failure is returned."""
        note_imported(self._call(LIST_IMPORTS, "after its last sample", "timeout").imported, "The runner")
        try:
            self._call(None, "while closing", "timeout")
        except InputError as error:
            return str(error)
        return None

    def stop(self) -> None:
        """End it in any state, so that a call in another thread returns. One that answers may tidy its board."""
        self._is_stopping = True
        if self._busy.acquire(timeout=_LAST_CALL_SECONDS):
            # Whatever ended the run is the error to report, not that a dead runner cannot close.
            with suppress(OSError, EOFError):
                self._channel.settimeout(min(self._source.timeout, _CLOSING_SECONDS))
                codec.send(self._channel, None)
                codec.decode(self._channel.recv_into)
            self._busy.release()
        self._kill()

    def release(self) -> None:
        """Call it once no thread uses the runner."""
        self._kill()
        self._channel.close()

    @abstractmethod
    def _start(self, theirs: socket.socket) -> None:
        """Serve the runner on this end of the channel, and take it over."""

    @abstractmethod
    def _kill(self) -> None: ...

    @abstractmethod
    def _ending(self) -> str: ...

    def _call(self, request: object, when: str, limit: str, meanwhile: Callable[[], None] = lambda: None) -> Reply:
        seconds = getattr(self._source, limit)
        with self._busy:
            try:
                self._channel.settimeout(seconds)
                codec.send(self._channel, request)
                meanwhile()
                reply: Reply = codec.decode(self._channel.recv_into)
            except TimeoutError:
                self._kill()
                raise InputError(
                    f"the runner hung {when}: it gave no answer in {seconds:g} s, and was stopped. "
                    f"If it needs longer, raise the device's `{limit}`."
                ) from None
            except (EOFError, OSError):
                self._kill()
                raise InputError(f"the runner's process ended {when}, {self._ending()}") from None
        if reply.error:
            raise InputError(f"the runner failed {when}: {reply.error}")
        return reply


class RunnerProcess(RunnerChannel):
    """A runner in a process of its own, so that a hang or a crash ends only the runner."""

    def _start(self, theirs: socket.socket) -> None:
        lifeline, self._lifeline = os.pipe()
        # Vendors' runtimes print a lot. What the user's own class prints is meant to be seen.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        output = _STANDARD_ERROR if self._source.is_hook else self._log
        with theirs:
            self._process = start_python(["-u", "-c", _START], [theirs.fileno(), lifeline], output)
        os.close(lifeline)

    def release(self) -> None:
        super().release()
        self._log.close()
        os.close(self._lifeline)

    def _kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):  # another thread got there first
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _ending(self) -> str:
        code, last = self._process.returncode, last_line(self._log)
        how = f"by a signal ({signal.strsignal(-code)})." if code < 0 else f"with exit code {code}."
        return f"{how} It last printed: {last}" if last else how


class RunnerThread(RunnerChannel):
    """A runner whose class is in memory, which no other process has. One that hangs is left behind, not killed."""

    def _start(self, theirs: socket.socket) -> None:
        held = self._source.runner
        assert isinstance(held, InMemory)

        def work() -> None:
            with theirs, suppress(OSError, EOFError):  # the command has given up, and has said why
                serve(theirs, held)

        threading.Thread(target=work, name="quantscope runner", daemon=True).start()

    def _kill(self) -> None:
        with suppress(OSError):  # it is shut already
            self._channel.shutdown(socket.SHUT_RDWR)

    def _ending(self) -> str:
        return "without an answer."
