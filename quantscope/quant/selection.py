"""Which layers a name, a glob or a rule selects."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from quantscope.config.scheme import Rule
from quantscope.core import InputError, nearest
from quantscope.core.name_index import NameIndex
from quantscope.model import Layer, Network, operators


def names_of(layer: Layer, network: Network) -> list[str]:
    """Every name that selects a layer."""
    gates = network.inner_tensors(layer) if layer.op in operators.GATED else []
    return [*_names(layer, layer.node_names, network), *gates]


def _names(layer: Layer, nodes: list[str], network: Network) -> list[str]:
    """Those of a layer, of its outputs, and of these of its nodes."""
    aliases = [alias for name in layer.outputs for alias in network.aliases.get(name, ())]
    return [layer.name, *nodes, *layer.outputs, *aliases, *_modules(nodes, network)]


def _modules(nodes: Iterable[str], network: Network) -> list[str]:
    """torch names the first Relu's tensor `relu`, and a module may be called that too. The name is the tensor's."""
    paths = network.graph.module_paths
    return [name for node in nodes if node in paths for name in paths[node].names if name not in network.shapes]


def find_layer(name: str, network: Network) -> str:
    if any(layer.name == name for layer in network.layers):
        return name
    names = {layer.name: [*names_of(layer, network), *network.inner_tensors(layer)] for layer in network.layers}
    found = [layer for layer, known in names.items() if name in known]
    if len(found) > 1:
        raise InputError(f"--layer: {name!r} is in {len(found)} layers. Name one of {', '.join(found[:5])}.")
    if not found:
        closest = nearest(name, (one for known in names.values() for one in known))
        raise InputError(f"--layer: no layer, node or tensor of a layer is named {name!r}. Did you mean {closest!r}?")
    return found[0]


def select_layers(rule: Rule, network: Network, index: NameIndex, where: str) -> list[Layer]:
    layers = list(network.layers) if rule.match is None else _by_name(rule.match, network, index, where)
    if rule.op is not None:
        selected = [layer for layer in layers if layer.op == rule.op]
        selected = selected or [layer for layer in layers if rule.op in layer.node_ops]
        if not selected:
            closest = nearest(rule.op, (op for layer in layers for op in (layer.op, *layer.node_ops)))
            example = next(layer.name for layer in layers if closest in (layer.op, *layer.node_ops))
            among = f" among those that match {rule.match!r}" if rule.match is not None else ""
            raise InputError(
                f"{where}: no layer{among} has the operator {rule.op!r}. The nearest is {closest}, in {example!r}."
            )
        layers = selected
    return layers


def _by_name(pattern: str, network: Network, index: NameIndex, where: str) -> list[Layer]:
    if selected := [network.layers[position] for position in index.named(pattern) or index.matching(pattern)]:
        return [layer for layer in selected if layer.name == pattern] or selected
    later = network.host.layers if network.host else ()
    if any(fnmatchcase(name, pattern) or name == pattern for layer in later for name in names_of(layer, network)):
        raise InputError(
            f"{where}: {pattern!r} matches only layers after `model.cut`, which run on the host in float. "
            "Remove the rule, or move the cut."
        )
    owners = {name: layer for layer in reversed(network.layers) for name in names_of(layer, network)}
    owners |= {name: layer for layer in network.layers for name in network.inner_tensors(layer) if name == pattern}
    closest = str(nearest(pattern, owners))
    layer_name = owners[closest].name
    by_way_of = "" if closest == layer_name else f" (it holds {closest!r})"
    raise InputError(f"{where}: {pattern!r} matches no layer. The nearest layer is {layer_name!r}{by_way_of}.")


def selects_gate(rule: Rule, layer: Layer, network: Network) -> bool:
    """Whether a rule reaches a fused swish by its gate alone, so that its `range` is not one for the output."""
    if layer.op not in operators.GATED:
        return False
    last = layer.nodes[-1].sources
    index = NameIndex([_names(layer, [name for name, _ in last], network)])
    is_named = rule.match is None or bool(index.named(rule.match) or index.matching(rule.match))
    return not is_named or rule.op not in (None, layer.op, *(op for _, op in last))
