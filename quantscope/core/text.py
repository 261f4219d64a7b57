"""Decoding text files as people's editors and spreadsheets save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from quantscope.core.errors import InputError
from quantscope.core.names import first_repeated

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: str | Path) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, without a byte order mark and with `\\n` line ends."""
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    for encoding in _candidates(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # A final Ctrl-Z is the end-of-file mark of old Windows tools.
            return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not a text file, or its encoding is unknown. Save it as UTF-8 text.")


def _candidates(raw: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return (encoding,)
    # Without a mark, UTF-16 shows in the zero byte of each ASCII character.
    even_zeros, odd_zeros = raw[::2].count(0), raw[1::2].count(0)
    if abs(even_zeros - odd_zeros) > len(raw) / 4:
        return ("utf-16-be" if even_zeros > odd_zeros else "utf-16-le",)
    return "utf-8", "cp1252"


def parse_json(text: str, path: Path) -> Any:
    """A repeated key is refused, since taking the last would hide the others."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            key = first_repeated(name for name, _ in pairs)
            raise InputError(f"{path} has the key {key!r} twice in one object. Keep one of the two.")
        return values

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it, or copy it again if it was cut.") from error
