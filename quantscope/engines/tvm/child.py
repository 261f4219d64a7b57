"""The process that TVM runs in, seen from the parent. A crash in there becomes an `EngineError` here."""

import atexit
import os
import queue
import signal
import socket
import subprocess
import tempfile
import threading
from typing import Any

from quantscope.config.compile import Compile
from quantscope.core import EngineError, InputError
from quantscope.engines.base import EngineCrash
from quantscope.runtime import codec
from quantscope.runtime.children import last_line, start_python
from quantscope.runtime.hooks import note_imported


class Child:
    """The TVM process. Each call has a connection and a thread of its own there, so calls can overlap."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        with theirs:
            arguments = ["-m", "quantscope.engines.tvm.server"]
            self.process = start_python(arguments, [theirs.fileno()], self._log, OPENBLAS_NUM_THREADS="1")

    @property
    def is_running(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None

    def call(self, function: str, *arguments: object, options: Compile | None = None) -> Any:
        """Run `module.function` of this package in the child. The scheme's `options` decide the advice on a crash."""
        try:
            channel = self._channel()
            try:
                codec.send(channel, (function, arguments))
                exit_code, answer, imported = codec.decode(channel.recv_into)
            except BaseException:
                channel.close()
                raise
        except (EOFError, OSError) as error:
            raise EngineCrash(f"{self._cause_of_death(error)} {_advice(options)}") from error
        self._idle.put(channel)
        if exit_code:
            raise InputError(answer) if exit_code == InputError.exit_code else EngineError(answer)
        if imported:
            note_imported(imported, "The TVM process")
        return answer

    def stop(self) -> None:
        if self.owner != os.getpid():
            return
        self.process.kill()
        self.process.wait()
        while not self._idle.empty():
            self._idle.get().close()
        self._control.close()
        self._log.close()

    def _channel(self) -> socket.socket:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            return ours

    def _cause_of_death(self, error: Exception) -> str:
        try:
            code = self.process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return f"The connection to the TVM process broke: {error!r}."
        how = f"exited with code {code}" if code >= 0 else f"crashed: {signal.strsignal(-code)}"
        if code == -signal.SIGKILL:
            how += ", perhaps for lack of memory"
        last_words = self._last_words() if code > 0 or code == -signal.SIGABRT else ""
        return f"The TVM process {how}.{last_words}"

    def _last_words(self) -> str:
        last = "" if self._log.closed else last_line(self._log)
        return f" Its last output was {last[:300]!r}." if last else ""


def _advice(options: Compile | None) -> str:
    if options and any(name not in options.disable for name, _ in options.calls):
        return "One of `compile.passes` may be at fault. Use `compile.disable` to find it."
    return "Use `engine: onnxruntime` to do without it."


_lock = threading.Lock()
_shared: Child | None = None


def shared_child() -> Child:
    """One process serves every engine, since importing TVM takes a second or two. One that has died is replaced."""
    global _shared
    with _lock:
        if _shared is None or not _shared.is_running:
            _shared = Child()
            atexit.register(_shared.stop)
        return _shared
