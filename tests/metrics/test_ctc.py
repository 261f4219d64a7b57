import numpy as np
import pytest

from quantscope import InputError
from quantscope.config.decoders import CtcOptions
from quantscope.core import Sample
from quantscope.metrics.decoders.ctc import CtcDecoder
from quantscope.metrics.decoders.vocabulary import read_vocabulary
from quantscope.metrics.metric import ScoreError


def decode(ids, classes, label=None, axes=(0, 1, 2), **options):
    decoder = CtcDecoder(CtcOptions(decoder="ctc", **options), None)
    outputs, sample = {"y": np.eye(classes, dtype=np.float32)[ids][None].transpose(axes)}, Sample({}, label)
    decoder.check(outputs, sample)
    return decoder.decode(outputs, sample)


@pytest.mark.parametrize(
    ("ids", "classes", "options"),
    [
        ([1, 1, 0, 1, 3, 2, 2, 0], 4, {"vocabulary": ["<pad>", "a", "b", "|"]}),  # wav2vec 2.0
        ([0, 3, 0, 2, 1], 4, {"vocabulary": ["a", "b", "|", "[PAD]"]}),
        ([1, 0, 1, 3, 2], 4, {"vocabulary": ["a", "b"]}),  # PaddleOCR
        ([1, 3, 1, 0, 2], 4, {"vocabulary": [" ", "a", "b"], "blank": "last"}),  # NeMo
        ([1, 2, 0, 3], 4, {"vocabulary": ["<blk>", "▁a", "a", "▁b"]}),
        ([1, 0, 1, 3, 2], 4, {"vocabulary": ["a", "b", "<space>"]}),
        ([1, 0, 1, 3, 2], 4, {"vocabulary": ["-", "A", "B", "_"], "word_delimiter": "_", "ignore_case": True}),
    ],
)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_each_makers_convention(ids, classes, options, axes):
    assert decode(ids, classes, axes=axes, **options).prediction == "aa b"


def test_the_vocabulary_finds_the_axis_of_classes():
    assert decode([1, 1, 0, 1, 2, 0, 0], 3, axes=(0, 2, 1), vocabulary=["-", "a", "b"]).prediction == "aab"


def test_a_token_that_spans_two_steps_is_one():
    scores = np.eye(3, dtype=np.float32)[[[[0, 1]], [[1, 2]]]]
    decoder = CtcDecoder(CtcOptions(decoder="ctc", vocabulary=["-", "a", "b"]), None)
    assert decoder.decode({"y": scores}, Sample({}, steps=2)).prediction == "ab"


def test_labels_take_the_predictions_form():
    found = decode([2, 2, 0, 1], 3, label=np.array([2, 1, 0, -100]))
    assert found.prediction.tolist() == found.label.tolist() == [2, 1]
    assert decode([1, 0], 3, label=np.array([2, 1, -1]), vocabulary=["-", "a", "b"]).label == "ba"
    assert decode([1, 0], 3, label="a , b!", vocabulary=["-", "a", "b"], ignore_punctuation=True).label == "a b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocabulary": ["a", "b", "c"]}, "Set `postprocess.blank` to last"),
        ({"vocabulary": ["<pad>", "a", "b"]}, "scores 4 classes, but the vocabulary has 3"),
        ({"blank": 4}, "classes are 0 to 3"),
        ({"blank": 3, "label": "text"}, "Set `postprocess.vocabulary`"),
    ],
)
def test_a_misfit_is_refused(options, message):
    with pytest.raises(ScoreError, match=message):
        decode([3, 3, 1] * 4, 4, **options)


def test_a_classifier_is_refused():
    with pytest.raises(ScoreError, match=r"y is float32 of shape \[1, 10\]"):
        CtcDecoder(CtcOptions(decoder="ctc"), None).decode({"y": np.ones((1, 10), np.float32)}, Sample({}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vocab.json", '{"#": 1, "<blk>": 0, "7": 3, " ": 2}'),
        ("vocab.json", '["<blk>", "#", " ", "7"]'),
        ("dict.txt", "<blk>\r\n#\r\n \r\n7\r\n\r\n"),
        ("tokens.txt", "<blk> 0\n# 1\n  2\n7 3\n"),
        ("tokens.txt", "0\t<blk>\n1\t#\n2\t \n3\t7\n"),
        ("bpe.vocab", "<blk>\t0\n#\t-1.5\n \t-2\n7\t-3.25\n"),
    ],
)
def test_vocabulary_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_vocabulary(tmp_path / name) == ["<blk>", "#", " ", "7"]


@pytest.mark.parametrize("text", ["| 94802\nE 51860\n", "a\n\nb\n", "my tokens\na\nb\n", "a\n"])
def test_an_unclear_vocabulary_is_refused(tmp_path, text):
    (tmp_path / "v.txt").write_text(text)
    with pytest.raises(InputError, match=r"v\.txt"):
        read_vocabulary(tmp_path / "v.txt")
