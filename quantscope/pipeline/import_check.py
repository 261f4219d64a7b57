"""Runs a QDQ file beside the model with that file's encodings, since matching layers cannot see every difference."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from quantscope.core.arrays import Array, Feed
from quantscope.core.errors import InputError
from quantscope.core.names import listing
from quantscope.core.sample import Sample
from quantscope.core.target import Target
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model.load import load_model
from quantscope.model.network import Network, build_network
from quantscope.model.passes.qdq import Recorded
from quantscope.pipeline.spot_check import (
    CHECKED_SAMPLES,
    TOLERATED_DB,
    form_of,
    leads_db,
    output_figures,
    real_outputs,
)
from quantscope.pipeline.subject import Subject
from quantscope.quant.imported import RUN_THE_FILE, paired_in_order, recorded_plan

# Rounding once more inside every layer about doubles the noise. Four times as much is another computation.
_REFUSED_DB = 6.0
# On fewer values, chance can part the two figures that far, and twice the gap is asked for.
_FEWEST_VALUES = 128


def check_against_file(
    path: Path, recorded: Recorded, subject: Subject, target: Target, samples: Sequence[Sample]
) -> list[str]:
    """Notes for the report. Refuses encodings that give much better figures than the file that they came from."""
    quantized, ours = load_model(path), subject.network
    assert quantized.recorded
    inputs = paired_in_order(*([spec.name for spec in graph.inputs] for graph in (quantized.graph, ours.graph)))

    def renamed(feed: Feed) -> dict[str, Array]:
        return {spec.name: feed[inputs[spec.name]].astype(spec.dtype) for spec in quantized.graph.inputs}

    theirs = build_network(quantized, target, renamed(samples[0].inputs))
    twins = _twins(real_outputs(subject), ours, theirs)
    notes = []
    if unchecked := [repr(name) for name in ours.graph.outputs if name not in twins]:
        notes.append(
            f"These outputs were not checked against {path.name} itself, as they have no SQNR or no like there: "
            f"{listing(unchecked)}."
        )
    if not twins:
        return notes

    sizes = {name: math.prod(ours.shapes[name]) or 1 for name in twins}
    count = min(len(samples), max(CHECKED_SAMPLES, math.ceil(_FEWEST_VALUES / min(sizes.values()))))
    with (
        closing(OnnxRuntimeEngine(recorded_plan(ours, target, recorded))) as simulation,
        closing(OnnxRuntimeEngine(recorded_plan(theirs, target, quantized.recorded))) as file,
    ):

        def run_file(feed: Feed) -> dict[str, Array]:
            values = form_of(file)(renamed(feed))
            return {name: values[twin] for name, twin in twins.items()}

        checked = (samples[position] for position in range(count))
        here, own = output_figures(subject, checked, list(twins), [form_of(simulation), run_file])

    for name, lead in leads_db(here, own).items():
        if lead <= TOLERATED_DB:
            continue
        figure = "is not finite" if own[name] is None else f"has {own[name]:.1f} dB"
        gap = f"On {count} sample(s), output {name!r} {figure} in {path.name} itself, but {here[name]:.1f} dB here"
        if lead > _REFUSED_DB * (1 if count * sizes[name] >= _FEWEST_VALUES else 2):
            raise InputError(
                f"{gap}. The file computes something that {subject.model.path.name} does not, so the figures would be "
                f"too good. {RUN_THE_FILE}"
            )
        notes.append(f"{gap}: a runtime that follows the file has more error than this run shows. {RUN_THE_FILE}")
    return notes


def _twins(names: list[str], ours: Network, theirs: Network) -> dict[str, str]:
    """The file's output for each of the model's: by name, and the rest in order if as many are left."""
    twins = {name: name for name in ours.graph.outputs if name in theirs.graph.outputs}
    rest = [[name for name in network.graph.outputs if name not in twins] for network in (ours, theirs)]
    if len(rest[0]) == len(rest[1]):
        twins |= dict(zip(*rest, strict=True))
    return {name: twins[name] for name in names if name in twins and theirs.shapes[twins[name]] == ours.shapes[name]}
