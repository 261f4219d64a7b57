"""The globs, operators and module paths that select several layers at once, and a few of them that cover a set."""

import glob
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from quantscope.config.scheme import Rule
from quantscope.core.name_index import NameIndex
from quantscope.model import Layer, Network
from quantscope.quant.selection import names_of, select_layers

_NUMBER = re.compile(r"\d+")
_SEPARATOR = re.compile(r"[/.]")


@dataclass(frozen=True)
class Selector:
    """A rule's `match` and `op`, and the `layers` that they select."""

    match: str | None
    op: str | None
    layers: frozenset[str]

    @property
    def keys(self) -> dict[str, str]:
        return {key: value for key, value in (("match", self.match), ("op", self.op)) if value is not None}


class Selectors:
    """A source of selectors for one network. They are read just as a scheme's rules are."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._layers = {layer.name: layer for layer in network.layers}
        self._index = NameIndex(names_of(layer, network) for layer in network.layers)
        self._known: dict[tuple[str | None, str | None], Selector] = {}

    def of(self, match: str | None, op: str | None) -> Selector:
        if (match, op) not in self._known:
            layers = select_layers(Rule.model_construct(match=match, op=op), self._network, self._index, "tune")
            self._known[match, op] = Selector(match, op, frozenset(layer.name for layer in layers))
        return self._known[match, op]

    def cover(
        self, wanted: Collection[str], price: Callable[[frozenset[str], frozenset[str]], float]
    ) -> list[Selector]:
        """A greedy cover of `wanted`.

        `price` takes a selector's layers and those that are selected so far. It gives the harm of selecting them too,
        in rules that one would write to avoid it.
        """
        candidates: dict[frozenset[str], Selector] = {}
        for selector in sorted((one for name in wanted for one in self._around(self._layers[name])), key=_plainness):
            candidates.setdefault(selector.layers, selector)
        missing, chosen, taken = set(wanted), [], frozenset[str]()
        while missing:
            sizes = {one: len(one.layers & missing) for one in candidates.values()}
            best, most = None, 0.0
            for one in sorted(sizes, key=lambda one: -sizes[one]):
                if sizes[one] <= most:
                    break
                if (worth := sizes[one] / (1 + price(one.layers, taken))) > most:
                    best, most = one, worth
            assert best, "a layer's own name selects it alone"
            chosen.append(best)
            missing, taken = missing - best.layers, taken | best.layers
        for one in list(chosen):  # later ones may have made it needless
            if one.layers.intersection(wanted) <= {
                name for other in chosen if other is not one for name in other.layers
            }:
                chosen.remove(one)
        return chosen

    def _around(self, layer: Layer) -> Iterator[Selector]:
        yield self.of(layer.name, None)
        yield self.of(None, layer.op)
        paths = self._network.graph.module_paths
        modules = [name for node in layer.node_names if node in paths for name in paths[node].names]
        for pattern in dict.fromkeys(one for name in (*modules, layer.name) for one in _patterns(name)):
            if layer.name in self._selected(pattern):
                yield self.of(pattern, None)
                yield self.of(pattern, layer.op)

    def _selected(self, pattern: str) -> frozenset[str]:
        is_known = (pattern, None) in self._known or self._index.named(pattern) or self._index.matching(pattern)
        return self.of(pattern, None).layers if is_known else frozenset()


def _patterns(name: str) -> Iterator[str]:
    """The name, and each of its starts and ends, with any one number or all of them left open."""
    text = glob.escape(name)
    cuts = [found.start() for found in _SEPARATOR.finditer(text) if found.start()]
    for part in (text, *(f"{text[: cut + 1]}*" for cut in cuts), *(f"*{text[cut:]}" for cut in cuts)):
        opened = [f"{part[: found.start()]}*{part[found.end() :]}" for found in _NUMBER.finditer(part)]
        for pattern in (part, *opened, _NUMBER.sub("*", part), re.sub(r"_\d+$", "", part) + "*"):
            if (plain := re.sub(r"(?<!\[)\*+", "*", pattern)).strip("*/._"):
                yield plain


def _plainness(selector: Selector) -> tuple[int, int, int, str, str]:
    """Of those that select the same layers, the first is the easiest to read."""
    match = selector.match or ""
    is_name = selector.layers == {match} and selector.op is None
    return not is_name, match.count("*"), len(selector.keys), f"{len(match):04}{match}", selector.op or ""
