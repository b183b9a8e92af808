"""Figures while the job runs, on a simulated A100: `PYTHONPATH=.venv/peers python benchmarks/live.py [PART...]`

The parts are sweep, server, cost and scrape. Zeus is beside it where it is installed.
"""

import asyncio
import gc
import importlib.util
import itertools
import multiprocessing
import os
import random
import resource
import statistics
import sys
import time
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "OMP_NUM_THREADS": "1"}
sys.path.append(str(Path(__file__).parents[1] / "tests/rig"))

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, generate_latest

import rig
from energy_tracking import current_call, flush, snapshot, track_energy
from energy_tracking.asgi import EnergyMiddleware
from energy_tracking.prometheus import EnergyCollector
from meters import apart

TRIALS, CLIENTS, SERVING_S, WINDOW_S, SCRAPES = 20, 32, 60, 15, 30


def sweep(with_zeus):
    import mlflow  # only here, as a server need not import it

    board, errors, added_s = rig.add_board(), [], []
    if with_zeus:
        from zeus.monitor import ZeusMonitor

        monitor = ZeusMonitor(gpu_indices=[0], cpu_indices=[], sync_execution_with="torch")
        rig.stand_in_for_cuda()
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    for trial in range(TRIALS):
        started_s = time.perf_counter()
        with mlflow.start_run():
            if with_zeus:
                monitor.begin_window("trial")
                burst = board.run(100 + 10 * trial, 2)
                energy_j = monitor.end_window("trial").total_energy
            else:
                with track_energy(name="trial") as call:
                    burst = board.run(100 + 10 * trial, 2)
                energy_j = call.result()["energy_j"]
        errors.append(abs(energy_j / board.joules(*burst).total - 1))
        added_s.append(time.perf_counter() - started_s - 2)
    started_s = time.perf_counter()
    flush()
    return (
        f"{'Zeus' if with_zeus else 'energy-tracking'}: a trial's energy is at most {max(errors):.2%} off. After the "
        f"first, {statistics.fmean(added_s[1:]):.2f} s are added to each, and {time.perf_counter() - started_s:.1f} s "
        "at the end, the last idle included."
    )


async def ask(app, path):
    async def receive():
        return {"type": "http.request"}

    async def send(_):
        pass

    await app({"type": "http", "method": "GET", "path": path, "headers": [], "query_string": b""}, receive, send)


async def start(app):
    """Send the app its startup event, as a server does, and return the task that awaits the shutdown."""
    events, replies = asyncio.Queue(), asyncio.Queue()
    events.put_nowait({"type": "lifespan.startup"})
    lifespan = asyncio.create_task(app({"type": "lifespan"}, events.get, replies.put))
    await replies.get()
    return lifespan


