"""Runs a QDQ file beside the model with that file's encodings, since matching layers cannot see every difference."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from quantscope.core.arrays import Array, Feed
from quantscope.core.errors import InputError
from quantscope.core.sample import Sample
from quantscope.core.target import Target
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model.load import load_model
from quantscope.model.network import build_network
from quantscope.model.passes.qdq import Recorded
from quantscope.pipeline.spot_check import TOLERATED_DB, form_of, lead_db, real_outputs, worst_output_db
from quantscope.pipeline.subject import Subject
from quantscope.quant.imported import RUN_THE_FILE, paired_in_order, recorded_plan

# Rounding once more inside every layer about doubles the noise. Four times as much is another computation.
_REFUSED_DB = 6.0
# On fewer values, chance can part the two figures that far.
_FEWEST_VALUES = 100


def check_against_file(
    path: Path, recorded: Recorded, subject: Subject, target: Target, samples: Sequence[Sample]
) -> list[str]:
    """Notes for the report. Refuses encodings that give much better figures than the file that they came from."""
    quantized, ours = load_model(path), subject.network
    assert quantized.recorded
    inputs = paired_in_order(*([spec.name for spec in graph.inputs] for graph in (quantized.graph, ours.graph)))
    names = real_outputs(subject)

    def renamed(feed: Feed) -> dict[str, Array]:
        return {spec.name: feed[inputs[spec.name]].astype(spec.dtype) for spec in quantized.graph.inputs}

    theirs = build_network(quantized, target, renamed(samples[0].inputs))
    outputs = {}
    if len(ours.graph.outputs) == len(theirs.graph.outputs):
        outputs = paired_in_order(ours.graph.outputs, theirs.graph.outputs)
    if not names or any(theirs.shapes.get(outputs.get(name, "")) != ours.shapes[name] for name in names):
        return [
            f"{path.name} and the model have no real-valued outputs of one shape, so they were not run side by side."
        ]

    with (
        closing(OnnxRuntimeEngine(recorded_plan(ours, target, recorded))) as simulation,
        closing(OnnxRuntimeEngine(recorded_plan(theirs, target, quantized.recorded))) as file,
    ):

        def run_file(feed: Feed) -> dict[str, Array]:
            values = form_of(file)(renamed(feed))
            return {name: values[outputs[name]] for name in names}

        here, own = worst_output_db(subject, samples, [form_of(simulation), run_file])
    if (lead := lead_db(here, own)) <= TOLERATED_DB:
        return []
    figure = "outputs that are not finite" if own is None else f"an output SQNR of {own:.1f} dB"
    gap = f"On {len(samples)} sample(s), {path.name} itself has {figure}, but its encodings give {here:.1f} dB here"
    if lead > _REFUSED_DB and len(samples) * sum(math.prod(ours.shapes[name]) for name in names) >= _FEWEST_VALUES:
        raise InputError(
            f"{gap}. It computes something that {subject.model.path.name} does not, so the figures would be too good. "
            f"{RUN_THE_FILE}"
        )
    return [f"{gap}: a runtime that follows the file has more error than this run shows. {RUN_THE_FILE}"]
