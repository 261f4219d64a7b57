"""`coarse_state`: a streaming model whose error builds up through its state."""

from quantscope.findings import fixes
from quantscope.findings.scheme_evidence import Candidate, MeasuredScheme

_LEAST_FALL_DB = 6.0


def state_candidate(measured: MeasuredScheme) -> Candidate | None:
    """The fix widens the layers that a value passes on its way from a state input to a state output."""
    network = measured.network
    inputs = [name for name in network.state.sources if name in network.layer_of]
    falls = []
    for name in network.state.outputs:
        curve = measured.statistics.along_time.get(name)
        figures = [
            (span.sqnr_db, span.first_step) for span in (curve.spans() if curve else ()) if span.sqnr_db is not None
        ]
        if figures and name in network.layer_of:
            best = max(figures)
            worst = min(figure for figure in figures if figure[1] >= best[1])
            falls.append((best[0] - worst[0], name, best, worst))
    if not falls:
        return None
    fall, name, best, worst = max(falls)
    step = float(measured.plan.encodings[name].scale.max())
    if fall >= _LEAST_FALL_DB:
        course = f"falls from {best[0]:.1f} dB at step {best[1]} to {worst[0]:.1f} dB at step {worst[1]}"
    elif worst[0] < _LEAST_FALL_DB:  # it is lost from the start
        course = f"has {worst[0]:.1f} dB at step {worst[1]}"
    else:
        return None
    grid = f" in steps of {step:.3g}" if measured.plan.encodings[name].is_integer else ""
    evidence = f"The state {name!r} is rounded{grid} each time that it is fed back, and {course}"
    before_outputs = {tensor for node in network.graph.extract(network.state.outputs).nodes for tensor in node.writes}
    loop = [network.layer_of[one] for one in inputs]
    loop += [layer for layer in measured.descendants(inputs) if not before_outputs.isdisjoint(layer.outputs)]
    wider = fixes.wider(measured, loop) or fixes.in_float(measured, loop, ("fp32",))
    return Candidate("coarse_state", {measured.encoder(name).name: evidence}, wider)
