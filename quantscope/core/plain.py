"""Text from a model or a data file, made safe to print."""

import unicodedata


def printable(text: str) -> str:
    """Control characters, which could move a terminal's cursor or reverse a line, are written as escapes."""
    unsafe = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in unsafe else char for char in text)
