"""Greedy CTC decoding: each frame's best class, with repeats merged and blanks dropped."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantscope.config.decoders import CtcOptions
from quantscope.core import Array, Sample
from quantscope.metrics.decoders.vocabulary import read_vocabulary
from quantscope.metrics.metric import ScoreError
from quantscope.runtime.in_memory import InMemory, Stored

# In order of preference: fairseq's and Hugging Face's models use their padding token.
_BLANKS = ("<blank>", "<blk>", "[blank]", "<ctc_blank>", "[ctcblank]", "blank", "<eps>", "", "<pad>", "[pad]")
_SPACES = ("<space>", "<sp>", "[space]")
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_FRAMES_TO_SHOW_THE_BLANK, _USUAL_BLANKS = 10, 0.3


@dataclass(frozen=True)
class Transcribed:
    """A sample's `prediction`, and its `label` in the same form: both normalized text, or both token ids."""

    prediction: str | Array
    label: Any


class CtcDecoder:
    """A decoder of a model's first output, to text, or to token ids without a vocabulary.

    `classes` is the data's file of class names, which serves as the vocabulary unless the options have one.
    """

    def __init__(self, options: CtcOptions, classes: Stored | None) -> None:
        source = options.vocabulary or (tuple(map(str, classes.value)) if isinstance(classes, InMemory) else classes)
        self._options = options
        self._tokens = read_vocabulary(source) if isinstance(source, Path) else list(source or ())
        # Among word pieces, `blank` is a word.
        folded = [token.lower() for token in self._tokens]
        folded[1:] = ["-" if token == "blank" else token for token in folded[1:]]
        self._named_blank = next((folded.index(name) for name in _BLANKS if name in folded), None)

    def decode(self, outputs: Mapping[str, Array], sample: Sample) -> Transcribed:
        frames = self._frames(outputs, sample)
        blank, pieces = self._classes(frames.shape[1])
        best = frames.argmax(axis=1)
        ids = best[(np.diff(best, prepend=-1) != 0) & (best != blank)]
        return Transcribed(self._spelled(ids, pieces), self._label(sample.label, frames.shape[1]))

    def check(self, outputs: Mapping[str, Array], sample: Sample) -> None:
        """For the baseline. A wrong blank shifts every token, and the default is only torch's."""
        frames = self._frames(outputs, sample)
        blank, _ = self._classes(classes := frames.shape[1])
        best, is_default = frames.argmax(axis=1), self._options.blank is None and self._named_blank is None
        favours_last = len(best) >= _FRAMES_TO_SHOW_THE_BLANK and np.mean(best == classes - 1) > _USUAL_BLANKS
        if is_default and favours_last and blank not in best:
            raise ScoreError(
                "no frame has class 0, which is taken for the blank, and many have the last. Set `postprocess.blank` "
                "to last, as for NeMo's and TensorFlow's models, or to first if 0 is right."
            )
        if isinstance(sample.label, str) and not self._tokens:
            raise ScoreError("the labels are text, so it needs the model's tokens. Set `postprocess.vocabulary`.")

    def _label(self, label: Any, classes: int) -> Any:
        """A label in the form of a prediction. Token ids may be padded with the blank or with negative numbers."""
        if isinstance(label, str):
            return self._normalized(label)
        ids = np.asarray(label).ravel()
        if ids.dtype.kind not in "iu" or not np.ndim(label):
            return label
        blank, pieces = self._classes(classes)
        ids = ids[(ids >= 0) & (ids != blank)]
        if ids.max(initial=0) >= classes:
            raise ScoreError(f"the label has the token id {ids.max()}, but the model has {classes}. Correct it.")
        return self._spelled(ids, pieces)

    def _spelled(self, ids: Array, pieces: list[str]) -> str | Array:
        return self._normalized("".join(pieces[index] for index in ids)) if pieces else ids

    def _frames(self, outputs: Mapping[str, Array], sample: Sample) -> Array:
        """[frames, classes]. A streaming model's steps follow each other."""
        name, scores = next(iter(outputs.items()))
        steps = scores if sample.steps else scores[None]
        shape, known = steps.shape[1:], len(self._tokens)
        fitting = [axis for axis, size in enumerate(shape) if known <= size <= known + 2] if known else []
        axis = fitting[-1] if fitting else len(shape) - 1
        others = [size for other, size in enumerate(shape) if other != axis and size != 1]
        has_frames = len(others) == 1 or (not others and (len(shape) > 2 or bool(sample.steps)))
        if scores.dtype.kind != "f" or not shape or shape[axis] < 2 or not has_frames:
            raise ScoreError(
                f"it reads the first output as scores of [1, frames, classes], but {name} is {scores.dtype} of shape "
                f"{list(shape)}. Export the model with those first, or decode it with a hook, file.py:function."
            )
        return np.moveaxis(steps, axis + 1, -1).reshape(-1, shape[axis])

    def _classes(self, count: int) -> tuple[int, list[str]]:
        """The blank's id, and the text of each class."""
        tokens, given = self._tokens, self._options.blank
        if given is not None and not -count <= given < count:
            raise ScoreError(f"`blank` is {given}, but the model's classes are 0 to {count - 1}. Correct it.")
        blank = (self._named_blank or 0) if given is None else given % count
        lacks_blank = self._named_blank is None or given is not None
        if tokens and lacks_blank and len(tokens) == count - 1:
            tokens = [*tokens[:blank], "", *tokens[blank:]]
        elif tokens and self._named_blank is None and len(tokens) == count - 2 and not blank and " " not in tokens:
            tokens = ["", *tokens, " "]  # PaddleOCR's dictionaries list neither
        elif tokens and len(tokens) != count:
            raise ScoreError(
                f"the model scores {count} classes, but the vocabulary has {len(tokens)} tokens. Give the model's own, "
                "with any added tokens. If only the blank is missing, say where it goes with `postprocess.blank`."
            )
        delimiter = self._options.word_delimiter
        if delimiter and tokens and delimiter not in tokens:
            raise ScoreError(f"the vocabulary has no token {delimiter!r}. Correct `postprocess.word_delimiter`.")
        pieces = [" " if token.lower() in _SPACES else token.replace(_WORD_START, " ") for token in tokens]
        if delimiter is None and not any(piece.startswith(" ") for piece in pieces):
            delimiter = "|"
        return blank, [" " if delimiter and piece == delimiter else piece for piece in pieces]

    def _normalized(self, text: str) -> str:
        if self._options.ignore_punctuation:
            text = "".join(char for char in text if not unicodedata.category(char).startswith("P"))
            text = " ".join(text.split())
        return (text.lower() if self._options.ignore_case else text).strip()
