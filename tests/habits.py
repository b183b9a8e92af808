"""Whole jobs on boards with real habits, on the virtual clock. Each gives its figures, and the truth beside them."""

import math
import random
from typing import NamedTuple

import pytest

import rig
from energy_tracking import flush, track_energy

MODELS = ("h100-real", "l40s", "rtx3070ti", "rtx5090", "a100")


class Outcome(NamedTuple):
    record: dict
    true_mj: float  # above idle, a call
    true_with_idle_mj: float

    @property
    def figures(self):
        return self.record["tasks"]["step"]

    @property
    def error(self):
        return self.figures["idle_adjusted_mj_per_task"] / self.true_mj - 1

    @property
    def margin(self):
        return self.figures["margin_mj_per_task"] / self.true_mj

    @property
    def with_idle_error(self):
        return self.figures["unadjusted_mj_per_task"] / self.true_with_idle_mj - 1

    @property
    def with_idle_margin(self):
        return 1000 * self.figures["margin_j"] / self.figures["invocations"] / self.true_with_idle_mj


def outcome(board, spans, calls):
    record, truths = flush(), [board.joules(*span) for span in spans]
    return Outcome(record, *(1000 * sum(joules) / calls for joules in zip(*truths, strict=True)))


def steps(board, watts=200, step_s=0.03, seconds=10, then_s=0, between=None, **options):
    """A loop of tracked steps. The script does something else for `then_s` before it flushes.

    `between` is called after each step.
    """
    bursts = []
    step = track_energy(name="step", trackers=[], **options)(lambda: bursts.append(board.launch(watts, step_s)))
    for _ in range(math.ceil(seconds / step_s)):
        step()
        if between:
            between()
    rig.sleep(then_s)
    return outcome(board, bursts if between else [(bursts[0][0], bursts[-1][1])], len(bursts))


def program(board, importing_s=2, loading_s=3, watts=250, seconds=10):
    """As `run --` sees one: its context comes and goes within the call."""
    with track_energy(name="step", trackers=[]):
        start_s = rig.now()
        rig.sleep(importing_s)
        board.open_context()
        rig.sleep(loading_s)
        board.run(watts, seconds)
        board.close_context()
        end_s = rig.now()
    return outcome(board, [(start_s, end_s)], 1)


def random_job(seed):
    """Any of the boards, with its habits up to twice or half as strong, cold or warm, and any kind of job.

    That is a whole program, or steps: back to back, in turn with lighter ones, or with a loader that stalls.
    """
    chance = random.Random(seed)
    model, kind = MODELS[seed % 5], seed // 5 % 5
    usual = rig.MODELS[model][1]
    settings = {name: usual[name] * 2 ** chance.uniform(-1, 1) for name in ("leak_w_per_c", "fast_s", "fast_c_per_w")}
    settings |= {name: usual[name] * chance.uniform(0.7, 1.3) for name in ("idle_w", "context_w", "awake_w")}
    settings |= {"slow_s": chance.uniform(20, 180), "noise": chance.uniform(0.001, 0.01)}
    period_s = chance.choice([0.02, chance.uniform(0.02, 0.11), 0.1, 0.1])
    settings |= {"period_s": period_s, "jitter_s": period_s * chance.uniform(0.001, 0.008)}
    board = rig.add_board(model, seed, **settings)
    if model.startswith("rtx") and chance.random() < 0.5:
        board.add_desktop()
    watts, seconds = chance.uniform(0.25, 0.8) * usual["power_limit_w"], chance.uniform(5, 25)
    if kind == 0:
        return program(board, chance.uniform(0.5, 4), chance.uniform(2, 6), watts, seconds)
    with pytest.MonkeyPatch.context() as patch:
        rig.stand_in_for_cuda(patch=patch.setattr)
        if kind == 1:  # still warm from another job
            board.run(watts, 60)
        if kind != 2:  # or else the first step makes the context
            board.open_context()
            rig.sleep(chance.uniform(0, 25))
        then_s = chance.uniform(0, 30) * (kind == 3)
        step_s = math.exp(chance.uniform(math.log(0.01), math.log(0.5)))
        light = track_energy(name="light", trackers=[])(
            lambda: board.launch(watts / 4, chance.uniform(0.2, 1) * step_s)
        )
        between = [None, light, lambda: rig.sleep_until(board.free_at() + chance.uniform(0, 1) * step_s)][
            seed // 25 % 3
        ]
        return steps(board, watts, step_s, seconds, then_s, between)
