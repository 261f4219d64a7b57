"""Files of transcripts, as speech and OCR data sets write them. A transcript is never read as a number or a class."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantscope.core import InputError, parse_json
from quantscope.data.keys import FILE_KEYS, GROUP_KEYS, ID_KEYS, NAME_KEYS, find_key
from quantscope.data.table_rows import csv_rows, read_table_text

# In order of preference. In a table that has both, `label` is a class.
TEXT_KEYS = ("text", "transcript", "transcription", "sentence", "words", "reference", "groundtruth", "label", "labels")
SAMPLE_NAME_KEYS = (
    *(*FILE_KEYS, "audiofilepath", "wavfilename", "audiopath", "audio", "wav"),
    *("uttid", "utterance", "key", *NAME_KEYS, *ID_KEYS),
)
_SEPARATORS = "\t,;|"
_TITLE_LINES = 10
_NOT_DATA = re.compile(r"#(\s|$)|sep=")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_HEAD_IT = "Add a heading row that calls the right column 'text'"


@dataclass(frozen=True)
class Transcript:
    """One sample's text. `place` says where it is written, and `name` which sample it is for."""

    place: str
    text: str
    name: str | None = None
    group: Any = None


@dataclass(frozen=True)
class TranscriptFile:
    """A file's transcripts, and the `keys` or headings that it has, of which `name_key` names the samples."""

    entries: list[Transcript]
    keys: tuple[str, ...] = ()
    name_key: str | None = None


def read_transcripts(path: Path, is_sample: Callable[[str], bool], count: int | None) -> TranscriptFile:
    """`is_sample` knows the samples' names. `count` is their number, where rows may go by order alone."""
    text = read_table_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _from_json(text, path)
    lines = text.removesuffix("\n").split("\n")
    return _headed(lines, path, is_sample, count) or _named(lines, path, is_sample) or _plain(lines, path, count)


