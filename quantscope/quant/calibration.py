"""Streams calibration samples through the float graph, and keeps each activation's distribution."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from quantscope.core.distribution import Distribution, Histogram
from quantscope.core.sample import Sample
from quantscope.core.shards import map_shards
from quantscope.model.network import Network
from quantscope.model.runner import Runner, blaming

Distributions: TypeAlias = Mapping[str, Distribution]


def calibrate(
    network: Network, samples: Sequence[Sample], histograms: Collection[str] = (), label: str | None = None
) -> Distributions:
    """`samples` are prepared for the network. Only the tensors in `histograms` get one; min-max needs none."""
    runner = Runner(network.graph.extract(network.layer_of))
    axes = network.channel_axes

    def empty() -> dict[str, Distribution]:
        return {name: Distribution(Histogram() if name in histograms else None) for name in network.layer_of}

    def collect(positions: range) -> Distributions:
        shard = empty()
        for sample in (samples[position] for position in positions):
            with blaming(sample):
                tensors = runner.run(sample.inputs)
            for name, values in tensors.items():
                shard[name].update(values, axes[name])
        return shard

    total = empty()
    for shard in map_shards(collect, range(len(samples)), label):
        for name, distribution in shard.items():
            total[name].merge(distribution)
    return total
