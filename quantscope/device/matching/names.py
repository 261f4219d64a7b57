"""What a match is, and those that names settle: the user's map, the model's names, and vendors' forms of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from quantscope.core import InputError, nearest
from quantscope.device.matching.layouts import Layout
from quantscope.model import Network
from quantscope.results.trace import MatchedBy
from quantscope.vendors.trace import Trace, TraceEntry


@dataclass(frozen=True)
class Claim:
    """An entry that its name ties to a tensor. With `is_alias`, only another name for it does.

    With `is_node`, the name is that of the node or layer that writes the tensor.
    """

    entry: TraceEntry
    matched_by: MatchedBy
    is_alias: bool = False
    is_node: bool = False


@dataclass(frozen=True)
class Match:
    """The entry that stands for a tensor. `layout` is None if it has that name but cannot be read as that shape."""

    entry: TraceEntry
    layout: Layout | None
    matched_by: MatchedBy
    doubtful: bool = False


def comparable_tensors(network: Network) -> list[str]:
    """What a trace's tensor can stand for, in execution order: layers' outputs and inner tensors, inputs, outputs."""
    inside = (name for layer in network.layers for name in (*network.inner_tensors(layer), *layer.outputs))
    return list(dict.fromkeys((*(spec.name for spec in network.graph.inputs), *inside, *network.graph.outputs)))


def claims_by_name(network: Network, trace: Trace, user_map: Mapping[str, str | None]) -> dict[str, list[Claim]]:
    """For each tensor, the entries that the surest rule ties to it. Several may share a name, as reformats do."""
    names = _Names(network, trace)
    known = names.known
    claims: dict[str, list[Claim]] = {}
    taken = set()
    for entry, wanted in _mapped(trace, user_map):
        taken.add(entry.name)
        if wanted is None:
            continue
        if wanted not in known:
            raise InputError(
                f"map: the model has no tensor, layer or node {wanted!r}. Did you mean {nearest(wanted, known)!r}?"
            )
        if known[wanted] in claims:
            raise InputError(f"map: two of the trace's tensors are mapped to {known[wanted]!r}. Remove one.")
        claims[known[wanted]] = [Claim(entry, "map")]

    free = [entry for entry in trace.entries if entry.name not in taken]
    return claims | names.claims(free, lambda entry: (entry.name, *entry.aliases), claims)


def claims_by_hint(network: Network, trace: Trace, entries: Iterable[TraceEntry]) -> dict[str, list[Claim]]:
    hinted = [entry for entry in entries if entry.hints]
    return _Names(network, trace).claims(hinted, lambda entry: entry.hints, ()) if hinted else {}


class _Names:
    """The model's names for its tensors, and the forms that a device may give them."""

    def __init__(self, network: Network, trace: Trace) -> None:
        tensors, self._constants = comparable_tensors(network), network.graph.constants
        # In a quantized model, the name from before a QuantizeLinear stands for its result if the entry is rounded.
        self._rounded = {alias: name for name in tensors for alias in network.aliases.get(name, ())}
        own = self._rounded | {name: name for name in tensors}
        self.known = _node_names(network, set(tensors)) | own
        self._rules: list[tuple[MatchedBy, Mapping[str, str], Callable[[str], str], bool]] = [
            ("name", own, str, False),
            ("renaming", _rewritten(own, trace.device_names), str, False),
            ("name", self.known, str, True),
            ("renaming", _rewritten(self.known, trace.device_names), str, True),
            ("renaming", _rewritten(own, lambda name: [_plain(name)]), _plain, False),
            ("renaming", _rewritten(self.known, lambda name: [_plain(name)]), _plain, True),
        ]

    def claims(
        self, entries: Iterable[TraceEntry], names_of: Callable[[TraceEntry], Iterable[str]], taken: Collection[str]
    ) -> dict[str, list[Claim]]:
        """Of tensors other than those `taken`."""
        claims: dict[str, list[Claim]] = {}
        free = {entry.name: entry for entry in entries if entry.name not in self._constants}
        for matched_by, table, spell, is_node in self._rules:
            found = defaultdict(list)
            for entry in list(free.values()):
                tensor = next(filter(None, (table.get(spell(name)) for name in names_of(entry))), "")
                if entry.step or (entry.grid and entry.grid.is_integer):
                    tensor = self._rounded.get(tensor, tensor)
                if tensor and tensor not in claims and tensor not in taken:
                    found[tensor].append(
                        Claim(free.pop(entry.name), matched_by, spell(entry.name) not in table, is_node)
                    )
            claims |= found
        return claims


def left_out_by_map(trace: Trace, user_map: Mapping[str, str | None]) -> set[str]:
    return {entry.name for entry, wanted in _mapped(trace, user_map) if wanted is None}


def _mapped(trace: Trace, user_map: Mapping[str, str | None]) -> Iterator[tuple[TraceEntry, str | None]]:
    entries = {alias: entry for entry in reversed(trace.entries) for alias in entry.aliases}
    entries |= {entry.name: entry for entry in trace.entries}
    for name, wanted in user_map.items():
        if name not in entries:
            raise InputError(f"map: the trace has no tensor {name!r}. Did you mean {nearest(name, entries)!r}?")
        yield entries[name], wanted


def _node_names(network: Network, tensors: set[str]) -> dict[str, str]:
    """A layer's name stands for its output, and any other node's for its own."""
    names = defaultdict(set)
    for node in network.graph.nodes:
        for name, _ in node.sources:
            names[name].add(node.writes[0])
    unique = {name: min(written) for name, written in names.items() if name and len(written) == 1}
    layers = {layer.name: layer.tensor for layer in network.layers}
    return {name: tensor for name, tensor in unique.items() if tensor in tensors} | layers


def _rewritten(known: Mapping[str, str], rule: Callable[[str], Iterable[str]]) -> dict[str, str]:
    """Rewritten names lose information, so one that two tensors share as their likeliest stands for neither."""
    options: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name, tensor in known.items():
        for rank, rewritten in enumerate(rule(name)):
            options[rewritten].append((rank, tensor))
    best = {name: {tensor for rank, tensor in found if rank == min(found)[0]} for name, found in options.items()}
    return {name: min(tensors) for name, tensors in best.items() if name and len(tensors) == 1}


def _plain(name: str) -> str:
    """A name as a file's name might hold it."""
    return re.sub(r"[\W_]+", "_", name).strip("_")
