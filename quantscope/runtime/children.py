"""A Python process of our own, for code that may crash or hang."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import IO


def start_python(
    arguments: Sequence[str], descriptors: Sequence[int], output: int | IO[bytes], **environment: str
) -> subprocess.Popen[bytes]:
    """It imports as we do, and gets `descriptors`, whose numbers follow its `arguments`.

    It has a session of its own: Ctrl-C is ours to handle, and whatever it starts, such as ssh, can be ended with it.
    """
    return subprocess.Popen(
        [sys.executable, "-P", *arguments, *map(str, descriptors)],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **environment},
        start_new_session=True,
    )


def last_line(log: IO[bytes]) -> str:
    """Of what a process wrote there; empty if nothing."""
    log.seek(0)
    return "".join(log.read().decode(errors="replace").strip().splitlines()[-1:])
