"""A CTC model's tokens, from the files that its makers' tools write."""

import re
from pathlib import Path
from typing import Any

from quantscope.core import InputError, parse_json, read_text

_WITH_ID = re.compile(r"(.+?)[ \t,;:]+(\d+)[ \t]*")
_ID_FIRST = re.compile(r"(\d+)(?:\t|[,;:] ?| )(.+)")
_WITH_SCORE = re.compile(r"([^\t]+)\t-?[\d.]+(?:e-?\d+)?")
_FORMS = 'Give one token a line, `token id` a line, or JSON as {"token": id} or a list.'


def read_vocabulary(path: Path) -> list[str]:
    """The tokens in the order of their ids."""
    text = read_text(path)
    tokens = _from_json(parse_json(text, path), path) if path.suffix.lower() == ".json" else _from_lines(text, path)
    if len(tokens) < 2:
        raise InputError(f"{path} has {len(tokens)} token(s). {_FORMS}")
    return tokens


def _from_json(content: Any, path: Path) -> list[str]:
    if isinstance(content, list) and all(isinstance(token, str) for token in content):
        return content
    if isinstance(content, dict) and all(type(number) is int for number in content.values()):
        return _in_order([(number, token) for token, number in content.items()], path)
    if isinstance(content, dict) and all(key.isdecimal() and isinstance(one, str) for key, one in content.items()):
        return _in_order([(int(key), token) for key, token in content.items()], path)
    raise InputError(f"{path} is no vocabulary. {_FORMS}")


def _from_lines(text: str, path: Path) -> list[str]:
    """A line that holds a space is that token, and `#` is one too, so nothing is stripped or taken for a comment."""
    lines = [line for line in text.split("\n") if not line.startswith("# ") or _WITH_ID.fullmatch(line) or line == "# "]
    while lines and lines[-1] != " " and not lines[-1].strip(" \t"):
        lines.pop()
    filled = [line for line in lines if line.strip(" \t")]
    for pattern, token, number in ((_WITH_ID, 1, 2), (_ID_FIRST, 2, 1)):
        if filled and all(matches := [pattern.fullmatch(line) for line in filled]):
            return _in_order([(int(found[number]), _unpadded(found[token])) for found in matches if found], path)
    if filled and all(scored := [_WITH_SCORE.fullmatch(line) for line in filled]):  # SentencePiece's
        return [found[1] for found in scored if found]
    tokens = list(map(_unpadded, lines))
    for line, written in enumerate(tokens, 1):
        if len(written.split()) > 1 or (not written and line > 1):
            raise InputError(
                f"{path}, line {line}: {written!r} is not one token. {_FORMS} Write a space as itself or as <space>."
            )
    return tokens


def _unpadded(token: str) -> str:
    return token.strip(" \t") or token[:1]


def _in_order(pairs: list[tuple[int, str]], path: Path) -> list[str]:
    """Ids from 1 leave 0 to the blank."""
    pairs = sorted(pairs)
    pairs = [(0, ""), *pairs] if pairs and pairs[0][0] == 1 else pairs
    for wanted, (number, token) in enumerate(pairs):
        if number != wanted:
            raise InputError(
                f"{path}: the token {token!r} has the id {number}, where {wanted} is next. Give each id once, from 0. "
                "For fairseq's counts, use the model's vocab.json."
            )
    return [token for _, token in pairs]
