"""Streams calibration samples through the float graph, and keeps each activation's distribution."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias, cast

import numpy as np

from quantscope.core import Array, Feed, Sample, merge_by_key
from quantscope.model import Network, blaming
from quantscope.model.stepping import SampleSession
from quantscope.quant.distribution import Distribution, Histogram
from quantscope.quant.moments import Moments
from quantscope.runtime.cache_entry import entry_of
from quantscope.runtime.shards import map_shards

Distributions: TypeAlias = Mapping[str, Distribution]


@dataclass(frozen=True, eq=False)
class Observations:
    """The calibration statistics of a network's activations.

    `moments` are keyed by tensor and axis: its channel axis, and any other that a layer's weights sum over.
    """

    distributions: Distributions = field(default_factory=dict)
    moments: Mapping[tuple[str, int | None], Moments] = field(default_factory=dict)

    def pooled(self, groups: Collection[Collection[str]]) -> "Observations":
        """With one distribution for all tensors of a group, and so one range."""
        distributions = dict(self.distributions)
        for names in ([name for name in group if name in distributions] for group in groups):
            total = Distribution(Histogram() if all(distributions[name].histogram for name in names) else None)
            for name in names:
                total.merge(distributions[name])
            distributions |= dict.fromkeys(names, total)
        return replace(self, distributions=distributions)

    def scaled(self, factors: Mapping[str, Array]) -> "Observations":
        """What would be seen with some tensors multiplied by a factor a channel. Their histograms do not follow."""
        distributions = dict(self.distributions)
        factors = {name: one for name, one in factors.items() if distributions[name].channel_low.size}  # else empty
        for name, by_channel in factors.items():
            seen = distributions[name]
            lows, highs = seen.channel_low * by_channel, seen.channel_high * by_channel
            distributions[name] = Distribution(None, float(lows.min()), float(highs.max()), seen.count, lows, highs)
        moments = {key: sums.scaled(factors[key[0]]) for key, sums in self.moments.items() if key[0] in factors}
        return replace(self, distributions=distributions, moments={**self.moments, **moments})


def observe(
    network: Network,
    samples: Sequence[Sample],
    tensors: Collection[str],
    histograms: Collection[str] = (),
    *,
    moments: bool = False,
    floors: Mapping[str, float] | None = None,
    label: str | None = None,
) -> Observations:
    """One pass over prepared `samples`. Only the tensors in `histograms` get one; min-max needs none.

    `floors` are the lowest values that some of the model's inputs can hold.
    """
    graph, axes = network.graph.extract((*tensors, *network.state.outputs)), network.channel_axes
    summed = [(layer.nodes[0].inputs[0], axis) for layer in network.layers if (axis := network.input_axis(layer)) >= 0]
    wanted = [key for key in (*((name, axes[name]) for name in tensors), *summed) if moments and key[0] in tensors]
    entry = entry_of(samples).given(graph, axes, sorted(histograms), wanted, floors)
    if cached := entry.load():
        return cast(Observations, cached).pooled(network.tied_ranges)
    state, session = network.state, SampleSession(graph, network.state, tensors)

    def empty() -> Observations:
        distributions = {name: Distribution(Histogram() if name in histograms else None) for name in tensors}
        return Observations(distributions, {key: Moments() for key in wanted})

    def collect(positions: range) -> Observations:
        shard = empty()
        for sample in (samples[position] for position in positions):
            with blaming(sample):
                for values in state.blocks(session.steps(sample, partial(floored, floors=floors or {}))):
                    for name, distribution in shard.distributions.items():
                        distribution.update(values[name], state.stacked_axis(axes[name]))
                    for (name, axis), sums in shard.moments.items():
                        sums.update(values[name], state.stacked_axis(axis))
        return shard

    total = empty()
    for shard in map_shards(collect, range(len(samples)), label, portable=True):
        merge_by_key(total.distributions, shard.distributions)
        merge_by_key(total.moments, shard.moments)
    entry.save(total)
    return total.pooled(network.tied_ranges)


def floored(feed: Feed, floors: Mapping[str, float]) -> Feed:
    return {**feed, **{name: np.maximum(feed[name], np.float32(floor)) for name, floor in floors.items()}}
