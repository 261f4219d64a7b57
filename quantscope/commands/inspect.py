"""`quantscope inspect`: which of a model's layers a target's accelerator runs. It needs no data."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from quantscope.core import EngineError, InputError
from quantscope.model import Model, Network, build_network, load_model
from quantscope.model.cut import cut_network
from quantscope.model.expand.cases import Cases
from quantscope.model.expand.rewrite import expand_model
from quantscope.model.placement import Step, count_hand_overs, find_steps, place
from quantscope.model.stand_in import free_axes, stand_in_feed
from quantscope.report.folder import staged
from quantscope.report.save import write_json
from quantscope.results.inspection import INSPECT_FILE, Inspection, PlacedLayer
from quantscope.runtime.in_memory import Stored
from quantscope.targets.profile import Target, load_target


def run_inspection(
    path: Stored,
    profile: str,
    shapes: Mapping[str, Sequence[int]],
    values: Mapping[str, float],
    cut: Sequence[str] | Literal["auto"],
    output: Path | None,
) -> Inspection:
    with staged(output) as folder:
        target = load_target(profile)
        model = load_model(path, shapes, shapes_key="--shape", keep=() if cut == "auto" else cut)
        model, network = _opened(model, target, values)
        network = cut_network(network, cut, key="--cut")
        share, hand_overs = None, None
        if target.support:
            placed = place(network, target.support)
            layers = [
                _row(step, placement="cpu", reason=off.reason, fallback=off.fallback)
                if off
                else _row(step, placement="accelerator", reason="It is listed, and within the limits.")
                for step, off in placed.items()
            ]
            hand_overs = count_hand_overs(list(placed), {step for step, off in placed.items() if off})
            if network.total_macs:
                share = sum(step.macs for step, off in placed.items() if not off) / network.total_macs
        else:
            layers = [_unknown(step, target) for step in find_steps(network)]
        inspection = Inspection(
            model=str(path),
            target=target.name,
            source=target.support.source if target.support else None,
            shapes={spec.name: list(network.shapes[spec.name]) for spec in model.inputs},
            layers=layers,
            macs=network.total_macs,
            accelerator_mac_share=share,
            hand_overs=hand_overs,
            notes=list(_notes(model, network, target)),
        )
        if folder:
            write_json(folder / INSPECT_FILE, inspection.model_dump(mode="json"))
    return inspection


def _opened(model: Model, target: Target, values: Mapping[str, float]) -> tuple[Model, Network]:
    feed = model.prepare(stand_in_feed(model.inputs, values))
    try:
        model = expand_model(model, None, partial(Cases.of_feed, feed))
        return model, build_network(model, target, feed)
    except EngineError as error:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
        raise InputError(
            f"{model.path} does not run on made-up inputs ({shapes}): {error} Give other sizes with --shape, "
            "or a number that it needs, such as a sample rate, with --value INPUT=NUMBER."
        ) from error


def _row(step: Step, **where: object) -> PlacedLayer:
    module = step.layer.module if step.layer else None
    return PlacedLayer.model_validate({"name": step.name, "op": step.op, "macs": step.macs, "module": module, **where})


def _unknown(step: Step, target: Target) -> PlacedLayer:
    return _row(step, placement="unknown", reason=f"The profile of target {target.name} lists no operators.")


def _notes(model: Model, network: Network, target: Target) -> Iterator[str]:
    yield from model.notes
    if network.host:
        yield network.host.note
    needs_fixed = target.support and not target.support.dynamic_shapes
    fix = f" Target {target.name} needs fixed shapes, so fix it when you convert the model." if needs_fixed else ""
    for spec in filter(free_axes, model.inputs):
        yield f"Input {spec.name!r} is {spec.shape_text}, and its dynamic batch was taken as 1.{fix}"
    if names := network.estimated_macs:
        yield f"The MACs of {len(names)} node(s), first {names[0]!r}, are estimated from their weights."
