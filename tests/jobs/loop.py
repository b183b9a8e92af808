"""A plain loop on several ranks. Its argument is what to do."""

import gc
import sys
import time

import torch
import torch.distributed as dist

import rig
from energy_tracking import flush, track_energy
from energy_tracking.distributed import team
from energy_tracking.provenance.hashing import hash_state
from jobs import note

plan = sys.argv[1]
dist.init_process_group("gloo")
rank, boards = dist.get_rank(), rig.boards()
board = boards[rank % len(boards)]
trackers = None if plan == "logged" else []
weights = torch.full((3,), float(rank))


@track_energy(name="step", samples=4, state=weights, devices=board.uuid, settle_s=0.15, idle_s=1.5, trackers=trackers)
def step(seconds):
    start_s = time.perf_counter()
    board.run(300, seconds)
    note("worked", (board.index, start_s, time.perf_counter()))


def sharded_hashes():
    """Rank 0 hashes alone, which would hang if that gathered anything."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    def layers():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4))

    older = torch.nn.Sequential(FullyShardedDataParallel(layers(), device_id=torch.device("cpu")))
    newer = fully_shard(layers(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    for turn in range(dist.get_world_size()):
        if turn == rank:
            note("hashes", [hash_state(older), hash_state(newer)])
        dist.barrier()


if plan == "sharded":
    sharded_hashes()
gc.freeze()  # so that no collection stalls a step
for _ in range(30):
    step(0.12 * (1 + rank))  # longer than a tick, or rank 0's wait would give it a margin wider than the tests allow
    dist.all_reduce(torch.ones(1))
if plan == "flush_alone":
    team.MEETING_S = 1
    if rank == 0:
        note("record", flush())
    dist.barrier()
    step(0.5)
    team.MEETING_S = 20
if plan != "logged":
    record = flush()
    note("record" if rank == 0 else "own", record)
dist.destroy_process_group()
