"""What other packages share. Each name is imported on first use."""

from .arrays import (
    Array as Array,
    Feed as Feed,
    Shape as Shape,
    along as along,
    finite_peak as finite_peak,
    other_axes as other_axes,
)
from .encoding import FP16 as FP16, FP32 as FP32, Encoding as Encoding, plain_encoding as plain_encoding
from .errors import (
    EngineError as EngineError,
    InputError as InputError,
    QuantscopeError as QuantscopeError,
    cause_of as cause_of,
    install_advice as install_advice,
    nearest as nearest,
    one_line as one_line,
    unreadable as unreadable,
)
from .formats import FORMATS as FORMATS, NumberFormat as NumberFormat
from .names import (
    claim as claim,
    first_repeated as first_repeated,
    listing as listing,
    numeric_order as numeric_order,
    printable as printable,
    quoted as quoted,
)
from .powers import EXACT_DB as EXACT_DB, Powers as Powers, decibels as decibels, left_out as left_out
from .precision import Precision as Precision
from .runner import Runner as Runner
from .sample import InputSpec as InputSpec, Sample as Sample
from .sums import (
    channel_layout as channel_layout,
    merge_by_key as merge_by_key,
    padded_sum as padded_sum,
    power as power,
)
from .tensor import Frame as Frame, Tensor as Tensor
from .text import parse_json as parse_json, read_text as read_text
