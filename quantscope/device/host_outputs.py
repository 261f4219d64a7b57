"""The outputs of a cut model, for a trace that ends at the cut."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from quantscope.core import Tensor, claim
from quantscope.device.matching.matched import MatchedTrace
from quantscope.model.host import HostSession
from quantscope.vendors.trace import TraceEntry, read_together


def with_host_outputs(matched: MatchedTrace, user_map: Mapping[str, str | None]) -> MatchedTrace:
    """With what the host makes of the trace's tensors as further entries. A trace of the whole model stays as it is."""
    network, trace = matched.network, matched.trace
    if not (host := network.host) or not all(name in matched.matches for name in host.handed_over):
        return matched
    missing = [name for name in network.graph.outputs if name in host.tensors and name not in matched.matches]
    if not missing or not all(name in matched.cuts for name in host.cut):
        return matched
    session = HostSession(network.graph, host, network.dtypes)

    @read_together
    def read(position: int) -> dict[str, Tensor]:
        return session.run(matched.feed(position), {name: matched.read(name, position) for name in host.handed_over})

    taken = {entry.name for entry in trace.entries}
    added = {claim(f"{name} (host)", taken): name for name in missing}
    entries = [TraceEntry(name, partial(read, output)) for name, output in added.items()]
    whole = replace(trace, entries=(*trace.entries, *entries))
    return MatchedTrace(network, whole, matched.samples, {**user_map, **added})
