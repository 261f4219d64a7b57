from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.outcome import finish


def compare_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The fp32 .onnx or .tflite file.", show_default=False)],
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="The device's dump.", show_default=False)],
    inputs: Annotated[Path, typer.Option(metavar="X.npz", help="The trace's samples in order, as the model is fed.")],
    artifacts: Annotated[Path | None, typer.Option(metavar="DIR", help="The vendor compiler's output.")] = None,
    trace_format: Annotated[str, typer.Option("--format", metavar="NAME", help="The dump's format.")] = "auto",
    target: Annotated[str, typer.Option(metavar="NAME", help="A target profile, or its path.")] = "generic",
    name_map: Annotated[
        Path | None, typer.Option("--map", metavar="FILE", help="YAML lines of `trace name: ONNX name`.")
    ] = None,
    samples: Annotated[
        str | None, typer.Option(metavar="N|all", help="How many samples to judge layer by layer. Default: 32.")
    ] = None,
    fail_on_findings: Annotated[bool, typer.Option("--fail-on-findings", help="Exit with 1 on any finding.")] = False,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")] = Path(
        "runs/compare"
    ),
) -> None:
    """Compare a device's trace with fp32, and say whether the device or the quantization is at fault."""
    if samples not in (None, "all") and not (samples and samples.isdecimal() and int(samples)):
        raise typer.BadParameter(f"expected a whole number above 0, or `all`, not {samples!r}", param_hint="--samples")
    report = quantscope.compare(
        model,
        trace,
        inputs=inputs,
        artifacts=artifacts,
        format=trace_format,
        target=target,
        map=name_map,
        samples=None if samples is None else "all" if samples == "all" else int(samples),
        output=output,
        progress=True,
    )
    finish(report, output.expanduser().absolute())
    if fail_on_findings and any(run.findings for run in report.runs.values()):
        raise typer.Exit(1)
