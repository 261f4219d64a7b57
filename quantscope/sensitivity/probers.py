"""The two ways to run probes on a sample."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeAlias

from quantscope.core import FP32, Array, Encoding, Sample
from quantscope.model.stepping import SampleSession
from quantscope.quant import LayerPlan, Plan, lower_to_qdq
from quantscope.sensitivity.probes import LoadedProbe, Probe, passes_codes_on
from quantscope.sensitivity.stepwise import Stepwise

# From a sample and its float tensors, the tensors whose noise counts.
ProbeRun: TypeAlias = Callable[[Sample, Mapping[str, Array]], Mapping[str, Array]]


class StepwiseProber:
    """A runner of probes that reruns only what follows the probed layer."""

    def __init__(self, plan: Plan, tensors: Collection[str]) -> None:
        self._plan, self._stepwise = plan, Stepwise(plan.network, tensors)

    def reference(self, sample: Sample) -> dict[str, Array]:
        return self._stepwise.run(sample.inputs)

    def load(self, probe: Probe) -> ProbeRun:
        loaded = LoadedProbe(probe, self._stepwise, self._plan)
        return lambda _, values: loaded.run(values)


class FedBackProber:
    """A runner of probes for a streaming model. An error returns through the state, so it reruns every layer."""

    def __init__(self, plan: Plan, tensors: Collection[str]) -> None:
        self._plan, self._tensors = plan, tensors
        self._float = SampleSession(plan.network.graph, plan.network.state, tensors)

    def reference(self, sample: Sample) -> dict[str, Array]:
        return self._float.whole(sample)

    def load(self, probe: Probe) -> ProbeRun:
        session = _probe_session(probe, self._plan, self._tensors)
        return lambda sample, _: session.whole(sample)


def _probe_session(probe: Probe, plan: Plan, tensors: Collection[str]) -> SampleSession:
    """The float graph with the probe's roundings alone."""
    planned = probe.planned
    # Where some readers are spared, the others round private copies.
    copied: dict[str, Encoding] = dict(planned.outputs) if probe.spared else {}
    layers = []
    for other in plan.layers:
        layer = other.layer
        copies = {
            name: copied[name] for name in layer.inputs if name in copied and (layer.name, name) not in probe.spared
        }
        if layer.name == planned.layer.name:
            outputs = dict.fromkeys(layer.outputs, FP32) | ({} if probe.spared else dict(planned.outputs))
            layers.append(replace(planned, layer=layer, outputs=outputs))
        elif copies and passes_codes_on(other, plan.target) and not layer.weight:
            copied |= dict.fromkeys(layer.outputs, copies[layer.inputs[0]])
            layers.append(replace(LayerPlan.in_fp32(layer), inputs={}))
        else:
            layers.append(replace(LayerPlan.in_fp32(layer), inputs=copies))
    graph = lower_to_qdq(Plan(plan.network, plan.target, tuple(layers))).graph
    return SampleSession(graph, plan.network.state, tensors)
