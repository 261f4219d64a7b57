"""Number formats, held against numpy's and ONNX's own types."""

from typing import get_args

import numpy as np
import pytest

from quantscope.core.encoding import Encoding
from quantscope.core.formats import FORMATS, NumberFormat, WeightIntegerName, format_of
from quantscope.core.precision import PRECISIONS, SUBSTITUTES, PrecisionName


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32"])
def test_a_format_has_the_type_and_range_that_numpy_gives(name):
    dtype = np.dtype(name)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    found = format_of(dtype)
    assert (found.dtype, found.bits, found.code_range) == (dtype, limits.bits, (limits.min, limits.max))


@pytest.mark.parametrize(
    ("bits", "signed", "dtype", "ends", "nominal"),
    [(6, True, "int8", (-32, 31), "int8"), (12, False, "uint16", (0, 4095), "int16")],
)
def test_a_files_odd_width_is_held_in_the_next_type(bits, signed, dtype, ends, nominal):
    odd = NumberFormat("int", bits, signed)
    assert (odd.dtype, odd.code_range, odd.nominal.name) == (np.dtype(dtype), ends, nominal)


def test_an_encoding_tells_its_sign_and_granularity():
    per_channel = Encoding.of(np.uint8, [0.5, 0.25], axis=0).format
    assert per_channel == NumberFormat("int", 8, signed=False, granularity="channel")
    assert per_channel.nominal == Encoding.of(np.int8, 0.5).format == FORMATS["int8"]


def test_the_names_that_configs_take_are_the_rows_of_the_tables():
    assert get_args(PrecisionName) == tuple(PRECISIONS)
    assert get_args(WeightIntegerName) == tuple(name for name, row in FORMATS.items() if row.is_integer)
    for name in PRECISIONS:
        assert {name, *SUBSTITUTES[name]} == set(PRECISIONS)
