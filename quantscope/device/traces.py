"""A config's traces: opened and matched first, so that a bad one fails early, and measured later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.compare.loaded_model import LoadedModel
from quantscope.compare.measure import Measurements, Measurer
from quantscope.compare.plots import plot_arrays
from quantscope.config.decoders import Postprocess, scores_text
from quantscope.config.root import BASELINE, Compare
from quantscope.config.traces import TraceSource
from quantscope.core import Array, Frame, InputError, Runner, Sample
from quantscope.data import Dataset, open_arrays
from quantscope.data.sampling import Sampling
from quantscope.device.diagnosis.diagnosis import Diagnosis
from quantscope.device.diagnosis.symptoms import listing
from quantscope.device.diagnosis.view import DeviceView
from quantscope.device.host_outputs import with_host_outputs
from quantscope.device.matching.matched import MatchedTrace
from quantscope.engines.base import Engine, SchemeRunner
from quantscope.metrics import Scoreboard, Scorer
from quantscope.model import Layer, PreparedSamples
from quantscope.quant import Plan
from quantscope.vendors.readers import open_trace
from quantscope.vendors.trace import for_samples


@dataclass(frozen=True)
class OpenedTrace:
    """A trace with its inputs, matched to the model. `notes` say which task metrics its `scorer` lacks, and why."""

    dataset: Dataset
    matched: MatchedTrace
    scorer: Scorer
    notes: list[str]
    sampling: Sampling
    expect: str | None
    reference: str | None = None
    # A sample's position in the trace. A streaming model's steps share their index.
    position_of: Callable[[Sample], int] = attrgetter("index")


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Trace {name}: {error}") from error


def open_traces(
    sources: Mapping[str, TraceSource],
    loaded: LoadedModel,
    metrics: Sequence[str],
    postprocess: Postprocess | None,
    used: Callable[[TraceSource], list[Dataset]],
    plan_of: Callable[[str], Plan],
) -> dict[str, OpenedTrace]:
    """`used` gives the data sets that calibrated or tuned what a device ran. `plan_of` is asked only for bare codes."""
    traces = {}
    for name, source in sources.items():
        with naming(name):
            dataset = open_arrays(source.inputs, loaded.model.inputs, source.labels, scores_text(metrics, postprocess))
            matched = _match(source, dataset, loaded, plan_of)
            possible, notes = _possible_metrics(metrics, postprocess, dataset, matched)
            scorer = Scorer(possible, postprocess if possible else None, dataset, loaded.network.graph.outputs)
            sampling = Sampling.of(dataset, used(source))
            traces[name] = OpenedTrace(dataset, matched, scorer, notes, sampling, source.expect, source.reference)
    for name, trace in traces.items():
        if trace.reference:
            with naming(name):
                _check_reference(trace, traces[trace.reference])
    return traces


def _match(source: TraceSource, dataset: Dataset, loaded: LoadedModel, plan_of: Callable[[str], Plan]) -> MatchedTrace:
    trace = for_samples(open_trace(source.path, source.format, source.artifacts), len(dataset))
    if len(trace.samples) != len(dataset):
        batches = (
            " If it ran them in batches, the dump must record each tensor's shape, with the samples on its first axis."
        )
        raise InputError(
            f"{source.path} has {len(trace.samples)} sample(s), but {source.inputs} has {len(dataset)}. "
            "Give as inputs exactly the samples that the device ran, in the same order."
            + ("" if len(dataset) % len(trace.samples) else batches)
        )
    scales = (lambda: plan_of(scheme).encodings) if (scheme := source.expect or "") else None
    matched = MatchedTrace(loaded.network, trace, PreparedSamples(dataset, loaded.model), source.map, scales)
    matched = with_host_outputs(matched, source.map)
    if not matched.cuts and matched.matches.keys().isdisjoint(loaded.network.graph.outputs):
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(matched.unmatched.items())[:3])
        misshapen = [match.entry.name for match in matched.matches.values() if match.layout is None]
        raise InputError(
            f"no tensor of {source.path} matches one of the model "
            f"({reasons or f'wrong shapes: {listing(misshapen)}'}). "
            "Check that the model and the inputs are the device's, or name the tensors with `map`."
        )
    if matched.matches.keys() <= {spec.name for spec in loaded.network.graph.inputs}:
        raise InputError(
            f"{source.path} holds the model's inputs and no layer's output, so there is nothing to judge. "
            "If the dump is in a subfolder, give that; else name its tensors with `map`."
        )
    return matched


def _possible_metrics(
    wanted: Sequence[str], postprocess: Postprocess | None, dataset: Dataset, matched: MatchedTrace
) -> tuple[list[str], list[str]]:
    """And notes on the others."""
    network = matched.network
    for name in network.graph.outputs[: None if postprocess else 1] if wanted else ():
        match = matched.matches.get(name)
        if match is None or (match.layout is None and name not in network.data_dependent):
            return [], [f"No task metrics: the trace does not hold the output {name!r} in its shape."]
    metrics = zip(wanted, Scoreboard(wanted).metrics.values(), strict=True)
    possible = [name for name, metric in metrics if dataset.labelled or not metric.needs_labels]
    skipped = [name for name in wanted if name not in possible]
    return possible, [f"No {listing(skipped)}: the trace's inputs have no labels. Set its `labels`."] if skipped else []


def _check_reference(trace: OpenedTrace, reference: OpenedTrace) -> None:
    ours, theirs = trace.dataset, reference.dataset
    is_same = len(ours) == len(theirs) and all(
        np.array_equal(values, other.inputs[name])
        for one, other in zip(ours, theirs, strict=True)
        for name, values in one.inputs.items()
    )
    if not is_same:
        raise InputError(f"its reference, {trace.reference}, has other inputs. Dump both from the same samples.")
    if trace.matched.cuts.keys().isdisjoint(reference.matched.cuts):
        raise InputError(f"it has no tensor in common with its reference, {trace.reference}. Remove `reference`.")


def measure_trace(
    name: str,
    trace: OpenedTrace,
    diagnosis: Diagnosis,
    reference: Diagnosis | None,
    expected: tuple[Plan, Engine] | None,
    loaded: LoadedModel,
    compare: Compare,
    progress: bool,
) -> Measurements:
    """The trace under its name, and the `expect` scheme on the same inputs under the scheme's."""
    with closing(baseline_for(trace.matched, loaded)) as baseline:
        runner = TraceRunner(diagnosis.view, baseline, trace.position_of)
        runners: dict[str, Runner] = {name: runner}
        if expected and (scheme := trace.expect):
            layers = tuple(tensor for tensor in runner.layers if tensor in expected[0].encodings)
            runners[scheme] = SchemeRunner(scheme, *expected, layers, cuts=())
        other = TraceRunner(reference.view, baseline, trace.position_of) if reference else None
        samples = trace.dataset if runner.outputs else trace.dataset.take(len(diagnosis.view.positions))
        measurer = Measurer(baseline, runners, trace.scorer, compare, reference=other)
        measured = measurer.measure(PreparedSamples(samples, loaded.model), progress)
    own = measured.statistics[name]
    for tensor in trace.matched.matches.keys() - reference.matched.matches.keys() if reference else ():
        for by_tensor in (own.layers, own.outputs, own.plots):
            by_tensor.pop(tensor, None)
    return measured


