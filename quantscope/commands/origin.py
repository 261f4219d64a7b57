"""Ties a report to its result and its inputs, so that a notebook can show it and look at its tensors."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from quantscope.config.root import Config
from quantscope.core import InputError
from quantscope.report.cell import cell_html
from quantscope.report.result import SavedResult, load_result
from quantscope.results import Report
from quantscope.results.files import ENCODINGS_FILE, result_folder
from quantscope.results.origin import LayerTensors

if TYPE_CHECKING:
    from quantscope.commands.tensors import TensorReader


class ResultOrigin:
    """A report's result, with the config that it came from where that is still in memory.

    `encodings` is the content of `encodings.json`.
    """

    def __init__(self, result: SavedResult, encodings: bytes | None, config: Config | None = None) -> None:
        self.result, self.encodings, self.config = result, encodings, config

    @classmethod
    def of(cls, source: Path | Report) -> Self:
        """That of a report, or of a result folder."""
        if isinstance(source, Report):
            origin = source.origin()
            assert isinstance(origin, cls)
            return origin
        folder = result_folder(source)
        return cls(load_result(folder), file.read_bytes() if (file := folder / ENCODINGS_FILE).is_file() else None)

    def report(self) -> Report:
        return self.result.report.with_origin(self)

    def html(self, report: Report) -> str:
        return cell_html(replace(self.result, report=report))

    def compared_samples(self, run: str) -> list[int]:
        report = self.result.report
        own, key = report.runs[run], f"{run}/samples" if report.runs[run].source == "trace" else "samples"
        if key not in self.result.details:
            raise InputError("The result's details.npz, which lists its samples, is missing. Evaluate again.")
        return list(self.result.details[key][: own.trace.compared if own.trace else report.samples.compared].tolist())

    def tensors(self, run: str, tensor: str, sample: int) -> LayerTensors:
        return self._reader.tensors(run, tensor, sample)

    @cached_property
    def _reader(self) -> "TensorReader":
        from quantscope.commands.tensors import TensorReader  # showing a saved result needs no runtime

        return TensorReader(self.result, self.config)
