"""A config with its model, target and data opened and checked: what every command starts from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, overload

from quantscope.analysis.baseline import Baseline, pair_names
from quantscope.core.arrays import Shape
from quantscope.core.config.root import Config
from quantscope.core.config.scheme import Scheme
from quantscope.core.errors import InputError, nearest
from quantscope.core.files import FileHashes
from quantscope.core.memory import Memory, RememberedSamples
from quantscope.core.sample import Sample
from quantscope.core.target import Target, load_target
from quantscope.data import Dataset, Splits, open_splits
from quantscope.engines.base import Engine
from quantscope.engines.choose import choose_engine, open_engine, require_tvm
from quantscope.engines.tvm.engine import TvmEngine, check_options
from quantscope.engines.tvm.program import Recipe
from quantscope.model.load import Model, load_model
from quantscope.model.network import Network, build_network
from quantscope.model.passes.qdq import Recorded
from quantscope.pipeline.recall import Recall
from quantscope.quant.imported import apply_tidl_options, import_encodings
from quantscope.quant.plan import Plan
from quantscope.quant.schemes import ResolvedScheme, SchemePlanner
from quantscope.quant.settings import resolve_settings

_VERIFIED_SAMPLES = 2
_ASKED_FOR = "the config asks for it"


class Prepared(RememberedSamples):
    """A data set's samples as the normalized graph takes them."""

    def __init__(self, dataset: Dataset, model: Model, memory: Memory | None = None) -> None:
        self.memory = memory or Memory()
        self.dataset = dataset
        self._model = model

    def __len__(self) -> int:
        return len(self.dataset)

    @overload
    def __getitem__(self, position: int) -> Sample: ...
    @overload
    def __getitem__(self, position: slice) -> list[Sample]: ...
    def __getitem__(self, position: int | slice) -> Sample | list[Sample]:
        if isinstance(position, slice):
            return [self[one] for one in range(len(self))[position]]
        sample = self.dataset[position]
        return replace(sample, inputs=self._model.prepare(sample.inputs))


@dataclass(frozen=True, eq=False)
class Subject:
    """The model under study. `reference` is the fp32 parent of a QDQ model, where the config names one."""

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

    def baseline(self) -> Baseline:
        return Baseline(self.network, self.reference)


