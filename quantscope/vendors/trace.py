"""A device's dump on disk, as every vendor's reader gives it, and its batches as single samples."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from quantscope.core import Encoding, Shape, Tensor

# One for each thread that measures.
_RECENT_SAMPLES = 8


@dataclass(frozen=True)
class TraceEntry:
    """One tensor of a dump, under the device's name and in the device's layout.

    `read` takes a sample's position in `Trace.samples` and reads that one tensor from disk, from any thread.
    Integers without a recorded scale come with no encoding, and must not be scored against real values.
    `shape` is None where the dump records none (the tensor is then flat), or where it differs between samples.
    `layout` is given where the dump states it, such as NHWC. `aliases` are names from the vendor's side files.
    `hints` are guesses, such as its name without a suffix, and count only where its values agree.

    `grid` is the integer encoding that the device used, where it is recorded. Values that the vendor dequantized
    are read as its codes again, unless they are off the grid (NaN, say). Where nothing is recorded but float values
    are evenly spaced, `step` is that spacing: the scale, with no word on the range.
    `has_twin` is False for a tensor that is known to have no counterpart in the ONNX graph.
    """

    name: str
    read: Callable[[int], Tensor]
    shape: Shape | None = None
    layout: str | None = None
    aliases: tuple[str, ...] = ()
    grid: Encoding | None = None
    step: float | None = None
    has_twin: bool = True
    hints: tuple[str, ...] = ()


def _unchanged(name: str) -> Iterable[str]:
    return (name,)


@dataclass(frozen=True)
class Trace:
    """A dump on disk, read lazily. Its entries have unique names, and are in execution order if `is_ordered`.

    `files` are all that decide its values, side files included. `device_names` is the vendor's renaming rule:
    from an ONNX name to the names or aliases that the tensor may have here, the likeliest first.
    """

    format: str
    samples: tuple[str, ...]
    entries: tuple[TraceEntry, ...]
    warnings: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    is_ordered: bool = True
    device_names: Callable[[str], Iterable[str]] = _unchanged


def for_samples(trace: Trace, count: int) -> Trace:
    """The trace with its batches split so that it has `count` samples; as it is, where that cannot be done."""
    parts, rest = divmod(count, len(trace.samples))
    if rest or parts < 2 or not all(_can_split(entry, parts) for entry in trace.entries):
        return trace
    samples = tuple(f"{sample}[{part}]" for sample in trace.samples for part in range(parts))
    return replace(trace, samples=samples, entries=tuple(_split(entry, parts) for entry in trace.entries))


def _can_split(entry: TraceEntry, parts: int) -> bool:
    return bool(entry.shape and entry.shape[0] == parts) and not (entry.grid and entry.grid.axis == 0)


def _split(entry: TraceEntry, parts: int) -> TraceEntry:
    def read(sample: int) -> Tensor:
        batch, part = divmod(sample, parts)
        tensor = entry.read(batch)
        return replace(tensor, codes=tensor.codes[part : part + 1].copy())

    assert entry.shape
    return replace(entry, read=read, shape=(1, *entry.shape[1:]))


def read_together(read_all: Callable[[int], Mapping[str, Tensor]]) -> Callable[[str, int], Tensor]:
    """Reads by name and position, for tensors that are only made together, as the host's outputs are."""
    recent = lru_cache(_RECENT_SAMPLES)(read_all)
    return lambda name, position: recent(position)[name]
