"""The device runner `command`: a program on a board that ssh or adb reaches. Files go in, and files come out.

They travel as tar streams through the command's standard input and output, so one call runs one sample, and the board
needs only a POSIX shell, `tar` and `mktemp`. It is also a model for a runner of your own.
"""

import io
import shlex
import subprocess
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import quote, unquote

import numpy as np
from pydantic import Field

from quantscope.config.section import Integer, Number, Section
from quantscope.core import Array, InputError, Tensor, one_line
from quantscope.vendors.runners import read_options


class StoredType(Section):
    """How the program holds one tensor. `dtype` is for raw files, and `scale` for integer codes."""

    dtype: Literal["float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "int64"] | None = None
    scale: Number | None = Field(None, gt=0)
    zero_point: Integer = 0


class CommandOptions(Section):
    """The `options` of a board. `shell` runs its last argument there, as `[ssh, HOST]` and `[adb, shell]` do."""

    shell: tuple[str, ...] = Field(min_length=1)
    command: str
    folder: str = "/tmp"
    format: Literal["npy", "raw"] = "npy"
    tensors: dict[str, StoredType] = {}


class CommandRunner:
    """A board's program. It finds its paths in $MODEL, $INPUTS and $OUTPUTS, and $ALL_LAYERS is 0 or 1."""

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._options = read_options(CommandOptions, options)
        self.runtime = f"{shlex.join(self._options.shell)}: {self._options.command}"
        pattern = shlex.quote(f"{self._options.folder}/quantscope-XXXXXX")
        made = self._on_board(f'folder=$(mktemp -d {pattern}) && cd "$folder" && pwd')
        # A login script may have printed a greeting first.
        self._folder = shlex.quote(made.decode().strip().rpartition("\n")[2])
        self._model = shlex.quote(f"model/{model.name}")
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", dereference=True) as archive:
            archive.add(model, f"model/{model.name}")
        self._on_board(f"cd {self._folder} && tar -xf -", stream.getvalue())

    def run(self, inputs: dict[str, Array], all_layers: bool) -> dict[str, Tensor]:
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
            for name, values in inputs.items():
                content = self._stored(name, values)
                member = tarfile.TarInfo(f"inputs/{quote(name, safe='')}.{self._options.format}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        paths = f'MODEL="$PWD"/{self._model} INPUTS="$PWD/inputs" OUTPUTS="$PWD/outputs"'
        # New folders each time, so that the last sample's files cannot pass for this one's.
        steps = [
            f"cd {self._folder} && rm -rf inputs outputs && mkdir outputs && tar -xf -",
            f"{paths} ALL_LAYERS={int(all_layers)} sh -c {shlex.quote(self._options.command)} >&2",
            "cd outputs && tar -cf - .",
        ]
        return self._unpacked(self._on_board(" && ".join(steps), stream.getvalue()))

    def close(self) -> None:
        self._on_board(f"rm -rf {self._folder}")

    def _on_board(self, line: str, given: bytes = b"") -> bytes:
        shell = self._options.shell
        try:
            done = subprocess.run([*shell, line], input=given, capture_output=True, check=False)
        except OSError as error:
            raise InputError(f"{shell[0]} cannot be started: {error.strerror}. Check `options.shell`.") from error
        if done.returncode:
            said = one_line(done.stderr.decode(errors="replace"))[-400:] or "nothing"
            raise InputError(f"`{shlex.join(shell)}` ended with exit code {done.returncode}, and printed: {said}")
        return done.stdout

    def _stored(self, name: str, values: Array) -> bytes:
        held = self._options.tensors.get(name, StoredType())
        dtype = np.dtype(held.dtype or values.dtype)
        if encoding := held.scale and Tensor.of(np.zeros((), dtype), held.scale, held.zero_point).encoding:
            values = encoding.quantize(values)
        elif not np.array_equal(values, converted := values.astype(dtype)) and dtype.kind != "f":
            raise InputError(f"the input {name!r} does not fit {dtype}. Give its `scale` in `options.tensors`.")
        else:
            values = converted
        if self._options.format == "raw":
            return values.astype(dtype.newbyteorder("<")).tobytes()
        np.save(stream := io.BytesIO(), values)
        return stream.getvalue()

    def _unpacked(self, packed: bytes) -> dict[str, Tensor]:
        suffix, files = f".{self._options.format}", {}
        try:
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                for member in archive:
                    if member.name.endswith(suffix) and (file := archive.extractfile(member)):
                        files[unquote(str(PurePosixPath(member.name)).removesuffix(suffix))] = file.read()
        except tarfile.TarError as error:
            raise InputError(
                f"the board's answer is no tar stream: it starts with {packed[:40]!r}. "
                "Keep login scripts from printing, and ask for no terminal."
            ) from error
        if not files:
            raise InputError(f"the command wrote no {suffix} file into $OUTPUTS. Check it, and `options.format`.")
        return {name: self._read(name, files[name]) for name in sorted(files)}

    def _read(self, name: str, content: bytes) -> Tensor:
        held = self._options.tensors.get(name, StoredType())
        try:
            if self._options.format == "raw":
                codes = np.frombuffer(content, np.dtype(held.dtype or "float32").newbyteorder("<"))
            else:
                codes = np.load(io.BytesIO(content))
        except (ValueError, EOFError) as error:
            raise InputError(f"the board's file for {name!r} is cut, or of another type: {error}") from error
        return Tensor.of(codes, held.scale, held.zero_point) if held.scale else Tensor.plain(codes)
