import json

import numpy as np
import pytest

from quantscope import InputError
from quantscope.config.data import Source
from quantscope.core import InputSpec
from quantscope.data import open_source

INPUTS = [InputSpec("x", np.dtype("float32"), (1, 1))]
TEXTS = {"u1": "007", "u2": '"Yes," he said; text', "u3": "text"}
QUOTED = '"""Yes,"" he said; text"'


def labels(tmp_path, name, text, stacked=False, **arrays):
    (tmp_path / "clips").mkdir()
    for key in TEXTS:
        np.save(tmp_path / "clips" / key, np.zeros((1, 1)))
    np.savez(tmp_path / "all.npz", x=np.zeros((3, 1)), **arrays)
    if name:
        (tmp_path / name).write_text(text, encoding="utf-8")
    keys = {"arrays": tmp_path / ("all.npz" if stacked else "clips"), "labels": name and tmp_path / name}
    return [sample.label for sample in open_source(Source(**keys, text_labels=True), INPUTS)]


def lines(pattern, texts=TEXTS):
    return "".join(pattern.format(*item) + "\n" for item in texts.items())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("text", lines("{} {}")),
        ("rec_gt.txt", lines("clips/{}.npy\t{}")),
        ("gt.txt", lines("{}.npy, {}", TEXTS | {"u2": QUOTED})),
        ("metadata.csv", lines("{}|{}")),
        ("test.tsv", "client_id\tpath\tsentence\tup_votes\n" + lines("9\t{}.mp3\t{}\t2")),
        ("test.tsv", '\tfile\ttext\n0\tu1\t007\n1\tu2\t"""Yes,""\the\xa0said; text"\n2\tu3\ttext\n'),
        ("test.csv", "My set\n\nwav_filename,size,transcript\n" + lines("/data/{}.wav,5,{}", TEXTS | {"u2": QUOTED})),
        ("test.json", "\n".join(json.dumps({"audio_filepath": f"{key}.flac", "text": TEXTS[key]}) for key in TEXTS)),
        ("test.json", json.dumps(TEXTS)),
    ],
)
def test_transcripts_of_files(tmp_path, name, text):
    assert labels(tmp_path, name, text) == list(TEXTS.values())


@pytest.mark.parametrize(
    ("name", "text", "arrays"),
    [
        (None, "", {"label": list(TEXTS.values())}),
        ("lines.txt", lines("{1}") + "\n", {}),
        ("lines.csv", "text\n" + lines("{1}", TEXTS | {"u2": QUOTED}), {}),
        ("list.json", json.dumps(list(TEXTS.values())), {}),
        ("text", lines("{} {}", dict(reversed(TEXTS.items()))), {"id": list(TEXTS)}),
        ("table.csv", f"index,text\n2,text\n0,007\n1,{QUOTED}\n", {}),
    ],
)
def test_transcripts_of_one_array_file(tmp_path, name, text, arrays):
    assert labels(tmp_path, name, text, stacked=True, **arrays) == list(TEXTS.values())


def test_a_text_file_a_sample(tmp_path):
    for key, text in TEXTS.items():
        np.save(tmp_path / key, np.zeros((1, 1)))
        (tmp_path / f"{key}.gt.txt").write_text(text + "\n")
    dataset = open_source(Source(arrays=tmp_path, labels=tmp_path, text_labels=True), INPUTS)
    assert [sample.label for sample in dataset] == list(TEXTS.values())
    assert tmp_path / "u1.gt.txt" in dataset.files()


@pytest.mark.parametrize(
    ("text", "stacked", "message"),
    [
        (lines("{0}|{1}|{1}"), False, "several columns"),
        ("file,text\nu1,one\nu2,two, three\n", False, "line 3: this row has 3 cells"),
        ("file,text\nu1,one\nu2\n", False, "line 3: 'text' is missing"),
        ("u1 one\nu2 two\nu9 nine\n", False, "line 3: there is no file 'u9'"),
        ("u1 one\nu1 two\n", False, "listed before"),
        (lines("{} {}"), True, "starts like an id"),
        ("text\none\ntwo\n", True, "has 2 transcripts, but there are 3"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, text, stacked, message):
    with pytest.raises(InputError, match=message):
        labels(tmp_path, "labels.txt", text, stacked)
