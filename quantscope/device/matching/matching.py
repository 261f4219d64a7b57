"""Ties a trace's tensors to a model's: by the user's map, by name, by value, and last by order.

A name proposes a match. It stands unless the values show that the entry is another tensor.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from quantscope.core import Encoding, Feed, InputError, listing
from quantscope.device.matching.copies import find_copies
from quantscope.device.matching.doubts import contradicted
from quantscope.device.matching.forecast import computes
from quantscope.device.matching.layouts import Layout, squeezed
from quantscope.device.matching.names import (
    Claim,
    Match,
    claims_by_hint,
    claims_by_name,
    comparable_tensors,
    left_out_by_map,
)
from quantscope.device.matching.pool import Pool
from quantscope.device.matching.scales import on_grid
from quantscope.device.matching.walk import Walk
from quantscope.model import Network
from quantscope.vendors.stored import may_be_codes
from quantscope.vendors.trace import Trace, TraceEntry

Scales = Callable[[], Mapping[str, Encoding]]
NO_SCALE = "Name the scheme that has the scales as `expect`, dump dequantized values, or write a native manifest."
_NO_FIT = "no tensor of the model has its name or its values"


@dataclass(frozen=True)
class Matching:
    """A trace's entries tied to a model's tensors.

    `matches` are by tensor, in execution order. `unmatched` gives the reason for each other entry. Of those,
    `unscaled` hold integers with no scale, and `strays` may still be some layer's output. `borrowed` are the
    tensors whose codes were read with the expected scheme's scale. `vouched` tensors have no entry, but their
    successors show that the device had them right.
    """

    matches: Mapping[str, Match]
    unmatched: Mapping[str, str]
    unscaled: Sequence[str]
    strays: Collection[str]
    borrowed: Sequence[str]
    vouched: Collection[str]


def match_trace(
    network: Network, trace: Trace, feed: Feed, user_map: Mapping[str, str | None], expected: Scales | None
) -> Matching:
    """`feed` is the trace's first sample, whose shapes `network` has. `expected` is asked only for bare codes."""
    scales: dict[str, Encoding] = {}
    pool = Pool(network, scales)
    bare = [
        one.name for one in trace.entries if not (held := pool.stored(one)).encoding and may_be_codes(held.codes.dtype)
    ]
    scales |= expected() if bare and expected else {}
    if bare and not scales and not any(pool.stored(entry).encoding for entry in trace.entries):
        raise InputError(f"it holds integer codes but no scale for them: {listing(bare)}. {NO_SCALE}")

    claims = claims_by_name(network, trace, user_map)
    doubted = {tensor: claims.pop(tensor) for tensor in contradicted(network, feed, claims, pool)}
    claims = _checked(claims, network, pool)
    claimed = {claim.entry.name: tensor for tensor, found in claims.items() for claim in found}
    reasons = dict.fromkeys(left_out_by_map(trace, user_map), "the map leaves it out")
    unscaled = []
    for entry in (entry for entry in trace.entries if entry.name not in claimed and entry.name not in reasons):
        if not entry.has_twin:
            reasons[entry.name] = "the device added it"
        elif entry.name in network.graph.constants:
            reasons[entry.name] = "it is a constant of the model"
        elif (stored := pool.stored(entry)).encoding or (scales and entry.name in bare):
            pool.free[entry.name] = entry
        else:
            reasons[entry.name] = f"it holds {stored.codes.dtype} values with no scale"
            unscaled += [] if scales else [entry.name]  # beside codes, wider integers are a kernel's sums

    proposals = claims_by_hint(network, trace, pool.free.values()) | doubted
    walk = Walk(network, feed, trace, claims, proposals, pool)
    walk.run()
    matches = walk.matches
    used = {match.entry.name for match in matches.values()} | walk.copies.keys()
    for tensor, (claim, *_) in claims.items():  # integers, and tensors whose size depends on values
        if tensor not in matches and claim.entry.name not in used:
            layouts = () if tensor in network.data_dependent else pool.layouts(claim.entry, network.shapes[tensor])
            matches[tensor] = Match(claim.entry, layouts[0] if layouts else None, claim.matched_by)

    reasons |= {name: f"another tensor of the trace stands for {tensor!r}" for name, tensor in claimed.items()}
    reasons |= {
        name: f"it repeats {tensor!r}" for name, tensor in (find_copies(pool, walk.values) | walk.copies).items()
    }
    leftovers = [entry for entry in pool.free.values() if entry.name not in reasons]
    matches |= _match_by_order(network, trace, matches, leftovers, pool, walk.vouched)
    used = {match.entry.name for match in matches.values()}
    unmatched = {entry.name: reasons.get(entry.name, _NO_FIT) for entry in trace.entries if entry.name not in used}
    borrowed = {
        tensor: replace(match, entry=on_grid(match.entry, grid))
        for tensor, match in matches.items()
        if match.entry.name in bare and (grid := pool.encoding(match.entry, tensor))
    }
    ordered = {name: borrowed.get(name, matches[name]) for name in comparable_tensors(network) if name in matches}
    return Matching(
        ordered, unmatched, unscaled, {*unscaled, *(unmatched.keys() - reasons.keys())}, list(borrowed), walk.vouched
    )


