"""Folds a model's layers into nested blocks: by torch module, else by name, else by cutting long stretches."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from itertools import accumulate, pairwise, takewhile
from typing import TypeAlias

from quantscope.report.wiring import Vertex

MOST_PARTS = 48
# A DenseNet's block of 48 layers has 1,128 edges, which would take most of a minute to lay out.
_MOST_EDGES = 100
_STRETCH = 16
_DEEPEST = 16
# In "layers.3.attention" the number stays with its list.
_DOT = re.compile(r"\.(?!\d+(?:\.|$))")

Scope: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Block:
    """A box with the positions of the vertices in it. One without `parts` is a single vertex.

    No part reads a later one. `label` is its name inside its parent, and `name` the whole one.
    """

    name: str
    label: str
    members: tuple[int, ...]
    parts: tuple["Block", ...] = ()


def fold(vertices: Sequence[Vertex]) -> Block:
    return _Folder(vertices).root()


class _Folder:
    """The scopes of a model's vertices, and the recursion over them."""

    def __init__(self, vertices: Sequence[Vertex]) -> None:
        self._vertices = vertices
        self._by_module = any(one.module for one in vertices)
        self._separator = "/" if not self._by_module and any("/" in one.name for one in vertices) else "."
        self._scopes = _inherited([self._scope(one) for one in vertices])

    def _scope(self, vertex: Vertex) -> Scope | None:
        """None where the name says nothing, as that of a node which a converter added."""
        if vertex.op in ("Input", "Output"):
            return ()
        if self._by_module:
            return tuple(_DOT.split(vertex.module, _DEEPEST)) if vertex.module else None
        steps = self._steps(vertex)
        return tuple(filter(None, steps[:-1])) if len(steps) > 1 else None

    def _steps(self, vertex: Vertex) -> list[str]:
        name = vertex.name.partition(";")[0]  # TensorFlow joins the names of fused operators
        return name.split("/", _DEEPEST) if self._separator == "/" else _DOT.split(name, _DEEPEST)

    def root(self) -> Block:
        """A wrapper such as `vit/encoder` gives way to its parts, so that the model opens as its repeated blocks."""
        members = tuple(range(len(self._vertices)))

        def unwrapped(block: Block) -> Iterator[Block]:
            share = len(block.members) / len(members)
            holds_blocks = sum(bool(part.parts) for part in block.parts) > 1
            if block.parts and (share > 0.7 or (share > 0.3 and holds_blocks and not block.name[-1].isdigit())):
                for part in block.parts:
                    label = self._separator.join((block.label, part.label)) if part.parts else part.label
                    yield from unwrapped(replace(part, label=label))
            else:
                yield block

        return self._shortened(Block("", "", members, tuple(b for a in self._parts(members, 0) for b in unwrapped(a))))

    def _parts(self, members: Sequence[int], depth: int) -> Iterator[Block]:
        for group in self._ordered(self._groups(members, depth)):
            if len(group) == 1:
                yield Block(self._vertices[group[0]].name, self._label(group[0], depth), (group[0],))
                continue
            scope = _shared(*(self._scopes[member] for member in group))
            name, label = (self._separator.join(steps) for steps in (scope, scope[depth:]))
            yield Block(name, label, tuple(group), tuple(self._parts(group, len(scope))))

    def _label(self, member: int, depth: int) -> str:
        vertex = self._vertices[member]
        if self._by_module:
            return ".".join(self._scopes[member][depth:] if vertex.module else ()) or vertex.name
        return self._separator.join([*filter(None, self._steps(vertex))][depth:]) or vertex.name

    def _groups(self, members: Sequence[int], depth: int) -> list[list[int]]:
        """A module that is called twice, with others between, becomes a block for each call."""
        named: dict[str | int, list[int]] = {}
        for member in members:
            scope = self._scopes[member]
            named.setdefault(scope[depth] if len(scope) > depth else member, []).append(member)
        groups, places = list(named.values()), {member: place for place, member in enumerate(members)}
        while cycle := _cycle(self._sources(groups)):
            for index in set(cycle):
                runs: dict[int, list[int]] = {}
                for count, member in enumerate(groups[index]):
                    runs.setdefault(places[member] - count, []).append(member)
                groups[index], *later = runs.values()
                groups += later
        return groups

    def _sources(self, groups: Sequence[Sequence[int]]) -> dict[int, set[int]]:
        owners = {member: index for index, group in enumerate(groups) for member in group}
        return {
            index: {owners.get(source, index) for member in group for source in self._vertices[member].sources}
            - {index}
            for index, group in enumerate(groups)
        }

    def _ordered(self, groups: list[list[int]]) -> Iterator[list[int]]:
        """As close to execution order as their edges allow."""
        sorter, ready = TopologicalSorter(self._sources(groups)), list[tuple[int, int]]()
        sorter.prepare()
        while sorter.is_active():
            for index in sorter.get_ready():
                heappush(ready, (groups[index][0], index))
            sorter.done(index := heappop(ready)[1])
            yield groups[index]

    def _shortened(self, block: Block) -> Block:
        """With too many parts or edges to take in, or to lay out quickly, it is cut into stretches."""
        parts = block.parts
        sources = self._sources([part.members for part in parts]) if len(parts) > _STRETCH else {}
        if len(parts) > MOST_PARTS or sum(map(len, sources.values())) > _MOST_EDGES:
            stretches = (parts[start:end] for start, end in pairwise(self._cuts(parts, sources)))
            parts = tuple(one[0] if len(one) == 1 else _stretch(one) for one in stretches)
        return replace(block, parts=tuple(map(self._shortened, parts)))

    def _cuts(self, parts: Sequence[Block], sources: dict[int, set[int]]) -> list[int]:
        """About evenly spaced, each where the fewest tensors cross. Inputs and outputs at the ends stay outside."""
        last_reader = {source: index for index, own in sources.items() for source in own}
        changes = [0] * (len(parts) + 1)
        for source, reader in last_reader.items():
            changes[source + 1] += 1
            changes[reader + 1] -= 1
        crossing = list(accumulate(changes))
        ops = [self._vertices[part.members[0]].op for part in parts]
        start, after = (
            len([*takewhile(op.__eq__, order[:8])]) for op, order in (("Input", ops), ("Output", ops[::-1]))
        )
        length = len(parts) - start - after
        count = min(_STRETCH, -(-length // _STRETCH))
        reach = length // count // 3

        def near(even: int) -> int:
            return min(range(even - reach, even + reach + 1), key=lambda cut: (crossing[cut], abs(cut - even)))

        inner = (near(start + length * number // count) for number in range(1, count))
        return [*range(start + 1), *inner, *range(start + length, len(parts) + 1)]


def _stretch(parts: Sequence[Block]) -> Block:
    members = tuple(member for part in parts for member in part.members)
    return Block(f"{parts[0].name} … {parts[-1].name}", f"{parts[0].label} … {parts[-1].label}", members, tuple(parts))


def _cycle(sources: dict[int, set[int]]) -> list[int]:
    try:
        TopologicalSorter(sources).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def _shared(*scopes: Scope) -> Scope:
    return tuple(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*scopes, strict=False)))


def _inherited(scopes: Sequence[Scope | None]) -> list[Scope]:
    """A vertex without a scope takes what those before and after it share."""

    def latest(order: Sequence[Scope | None]) -> list[Scope]:
        return list(accumulate(order, lambda last, own: last if own is None else own, initial=Scope()))[1:]

    return [_shared(*pair) for pair in zip(latest(scopes), reversed(latest(scopes[::-1])), strict=True)]