def trace_details(name: str, trace: OpenedTrace, measured: Measurements) -> dict[str, Array]:
    """Its part of `details.npz`. It has its own samples, and so the baseline's records on those."""
    own = measured.statistics[name]
    return {
        f"{name}/samples": np.asarray(trace.dataset.indices),
        **trace.sampling.to_arrays(f"{name}/"),
        **plot_arrays(name, own.plots, own.layers),
        **measured.details(name, trace.scorer),
        **measured.details(BASELINE, trace.scorer, f"{name}/baseline_metrics"),
    }


class TraceRunner:
    """The `Runner` of a trace. It reads what the device held on a sample."""

    def __init__(self, view: DeviceView, baseline: Baseline, position_of: Callable[[Sample], int]) -> None:
        self._position_of = position_of
        self._view, matched, network = view, view.matched, baseline.model
        real = [name for name in matched.matches if name in baseline.names and network.dtypes[name].kind == "f"]
        # A tensor of the wrong shape cannot be replayed from, and must not stop the others from being.
        self.cuts = tuple(name for name in real if name in matched.cuts)
        self.layers = (*self.cuts, *(name for name in real if name not in matched.cuts))
        self.outputs = [name for name in network.graph.outputs if name in matched.matches]

    def run(self, sample: Sample, all_layers: bool) -> Frame:
        names = dict.fromkeys((*(self.layers if all_layers else ()), *self.outputs))
        position = self._position_of(sample)
        return Frame({name: self._view.tensor(name, position) for name in names})


def baseline_for(matched: MatchedTrace, loaded: LoadedModel) -> Baseline:
    """One that also gives the tensors inside layers that the trace holds."""
    network = loaded.network
    inner = [name for name in matched.matches if name not in network.layer_of and network.dtypes[name].kind == "f"]
    stand_ins = tuple(Layer(name, "", (), (), (name,)) for name in inner)
    return Baseline(replace(network, layers=network.layers + stand_ins), loaded.reference)