def _from_json(text: str, path: Path) -> TranscriptFile:
    """A manifest with an object a line, as NeMo and Hugging Face write it; a list; or texts by sample."""
    lines = [
        (f"{path}, line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    if all(line[0] + line[-1] == "{}" for _, line in lines) and (len(lines) != 1 or path.suffix.lower() != ".json"):
        return _from_records([(place, parse_json(line, Path(place))) for place, line in lines], path)
    content = parse_json(text, path)
    if isinstance(content, dict) and not (find_key(content, TEXT_KEYS) and find_key(content, SAMPLE_NAME_KEYS)):
        return _from_records([(f"{path}, {key!r}", {"name": key, "text": one}) for key, one in content.items()], path)
    listed = content if isinstance(content, list) else [content]
    records = [one if isinstance(one, dict) else {"text": one} for one in listed]
    return _from_records([(f"{path}, entry {number}", one) for number, one in enumerate(records)], path)


def _from_records(records: list[tuple[str, dict[str, Any]]], path: Path) -> TranscriptFile:
    keys = tuple(records[0][1]) if records else ()
    text, name, group = (find_key(keys, meanings) for meanings in (TEXT_KEYS, SAMPLE_NAME_KEYS, GROUP_KEYS))
    if text is None:
        raise InputError(f"{path} has no transcripts. Give each sample's under the key or heading 'text'.")
    entries = []
    for place, record in records:
        if not isinstance(record.get(text), str):
            raise InputError(f"{place}: {text!r} is missing, or is not text in quotes. Correct or remove this entry.")
        if name and record.get(name) in (None, ""):
            raise InputError(f"{place}: {name!r} is missing. Add it, or remove this entry.")
        entries.append(Transcript(place, record[text], name and str(record[name]), record.get(group or "group")))
    return TranscriptFile(entries, keys, name)


def _headed(lines: list[str], path: Path, is_sample: Callable[[str], bool], count: int | None) -> TranscriptFile | None:
    for start, line in enumerate(lines[:_TITLE_LINES]):
        splits = {mark: [cell.strip().strip('"') for cell in line.split(mark)] for mark in _SEPARATORS}
        if any(map(is_sample, (*line.split()[:1], *(cell for cells in splits.values() for cell in cells)))):
            return None
        separator, heading = max(splits.items(), key=lambda item: (bool(find_key(item[1], TEXT_KEYS)), len(item[1])))
        if _NOT_DATA.match(line) or not find_key(heading, TEXT_KEYS):
            continue
        if len(heading) == 1:
            if start == 0 or len(lines) - start - 1 == count:  # lower down, it may be somebody's one word
                return _plain(lines[start + 1 :], path, count, first_line=start + 2)
        elif start == 0 or find_key(heading, SAMPLE_NAME_KEYS + GROUP_KEYS):
            return _from_records(list(_records(lines, start, heading, separator, path)), path)
    return None


def _records(
    lines: list[str], start: int, heading: list[str], separator: str, path: Path
) -> Iterator[tuple[str, dict[str, Any]]]:
    for line, cells in _rows(lines[start + 1 :], separator, path, first_line=start + 2):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == heading or (len(cells) < len(heading) and _NOT_DATA.match(cells[0])):
            continue
        if any(cells[len(heading) :]):
            raise InputError(
                f"{path}, line {line}: this row has {len(cells)} cells, but the heading has {len(heading)}. "
                "Put quotes round a transcript that holds the separator."
            )
        yield f"{path}, line {line}", dict(zip(heading, cells, strict=False))


def _rows(lines: list[str], separator: str, path: Path, first_line: int) -> Iterator[tuple[int, list[str]]]:
    if separator in "\t|":
        # Common Voice and LJSpeech do not escape quotes, so only a cell that is quoted whole counts as quoted.
        cell = re.compile(rf'[{separator}]( *"(?:[^"]|"")*" *(?=[{separator}]|$)|[^{separator}]*)')
        yield from (
            (line, list(map(_unquoted, cell.findall(separator + text)))) for line, text in enumerate(lines, first_line)
        )
        return
    yield from csv_rows(path, "\n".join(line.rstrip() for line in lines), separator, first_line, strict=True)


def _named(lines: list[str], path: Path, is_sample: Callable[[str], bool]) -> TranscriptFile | None:
    """A name, a separator, and the rest of the line: Kaldi's `text`, LibriSpeech's, PaddleOCR's and ICDAR's."""
    rows = [(number, line.strip(" ")) for number, line in enumerate(lines, 1) if line.strip(f" {_SEPARATORS}")]
    rows = [(number, line) for number, line in rows if not _NOT_DATA.match(line)]
    found = {
        mark: sum(mark in line and is_sample(_unquoted(line.partition(mark)[0])) for _, line in rows)
        for mark in f"{_SEPARATORS} "
    }
    if 2 * found[separator := max(found, key=found.__getitem__)] <= len(rows):
        return None
    parts = [(number, *line.partition(separator)[::2]) for number, line in rows]
    further = {0 if _QUOTED.fullmatch(text.strip()) else text.count(separator) for _, _, text in parts}
    if separator != " " and (any(further) if separator in "\t|" else len(further) == 1 and any(further)):
        raise InputError(f"{path} has several columns that could hold the transcripts. {_HEAD_IT}.")
    entries = [
        Transcript(f"{path}, line {number}", text if separator == " " else _unquoted(text), _unquoted(name))
        for number, name, text in parts
    ]
    return TranscriptFile(entries, name_key="name")


def _plain(lines: list[str], path: Path, count: int | None, first_line: int = 1) -> TranscriptFile:
    """A line a sample. An empty one is a silent sample only if the count says so."""
    if count is None:
        raise InputError(f"{path} names none of the samples' files. Write one row a file, as in: 0001.png,its text")
    rows = list(enumerate(lines, first_line))
    while len(rows) > count and not rows[-1][1].strip():
        rows.pop()
    if len(rows) != count:
        rows = [(number, line) for number, line in rows if line.strip()]
    starts = [re.match(r"([^\s,;|]*\d[^\s,;|]*)[\s,;|]+\S", line) for _, line in rows]
    if first_line == 1 and len(rows) > 1 and all(starts) and len({one[1] for one in starts if one}) == len(rows):
        raise InputError(
            f"{path}: each line starts like an id, but the samples have no such ids. Save them with the samples as "
            f"the array 'id'. If they are part of the transcripts, say so: {_HEAD_IT.lower()}."
        )
    is_csv = path.suffix.lower() in (".csv", ".tsv")
    return TranscriptFile([Transcript(f"{path}, line {n}", _unquoted(line) if is_csv else line) for n, line in rows])


def _unquoted(cell: str) -> str:
    found = _QUOTED.fullmatch(cell.strip())
    return found[1].replace('""', '"') if found else cell.strip()