def _checked(claims: dict[str, list[Claim]], network: Network, pool: Pool) -> dict[str, list[Claim]]:
    """Without the claims of a bare number that does not fit: the device may count its tensors in its own way."""
    kept = {}
    for tensor, found in claims.items():
        entry, shape = found[0].entry, network.shapes[tensor]
        fits = tensor in network.data_dependent or any(pool.layouts(claim.entry, shape) for claim in found)
        if not fits and entry.name.isdecimal() and found[0].matched_by != "map":
            continue
        stored = pool.stored(entry)
        if not fits and stored.codes.ndim == 1 and entry.shape is None:
            raise InputError(
                f"tensor {entry.name!r} has {stored.codes.size} values, which no layout of {tensor!r}, {list(shape)}, "
                "has. Its file is cut or from another model: dump it again, or leave it out with `map`."
            )
        if network.dtypes[tensor].kind == "f":
            found = [claim for claim in found if pool.encoding(claim.entry, tensor)]
        if not found:
            raise InputError(
                f"tensor {entry.name!r} holds {stored.codes.dtype} codes but has no scale, so it cannot be compared "
                f"with {tensor!r}. {NO_SCALE} `map` can leave it out."
            )
        kept[tensor] = found
    return kept


def _match_by_order(
    network: Network,
    trace: Trace,
    matches: Mapping[str, Match],
    entries: list[TraceEntry],
    pool: Pool,
    vouched: Collection[str],
) -> dict[str, Match]:
    """The last resort: an entry that fits nothing by value, where only one tensor is left for it.

    Every such match is doubtful. In an ordered trace, an entry must lie between its tensor's matched neighbours.
    Later tensors have shown that the `vouched` ones were right, so such an entry is a helper of the device's own.
    """
    places = {entry.name: place for place, entry in enumerate(trace.entries)}
    spans = _spans(network, {tensor: places[match.entry.name] for tensor, match in matches.items()}, len(places))
    unmatched = [name for name in network.layer_of if name not in matches and name not in network.data_dependent]
    groups: dict[tuple[str, ...], list[TraceEntry]] = defaultdict(list)
    for entry in entries:
        between = (
            name for name in unmatched if not trace.is_ordered or spans[name][0] < places[entry.name] < spans[name][1]
        )
        groups[tuple(name for name in between if _layout(entry, name, network, pool))].append(entry)

    found: dict[str, Match] = {}
    for tensors, group in groups.items():
        computed = [name for name in tensors if computes(network.layer_of[name])]
        outputs = [name for name in tensors if name in network.graph.outputs]
        chosen = next((names for names in (tensors, computed, outputs) if len(names) == len(group)), ())
        if chosen and (trace.is_ordered or len(group) == 1) and found.keys().isdisjoint(chosen):
            for tensor, entry in zip(chosen, group, strict=True):
                found[tensor] = Match(entry, _layout(entry, tensor, network, pool), "order", doubtful=True)
    return {tensor: match for tensor, match in found.items() if tensor not in vouched}


def _layout(entry: TraceEntry, tensor: str, network: Network, pool: Pool) -> Layout | None:
    """With no values to go by, neither padding nor a reshape is assumed."""
    stored, shape = pool.stored(entry).codes.shape, network.shapes[tensor]
    for layout in pool.layouts(entry, shape) if pool.encoding(entry, tensor) else ():
        if layout.multiple == 1 and (len(stored) == 1 or squeezed(layout.stored_shape(shape)) == squeezed(stored)):
            return layout
    return None


def _spans(network: Network, places: Mapping[str, int], count: int) -> dict[str, tuple[int, int]]:
    """For each tensor, the last place in the trace of a tensor before it, and the first of one after it."""
    before: dict[str, int] = {}
    for layer in network.layers:
        latest = max((places.get(name, before.get(name, -1)) for name in layer.inputs), default=-1)
        before |= dict.fromkeys(layer.outputs, latest)
    after = dict.fromkeys(network.layer_of, count)
    for layer in reversed(network.layers):
        earliest = min(places.get(name, after[name]) for name in layer.outputs)
        for name in layer.inputs:
            after[name] = min(after.get(name, count), earliest)
    return {name: (before[name], after[name]) for name in network.layer_of}
