"""What only real CUDA can show. These use nothing from tests/, so they need no MLflow, compiler or rig."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx

from energy_tracking import flush, track_energy
from energy_tracking.record.provenance import digests
from energy_tracking.record.provenance.hashing import hash_state
from energy_tracking.recorder.timers import CudaTimer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")]

BUSY_S = 1.5


@pytest.fixture
def track(request):
    return track_energy(name=request.node.name, devices=0, idle_s=0, trackers=[], strict=True)


@pytest.fixture
def matmul():
    operand = torch.randn(4096, 4096, device="cuda")
    product = operand @ operand
    return lambda: torch.mm(operand, operand, out=product)


@pytest.fixture
def holds(request):
    """Whether a tracked function's figures agree with the host's clock around a busy spell of it."""

    def check(step):
        step()
        warm = flush()["tasks"][request.node.name]
        step()  # the flush has closed the measurement, and this opens the next
        torch.cuda.synchronize()
        calls, started_s = 1, time.perf_counter()
        while time.perf_counter() < started_s + BUSY_S:
            step()
            calls += 1
            if calls % 100 == 0:  # or seconds of work would be queued
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        took_s = time.perf_counter() - started_s
        figures = flush()["tasks"][request.node.name]
        assert figures["invocations"] - warm["invocations"] == calls
        assert figures["busy_s"] - warm["busy_s"] == approx(took_s, rel=0.1)
        assert 30 < (figures["energy_j"] - warm["energy_j"]) / took_s < 2000

    return check


def test_spans_are_the_gpus_time_and_not_the_launchs(track, matmul, holds):
    holds(track(matmul))


def test_a_tracked_call_does_not_wait_for_the_gpu(track, matmul):
    step = track(matmul)
    step()
    for _ in range(100):
        step()
    assert not torch.cuda.current_stream().query()
    flush()


def test_a_call_in_a_capture_passes_through_and_a_replay_is_tracked(track, matmul, holds):
    track(matmul)()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        track(matmul)()
    holds(track(graph.replay))


def test_calls_on_another_thread_leave_a_capture_unharmed(track, matmul, request):
    step, capturing = track(lambda: time.sleep(0.02)), threading.Event()

    def calls():
        assert capturing.wait(10)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(100):  # long enough for the anchor to be renewed
                step()

    with ThreadPoolExecutor() as pool:
        done = pool.submit(calls)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            product = matmul()
            capturing.set()
            done.result()
    product.zero_()
    graph.replay()
    assert product.any()
    assert flush()["tasks"][request.node.name]["invocations"] == 100


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_function_is_tracked_from_outside(track, holds, mode):
    torch._dynamo.reset()
    operand = torch.randn(4096, 4096, device="cuda")
    compiled = torch.compile(lambda values: (values @ values).sin() + 1, mode=mode, fullgraph=True)
    step = track(lambda: compiled(operand))
    step(), step()  # which compile, and capture
    holds(step)


def test_work_on_streams_that_are_joined_is_in_the_span(track, matmul, holds):
    streams = [torch.cuda.Stream() for _ in range(3)]

    def forked():
        home = torch.cuda.current_stream()
        for stream in streams:
            stream.wait_stream(home)
            with torch.cuda.stream(stream):
                matmul()
        for stream in streams:
            home.wait_stream(stream)

    holds(track(forked))


def test_a_job_on_a_stream_of_its_own_is_timed_there(track, matmul, holds):
    with torch.cuda.stream(torch.cuda.Stream()):
        holds(track(matmul))


def test_a_collective_over_nccl_is_tracked(track, matmul, holds, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        holds(track(lambda: torch.distributed.all_reduce(matmul())))
    finally:
        torch.distributed.destroy_process_group()


def test_the_clocks_stay_tied_with_one_connection():
    environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # which CUDA reads as it starts
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=True)
    assert float(child.stdout.split()[-1]) == approx(0, abs=0.002)


@pytest.mark.parametrize("stream_bytes", [digests.STREAM_BYTES, 0])
def test_a_hash_is_the_same_on_the_gpu(monkeypatch, stream_bytes):
    monkeypatch.setattr(digests, "STREAM_BYTES", stream_bytes)
    model = torch.nn.Linear(8192, 8192, dtype=torch.bfloat16)
    expected = hash_state(model)
    digests._known.clear()
    assert hash_state(model.cuda()) == hash_state(model) == expected
    model.weight.data[5, 5] += 1
    assert hash_state(model) != expected


def clock_error_s():
    """Of the last mark of a job that has kept a backlog for long enough to need a new anchor."""
    timer, operand = CudaTimer(time.perf_counter, torch.cuda, 0), torch.randn(2048, 2048, device="cuda")
    until_s, marks = time.perf_counter() + 12, []
    while time.perf_counter() < until_s:
        operand @ operand
        marks.append(timer.mark())
        timer.resolve()
    marks[-1].event.synchronize()
    reached_s = time.perf_counter()
    timer.resolve()
    return marks[-1].device_s - reached_s


if __name__ == "__main__":
    print(clock_error_s())
