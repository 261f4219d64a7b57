"""Runs an export as its user would, in onnxruntime and in the vendor's tool, and holds it against the plan."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from quantscope.compare.loaded_model import LoadedModel
from quantscope.compare.spot_check import (
    CHECKED_SAMPLES,
    TOLERATED_DB,
    OutputDecibels,
    checked_samples,
    form_of,
    leads_db,
    output_figures,
    real_outputs,
)
from quantscope.core import Array, EngineError, Sample, one_line
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model.session import is_optimizer_off
from quantscope.quant import Plan
from quantscope.results.export import RuntimeCheck, ToolCheck
from quantscope.vendors.exporters import WrittenFiles
from quantscope.vendors.tools import ToolError, VendorTool

_WITHOUT_OPTIMIZER = "Create the session with graph_optimization_level = ORT_DISABLE_ALL to get the analyzed results."


@dataclass
class ExportChecks:
    """The figures of the checks that ran, and what the user must know of those that did not, or that failed."""

    runtime: RuntimeCheck | None = None
    tool: ToolCheck | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_export(
    loaded: LoadedModel, plan: Plan, written: WrittenFiles, folder: Path, samples: Sequence[Sample]
) -> ExportChecks:
    checked = checked_samples(loaded, plan, samples)[:CHECKED_SAMPLES] if written.runnable or written.tool else []
    checker = _Checker(loaded, plan, checked)
    if written.runnable:
        checker.in_onnxruntime(folder / written.runnable, written.is_for_onnxruntime)
    if written.tool:
        checker.in_tool(folder / written.files[0], VendorTool.find(written.tool))
    return checker.found


@dataclass
class _Checker:
    """Runs the checks of one export, and gathers what they find."""

    loaded: LoadedModel
    plan: Plan
    samples: Sequence[Sample]
    found: ExportChecks = field(default_factory=ExportChecks)

    def in_onnxruntime(self, path: Path, optimized: bool) -> None:
        warnings = self.found.warnings
        if optimized and is_optimizer_off():
            warnings.append(
                "QUANTSCOPE_NO_ORT_OPTIMIZER is set, so the file was not tried with onnxruntime's optimizer."
            )
            return
        try:
            results = _run_in_onnxruntime(path, self.samples, optimized)
        except EngineError as error:
            if not optimized:
                raise
            # If this runs, the file is sound and the optimizer broke it.
            results, optimized = _run_in_onnxruntime(path, self.samples, optimized=False), False
            reason = one_line(error.__cause__)
            warnings.append(f"This onnxruntime's optimizer fails on the file ({reason}). {_WITHOUT_OPTIMIZER}")
        simulated, plain = self._figures(results)
        self.found.runtime = RuntimeCheck(
            samples=len(results), simulated_sqnr_db=_worst(simulated), plain_sqnr_db=_worst(plain), optimized=optimized
        )
        if optimized and _gap(simulated, plain):
            warnings.append(
                f"With its default optimizations, this onnxruntime does not match the analysis. {_WITHOUT_OPTIMIZER}"
            )
        elif gap := _gap(simulated, plain):
            warnings.append(f"In onnxruntime the file does not match the analysis: {gap}. Please report this.")

    def in_tool(self, path: Path, tool: VendorTool) -> None:
        if not tool.python:
            self.found.notes.append(f"The export was not tried in {tool.title}. For that, {tool.how_to_install}.")
            return
        try:
            results = tool.run(path, [sample.inputs for sample in self.samples])
        except ToolError as error:
            self.found.warnings.append(f"The export does not run in {tool.title}: {error}")
            return
        simulated, real = self._figures(results)
        self.found.tool = ToolCheck(
            tool=tool.title, samples=len(results), simulated_sqnr_db=_worst(simulated), tool_sqnr_db=_worst(real)
        )
        if gap := _gap(simulated, real):
            self.found.warnings.append(
                f"In {tool.title} the export does not match the analysis: {gap}. Go by the tool's figure."
            )

    def _figures(self, results: list[list[Array]]) -> list[OutputDecibels]:
        """The plan's and the results'. Those come first, so that their session is gone before two others load."""
        named = (dict(zip(self.loaded.network.graph.outputs, result, strict=True)) for result in results)
        with closing(OnnxRuntimeEngine(self.plan)) as engine:
            forms = [form_of(engine), lambda _: next(named)]
            return output_figures(self.loaded, self.samples, real_outputs(self.loaded), forms)


def _gap(simulated: OutputDecibels, real: OutputDecibels) -> str | None:
    """The largest difference, in words, if it is beyond chance."""
    name, lead = max(leads_db(simulated, real).items(), key=lambda item: abs(item[1]), default=("", 0.0))
    if abs(lead) <= TOLERATED_DB:
        return None
    size = f"{abs(lead):.1f} dB" if math.isfinite(lead) else "far"
    return f"output {name!r} is {size} {'worse' if lead > 0 else 'better'}"


def _worst(figures: OutputDecibels) -> float | None:
    return min(figures.values(), key=lambda figure: -math.inf if figure is None else figure, default=None)


def _run_in_onnxruntime(path: Path, samples: Sequence[Sample], optimized: bool) -> list[list[Array]]:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=False)
        return [session.run(None, dict(sample.inputs)) for sample in samples]
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise EngineError(f"onnxruntime cannot run the exported model: {error} Please report this.") from error
