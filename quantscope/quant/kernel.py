"""One view of the weights of Conv, ConvTranspose, Gemm and MatMul: [groups, outputs, inputs, taps]."""

from quantscope.core.arrays import Array, Shape
from quantscope.model import operators
from quantscope.model.graph import Node
from quantscope.model.layers import Layer
from quantscope.model.network import Network


def summed_axis(node: Node, network: Network) -> int:
    """The axis of the first input that a node's constant weights sum over, or -1 if it is no such node."""
    constants = network.graph.constants
    if node.kind not in operators.WEIGHTED or node.inputs[0] in constants or node.inputs[1] not in constants:
        return -1
    if node.kind == "MatMul":
        return len(network.shapes[node.inputs[0]]) - 1 if constants[node.inputs[1]].ndim == 2 else -1
    return 0 if node.attribute("transA", 0) else 1


def input_axis(layer: Layer, network: Network) -> int:
    return summed_axis(layer.nodes[0], network) if layer.nodes else -1


def to_blocks(node: Node, weight: Array) -> Array:
    """Outputs and inputs count the channels of one group."""
    groups = node.attribute("group", 1)
    blocks = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    return blocks if _outputs_first(node) else blocks.swapaxes(1, 2)


def from_blocks(node: Node, blocks: Array, shape: Shape) -> Array:
    return (blocks if _outputs_first(node) else blocks.swapaxes(1, 2)).reshape(shape)


def _outputs_first(node: Node) -> bool:
    return node.kind == "Conv" or bool(node.attribute("transB", 0))
