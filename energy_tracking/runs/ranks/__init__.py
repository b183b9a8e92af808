"""The job's other ranks: they idle together, and rank 0 gathers their figures."""

from __future__ import annotations

from energy_tracking.record.provenance import environment
from energy_tracking.runs.ranks.coordinator import Coordinator
from energy_tracking.runs.ranks.follower import Follower
from energy_tracking.runs.ranks.leader import Leader


def connect(nodes: int | None) -> Coordinator:
    """`nodes` is their number, where a Trainer knows it."""
    rank, size = environment.global_rank(), environment.world_size()
    if size == 1:
        return Coordinator()
    return Follower(rank, size, nodes) if rank else Leader(size, nodes)
