"""Seeded random programs, with threads, coroutines, nested calls, several runs and GPUs, flushes and exceptions."""

import asyncio
import contextlib
import math
import random
from typing import NamedTuple

import rig
from energy_tracking import flush, track_energy


def run_in_threads(clock, *functions, meanwhile=lambda: None):
    """Run each function in a thread of its own, and `meanwhile` in this one. They take turns whenever one sleeps."""
    outcomes = []

    def start(function):
        def run():
            try:
                function()
                outcomes.append(None)
            except BaseException as error:
                outcomes.append(error)
            return math.inf

        clock.repeat(run, "job")

    for function in functions:
        start(function)
    meanwhile()
    while len(outcomes) < len(functions):
        rig.sleep(0.05)
    for error in filter(None, outcomes):
        raise error


class Made(NamedTuple):
    """A call that a program has made."""

    run_id: str
    task: str
    gpu: rig.Board
    start_s: float
    end_s: float
    handle: object


class PlannedError(Exception):
    """What a program's calls raise now and then."""


class Program:
    """One random program. All its work is inside tracked calls, so those must add up to the GPUs' true energy."""

    def __init__(self, seed, store, monkeypatch):
        self.chance = chance = random.Random(seed)
        self.gpus = [rig.add_board("a100", seed, awake_w=0, awake_s=0) for _ in range(chance.randint(1, 2))]
        self.run_ids = [store.client.create_run("0").info.run_id for _ in range(chance.randint(1, 3))]
        self.calls = []
        if chance.random() < 0.5:
            rig.stand_in_for_cuda(patch=monkeypatch.setattr)

    def run(self, clock):
        workers = [lambda: self._act(self.chance.randint(3, 8))] * self.chance.randint(0, 3)
        run_in_threads(clock, *workers, meanwhile=lambda: self._act(8, has_event_loop=True))
        flush()

    def busy_stretches(self, gpu):
        """Give the times in which any call was in flight on that GPU."""
        stretches = []
        for start_s, end_s in sorted((call.start_s, call.end_s) for call in self.calls if call.gpu is gpu):
            if stretches and start_s <= stretches[-1][1]:
                start_s, earlier_end_s = stretches.pop()
                end_s = max(end_s, earlier_end_s)
            stretches.append((start_s, end_s))
        return stretches

    def _act(self, times, has_event_loop=False):
        chance, own_run_id = self.chance, self.chance.choice(self.run_ids)
        for _ in range(times):
            run_id = own_run_id if chance.random() < 0.7 else chance.choice(self.run_ids)
            action = chance.choices(["call", "coroutines", "pause", "flush"], [6, 2 * has_event_loop, 2, 1.5])[0]
            if action == "call":
                with contextlib.suppress(PlannedError):
                    self._call(run_id, chance.choice(self.gpus))
            elif action == "coroutines":
                asyncio.run(self._serve(run_id, chance.choice(self.gpus)))
            elif action == "pause":
                rig.sleep(chance.choice([0.01, 0.5, 3, 15]))
            else:
                flush(reset=chance.random() < 0.4)

    def _call(self, run_id, gpu, depth=0):
        chance = self.chance
        with self._tracked(chance.choice([["train", "evaluate"], ["forward"], ["layer"]][depth]), run_id, gpu):
            self._work(gpu)
            while depth < 2 and chance.random() < 0.3:
                self._call(run_id, gpu, depth + 1)
            if chance.random() < 0.15:
                raise PlannedError

    async def _serve(self, run_id, gpu):
        async def request(turns):
            with self._tracked("request", run_id, gpu):
                for _ in range(turns):
                    self._work(gpu)
                    await asyncio.sleep(0)

        await asyncio.gather(*(request(self.chance.randint(1, 3)) for _ in range(3)))

    def _work(self, gpu):
        gpu.run(self.chance.uniform(50, 300), self.chance.choice([0.05, 0.3, 0.3, 1, 4]))

    @contextlib.contextmanager
    def _tracked(self, task, run_id, gpu):
        with track_energy(name=task, run_id=run_id, devices=gpu.uuid, samples=1) as handle:
            start_s = rig.now()
            try:
                yield
            finally:
                # With CUDA, a call ends when the GPU has finished all that was queued by then.
                while gpu.free_at() > rig.now():
                    rig.sleep_until(gpu.free_at())
                self.calls.append(Made(run_id, task, gpu, start_s, rig.now(), handle))
