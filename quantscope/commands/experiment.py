"""A config with its model, target and data opened and checked: what every command starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from quantscope.compare.cache_keys import CacheKeys
from quantscope.compare.encodings_check import check_against_file
from quantscope.compare.loaded_model import LoadedModel, open_model
from quantscope.config.data import Source
from quantscope.config.root import Config
from quantscope.config.scheme import Scheme
from quantscope.config.traces import TraceSource
from quantscope.core import InputError, Sample, nearest
from quantscope.data import Dataset, Splits, open_splits
from quantscope.data.sampling import Sampling
from quantscope.engines.base import Engine
from quantscope.engines.choice import EngineChoice, input_shapes
from quantscope.model import Network, PreparedSamples, Recorded, load_model
from quantscope.model.feedback import fed_inputs
from quantscope.model.state import stateless_warnings, suggesting_state
from quantscope.quant import Plan, ResolvedScheme, SchemePlanner, plan_schemes
from quantscope.quant.compiler_calibration import CompilerCalibration, Settings
from quantscope.quant.fallback import apply_fallback
from quantscope.quant.settings import resolve_settings
from quantscope.quant.widths import spread_widths
from quantscope.runtime.files import FileHashes
from quantscope.targets.profile import Target, load_target
from quantscope.vendors.encodings import import_encodings
from quantscope.vendors.tidl.options import apply_tidl_options


@dataclass(frozen=True, eq=False)
class Experiment:
    """A config with its model, target and data opened and checked."""

    config: Config
    target: Target
    loaded: LoadedModel
    splits: Splits
    cache_keys: CacheKeys
    _imported: dict[str, tuple[Recorded, tuple[str, ...]]] = field(default_factory=dict, init=False)

    @property
    def network(self) -> Network:
        return self.loaded.network

    @property
    def sampling(self) -> Sampling:
        assert self.splits.sampling, "opened without `as_evidence`"
        return self.splits.sampling

    def prepared(self, dataset: Dataset) -> PreparedSamples:
        return PreparedSamples(dataset, self.loaded.model)

    @cached_property
    def calibration(self) -> Sequence[Sample]:
        dataset = self.splits.calibration
        return () if dataset is None else PreparedSamples(dataset, self.loaded.model, self.cache_keys.calibration)

    @cached_property
    def compared(self) -> PreparedSamples:
        """The evaluation samples that are compared layer by layer."""
        return self.prepared(self.splits.eval.take(self.config.compare.samples_of(len(self.splits.eval))))

    @cached_property
    def engines(self) -> EngineChoice:
        shapes = partial(
            input_shapes, self.loaded.model.inputs, self.config.data.eval, self.splits.eval, self.network.state
        )
        return EngineChoice(self.config.engine, self.network, shapes)

    def used_for(self, trace: TraceSource) -> list[Dataset]:
        """The sets that a device's ranges may have come from. What we set aside did only if it ran our scheme."""
        is_shared = trace.expect or isinstance(self.config.data.calibration, Source)
        return [one for one in (self.splits.calibration if is_shared else None, self.splits.tune) if one]

    def open_engine(self, scheme: str, plan: Plan) -> Engine:
        return self.engines.open(self.config.schemes[scheme], plan)

    def scheme(self, name: str | None) -> tuple[str, Scheme]:
        """The scheme that `--scheme` names; without a name, the config's only one."""
        schemes = self.config.schemes
        if not schemes:
            raise InputError("The config has no scheme. Add `schemes`, such as {int8: {precision: int8}}.")
        if name is None and len(schemes) == 1:
            name = next(iter(schemes))
        if name not in schemes:
            problem = f"There is no scheme {name!r} (nearest: {nearest(name, schemes)})" if name else "Choose a scheme"
            raise InputError(f"{problem}. Pass --scheme with one of: {', '.join(schemes)}.")
        return name, schemes[name]

    def resolve(self, name: str, scheme: Scheme) -> ResolvedScheme:
        """Check a scheme against the model, the target and the data. It runs nothing."""
        where = f"schemes.{name}"
        target, taken, compiler = self.target, list[str](), None
        if options := scheme.tidl_options:
            scheme, target, taken, calibrator = apply_tidl_options(scheme, options, self.network, target, where)
            if calibrator:
                alone = apply_tidl_options(Scheme(tidl_options=options), options, self.network, self.target, where)
                start, _ = self._settings(alone.scheme, target, where)
                compiler = CompilerCalibration(calibrator, tuple(start.items()))
        settings, placed = self._settings(scheme, target, where)
        if not self.calibration and any(layer.is_calibrated for layer in settings.values()):
            raise InputError(f"{where} needs calibration data. Name a data set as `data.calibration`.")
        recorded, notes = self._recorded(scheme, where)
        cut = [self.network.host.note] if self.network.host else []
        notes = (*self.loaded.model.notes, *cut, *taken, *placed, *notes)
        return ResolvedScheme(scheme, settings, recorded, notes, target, compiler)

    def _settings(self, scheme: Scheme, target: Target, where: str) -> tuple[Settings, list[str]]:
        settings = resolve_settings(scheme, self.network, target, where)
        settings, notes = apply_fallback(settings, self.network, target, where)
        return spread_widths(settings, self.network, target), notes

    def plans(self, schemes: Mapping[str, Scheme], progress: bool = False) -> dict[str, Plan]:
        return self.planned(schemes, progress)[0]

    def planned(self, schemes: Mapping[str, Scheme], progress: bool = False) -> tuple[dict[str, Plan], SchemePlanner]:
        """The plans, and the planner that made them, which makes further ones without calibrating again."""
        resolved = {name: self.resolve(name, scheme) for name, scheme in schemes.items()}
        for scheme in schemes.values():
            self.engines.check(scheme)  # before the long calibration
        planner = SchemePlanner(self.network, self.target, self.calibration, progress, expected=resolved.values())
        return planner.plan_all(resolved), planner

    def plan_for_no_engine(self, name: str, scheme: Scheme, progress: bool) -> Plan:
        """For a command that opens no engine, and so need not wait for the choice of one."""
        resolved = {name: self.resolve(name, scheme)}
        return plan_schemes(self.network, self.target, resolved, self.calibration, progress)[name]

    def scheme_without_passes(self, name: str | None, command: str) -> tuple[str, Scheme]:
        """For a command that works from the plan alone, and so would miss what a scheme's TVM passes do."""
        name, scheme = self.scheme(name)
        if scheme.compile and scheme.compile.passes:
            raise InputError(
                f"`{command}` does not build with TVM, so it cannot apply schemes.{name}.compile.passes. "
                f"To go without them, add --set schemes.{name}.compile=null."
            )
        return name, scheme

    def _recorded(self, scheme: Scheme, where: str) -> tuple[Recorded | None, tuple[str, ...]]:
        if scheme.encodings is None:
            return None, ()
        if scheme.encodings != "model":
            if scheme.encodings not in self._imported:
                self._imported[scheme.encodings] = self._import(Path(scheme.encodings))
            return self._imported[scheme.encodings]
        if self.loaded.model.recorded is None:
            raise InputError(
                f"{where}: `encodings: model` needs a QDQ model or another quantized file, and "
                f"{self.config.model.path.name} is all float. Use `precision: int8` to quantize it."
            )
        return self.loaded.model.recorded, ()

    def _import(self, path: Path) -> tuple[Recorded, tuple[str, ...]]:
        # A file may quantize what follows the cut too. It is read and checked whole, and the plan then leaves that out.
        loaded = replace(self.loaded, network=self.network.host.uncut) if self.network.host else self.loaded
        recorded, notes, file = import_encodings(path, loaded.model, loaded.network, self.target)
        if file:
            samples = self.prepared(self.splits.eval)
            notes += check_against_file(path, file, recorded, loaded, self.target, samples)
        return recorded, tuple(notes)


def open_experiment(config: Config, as_evidence: bool = False, hashes: FileHashes | None = None) -> Experiment:
    hashes = hashes or FileHashes()
    target = load_target(config.target)
    model = load_model(config.model.path, config.model.shapes, keep=config.model.named_tensors)
    inputs = fed_inputs(model, state := config.model.state)
    with suggesting_state(model, state):
        splits = open_splits(config.data, inputs, config.seed, as_evidence)
    loaded = open_model(config, model, target, splits)
    splits = replace(splits, warnings=(*stateless_warnings(loaded.model, state, loaded.network), *splits.warnings))
    return Experiment(config, target, loaded, splits, CacheKeys(config, target, loaded, splits, hashes))
