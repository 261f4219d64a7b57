"""What a result was computed from, recorded so that `verify` can check it later."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantscope.config.data import Source
from quantscope.config.document import read_document
from quantscope.config.overrides import SettingChange
from quantscope.config.profiles import builtin_targets
from quantscope.config.root import Config
from quantscope.data.folders import list_files
from quantscope.results import Report
from quantscope.results.history import Override
from quantscope.results.signoff import Digest, Digests, ObjectDigest, TargetFacts
from quantscope.runtime.files import FileHashes, file_sha256
from quantscope.runtime.hooks import held_paths, hook_files, imported_files
from quantscope.runtime.module_files import named_in
from quantscope.signoff.checksums import READ_BY_A_HOOK, Checksums, hash_config_file, listing_sha256, values_sha256
from quantscope.targets.profile import Target

# Up to this many files of one role each get a digest of their own in the report.
_LISTED_FILES = 4


class Provenance:
    """The hashes of an evaluation's inputs. Take them first, so that a file replaced meanwhile is not vouched for.

    `files` are those that only opening the models, the data and the encodings can list, by role.
    """

    def __init__(
        self,
        config: Config,
        files: Mapping[str, Sequence[Path]],
        hashes: FileHashes,
        output: Path | None,
        config_file: Path | None,
        overrides: Sequence[SettingChange],
    ) -> None:
        self._overrides = [Override(key=key, written=before, used=after) for key, before, after in overrides]
        self._config, self._hashes = config, hashes
        by_role = {role: list(paths) for role, paths in files.items()}
        for role, path in _named_paths(config):
            by_role.setdefault(role, []).extend(_files_in(path, output) if path.is_dir() else [path])
        self._inputs, listings = _digests(by_role, hashes)
        self._objects = object_digests(config, hashes)
        self._checksums = Checksums(listings=listings, config_file=config_file and hash_config_file(config_file))

    def added_to(self, report: Report, target: Target, encodings: str | None) -> Report:
        """`encodings` is the text of `encodings.json`."""
        digests = Digests(
            inputs=self._inputs,
            in_memory=self._objects,
            config_sha256=values_sha256(report.config),
            encodings_sha256=None if encodings is None else hashlib.sha256(encodings.encode()).hexdigest(),
        )
        facts = TargetFacts(**target.model_dump(include=set(TargetFacts.model_fields)))
        return report.model_copy(update={"evidence": digests, "target": facts, "overrides": self._overrides})

    def checksums(self) -> Checksums:
        """Ask after the last hook has run. What they import depends on the process, so no report has it."""
        checksums, config, hashes = self._checksums, self._config, self._hashes
        known = {Path(digest.path) for digest in self._inputs}
        for digest in self._inputs:
            known.update(Path(digest.path) / name for name in checksums.listings.get(digest.sha256, ()))
        sources = [source for source in (config.data.eval, config.data.calibration) if isinstance(source, Source)]
        hooks = [*config.scoring_hooks, *(hook for source in sources for hook in source.hooks)]
        hooks += [device.runner for device in config.devices.values() if device.is_hook]
        read = imported_files()
        # A file that was written during the run is the hook's own log or scratch.
        code = [path for path in (*hook_files(hooks), *read) if path.suffix == ".py" and hashes.predates(path)]
        named = held_paths().union(*map(named_in, code))
        read = {path: file_sha256(path) for path in named - known if hashes.predates(path)} | read
        digests, listings = _digests({READ_BY_A_HOOK: sorted(read.keys() - known)}, read)
        if checksums.config_file:
            maps = _map_files(Path(checksums.config_file.path), config)
            digests += [Digest(role=role, path=str(path), sha256=hashes[path]) for role, path in maps]
        return checksums.model_copy(update={"indirect_inputs": digests, "listings": checksums.listings | listings})


def object_digests(config: Config, hashes: FileHashes) -> list[ObjectDigest]:
    """The tuning data has no part in an evaluation."""
    used = {role: held for role, held in config.objects.items() if not role.startswith("data.tune.")}
    return [ObjectDigest(role=role, name=str(held), sha256=hashes.of_object(held)) for role, held in used.items()]


def _map_files(config_file: Path, config: Config) -> Iterator[tuple[str, Path]]:
    """A trace's `map` file is read into the config, which then no longer names it."""
    traces = read_document(config_file).values.get("traces") if config.traces else None
    for name, trace in traces.items() if isinstance(traces, dict) else ():
        written = trace.get("map") if isinstance(trace, dict) else None
        if isinstance(written, str) and (path := config_file.parent / Path(written).expanduser()).is_file():
            yield f"traces.{name}.map", path


def _digests(
    files: Mapping[str, list[Path]], hashes: FileHashes | Mapping[Path, str]
) -> tuple[list[Digest], dict[str, dict[str, str]]]:
    """By role, and the listing behind each digest of many files."""
    digests, listings = [], {}
    for role, paths in files.items():
        if len(paths) <= _LISTED_FILES:
            digests += [Digest(role=role, path=str(path), sha256=hashes[path]) for path in dict.fromkeys(paths)]
            continue
        folder = Path(os.path.commonpath([path.parent for path in paths]))
        listing = {path.relative_to(folder).as_posix(): hashes[path] for path in sorted(paths)}
        digests.append(Digest(role=role, path=str(folder), sha256=listing_sha256(listing), files=len(listing)))
        listings[digests[-1].sha256] = listing
    return digests, listings


def _named_paths(config: Config) -> Iterator[tuple[str, Path]]:
    """Files and folders that the config names beside the models and the data, each with its key."""
    if config.target not in builtin_targets():
        yield "target", Path(config.target)
    yield from (("postprocess", file) for file in hook_files([config.postprocess]))
    yield from (("metrics", file) for file in hook_files(config.metrics))
    for name, device in config.devices.items():
        yield from ((f"devices.{name}.runner", file) for file in hook_files([device.runner]))
    for name, scheme in config.schemes.items():
        if scheme.compile:
            yield from ((f"schemes.{name}.compile", file) for file in scheme.compile.files)
    for key, value in config.model_dump(exclude={"model", "baseline", "data", "devices", "output", "cache"}).items():
        yield from _paths_in(value, key)


def _paths_in(value: Any, key: str) -> Iterator[tuple[str, Path]]:
    if isinstance(value, Path):
        yield key, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _paths_in(inner, f"{key}.{name}")


def _files_in(folder: Path, output: Path | None) -> list[Path]:
    """Files in `output` are results, even inside a trace's folder."""
    files = [folder / name for name in list_files(folder)]
    if output and output.resolve() != folder.resolve() and output.resolve().is_relative_to(folder.resolve()):
        results = folder / output.resolve().relative_to(folder.resolve())
        return [file for file in files if not file.is_relative_to(results)]
    return files
