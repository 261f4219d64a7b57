"""Spells out what each cached stage depends on. A hook may read anything, so what it affects is not cached."""

from functools import cached_property
from pathlib import Path

from quantscope.compare.loaded_model import LoadedModel
from quantscope.config.decoders import files_of
from quantscope.config.root import Config
from quantscope.config.scheme import Scheme
from quantscope.data import Dataset, Splits
from quantscope.model.read import model_files
from quantscope.runtime.cache_entry import CacheEntry, results_entry
from quantscope.runtime.files import FileHashes
from quantscope.runtime.in_memory import InMemory
from quantscope.targets.profile import Target
from quantscope.vendors.encodings import is_onnx


class CacheKeys:
    """The places in the cache for one config's calibration, baseline and schemes."""

    def __init__(self, config: Config, target: Target, loaded: LoadedModel, splits: Splits, hashes: FileHashes) -> None:
        self._config = config
        self._target = target
        self._model_files = loaded.files
        # Other schemes, and the tuning data, have a say in what is expanded.
        self._expansion = (loaded.model.notes, len(loaded.model.graph.nodes))
        self._splits = splits
        self.hashes = hashes
        self._encodings_files: dict[Path, tuple[Path, ...]] = {}

    @cached_property
    def calibration(self) -> CacheEntry:
        return self._model if self._splits.calibration is None else self._with_data(self._splits.calibration)

    @cached_property
    def baseline_outputs(self) -> CacheEntry:
        # The compared samples run in another session, whose float sums may differ in the last bit.
        return self._with_data(self._splits.eval).given("outputs", self._config.compare.samples)

    @cached_property
    def baseline(self) -> CacheEntry:
        sampling = self._splits.sampling and self._splits.sampling.to_arrays()
        if self._config.scoring_hooks:
            return CacheEntry()
        decoder = self._config.postprocess
        files = [self.hashes[path] for path in files_of(decoder)]
        return self.baseline_outputs.given(self._config.metrics, sampling, repr(decoder), files)

    def scheme(self, scheme: Scheme) -> CacheEntry:
        config = self._config
        if not (self.baseline and self.calibration) or (scheme.compile and scheme.compile.files):
            return CacheEntry()
        encodings = [self.hashes[path] for path in self.encodings_files(scheme)]
        settings = (scheme.model_dump_json(), config.engine, config.compare.model_dump_json(), config.seed)
        return self.baseline.given(self.calibration.key, settings, encodings)

    def encodings_files(self, scheme: Scheme) -> tuple[Path, ...]:
        """A QDQ model may keep its codes and scales in further files."""
        if prototxt := scheme.tidl_prototxt:
            return (prototxt,)
        if scheme.encodings is None or scheme.encodings == "model":
            return ()
        if (path := Path(scheme.encodings)) not in self._encodings_files:
            self._encodings_files[path] = model_files(path) if is_onnx(path) else (path,)
        return self._encodings_files[path]

    def tidy(self) -> None:
        if self._model.store:
            self._model.store.tidy("Results")

    @cached_property
    def _model(self) -> CacheEntry:
        if not self._config.cache:
            return CacheEntry()
        model = [self.hashes[path] for path in self._model_files]
        held = [
            isinstance(one, InMemory) and self.hashes.of_object(one)
            for one in (self._config.model.path, self._config.baseline)
        ]
        settings = self._config.model.model_dump_json(exclude={"path"})
        return results_entry(self.hashes).given(model, held, settings, self._expansion, self._target.model_dump_json())

    def _with_data(self, dataset: Dataset) -> CacheEntry:
        key = self._model and dataset.cache_key(self.hashes)
        return self._model.given(key) if key else CacheEntry()
