"""Labels that are text, paired with the samples of a folder or of an array file."""

from collections.abc import Sequence
from pathlib import Path

from quantscope.core import InputError, read_text
from quantscope.data.folders import FileIndex, list_files
from quantscope.data.groups import Groups, unnamed_group_warnings
from quantscope.data.labels import SampleList, transcript_labels
from quantscope.data.pairing import IdColumn, SampleIds, pair_rows
from quantscope.data.transcript_files import Transcript, read_transcripts

_ENDINGS = (".gt.txt", ".txt", ".lab")
_AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".sph")


def read_file_transcripts(path: Path, files: FileIndex) -> SampleList:
    """Only the files that it lists are used, in its order."""

    def as_stored(name: str) -> str:
        """A manifest names the recording that an array was made from."""
        return name.rpartition(".")[0] if name.lower().endswith(_AUDIO) and not files.find(name) else name

    listed = read_transcripts(path, lambda name: bool(files.find(as_stored(name))), count=None)
    if listed.name_key is None:
        raise InputError(f"{path} does not say which file each transcript is for. Add a column or key 'file'.")
    places: dict[str, str] = {}
    for entry in listed.entries:
        name = files.require(as_stored(str(entry.name)), entry.place)
        if places.setdefault(name, entry.place) != entry.place:
            raise InputError(f"{entry.place}: {name} is listed before, at {places[name]}. List each file once.")
    return _listing(listed.entries, unnamed_group_warnings(listed.keys, path.name), list(places))


def read_ordered_transcripts(path: Path, samples: SampleIds) -> SampleList:
    """In the samples' order, or with their ids."""
    ids = {own for stored in samples.stored.values() for own in stored}
    listed = read_transcripts(path, ids.__contains__, samples.count)
    if len(listed.entries) != samples.count:
        raise InputError(
            f"{path} has {len(listed.entries)} transcripts, but there are {samples.count} samples. "
            "Write one line a sample, under the heading 'text'."
        )
    names, key = [str(entry.name) for entry in listed.entries], listed.name_key
    rows, warnings = pair_rows(path, [IdColumn(f"the column {key!r}", key, names)] if key else [], samples)
    return _listing([listed.entries[row] for row in rows], warnings + unnamed_group_warnings(listed.keys, path.name))


def read_folder_transcripts(folder: Path, names: Sequence[str]) -> SampleList:
    """For each sample's file, the text file in `folder` that has the same path apart from its extension."""
    present, paths = set(list_files(folder)), []
    for stem in (name.rpartition(".")[0] for name in names):
        if len(found := [stem + ending for ending in _ENDINGS if stem + ending in present]) != 1:
            has = " and ".join(found) or "none"
            raise InputError(f"{folder} needs exactly one transcript such as {stem}.txt, but has {has}.")
        paths.append(folder / found[0])
    return SampleList(transcript_labels(list(map(read_text, paths)), paths))


def _listing(entries: Sequence[Transcript], warnings: tuple[str, ...], names: list[str] | None = None) -> SampleList:
    groups = Groups.listed((entry.group for entry in entries), lambda index: entries[index].place)
    if empty := [entry.place for entry in entries if not entry.text.strip()]:
        warnings += (f"{len(empty)} transcript(s) are empty, first at {empty[0]}. They are taken as silence.",)
    return SampleList(transcript_labels([entry.text for entry in entries]), groups, warnings, names)
