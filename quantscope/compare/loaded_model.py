"""The model under experiment, checked on the data, with the baseline that it is compared with."""

import heapq
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from quantscope.compare.baseline import Baseline
from quantscope.compare.parent import aligned_parent, load_parent
from quantscope.config.root import Config
from quantscope.core import InputError, Sample
from quantscope.core.state import State
from quantscope.data import Splits
from quantscope.model import Model, Network, PreparedSamples, build_network
from quantscope.model.cut import cut_network
from quantscope.model.expand.cases import find_cases
from quantscope.model.expand.rewrite import expand_model
from quantscope.model.feedback import checked_feed, find_state
from quantscope.targets.profile import Target

_VERIFIED_SAMPLES = 2
_SEARCHED_SAMPLES = 64


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """The model under experiment. `reference` is the fp32 parent of a quantized model, where the config names one."""

    model: Model
    network: Network
    reference: Network | None
    warnings: tuple[str, ...]
    reference_files: tuple[Path, ...] = ()

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.model.files, *self.reference_files)

    @property
    def baseline_is_fp32(self) -> bool:
        return not self.warnings

    @property
    def cut_warnings(self) -> list[str]:
        recorded, host = self.model.recorded, self.network.host
        if not recorded or not host or host.tensors.isdisjoint(recorded.activations):
            return []
        return [
            f"{self.model.path.name} also rounds what follows `model.cut`, and these figures do not. They hold for a "
            "file that ends at the cut. To measure this file as it runs, remove `model.cut`."
        ]

    def baseline(self) -> Baseline:
        return Baseline(self.network, self.reference)


def open_model(config: Config, model: Model, target: Target, splits: Splits) -> LoadedModel:
    """Check the model on the first evaluation samples, expand it for the data, and find its layers."""
    samples = splits.eval
    first = [samples[position] for position in range(min(_VERIFIED_SAMPLES, len(samples)))]
    if _empty_inputs(first[0]):  # it would show no error in a rewrite, and its layers would cost nothing
        searched = (samples[position] for position in range(min(_SEARCHED_SAMPLES, len(samples))))
        first = heapq.nsmallest(_VERIFIED_SAMPLES, searched, key=_empty_inputs)
    state = find_state(model, config.model.state, first[0])
    if state:
        _refuse_single_steps(splits)
    given = {sample.id: checked_feed(model, state, sample) for sample in first}
    model = _expanded(config, model.verified(given), target, splits, state).verified(given)
    feeds = {sample: model.prepare(feed) for sample, feed in given.items()}
    if model.recorded or any(scheme.encodings for scheme in config.schemes.values()):
        model, target = _with_whole_norms(model, target)
    network = cut_network(build_network(model, target, feeds[first[0].id]), config.model.cut)
    network = _with_state(network, state)
    if len(network.empty_tensors) == len(network.layer_of):
        raise InputError(
            f"Every tensor of {model.path} is empty on sample {first[0].id}, so there is nothing to measure. "
            "Start the evaluation set with a sample that has no axis of size 0."
        )
    if config.baseline is None:
        warnings = model.warnings
        if model.recorded and model.recorded.has_integers:
            warnings += (
                "The model is quantized already, so the baseline is not fp32: it has the quantized weights, and clips "
                "each activation to its range. The true loss is larger than shown; set `baseline:` to the fp32 model.",
            )
        return LoadedModel(model, network, None, warnings)

    parent = load_parent(config.baseline, network)
    if parent.recorded and parent.recorded.has_integers:
        raise InputError(f"baseline: {config.baseline} is quantized. Name the fp32 model that it was made from.")
    reference = aligned_parent(model, network, parent, target, feeds)
    return LoadedModel(model, network, reference, parent.warnings, parent.files)


def _expanded(config: Config, model: Model, target: Target, splits: Splits, state: State) -> Model:
    """Given encodings are for the model's own tensors. A device alone is compared with the operators that it ran."""
    if model.recorded or any(scheme.encodings for scheme in config.schemes.values()):
        return model
    datasets = [PreparedSamples(one, model) for one in (splits.eval, splits.calibration, splits.tune) if one]
    return expand_model(model, target if config.schemes else None, partial(find_cases, datasets, state))


def _refuse_single_steps(splits: Splits) -> None:
    for role in ("eval", "calibration", "tune"):
        if (dataset := getattr(splits, role)) and all(sample.steps == 1 for sample in dataset):
            raise InputError(
                f"Every sample of data.{role} has one step, so no state would be fed back. With `model.state` a "
                "sample is a whole sequence: a file with all samples is [samples, steps, ...]."
            )


def _with_state(network: Network, state: State) -> Network:
    if on_host := [name for name in state.outputs if name not in network.handed_over]:
        raise InputError(
            f"model.cut leaves the state {on_host[0]!r} on the host, where it would never be rounded. "
            "List the tensors of the cut, with the state's outputs among them."
        )
    return replace(network, state=state)


def _with_whole_norms(model: Model, target: Target) -> tuple[Model, Target]:
    """A file's encodings are for the model's own tensors, and have none for the steps inside a norm."""
    if target.splits_layer_norm and any(node.kind == "LayerNormalization" for node in model.graph.nodes):
        warning = (
            f"Target {target.name} rounds after each step of a LayerNormalization, but given encodings cover no such "
            "steps. So every scheme here rounds it once, and the true loss is larger than shown. "
            "Calibrate the fp32 model in a config without `encodings` to see it."
        )
        model = replace(model, warnings=(*model.warnings, warning))
    return model, target.model_copy(update={"splits_layer_norm": False})


def _empty_inputs(sample: Sample) -> int:
    return sum(not values.size for values in sample.inputs.values())
