"""Runs a QDQ file beside the model with that file's encodings, since matching layers cannot see every difference."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from quantscope.compare import spot_check
from quantscope.compare.loaded_model import LoadedModel
from quantscope.core import Array, Feed, InputError, Sample, quoted
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model import Network, Recorded
from quantscope.quant.imported.assemble import recorded_plan
from quantscope.quant.imported.placed import RUN_THE_FILE, QdqFile
from quantscope.targets.profile import Target

# Rounding once more inside every layer about doubles the noise. Four times as much is another computation.
_REFUSED_DB = 6.0
# On fewer values, chance can part the two figures that far, and twice the gap is asked for.
_FEWEST_VALUES = 128


def check_against_file(
    path: Path, file: QdqFile, recorded: Recorded, loaded: LoadedModel, target: Target, samples: Sequence[Sample]
) -> list[str]:
    """Notes for the report. Refuses encodings that give much better figures than the file that they came from."""
    ours = loaded.network
    plan = recorded_plan(ours, target, recorded)
    samples = spot_check.checked_samples(loaded, plan, samples)
    with (
        closing(OnnxRuntimeEngine(plan)) as simulation,
        closing(OnnxRuntimeEngine(recorded_plan(file.network, target, file.recorded))) as original,
    ):
        run_file = _as_the_model(spot_check.form_of(original), file, ours)
        first = run_file(samples[0].inputs)
        names = [
            name for name in spot_check.real_outputs(loaded) if name in first and first[name].shape == ours.shapes[name]
        ]
        notes = []
        if unchecked := [name for name in ours.graph.outputs if name not in names]:
            notes.append(
                f"These outputs were not checked against {path.name} itself, as they have no SQNR or no like there: "
                f"{quoted(unchecked)}."
            )
        if not names:
            return notes
        sizes = {name: math.prod(ours.shapes[name]) or 1 for name in names}
        count = min(len(samples), max(spot_check.CHECKED_SAMPLES, math.ceil(_FEWEST_VALUES / min(sizes.values()))))
        checked = (samples[position] for position in range(count))
        here, own = spot_check.output_figures(loaded, checked, names, [spot_check.form_of(simulation), run_file])

    for name, lead in spot_check.leads_db(here, own).items():
        if lead <= spot_check.TOLERATED_DB:
            continue
        figure = "is not finite" if own[name] is None else f"has {own[name]:.1f} dB"
        gap = f"On {count} sample(s), output {name!r} {figure} in {path.name} itself, but {here[name]:.1f} dB here"
        if lead > _REFUSED_DB * (1 if count * sizes[name] >= _FEWEST_VALUES else 2):
            raise InputError(
                f"{gap}. The file computes something that {loaded.model.path.name} does not, so the figures would be "
                f"too good. {RUN_THE_FILE}"
            )
        notes.append(f"{gap}: a runtime that follows the file has more error than this run shows. {RUN_THE_FILE}")
    return notes


def _as_the_model(form: spot_check.Form, file: QdqFile, ours: Network) -> spot_check.Form:
    """The file under the model's names. Outputs pair by name, and the rest in order if as many are left."""
    theirs = file.network
    twins = {name: name for name in ours.graph.outputs if name in theirs.graph.outputs}
    rest = [[name for name in network.graph.outputs if name not in twins] for network in (ours, theirs)]
    if len(rest[0]) == len(rest[1]):
        twins |= dict(zip(*rest, strict=True))

    def run(feed: Feed) -> dict[str, Array]:
        values = form({spec.name: feed[file.inputs[spec.name]].astype(spec.dtype) for spec in theirs.graph.inputs})
        return {name: values[twin] for name, twin in twins.items()}

    return run
