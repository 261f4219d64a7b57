"""The `<model>.quantization.cfg` of RKNN's hybrid quantization: YAML, with each activation's type and scale."""

import re
from pathlib import Path

import yaml
from pydantic import BaseModel

from quantscope.core import InputError, one_line
from quantscope.quant.imported.quantizers import Quantizer, Quantizers
from quantscope.vendors.files import validated

_TYPE = re.compile(r"(?P<kind>int|uint|float)(?P<bits>8|16|32|64)")
# The toolkit holds a model's input and output in float32 under their own names, and rounded under these.
_CONVERTED = re.compile(r"_(int8|int16|float16)$")
# Tensors that it adds or rearranges. Their names do not say which of the model's they hold.
_REWRITTEN = re.compile(r"([-_](rs|mm|sw|tp|conv|sdpa|shape4)([-_#].*|[0-9]*)|#[0-9]+|__(int8|int16|float16))$")


class _Parameters(BaseModel):
    """One tensor of the file."""

    dtype: str
    scale: list[float] = []
    zero_point: list[int] = []


class _File(BaseModel):
    """The whole file."""

    quantize_parameters: dict[str, _Parameters]
    custom_quantize_layers: dict[str, str] | None = None


def is_cfg(text: str) -> bool:
    return re.search(r"^quantize_parameters:", text, re.MULTILINE) is not None


def read_tensors(text: str, path: Path) -> dict[str, Quantizer]:
    """Under the toolkit's own names."""
    return _tensors(_parse(text, path), path)


def read_quantizers(text: str, path: Path) -> Quantizers:
    file = _parse(text, path)
    if file.custom_quantize_layers:
        raise InputError(
            f"{path} has custom_quantize_layers, which change more tensors than they name, and the file does not say "
            "which. Give it as the first step wrote it, and set those layers' precision with the scheme's `layers`."
        )
    found = _tensors(file, path)
    added = [name for name in found if _REWRITTEN.search(name)]
    tensors = {name: one for name, one in found.items() if name not in added and not _CONVERTED.search(name)}
    tensors |= {own: one for name, one in found.items() if (own := _CONVERTED.sub("", name)) != name and own in tensors}
    notes = (f"{len(added)} tensor(s) that the toolkit added or renamed were passed over.",) if added else ()
    return Quantizers("RKNN quantization.cfg", tensors, covers_inner_tensors=True, notes=notes)


def _parse(text: str, path: Path) -> _File:
    try:
        # Every scalar as text, since a tensor's name may look like a number.
        values = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = one_line(error).replace('in "<unicode string>",', "at")
        raise InputError(f"{path} is damaged: {problem}. Copy it again.") from error
    if isinstance(values, dict) and not values.get("custom_quantize_layers"):
        values["custom_quantize_layers"] = None
    return validated(_File, values, path, "an RKNN quantization.cfg")


def _tensors(file: _File, path: Path) -> dict[str, Quantizer]:
    tensors = {}
    for name, one in file.quantize_parameters.items():
        origin = f"{path}, {name!r},"
        if not (match := _TYPE.fullmatch(one.dtype)):
            raise InputError(f"{origin} has the unknown dtype {one.dtype!r}. Use int8, int16, float16 or float32.")
        kind, bits = match["kind"][0], int(match["bits"])
        if kind == "f":
            tensors[name] = Quantizer.of(origin, kind, bits)
        elif bits <= 16:  # wider integers are indices
            tensors[name] = Quantizer.of(origin, kind, bits, one.scale, one.zero_point)
    return tensors
