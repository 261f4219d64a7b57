"""Labels made from the baseline's predictions, for tuning data that has none."""

from dataclasses import replace
from typing import Any

from quantscope.core import InputError, Sample
from quantscope.data import Dataset
from quantscope.metrics.classification import Classification, class_scores
from quantscope.metrics.decoders.ctc import Transcribed
from quantscope.metrics.detection import MeanAveragePrecision
from quantscope.metrics.metric import Metric, NonFinite, ScoreError, as_numbers
from quantscope.metrics.regression import MeanError
from quantscope.metrics.segmentation import MeanIou
from quantscope.metrics.text import ErrorRate

# The usual threshold for showing a detection.
_CONFIDENT = 0.25


class SelfLabelled(Dataset):
    """An unlabelled data set, for a scorer that will be handed `label_from`'s samples."""

    @classmethod
    def of(cls, dataset: Dataset) -> "SelfLabelled":
        return cls(dataset.reader, dataset.inputs, dataset.indices, dataset.source, dataset.reopen)

    @property
    def labelled(self) -> bool:
        return True

    def __getitem__(self, position: int) -> Sample:
        return Dataset(self.reader, self.inputs, self.indices, self.source, self.reopen)[position]


def label_from(metric: Metric, prediction: Any, sample: Sample) -> Sample:
    """The sample, with the baseline's `prediction` as its label."""
    try:
        return replace(sample, label=_label(metric, prediction))
    except ScoreError as error:
        raise InputError(
            f"tune.metric: the tuning data has no labels, and the baseline's result on sample {sample.id} cannot "
            f"stand in for one: {error} Or name labelled samples as data.tune."
        ) from error


def _label(metric: Metric, prediction: Any) -> Any:
    if isinstance(prediction, NonFinite):
        raise ScoreError("it is not finite. Check the model and the data.")
    if isinstance(metric, Classification):
        if (scores := class_scores(prediction)) is None:
            return _label(metric, NonFinite())
        return int(scores.argmax() if scores.ndim else scores)
    if isinstance(metric, MeanAveragePrecision):
        try:
            return [one for one in prediction if one["score"] >= _CONFIDENT]
        except (KeyError, IndexError, TypeError) as error:
            raise ScoreError("it is not a list of detections with a `score` each. Check the hook.") from error
    if isinstance(metric, MeanIou):
        values = as_numbers(prediction, "prediction")
        return values.argmax(axis=_class_axis(values.shape)) if values.dtype.kind == "f" else values
    if isinstance(metric, MeanError | ErrorRate):
        return prediction.prediction if isinstance(prediction, Transcribed) else prediction
    raise ScoreError(f"{metric.name} needs true labels. Use `min_sqnr_db` as the goal.")


def _class_axis(shape: tuple[int, ...]) -> int:
    """The first or the last: the one that leaves a square, or else the one that is shorter than both others."""
    if len(shape) == 3:
        ends = ((0, shape[1:]), (-1, shape[:-1]))
        squares = [axis for axis, (height, width) in ends if height == width]
        if len(axes := squares or [axis for axis, rest in ends if shape[axis] < min(rest)]) == 1:
            return axes[0]
    raise ScoreError("its class axis is unclear. Add a postprocess hook that returns class ids.")
