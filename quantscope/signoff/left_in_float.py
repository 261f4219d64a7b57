"""The objection to a run whose good figures come from not quantizing the network."""

from collections.abc import Collection, Iterator

from quantscope.results import Objection, Run
from quantscope.results.mac_split import FloatWork, MacSplit
from quantscope.results.trace import FLOAT32_DB

_MOST_IN_FLOAT = 0.1
_LEAST_QUANTIZED = 0.1
# Ten times the noise that still passes for fp32.
_SURELY_ROUNDED_DB = FLOAT32_DB - 10
_TRACE = "or sign off a device's trace"


def left_in_float(run: Run) -> Iterator[Objection]:
    on_cpu = {layer.name for layer in run.cpu_layers if layer.fallback == "float"}
    if run.macs and (message := _cut_early(run.macs) or _next_to_nothing(run.macs, on_cpu) or _undeclared(run.macs)):
        yield Objection(kind="left_in_float", verdict="inconclusive", message=message)
    predicted = [row.expected_sqnr_db for row in run.outputs if row.expected_sqnr_db is not None]
    if run.device and run.has_fp32_outputs and predicted and min(predicted) < _SURELY_ROUNDED_DB:
        message = (
            f"The device's outputs are those of fp32, where its scheme has {min(predicted):.1f} dB, so it did not run "
            "that scheme: check its file, and that it does not fall back to float on the CPU."
        )
        yield Objection(kind="left_in_float", verdict="inconclusive", message=message)


def _cut_early(macs: MacSplit) -> str | None:
    """A cut says what the host runs, and is taken at its word unless that is nearly the whole network."""
    covered, whole = macs.quantized if macs.asks_integers else macs.total, macs.total + macs.on_host
    if not macs.learned_on_host or covered >= _LEAST_QUANTIZED * whole:
        return None
    return (
        f"Only {covered / whole:.1%} of the MACs are quantized, and the cut leaves {macs.on_host / whole:.1%} on the "
        f"host in float, so these figures say nothing about a quantized model: move `model.cut` later, {_TRACE}."
    )


def _next_to_nothing(macs: MacSplit, on_cpu: Collection[str]) -> str | None:
    """No rule excuses this, so it comes first."""
    is_quantized = macs.quantized >= _LEAST_QUANTIZED * macs.total if macs.total else macs.quantized_layers > 0
    if is_quantized or not macs.asks_integers or not (node := macs.largest_unquantized):
        return None
    share = f"only {macs.quantized / macs.total:.1%} of the MACs" if macs.total else "no layer that computes"
    fix = _rewrite(node) if node.is_forced else "give that layer an integer precision or encoding"
    if node.name in on_cpu:
        fix = "replace it with operators that the accelerator has"
    return (
        f"This integer scheme quantizes {share}, and leaves {node.name} ({node.op}) in float, so its figures say "
        f"nothing about an integer model: {fix}, {_TRACE}."
    )


def _undeclared(macs: MacSplit) -> str | None:
    if macs.undeclared_float <= _MOST_IN_FLOAT * macs.total or not (node := macs.largest_undeclared):
        return None
    declare = f"give layer {node.layer} `precision: fp32` in a rule if the device runs it in float, "
    return (
        f"{macs.undeclared_float / macs.total:.1%} of the MACs, most in {node.name} ({node.op}), ran in float whatever "
        f"the scheme asks, which hides their error: {_rewrite(node)}, {declare if node.layer else ''}{_TRACE}."
    )


def _rewrite(node: FloatWork) -> str:
    if node.layer is None:
        return "make it compute in float32 on the model's inputs"
    verbs = {"If": "inline", "Loop": "unroll", "Scan": "unroll"}
    return f"{verbs[node.op]} the {node.op}" if node.op in verbs else "export it as plain MatMul or Conv nodes"
