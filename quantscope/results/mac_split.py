"""The part of `report.json` that says how much of a network a scheme quantized."""

from quantscope.results.record import Record


class FloatWork(Record):
    """A node that computes in float: under every scheme if `is_forced`. Without a `layer`, no rule can name it."""

    name: str
    op: str
    layer: str | None
    macs: int
    is_forced: bool


class MacSplit(Record):
    """One sample's multiply-accumulates under a scheme.

    `undeclared_float` are in float under every scheme, and no `precision: fp32` says that the device does the same.
    `asks_integers` holds for an integer `precision`, and for `encodings`. `quantized_layers` leaves the inputs out.
    `on_host` follow the model's cut, and are no part of `total`. `learned_on_host` names the nodes there that are more
    than decoding.
    """

    total: int
    quantized: int
    undeclared_float: int
    asks_integers: bool
    quantized_layers: int
    largest_unquantized: FloatWork | None = None
    largest_undeclared: FloatWork | None = None
    on_host: int = 0
    learned_on_host: list[str] = []
