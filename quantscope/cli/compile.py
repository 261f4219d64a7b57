from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.options import ConfigPath, Output, Overrides, SchemeName
from quantscope.cli.outcome import open_config, say


def compile_command(
    path: ConfigPath,
    scheme: SchemeName = None,
    layer: Annotated[
        str | None, typer.Option("--layer", metavar="NAME", help="Show only the layer with this name, node or tensor.")
    ] = None,
    output: Output = None,
    overrides: Overrides = None,
) -> None:
    """Write TVM's IR after each pass, with diffs and a table from kernels to ONNX nodes."""
    config, output = open_config(path, overrides, output)
    _print(quantscope.compile(config, scheme, layer=layer, output=output, progress=True), output)


def _print(result: "quantscope.Compilation", output: Path | None) -> None:
    from quantscope.report.text_table import print_table, terminal
    from quantscope.results.compilation import CODE_GENERATION, IR_FOLDER

    rows = (
        (str(step.number), step.name, f"{step.seconds:.2f}", step.file or "unchanged" * (step.name != CODE_GENERATION))
        for step in result.passes
    )
    print_table(terminal(), ("", "pass", "seconds", "IR"), rows, right=(0, 2))
    scope = "" if result.layer is None else f" for layer {result.layer}"
    lines = [f"{len(result.kernels)} call(s) of {len({one.name for one in result.kernels})} kernel(s){scope}."]
    lines += result.notes
    if output:
        lines.append(f"Results: {output / IR_FOLDER}")
    say(*lines)
