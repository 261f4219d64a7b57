"""Finds layers that compute what an earlier one does. Graph optimizers merge them."""

from collections.abc import Hashable

from quantscope.model.network import Network

# Sizes, axes and scalars. Larger constants are the same only under one name.
_LARGEST_COMPARED = 64


def find_repeats(network: Network) -> dict[str, str]:
    """For each output of such a layer, the earlier tensor that has the same values."""
    constants, repeats = network.graph.constants, dict[str, str]()
    first: dict[Hashable, tuple[str, ...]] = {}

    def operand(name: str) -> Hashable:
        if name in constants and (values := constants[name]).size <= _LARGEST_COMPARED:
            return values.dtype, values.shape, values.tobytes()
        return repeats.get(name, name)

    for node in network.graph.nodes:
        settings = sorted((name, value.SerializeToString()) for name, value in node.attributes.items())
        key = node.kind, tuple(map(operand, node.inputs)), tuple(settings), len(node.outputs)
        if (earlier := first.setdefault(key, node.outputs)) is not node.outputs:
            repeats.update(zip(node.outputs, earlier, strict=True))
    return {name: one for name, one in repeats.items() if name in network.layer_of and one in network.layer_of}
