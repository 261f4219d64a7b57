"""Decoding text files as people's editors and spreadsheets save them."""

import json
import math
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from quantscope.core.errors import InputError, unreadable
from quantscope.core.names import first_repeated

# In order of preference: few other files are valid UTF-8, and almost any is valid UTF-16.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be"]


def read_text(path: str | Path) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, without a byte order mark and with `\\n` line ends."""
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    # Tables of names are no prose, so none is too messy, and a name such as `encoding: x` declares nothing.
    matches = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    fitting = {name for match in matches for name in match.could_be_from_charset}
    # Not `best()`, which takes some class lists in UTF-8 for Windows-1252, and short ones for Chinese.
    # Without a mark, only the zero bytes of its ASCII characters tell UTF-16 from a code page that we do not read.
    texts = (
        raw.decode(name) for name in _ENCODINGS if name in fitting and (b"\0" in raw or name[-2:] not in ("le", "be"))
    )
    text = max(texts, key=lambda text: ("\0" not in text, len(text.encode("ascii", "ignore"))), default="\0")
    if "\0" in text or text.startswith("ï»¿"):  # marked as UTF-8, with lines that are not
        raise InputError(f"{path} is not a text file, or its encoding is unknown. Save it as UTF-8 text.")
    # A final Ctrl-Z is the end-of-file mark of old Windows tools.
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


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
