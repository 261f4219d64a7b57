"""From a model's outputs to per-sample records."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from quantscope.config.decoders import CtcOptions, Postprocess, YoloOptions
from quantscope.core import Array, InputError, Sample
from quantscope.data import Dataset
from quantscope.metrics.classification import CLASSES, Classification, class_id
from quantscope.metrics.custom import CustomMetric
from quantscope.metrics.decoders.ctc import CtcDecoder, Transcribed
from quantscope.metrics.decoders.yolo import YoloDecoder
from quantscope.metrics.detection import MeanAveragePrecision, require_pycocotools
from quantscope.metrics.metric import NonFinite, ScoreError, overflowed
from quantscope.metrics.records import Column, PackedRecords, Records, SampleRecord
from quantscope.metrics.scoreboard import BUILT_IN, Scoreboard
from quantscope.metrics.text import ErrorRate
from quantscope.runtime.hooks import LoadedHook

_DECODED_FOR = {YoloDecoder: MeanAveragePrecision, CtcDecoder: ErrorRate}


def _decoder(postprocess: Postprocess | None, dataset: Dataset) -> YoloDecoder | CtcDecoder | None:
    if isinstance(postprocess, YoloOptions):
        return YoloDecoder(postprocess, dataset.names_by_class())
    return CtcDecoder(postprocess, dataset.source.classes) if isinstance(postprocess, CtcOptions) else None


class Scorer(Scoreboard):
    """A scoreboard that scores one data set's samples. `predict` and `score` may be called from several threads."""

    def __init__(
        self, names: Sequence[str], postprocess: Postprocess | None, dataset: Dataset, output_names: Sequence[str]
    ) -> None:
        super().__init__(names)
        self._names = tuple(names)
        self._dataset, self._output_names = dataset, tuple(output_names)
        self._postprocess, self._hook = postprocess, LoadedHook(postprocess) if isinstance(postprocess, str) else None
        self._decoder = _decoder(postprocess, dataset)
        self._checked_class_counts: set[int] = set()
        if dataset.source.optional_labels and not dataset.labelled:
            self.metrics = {name: metric for name, metric in self.metrics.items() if not metric.needs_labels}
        for name, metric in self.metrics.items():
            if self._decoder and not isinstance(metric, (CustomMetric, _DECODED_FOR[type(self._decoder)])):
                fitting = [key for key, one in BUILT_IN.items() if isinstance(one, _DECODED_FOR[type(self._decoder)])]
                raise InputError(
                    f"The metric {name} cannot score what `postprocess` decodes. Use {' or '.join(fitting)}."
                )
            if metric.needs_labels and not dataset.labelled:
                raise InputError(
                    f"The metric {name} needs labels, and the data has none. {dataset.reader.label_advice} "
                    "Or use the metric agreement, which needs none."
                )
            if isinstance(metric, MeanAveragePrecision):
                require_pycocotools()
                if postprocess is None:
                    raise InputError(
                        f"The metric {name} needs a list of detections. "
                        "Set postprocess to yolov5, yolov8 or yolox, or to a hook that decodes the model's outputs."
                    )
            if isinstance(metric, Classification):
                self._check_labels(name, classes=0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's worker loads the hooks from their files."""
        return Scorer, (self._names, self._postprocess, self._dataset, self._output_names)

    def predict(self, outputs: Mapping[str, Array], sample: Sample) -> Any:
        """What `postprocess` makes, else the first output. NaN never reaches it, since thresholds would hide it."""
        if not self.metrics:
            return None
        used = self._output_names if self._postprocess else self._output_names[:1]
        if any(overflowed(np.asarray(outputs[name])) for name in used):
            return NonFinite()
        if self._decoder:
            with self._decoding(sample):
                return self._decoder.decode({name: outputs[name] for name in used}, sample)
        if self._hook is None:
            # A sequence with one label, or none, is judged by its last step.
            return outputs[used[0]][-1] if sample.steps and np.size(sample.label) == 1 else outputs[used[0]]
        prediction = self._hook.call({name: outputs[name] for name in used}, sample, sample=sample.id)
        if prediction is None:
            raise InputError(f"{self._postprocess} returned None for sample {sample.id}. Return the prediction.")
        return prediction

    def score(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> dict[str, SampleRecord]:
        """One small record a metric. The baseline is scored against itself."""
        if isinstance(prediction, Transcribed):
            prediction, sample = prediction.prediction, replace(sample, label=prediction.label)
        by_kind: dict[str, SampleRecord] = {}
        for name, metric in self.metrics.items():
            if metric.record_kind in by_kind:
                continue
            try:
                record = by_kind[metric.record_kind] = metric.record(prediction, baseline_prediction, sample)
            except ScoreError as error:
                raise self._error(name, sample.id, error) from error
            if isinstance(metric, Classification):
                self._check_labels(name, classes=int(record[0, CLASSES]))
        return {name: by_kind[metric.record_kind] for name, metric in self.metrics.items()}

    def predict_batch(self, outputs: Mapping[str, Array], samples: Sequence[Sample]) -> Array | list[Any]:
        """`predict` for stacked outputs. They stay a stack where they serve as they are."""
        has_hooks = self._postprocess or any(isinstance(one, CustomMetric) for one in self.metrics.values())
        if self.metrics and not has_hooks and len(samples) > 1 and all(one.repeats == 1 for one in samples):
            first = outputs[self._output_names[0]]
            if first.dtype.kind in "fiu" and first.ndim > 1 and np.isfinite(first).all():
                return first
        rows = ({name: np.asarray(values[at]) for name, values in outputs.items()} for at in range(len(samples)))
        return [self.predict(sample.without_repeats(row), sample) for row, sample in zip(rows, samples, strict=True)]

    def score_batch(
        self, predictions: Array | list[Any], baseline: Array | list[Any], samples: Sequence[Sample]
    ) -> Records:
        """`score` for what `predict_batch` gives."""
        if isinstance(predictions, np.ndarray) and isinstance(baseline, np.ndarray):
            self.score(predictions[0], baseline[0], samples[0])  # its checks of the shapes hold for all
            stored_as, count = self.no_records().stored_as, len(samples)
            rows = {}
            for name in dict.fromkeys(stored_as.values()):
                if (own := self.metrics[name].stacked_records(predictions, baseline, samples)) is None:
                    break
                rows[name] = Column(own, count)
            else:
                ones = {name: Column(np.ones(count, np.int64), count) for name in rows}
                return PackedRecords(stored_as, count, count, rows, ones)
        return [self.score(predictions[at], baseline[at], sample) for at, sample in enumerate(samples)]

    def check(self, outputs: Mapping[str, Array], sample: Sample) -> None:
        """Try the baseline's outputs for one sample, to find a wrong hook, shape or label before any long work."""
        if self._decoder and not any(overflowed(outputs[name]) for name in self._output_names):
            with self._decoding(sample):
                self._decoder.check({name: outputs[name] for name in self._output_names}, sample)
        prediction = self.predict(outputs, sample)
        self.score(prediction, prediction, sample)

    @contextmanager
    def _decoding(self, sample: Sample) -> Iterator[None]:
        try:
            yield
        except ScoreError as error:
            assert isinstance(self._postprocess, YoloOptions | CtcOptions)
            raise InputError(
                f"postprocess: {self._postprocess.decoder} does not fit, on sample {sample.id}: {error}"
            ) from error

    def _check_labels(self, name: str, classes: int) -> None:
        """Check all labels that are at hand against the number of classes, which is 0 until a prediction shows it."""
        if classes in self._checked_class_counts:
            return
        known = self._dataset.classes
        if classes and known and len(known.names) != classes:
            origin = known.file or f"the labels of {self._dataset.reader.origin}"
            raise InputError(
                f"The model scores {classes} classes, but there are {len(known.names)} names in {origin}, so their "
                "ids are unclear. List all class names in the model's order in a file, and name it as `classes`."
            )
        first_uses = {label: index for index, label in reversed(self._dataset.listed_labels())}
        for label, index in sorted(first_uses.items(), key=lambda pair: pair[1]):
            try:
                class_id(label, classes)
            except ScoreError as error:
                raise self._error(name, self._dataset[self._dataset.indices.index(index)].id, error) from error
        self._checked_class_counts.add(classes)

    def _error(self, name: str, sample_id: str, error: ScoreError) -> InputError:
        return InputError(f"{self._dataset.reader.origin}, sample {sample_id}: cannot compute {name}: {error}")
