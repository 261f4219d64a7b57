"""What `inspect` returns and saves, and the part of `report.json` that lists the layers on the CPU."""

from typing import Literal

from quantscope.results.record import Record

INSPECT_FILE = "inspect.json"


class PlacedLayer(Record):
    """Where one layer runs, and why. It is `unknown` under a profile that lists no operators.

    `fallback` is how the runtime runs a layer on the `cpu`. With `custom` it is not known to have a kernel for it,
    and with `refuse` the model does not convert. `module` is the path of the torch module that it came from.
    """

    name: str
    op: str
    placement: Literal["accelerator", "cpu", "unknown"]
    reason: str
    macs: int
    fallback: Literal["float", "integer", "custom", "refuse"] | None = None
    module: str | None = None


class Inspection(Record):
    """A model's layers on a target, for inputs of these `shapes`. `source` is where its operator list is from.

    `accelerator_mac_share` and `hand_overs` are None without such a list, and the share also without MACs.
    """

    version: Literal[1] = 1
    model: str
    target: str
    source: str | None
    shapes: dict[str, list[int]]
    layers: list[PlacedLayer]
    macs: int
    accelerator_mac_share: float | None
    hand_overs: int | None
    notes: list[str] = []
