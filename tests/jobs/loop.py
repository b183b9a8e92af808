"""Plain loops, each run by several ranks."""

import os
import socket
import time

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.launcher import LaunchConfig, elastic_launch

import rig
from energy_tracking import flush, track_energy
from energy_tracking.record.provenance.hashing import hash_state
from energy_tracking.runs.ranks import rank as barriers
from jobs import note, use_virtual_clock

FIRST_HOST = "127.0.0.2"  # a name that resolves to an address of its own, and stays on this machine


def steps(count, **options):
    """Rank 1's take twice as long as rank 0's. Returns the tracked function."""
    rank, boards = dist.get_rank(), rig.boards()
    board, weights = boards[rank % len(boards)], torch.full((3,), float(rank))

    @track_energy(name="step", samples=4, state=weights, devices=board.uuid, **options)
    def step():
        note("worked", (board.index, *board.run(300, 0.12 * (1 + rank))))

    for _ in range(count):
        step()
        dist.all_reduce(torch.ones(1))
    return step


def torchrun_node(node, port):
    """torchrun's own agent, which forks its worker."""
    rendezvous = {"rdzv_backend": "static", "rdzv_endpoint": f"127.0.0.1:{port}", "rdzv_configs": {"rank": node}}
    config = LaunchConfig(2, 2, 1, run_id="job", start_method="fork", max_restarts=0, **rendezvous)
    elastic_launch(config, logs_at_exit)()


def logs_at_exit():
    use_virtual_clock()
    dist.init_process_group("gloo")
    steps(30)
    dist.destroy_process_group()


def shares_a_board():
    """On the real clock, which alone is the same for both."""
    dist.init_process_group("gloo")
    hash_shards()
    steps(4, trackers=[], settle_s=0.15, idle_s=0.5)
    if dist.get_rank():
        time.sleep(1)  # rank 0 would have finished its idle by then
        note("last_rank_done", time.perf_counter())
    note("record" if dist.get_rank() == 0 else "own", flush())
    note("flushed", time.perf_counter())


def hash_shards():
    """Each rank hashes alone, which would hang if that gathered anything."""

    def layers():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4))

    older = torch.nn.Sequential(FullyShardedDataParallel(layers(), device_id=torch.device("cpu")))
    newer = fully_shard(layers(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            note("hashes", [hash_state(older), hash_state(newer)])
        dist.barrier()


def flushes_alone():
    dist.init_process_group("gloo")
    step = steps(3, trackers=[], idle_w=67)
    if dist.get_rank() == 0:
        usual_s, barriers.BARRIER_S = barriers.BARRIER_S, 0.2
        note("record", flush())
        barriers.BARRIER_S = usual_s
    dist.barrier()
    step()
    note("record" if dist.get_rank() == 0 else "own", flush())


def meets_in_a_file(rank, host):
    """No variable says which hosts the ranks are on."""
    socket.gethostname = lambda: host
    dist.init_process_group("gloo", init_method=f"file://{os.path.abspath('meeting')}", rank=rank, world_size=2)
    steps(3, trackers=[], idle_w=67)
    record = flush()
    if rank == 0:
        note("record", record)
        sockets = psutil.Process().net_connections()
        note("listening", [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN])
    dist.barrier()
