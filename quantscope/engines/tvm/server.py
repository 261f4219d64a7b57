"""The child process's main program: it calls this package's functions for the parent."""

import gc
import importlib
import os
import socket
import sys
import threading
import traceback
from pathlib import Path

from quantscope.core import EngineError, QuantscopeError, one_line
from quantscope.runtime import codec
from quantscope.runtime.hooks import hook_scope

_PACKAGE = str(Path(__file__).parent)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    importlib.import_module("quantscope.engines.tvm.sessions")
    gc.freeze()  # each build ends in a collection, which need not visit TVM's own objects
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_serve, args=[socket.socket(fileno=descriptors[0])], daemon=True).start()
    os._exit(0)  # the parent has gone, and threads may still be inside TVM


def _serve(channel: socket.socket) -> None:
    with channel:
        try:
            while True:
                with hook_scope() as scope:
                    answer = _answer(*codec.decode(channel.recv_into))
                codec.send(channel, (*answer, scope.files() if scope.folders else {}))
        except (EOFError, ConnectionError):
            return


def extend_path(folders: list[str]) -> None:
    """The parent may have added to its search path since it started this process."""
    sys.path = [*(folder for folder in folders if folder not in sys.path), *sys.path]


def _answer(function: str, arguments: tuple[object, ...]) -> tuple[int, object]:
    """An exit code, and the result or the message."""
    module, _, name = function.rpartition(".")
    try:
        return 0, getattr(importlib.import_module(f"quantscope.engines.tvm.{module}"), name)(*arguments)
    except QuantscopeError as error:
        return error.exit_code, str(error)
    except Exception as error:  # noqa: BLE001  (the parent raises it again)
        place = [frame for frame in traceback.extract_tb(error.__traceback__) if _PACKAGE in frame.filename][-1]
        text = one_line(error, 600)
        return EngineError.exit_code, (
            f"The TVM engine failed at {Path(place.filename).name}:{place.lineno}: {type(error).__name__}: {text} "
            "Use `engine: onnxruntime` to do without it."
        )


if __name__ == "__main__":
    main()