async def serve():
    """The board makes a token for every request in flight each 20 ms, as a batching server does."""
    board, app, chance = rig.add_board(), FastAPI(), random.Random(0)
    app.add_middleware(EnergyMiddleware, unit="token")
    stepped, steps, waiting, lateness_s = asyncio.Event(), [], [0], []

    for path, tokens in (("/short", (10, 40)), ("/long", (40, 120))):

        @app.get(path)
        async def generate(low: int = tokens[0], high: int = tokens[1]):
            current_call().samples = count = chance.randint(low, high)
            waiting[0] += 1
            for _ in range(count):
                await stepped.wait()
            waiting[0] -= 1

    async def decode():
        while True:
            if waiting[0]:
                steps.append((board.launch(250, 0.02)[1], waiting[0]))
            await asyncio.sleep(max(0.001, board.free_at() - time.perf_counter() - 0.01))
            stepped.set(), stepped.clear()

    async def watch():
        while True:
            before_s = time.perf_counter()
            await asyncio.sleep(0.001)
            lateness_s.append(time.perf_counter() - before_s)

    async def client(path):
        while time.perf_counter() < until_s:
            await ask(app, path)

    lifespan, collections_s = await start(app), []
    gc.callbacks.append(lambda *_: collections_s.append(time.thread_time()))  # at the start and the end of each
    helpers, errors = [lifespan, *(asyncio.create_task(each()) for each in (decode, watch))], []
    until_s = time.perf_counter() + SERVING_S
    clients = asyncio.gather(*(client(("/short", "/long")[each % 2]) for each in range(CLIENTS)))
    await asyncio.sleep(WINDOW_S + 3)
    while (now_s := time.perf_counter()) < until_s - 1:
        tasks = (await asyncio.to_thread(snapshot, WINDOW_S))["tasks"].values()
        tokens = sum(count for end_s, count in steps if now_s - WINDOW_S < end_s <= now_s)
        per_token_j = sum(each["energy_j"] for each in tasks) / sum(each["samples"] for each in tasks)
        errors.append(abs(per_token_j / (board.joules(now_s - WINDOW_S, now_s).total / tokens) - 1))
        await (asyncio.to_thread(flush) if len(errors) % 5 == 0 else asyncio.sleep(2))
    await clients
    record = await asyncio.to_thread(flush)
    for helper in helpers:
        helper.cancel()
    shares_j, true_j = (
        sum(each["own_j"] for each in record["tasks"].values()),
        board.joules(steps[0][0] - 0.02, steps[-1][0]).total,
    )
    gc.callbacks.clear()
    collected_s = max(end_s - start_s for start_s, end_s in zip(collections_s[::2], collections_s[1::2], strict=True))
    return (
        f"The routes' shares are {shares_j / record['total_j']:.2%} of the total, which is "
        f"{record['total_j'] / true_j:.2%} of the truth. "
        f"Joules per token are at most {max(errors):.2%} off in {len(errors)} snapshots. The event loop was "
        f"at most {1000 * max(lateness_s):.0f} ms late, the first call and the flushes included. The longest "
        f"garbage collection took {1000 * collected_s:.0f} ms of CPU."
    )


def server():
    return asyncio.run(serve())


def cost(requests):
    async def cpu_s(app, count):
        used_s = time.thread_time()
        for number in range(count):
            await ask(app, f"/items/{number}")
        return (time.thread_time() - used_s) / count

    async def bare(*_):
        pass

    async def both():
        await ask(tracked := EnergyMiddleware(bare, trackers=[]), "/items/0")
        return await cpu_s(tracked, requests) - await cpu_s(bare, 10_000)

    rig.add_board(), (app := FastAPI()).get("/items/{number}")(lambda number: number)
    bare.routes = app.routes
    added_s, calls = asyncio.run(both()), flush()["tasks"]["/items/{number}"]["invocations"]
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{calls - 1:,} requests to new paths: {1e6 * added_s:.0f} us of CPU added to each, peak {peak_mb:.0f} MB."


def scrape(routes):
    board, app, registry = rig.add_board(), FastAPI(), CollectorRegistry()
    app.add_middleware(EnergyMiddleware, unit="token", trackers=[])
    registry.register(EnergyCollector())

    async def generate():
        board.run(250, 0.1)
        current_call().samples = 10

    async def serve_and_scrape():
        used_s = []
        for number in itertools.count():
            await ask(app, f"/models/{number % routes}")
            if number % 5 == 0:
                before_s = time.thread_time()
                page = generate_latest(registry).decode()
                if page.count("energy_task_joules_total{") == routes:
                    used_s.append(time.thread_time() - before_s)
            if len(used_s) == SCRAPES:
                return used_s

    for number in range(routes):
        app.get(f"/models/{number}")(generate)
    used_s = asyncio.run(serve_and_scrape())
    flush()
    return (
        f"{SCRAPES} scrapes of a busy server with {routes} routes: a median of {1000 * statistics.median(used_s):.0f} "
        f"ms of CPU, and at most {1000 * max(used_s):.0f} ms, the text included."
    )


def run(part, *arguments):
    with apart():
        return part(*arguments)


if __name__ == "__main__":
    parts = {
        "sweep": [(sweep, False), *[(sweep, True)] * bool(importlib.util.find_spec("zeus"))],
        "server": [(server,)],
        "cost": [(cost, 100_000), (cost, 1_000_000)],
        "scrape": [(scrape, 300)],
    }
    print("All of it is simulated.")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in sys.argv[1:] or parts:
            for case in parts[name]:
                print(pool.apply(run, case), flush=True)
