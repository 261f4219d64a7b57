"""Runs an exported model in a vendor's own tool, in a child process: such tools crash, print, and pin old libraries.

A vendor's `run_model` module says how. It has `TOOL` (a name for messages), `PACKAGE` (what it imports), `INSTALL` (how
to get that), and `open_model(path)`, which returns a function from a feed to the model's outputs, in their order. The
module may run under another interpreter, so it imports nothing of quantscope, and the tool only inside `open_model`.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from quantscope.core import Array, Feed, InputError, one_line

_VENDORS = Path(__file__).parent
# By path, and from another folder: a vendor's modules have names such as `encodings` that would hide Python's own.
_START = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"


class ToolError(Exception):
    """A vendor's tool did not load or run a model. The message is the tool's own."""


@dataclass(frozen=True)
class VendorTool:
    """A vendor's tool, and the interpreter that has it: None where it is not installed."""

    title: str
    python: str | None
    how_to_install: str
    script: Path

    @classmethod
    def find(cls, vendor: str) -> Self:
        """In the interpreter that `QUANTSCOPE_<VENDOR>_PYTHON` names, else in ours."""
        scripts = {path.parent.name: path for path in sorted(_VENDORS.glob("*/run_model.py"))}
        if vendor not in scripts:
            raise InputError(f"export.tool: there is no tool {vendor!r}. Use one of {', '.join(scripts)}.")
        module, variable = import_module(f"{__package__}.{vendor}.run_model"), f"QUANTSCOPE_{vendor.upper()}_PYTHON"
        python = sys.executable if find_spec(module.PACKAGE) else None
        if named := os.environ.get(variable):
            if not (found := shutil.which(named)):
                raise InputError(f"{variable}: {named} is no program. Name the python that has {module.PACKAGE}.")
            python = str(Path(found).absolute())
        how = f"{module.INSTALL}, or set {variable} to the python of an environment that has it"
        return cls(module.TOOL, python, how, scripts[vendor])

    def run(self, model: Path, feeds: Sequence[Feed]) -> list[list[Array]]:
        """The model's outputs for each feed."""
        assert self.python
        with TemporaryDirectory() as name:
            folder = Path(name)
            for number, feed in enumerate(feeds):
                np.savez(folder / f"inputs{number}.npz", np.array(list(feed)), *feed.values())
            arguments = [_VENDORS / "tool_process.py", self.script, model.absolute(), len(feeds)]
            command = [self.python, "-c", _START, *map(str, arguments)]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
            if (reason := folder / "error.txt").exists():
                raise ToolError(one_line(reason.read_text("utf-8")))
            if not (folder / "done").exists():
                last = done.stderr.strip().rpartition("\n")[2]
                raise ToolError(f"it ended with exit code {done.returncode}. {last}".strip())
            return [_read(folder / f"outputs{number}.npz") for number in range(len(feeds))]


def _read(path: Path) -> list[Array]:
    with np.load(path) as arrays:
        return list(arrays.values())
