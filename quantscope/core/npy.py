"""The header of an array in .npy form."""

import tokenize
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from quantscope.core.arrays import Shape
from quantscope.core.errors import InputError


class Header(NamedTuple):
    shape: Shape
    is_column_major: bool
    dtype: np.dtype[Any]


def read_header(stream: IO[bytes], origin: str) -> Header:
    """It leaves the stream at the first value. `origin` names the array for the user."""
    try:
        major, _ = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_column_major, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError) as error:
        raise InputError(f"{origin} is damaged, or is not in .npy form. Save it again with numpy.save.") from error
    return Header(tuple(map(int, shape)), is_column_major, dtype)
