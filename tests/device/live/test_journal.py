from contextlib import closing

import numpy as np
import pytest

from quantscope import Tensor
from quantscope.device.live.journal import Journal


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data[:-3] + b"xyz"])
def test_resume_keeps_the_answers_before_a_damaged_end(tmp_path, damage):
    path = tmp_path / "journal"
    with closing(Journal(path, resume=False)) as journal:
        for key in "ab":
            journal.add(key, {"y": Tensor.of(np.array([1, 5], "u1"), 0.5, 1)}, ())
    path.write_bytes(damage(path.read_bytes()))
    with closing(Journal(path, resume=True)) as journal:
        journal.add("c", {"y": Tensor.plain(np.array([7.0]))}, ())
        assert journal.earlier == {"a"}
        assert [journal.read(journal.find(key), "y").dequantize().tolist() for key in "ac"] == [[0, 2], [7]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((2, 3), "i1"), [1, 2], 0, 1), "do not fit axis"),
        ((np.zeros(2, "i1"), 0), "above zero"),
        ((np.zeros(2, "i1"), 1, 0.5), "whole number"),
        ((np.zeros(2, "f4"), 0.5), "integers"),
    ],
)
def test_tensor_refuses_an_encoding_that_does_not_fit(arguments, message):
    with pytest.raises(ValueError, match=message):
        Tensor.of(*arguments)
