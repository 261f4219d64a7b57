"""The torch modules that a model's nodes came from. torch's exporter keeps them in each node's metadata."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import onnx

_KEY = "pkg.torch.onnx.name_scopes"
# The value is a Python list of strings, as repr writes it.
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")


@dataclass(frozen=True)
class ModulePath:
    """A node's innermost `module`, which is empty for the root, and all `names` that torch gives the node."""

    module: str
    names: tuple[str, ...]


def read_module_paths(nodes: Sequence[onnx.NodeProto]) -> dict[str, ModulePath]:
    """By node name. A name that several nodes have says nothing about any of them."""
    uses, paths = Counter(node.name for node in nodes), {}
    for node in nodes:
        text = next((entry.value for entry in node.metadata_props if entry.key == _KEY), "")
        scopes = [single or double for single, double in _QUOTED.findall(text)]
        if node.name and uses[node.name] == 1 and any(scopes[:-1]):
            paths[node.name] = _path(node, [scope for scope in scopes[:-1] if scope], call=scopes[-1])
    return paths


def _path(node: onnx.NodeProto, modules: list[str], call: str) -> ModulePath:
    """With the call's own name after its module's, `block.*` also takes in what the block computes itself."""
    innermost = modules[-1:]
    # The exporter folds a BatchNorm into the layer before it, and only the weights still have that one's path.
    if "batch_norm" in call and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
        innermost[:0] = [name.removesuffix(".weight") for name in node.input[1:2] if name.endswith(".weight")]
    # A ModuleList is never called, so it is no scope.
    enclosing = (name for one in (*modules, *innermost) for name in accumulate(one.split("."), "{}.{}".format))
    return ModulePath(innermost[0], tuple(dict.fromkeys([*enclosing, *(f"{one}.{call}" for one in innermost)])))
