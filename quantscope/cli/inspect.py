from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.outcome import say
from quantscope.core import InputError, listing

_FALLBACKS = {
    "float": "On the CPU, in float",
    "integer": "On the CPU, on integers",
    "custom": "On the CPU, where it may need a custom kernel or a rewrite",
    "refuse": "Nowhere, so the model does not convert",
}


def inspect_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or .tflite file.", show_default=False)],
    target: Annotated[str, typer.Option(metavar="NAME", help="Such as tidl or rknn, or a path.", show_default=False)],
    shape: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=1,3,224,224", help="The sizes of an input with dynamic axes.")
    ] = None,
    value: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=NUMBER", help="What an input must hold, such as a sample rate.")
    ] = None,
    cut: Annotated[
        list[str] | None,
        typer.Option(metavar="TENSOR", help="Leave what follows on the host; or auto."),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")] = Path(
        "runs/inspect"
    ),
) -> None:
    """Say which layers a target's accelerator does not run, and why. It needs no data."""
    shapes, values = dict(map(_parse_shape, shape or ())), dict(map(_parse_value, value or ()))
    result = quantscope.inspect(model, target, shapes=shapes, values=values, cut=cut or (), output=output)
    say(*_summary(result), *(f"Note: {note}" for note in result.notes), f"Wrote {output / 'inspect.json'}")


def _parse_shape(text: str) -> tuple[str, list[int]]:
    name, _, listed = text.rpartition("=")
    sizes = listed.strip("[]() ").replace("x", ",").replace(",", " ").split()
    if not name or not sizes or not all(size.isdecimal() for size in sizes):
        raise InputError(f"--shape {text}: write it as INPUT=SIZES, such as image=1,3,224,224.")
    return name, [int(size) for size in sizes]


def _parse_value(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        return name, float(number)
    except ValueError as error:
        raise InputError(f"--value {text}: write it as INPUT=NUMBER, such as sr=16000.") from error


def _summary(result: "quantscope.Inspection") -> Iterator[str]:
    from quantscope.report.wording import with_module

    if result.hand_overs is None:
        yield (
            f"The profile of target {result.target} lists no operators, so it is not known where these "
            f"{len(result.layers)} layers ({result.macs:,} MACs) run. Choose another target, or add `support` to it."
        )
        return
    groups = defaultdict(list)
    for layer in result.layers:
        if layer.fallback:
            groups[layer.fallback, layer.reason].append(layer)
    for (fallback, reason), layers in sorted(groups.items(), key=lambda item: -sum(one.macs for one in item[1])):
        names, macs = listing([with_module(one.name, one.module) for one in layers]), sum(one.macs for one in layers)
        yield f"{_FALLBACKS[fallback]}: {names} ({macs:,} MACs)"
        yield f"  {reason}"
    kept = sum(layer.placement == "accelerator" for layer in result.layers)
    share = result.accelerator_mac_share
    # Rounding must not hide a layer that leaves.
    work = "" if share is None else f", with {share if share == 1 else min(share, 0.999):.1%} of {result.macs:,} MACs"
    yield f"On {result.target}'s accelerator: {kept} of {len(result.layers)} layers{work}."
    yield f"Hand-overs between it and the CPU: {result.hand_overs}."
    if result.source:
        yield f"Operator list: {result.source}"
