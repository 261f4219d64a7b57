"""Finds the names that values contradict. A device may give one tensor the name that the model has for another."""

from collections.abc import Mapping

from quantscope.core import Feed
from quantscope.device.matching.forecast import Forecast
from quantscope.device.matching.names import Claim
from quantscope.device.matching.pool import CLEAR_DB, LIKELY_DB, Pool
from quantscope.model import Network

_CONFIRMED_DB = 20.0
_SHORTLIST = 2


def contradicted(network: Network, feed: Feed, claims: Mapping[str, list[Claim]], pool: Pool) -> set[str]:
    """The tensors whose named entry is clearly more like another tensor of the baseline.

    A faulty tensor is like no other, and keeps its name. So does what the user mapped, and a model's output.
    """
    named = {
        tensor: found[0].entry
        for tensor, found in claims.items()
        if found[0].matched_by != "map" and tensor not in network.graph.outputs and tensor not in network.data_dependent
        if network.dtypes[tensor].kind == "f"
    }
    baseline = (
        {name: one for _, predicted in Forecast(network, feed) for name, one in predicted.items()} if named else {}
    )
    scores, tensors = {}, {}
    for tensor, entry in named.items():
        fit = pool.fit(entry, tensor, baseline[tensor]) if tensor in baseline else None
        if fit is None or fit.score < _CONFIRMED_DB:
            scores[entry.name], tensors[entry.name] = fit.score if fit else 0.0, tensor
    suspects = pool.among(named[tensor] for tensor in tensors.values())
    # Converters number their operators as exporters number their nodes, so such a name alone says little.
    found = {tensor for name, tensor in tensors.items() if scores[name] < LIKELY_DB and claims[tensor][0].is_node}
    for other, values in baseline.items() if scores else ():
        for entry in (one for one in suspects.nearest(values, _SHORTLIST) if suspects.resembles(one, values)):
            fit = suspects.fit(entry, other, values)
            if fit and fit.without_gain is None and fit.score > max(LIKELY_DB, scores[entry.name]) + CLEAR_DB:
                found.add(tensors[entry.name])
    return found
