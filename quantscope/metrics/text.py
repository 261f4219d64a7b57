"""Character and word error rates."""

import unicodedata
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from quantscope.core import Array, Sample
from quantscope.metrics.intervals import Statistic
from quantscope.metrics.metric import Metric, NonFinite, ScoreError
from quantscope.metrics.records import SampleRecord, Table

# A record's columns: the substitutions, deletions and insertions together, and the label's length.
EDITS, LENGTH = range(2)
_FIXES = {
    "label": "Give transcripts as text, with `text_labels: true` on their source.",
    "prediction": "Set `postprocess` to ctc, or to a hook that returns a str.",
}
_NEAR_CHANCE = {"cer": 0.7, "wer": 0.9}


def edit_distance(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    """Levenshtein's, a row at a time. A run of insertions costs its length, which makes it a running minimum."""
    ids: dict[Hashable, int] = {}
    short, long = sorted(([ids.setdefault(one, len(ids)) for one in side] for side in (first, second)), key=len)
    row = offsets = np.arange(len(long) + 1)
    others = np.array(long)
    for number, token in enumerate(short, 1):
        costs = np.concatenate([[number], np.minimum(row[1:] + 1, row[:-1] + (others != token))])
        row = np.minimum.accumulate(costs - offsets) + offsets
    return int(row[-1])


class ErrorRate(Metric):
    """All samples' edits over all labels' length: in characters or token ids for `cer`, and in words for `wer`."""

    higher_is_better = False
    bounds = (0.0, np.inf)  # insertions have no limit

    @property
    def is_fraction(self) -> bool:
        return True

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        if isinstance(prediction, NonFinite):
            return np.full((1, 2), np.nan)
        label = self._units(sample.label, "label")
        predicted = self._units(prediction, "prediction")
        if isinstance(prediction, str) != isinstance(sample.label, str):
            raise ScoreError("one of the label and the prediction is text, and the other token ids. Make both text.")
        return np.array([[edit_distance(label, predicted), len(label)]], np.float64)

    def _units(self, value: Any, role: str) -> Sequence[Hashable]:
        if isinstance(value, str):
            text = unicodedata.normalize("NFC", value)
            return text.split() if self.name == "wer" else text.strip()
        ids = np.asarray(value) if isinstance(value, list | tuple | np.ndarray) else np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ScoreError(f"the {role} is neither text nor a list of token ids. {_FIXES[role]}")
        if self.name == "wer":
            raise ScoreError("token ids have no words. Set `postprocess.vocabulary`, or use cer.")
        return list(ids.tolist())

    def statistic(self, table: Table) -> Statistic:
        def figure(weights: Array) -> Array:
            edits, length = (weights @ table.rows).T  # whole numbers, so exact in any order
            return np.asarray(edits / np.where(length > 0, length, np.nan))

        return figure

    def unseen_change(self, run: Table, baseline: Table) -> float:
        """One sample that is lost whole, as long as the one that a word is in on average."""
        lengths = baseline.rows[:, LENGTH]
        return float((lengths**2).sum() / max(lengths.sum(), 1) ** 2)

    def constant_value(self, table: Table) -> float:
        """That of saying nothing."""
        return 1.0

    def near_chance(self, table: Table) -> str | None:
        if (value := self.value(table)) is not None and value > _NEAR_CHANCE[self.name]:
            return (
                f"its {self.name} is {value:.3f}, where saying nothing gives 1. Check the vocabulary and the blank, "
                "and that the labels have the model's case and punctuation"
            )
        return None