@dataclass(frozen=True, eq=False)
class Study:
    config: Config
    target: Target
    subject: Subject
    splits: Splits
    recall: Recall
    _imported: dict[str, tuple[Recorded, tuple[str, ...]]] = field(default_factory=dict, init=False)

    @property
    def network(self) -> Network:
        return self.subject.network

    def prepared(self, dataset: Dataset) -> Prepared:
        return Prepared(dataset, self.subject.model)

    @cached_property
    def calibration(self) -> Sequence[Sample]:
        dataset = self.splits.calibration
        return () if dataset is None else Prepared(dataset, self.subject.model, self.recall.calibration)

    def scheme(self, name: str | None) -> tuple[str, Scheme]:
        """The scheme that `--scheme` names; without a name, the config's only one."""
        schemes = self.config.schemes
        if name is None and len(schemes) == 1:
            name = next(iter(schemes))
        if name not in schemes:
            problem = (
                "Choose a scheme"
                if name is None
                else f"There is no scheme {name!r} (nearest: {nearest(name, schemes)})"
            )
            raise InputError(f"{problem}. Pass --scheme with one of: {', '.join(schemes)}.")
        return name, schemes[name]

    def resolve(self, name: str, scheme: Scheme) -> ResolvedScheme:
        """Check a scheme against the model, the target and the data. It runs nothing."""
        where = f"schemes.{name}"
        target, taken = self.target, list[str]()
        if scheme.tidl_options:
            scheme, target, taken = apply_tidl_options(scheme, scheme.tidl_options, self.network, target, where)
        settings = resolve_settings(scheme, self.network, target, where)
        if not self.calibration and any(layer.is_calibrated for layer in settings.values()):
            raise InputError(f"{where} needs calibration data. Name a data set as `data.calibration`.")
        recorded, notes = self._recorded(scheme, where)
        return ResolvedScheme(scheme, settings, recorded, (*taken, *notes), target)

    def plans(self, schemes: Mapping[str, Scheme], progress: bool = False) -> dict[str, Plan]:
        return self.planned(schemes, progress)[0]

    def planned(self, schemes: Mapping[str, Scheme], progress: bool = False) -> tuple[dict[str, Plan], SchemePlanner]:
        """The plans, and the planner that made them, which makes further ones without calibrating again."""
        resolved = {name: self.resolve(name, scheme) for name, scheme in schemes.items()}
        for scheme in schemes.values():
            self.engine_for(scheme)  # an engine that cannot run the model is refused before calibration
            if scheme.compile:
                check_options(scheme.compile)
        planner = SchemePlanner(self.network, self.target, self.calibration, progress, expected=resolved.values())
        return planner.plan_all(resolved), planner

    def open_engine(self, scheme: Scheme, plan: Plan) -> Engine:
        if scheme.compile:
            return TvmEngine(plan, Recipe(scheme.compile))
        return open_engine(self.engine_for(scheme)[0], plan)

    def scheme_without_passes(self, name: str | None, command: str) -> tuple[str, Scheme]:
        """For a command that works from the plan alone, and so would miss what a scheme's TVM passes do."""
        name, scheme = self.scheme(name)
        if scheme.compile and scheme.compile.passes:
            raise InputError(
                f"`{command}` does not build with TVM, so it cannot apply schemes.{name}.compile.passes. "
                f"To go without them, add --set schemes.{name}.compile=null."
            )
        return name, scheme

    def engine_for(self, scheme: Scheme) -> tuple[Literal["onnxruntime", "tvm"], str]:
        """The engine that runs a scheme, and why."""
        if scheme.compile:
            return self._required_tvm[0], "the scheme has a `compile` section"
        requested = scheme.engine or self.config.engine
        if requested == "auto":
            return self._automatic_engine
        return self._required_tvm if requested == "tvm" else (requested, _ASKED_FOR)

    @cached_property
    def _required_tvm(self) -> tuple[Literal["tvm"], str]:
        require_tvm(self.network)
        return "tvm", _ASKED_FOR

    @cached_property
    def _automatic_engine(self) -> tuple[Literal["onnxruntime", "tvm"], str]:
        return choose_engine(self.network, self._input_shapes())

    def _input_shapes(self) -> Iterator[Mapping[str, Shape]]:
        """Each evaluation sample's; only the first one's where all must have the same."""
        shapes = [spec.shape for spec in self.subject.model.inputs]
        fixed = all(shape is not None and all(isinstance(size, int) for size in shape[1:]) for shape in shapes)
        source = self.config.data.eval
        # In a folder of arrays or from a function, even the first axis may vary: it need not be a batch.
        is_stacked = not (
            source.python or isinstance(source.preprocess, str) or (source.arrays and source.arrays.is_dir())
        )
        fixed &= is_stacked or all(not shape or isinstance(shape[0], int) for shape in shapes)
        for position in range(1 if fixed else len(self.splits.eval)):
            yield {name: values.shape for name, values in self.splits.eval[position].inputs.items()}

    def _recorded(self, scheme: Scheme, where: str) -> tuple[Recorded | None, tuple[str, ...]]:
        if scheme.encodings is None:
            return None, ()
        if scheme.encodings != "model":
            if scheme.encodings not in self._imported:
                recorded, notes = import_encodings(
                    Path(scheme.encodings), self.subject.model, self.network, self.target
                )
                self._imported[scheme.encodings] = recorded, tuple(notes)
            return self._imported[scheme.encodings]
        if self.subject.model.recorded is None:
            raise InputError(
                f"{where}: `encodings: model` needs a QDQ model, and {self.config.model.path.name} has no "
                "QuantizeLinear nodes. Use `precision: int8` to quantize it."
            )
        return self.subject.model.recorded, ()


def open_study(config: Config) -> Study:
    hashes = FileHashes()
    target = load_target(config.target)
    model = load_model(config.model.path, config.model.shapes)
    splits = open_splits(config.data, model.inputs, config.seed)
    subject = open_subject(config, model, target, splits.eval)
    return Study(config, target, subject, splits, Recall(config, target, subject.files, splits, hashes))


def open_subject(config: Config, model: Model, target: Target, samples: Dataset) -> Subject:
    """Check the model on the first of `samples`, and find its layers."""
    first = [samples[position] for position in range(min(_VERIFIED_SAMPLES, len(samples)))]
    model = model.verified({sample.id: sample.inputs for sample in first})
    feeds = {sample.id: model.prepare(sample.inputs) for sample in first}
    network = build_network(model, target, feeds[first[0].id])
    if config.baseline is None:
        warnings = model.warnings
        if model.recorded:
            warnings += (
                "The model is quantized already, so the baseline is not fp32: it has the quantized weights, and clips "
                "each activation to its range. The true loss is larger than shown; set `baseline:` to the fp32 model.",
            )
        return Subject(model, network, None, warnings)

    parent = load_model(config.baseline)
    if parent.recorded:
        raise InputError(f"baseline: {config.baseline} is quantized. Name the fp32 model that it was made from.")
    names = pair_names([spec.name for spec in model.inputs], [spec.name for spec in parent.inputs], "inputs")
    feeds = {sample: {names[name]: values for name, values in feed.items()} for sample, feed in feeds.items()}
    parent = parent.verified(feeds)
    reference = build_network(parent, target, parent.prepare(feeds[first[0].id]))
    return Subject(model, network, reference, parent.warnings, parent.files)
