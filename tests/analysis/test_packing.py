import numpy as np
from pytest import approx

from energy_tracking.analysis.data import SPAN
from energy_tracking.analysis.packing import packed
from traces import Trace, settled, span


def totals(spans, task):
    own = spans[spans["task"] == task]
    lengths_s = own["host_end_s"] - own["host_start_s"], own["end_s"] - own["start_s"]
    return [column.sum() for column in (own["invocations"], own["samples"], *lengths_s)]


def test_packing_keeps_every_sum_and_both_ends_and_makes_no_overlap():
    chance = np.random.default_rng(0)
    edges_s = 1000 + np.cumsum(chance.exponential(1e-5, 40_000) + 0.01 * (chance.random(40_000) < 0.001))
    rows = [span(chance.integers(3), *each, samples=chance.integers(9)) for each in edges_s.reshape(-1, 2)]
    few = packed(many := np.array(rows, SPAN))
    assert len(few) < len(many) / 20
    for task in range(3):
        assert totals(few, task) == approx(totals(many, task), rel=1e-8)
    assert (few["start_s"][0], few["end_s"][-1]) == (edges_s[0], edges_s[-1])
    assert (few["start_s"][1:] >= few["end_s"][:-1]).all()


def test_slow_calls_and_nested_ones_stay_as_they_are():
    slow = [span(0, step / 1000, (step + 0.9) / 1000) for step in range(50)]
    nested = [
        span(task, (3 * step + task) / 1e5, (3 * step + 3 - task) / 1e5) for step in range(500) for task in (1, 0)
    ]
    for rows in ([], slow[:1], slow, nested):
        assert packed(spans := np.array(rows, SPAN)).tobytes() == spans.tobytes()


def test_packed_calls_that_the_host_holds_up_keep_their_energy():
    """The gaps' time then counts the calls better than the calls' own time does."""
    trace = Trace(awake_w=0)
    for _ in range(60):
        wait_s = trace.chance.uniform(0, 1e-4)
        for _ in range(400):
            started_s = trace.now_s
            trace.run(None, 250, 1e-4).pause(wait_s).rows.append(span(0, started_s, trace.now_s))
            trace.pause(3e-5)
    sums = settled(trace.readings(), packed(trace.spans()), trace.opened_s, trace.closed_s, idle_w=trace.idle_w)
    assert sums.tasks[0].energy_j == approx(trace.true_task_j()[0], rel=0.03)
