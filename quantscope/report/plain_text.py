"""Keeps names from a model as plain text in Markdown and XML."""

import re
from collections.abc import Iterable, Sequence

from quantscope.core import printable

_MARKUP = re.compile(r"[\\`*_\[\]|~$!]")
# A forge would turn these into a mention, a reference, an emoji or a link. Only a code span stops that.
_LIVE_WORD = re.compile(r"\S*(?:[@#]\w|://|www\.|:[a-z_+-]\w*:|GH-\d)\S*", re.IGNORECASE)


def markdown_text(text: str) -> str:
    """For a paragraph, a list item or a table's cell, but not for the start of a line."""
    text, parts, end = printable(text), [], 0
    for word in _LIVE_WORD.finditer(text):
        parts += [_escaped(text[end : word.start()]), markdown_code(word[0])]
        end = word.end()
    return "".join([*parts, _escaped(text[end:])])


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_code(text: str) -> str:
    """A code span that holds in a table's cell, too: there a bar would end it, so a look-alike stands in."""
    text = printable(text).replace("|", "\N{DIVIDES}")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def markdown_block(lines: Sequence[str], language: str) -> str:
    """A fenced block that no line can end."""
    text = "\n".join(map(printable, lines))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Every cell is plain text."""
    lines = [f"| {' | '.join(map(markdown_text, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def xml_text(text: str) -> str:
    """Without the characters that XML 1.0 cannot hold at all. The writer escapes markup."""
    return re.sub("[\ufffe\uffff]", lambda char: ascii(char[0])[1:-1], printable(text))
