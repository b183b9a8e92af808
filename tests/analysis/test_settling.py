import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytest import approx

from energy_tracking.analysis.data import SPAN
from energy_tracking.analysis.quiet import IdleRule
from energy_tracking.analysis.settling import FitState, RawWindow, settle
from energy_tracking.analysis.sums import RunSums
from energy_tracking.record.figures import task_figures
from traces import Trace, span

TWO_TASKS = [(0, 250, 0.040), (1, 60, 0.025)]

seeds = st.integers(0, 2**16)
loads = st.lists(st.tuples(st.integers(0, 3), st.floats(10, 300), st.floats(0.005, 1.5)), min_size=1, max_size=4)


def margin_j(totals):
    return 1.96 * math.sqrt(totals.variance_j2 + totals.bias_j**2)


@pytest.mark.parametrize("delay_s", [0, 0.01, 0.02])
@pytest.mark.parametrize("period_s", [0.02, 0.1005])
def test_tasks_shorter_than_a_update_are_told_apart(period_s, delay_s):
    trace = Trace(period_s=period_s, jitter_s=period_s / 200, delay_s=delay_s).cycle(TWO_TASKS, 15)
    sums = trace.settled()
    assert {task: totals.energy_j for task, totals in sums.tasks.items()} == approx(trace.true_task_j(), rel=0.02)


@pytest.mark.parametrize("seed", range(5))
def test_one_call_shorter_than_a_update_is_not_charged_for_its_tail(seed):
    trace = Trace(seed).run(0, 140, 0.074)
    assert trace.settled().tasks[0].energy_j == approx(0.074 * (140 + 17 + 67), rel=0.03)


def test_untracked_work_is_in_the_total_and_in_no_task():
    trace = Trace().cycle([(None, 110, 0.04), (0, 200, 0.03)], 15)
    sums, spans = trace.settled(), trace.spans()
    assert sums.tasks[0].energy_j == approx(trace.true_task_j()[0], rel=0.015)
    assert sums.total_j == approx(trace.true_j(spans["end_s"][-1]) - trace.true_j(spans["start_s"][0]), rel=0.002)


def test_a_stall_inside_one_task_does_not_shift_energy_to_its_neighbour():
    trace = Trace()
    for _ in range(6):
        started_s = trace.now_s
        trace.run(None, 220, 0.9).pause(0.3).run(None, 220, 0.9).rows.append(span(0, started_s, trace.now_s))
        trace.run(1, 90, 0.3)
    assert trace.settled().tasks[1].energy_j == approx(trace.true_task_j()[1], rel=0.005)


@pytest.mark.parametrize("gap_s", [(0.00005, 0.0001), (0.002, 0.002), (0.001, 0.003)])
@pytest.mark.parametrize("work_first", [True, False])
def test_a_host_bound_step_keeps_its_energy_from_the_gap_after_it(gap_s, work_first):
    trace = Trace()
    while (started_s := trace.now_s) < 18:
        held_up_s = trace.chance.uniform(0, 0.01)
        trace.pause(0 if work_first else held_up_s).run(None, 200, 0.01).pause(held_up_s if work_first else 0)
        trace.rows.append(span(0, started_s, trace.now_s))
        trace.pause(trace.chance.uniform(*gap_s))
    step, true_j = trace.settled().tasks[0], trace.true_task_j()[0]
    assert step.energy_j == approx(true_j, rel=0.02)
    assert abs(step.energy_j - true_j) < margin_j(step)


def test_host_bound_tasks_in_turn_are_within_their_margins():
    trace = Trace()
    while trace.now_s < 18:
        for task, (watts, seconds) in enumerate([(250, 0.012), (80, 0.005)]):
            slowdown = trace.chance.uniform(1, 2)
            trace.run(task, watts / slowdown, seconds * slowdown)
    tasks, truth = trace.settled().tasks, trace.true_task_j()
    assert tasks[0].energy_j == approx(truth[0], rel=0.03)
    assert abs(tasks[1].energy_j - truth[1]) < margin_j(tasks[1])


@pytest.mark.parametrize("second", [1, None], ids=["tracked", "untracked"])
def test_a_shape_within_tasks_is_not_taken_for_a_shift_between_them(second):
    errors, held = [], []
    for seed in range(15):
        trace = Trace(seed, delay_s=seed / 750)
        chance = trace.chance
        shapes = [
            (chance.uniform(30, 300, parts), math.exp(chance.uniform(-4.8, -2)) * chance.dirichlet([2] * parts))
            for parts in chance.integers(2, 7, 2)
        ]
        while trace.now_s < 15:
            for task, (watts, seconds) in zip((0, second), shapes, strict=True):
                started_s = trace.now_s
                for part in zip(watts, seconds * chance.uniform(0.8, 1.2), strict=True):
                    trace.run(None, *part)
                trace.rows += [] if task is None else [span(task, started_s, trace.now_s)]
        first, true_j = trace.settled().tasks[0], trace.true_task_j()[0]
        errors.append(abs(first.energy_j / true_j - 1))
        held.append(abs(first.energy_j - true_j) < margin_j(first))
    assert np.median(errors) < 0.025
    assert sum(held) >= 13


@pytest.mark.parametrize("tail_s", [0, 0.02])
@pytest.mark.parametrize("forward_s", [0.06, 0.1, 0.13])
def test_a_backward_pass_that_draws_more_than_the_forward_pass_is_not_taken_for_a_tail(forward_s, tail_s):
    trace = Trace(tail_s=tail_s)
    while trace.now_s < 20:
        started_s = trace.now_s
        trace.run(None, 170, forward_s).run(None, 230, 2.2 * forward_s)
        trace.rows.append(span(0, started_s, trace.now_s))
        trace.run(1, 170, forward_s)
    evaluation = trace.settled().tasks[1]
    assert abs(evaluation.energy_j - trace.true_task_j()[1]) < margin_j(evaluation)


def test_a_nested_task_is_in_its_parent_and_once_in_the_total():
    trace = Trace().cycle(TWO_TASKS, 12)
    truth = trace.true_task_j()
    trace.rows.append(span(2, 6, trace.now_s))
    sums = trace.settled()
    assert sums.tasks[2].energy_j == approx(sums.total_j) == approx(truth[0] + truth[1], rel=0.002)
    assert sums.tasks[1].energy_j == approx(truth[1], rel=0.02)


def test_overlapping_invocations_of_one_task_are_charged_once():
    trace = Trace().run(0, 200, 2)
    trace.rows += [span(0, 6.5, 7), span(0, 6.8, 8)]
    totals = trace.settled().tasks[0]
    assert (totals.invocations, totals.busy_s, totals.device_s) == (3, approx(2), approx(3.7))
    assert totals.energy_j == approx(2 * (200 + 17 + 67), rel=0.005)


def test_a_task_of_many_minutes_is_charged_while_it_runs():
    trace = Trace().run(0, 200, 600)
    readings, state, sums = trace.readings(), FitState(), RunSums(0)
    for start_s in range(5, 595, 10):
        running = np.array([span(0, 6, math.inf, invocations=0)], SPAN)
        window, state = settle(RawWindow(start_s, start_s + 10, readings, running), state, IdleRule())
        sums.add(window)
    so_far = sums.totals(with_running=True)[0]
    assert (sums.totals(), so_far.invocations, so_far.running_j) == ({}, 0, approx(589 * 284, rel=0.001))
    sums.add(settle(RawWindow(595, trace.closed_s, readings, trace.spans()), state, IdleRule())[0])
    assert (sums.totals()[0].invocations, sums.totals()[0].energy_j) == (1, approx(600 * 284, rel=0.0002))


def test_calls_far_apart_are_each_measured():
    trace = Trace().run(0, 200, 0.3).pause(300).run(0, 100, 0.3)
    sums = trace.settled()
    assert sums.tasks[0].energy_j == approx(trace.true_task_j()[0], rel=0.01)
    assert sums.total_j == approx(trace.true_j(trace.now_s) - trace.true_j(6), rel=0.001)


def test_hundreds_of_tasks_are_all_counted_and_their_margins_admit_the_guess():
    trace = Trace().cycle([(task, 50 + task, 0.02) for task in range(200)], 8)
    sums, truth = trace.settled(), trace.true_task_j()
    assert sum(totals.energy_j for totals in sums.tasks.values()) == approx(sum(truth.values()), rel=0.003)
    assert np.mean([abs(sums.tasks[task].energy_j - truth[task]) < margin_j(sums.tasks[task]) for task in truth]) > 0.9


def light_task_in_lockstep(seed):
    trace = Trace(seed, noise=0.005)
    for _ in range(300):
        trace.run(0, 250, trace.period_s / 8).run(1, 60, trace.period_s / 8)
    return trace.settled().tasks[1], trace.true_task_j()[1]


def test_tasks_in_lockstep_with_the_update_get_a_wide_margin():
    found = map(light_task_in_lockstep, range(20))
    held = [margin_j(light) > max(abs(light.energy_j - true_j), 0.25 * true_j) for light, true_j in found]
    assert np.mean(held) >= 0.9


@pytest.mark.parametrize("seed", [5, 161, 262])  # whose period is fitted slightly wrong
def test_a_margin_in_lockstep_allows_for_the_error_of_the_period(seed):
    light, true_j = light_task_in_lockstep(seed)
    assert abs(light.energy_j - true_j) < margin_j(light)


def test_margins_hold_the_truth_and_are_not_far_wider():
    misses = []
    for seed in range(40):
        trace = Trace(seed, delay_s=seed / 2000).cycle(TWO_TASKS, 8)
        light = trace.settled().tasks[1]
        misses.append(abs(light.energy_j - trace.true_task_j()[1]) / margin_j(light))
    assert np.mean(np.array(misses) <= 1) >= 0.9
    assert np.median(misses) > 0.1


@pytest.mark.parametrize("seed", range(4))
def test_a_reset_is_bridged(seed):
    trace = Trace(seed).cycle([(0, 200, 0.02)], 20)
    readings = trace.readings()
    readings["energy_mj"][readings["time_s"] > 14 + seed] -= 7e10
    sums = trace.settled(readings)
    totals = sums.tasks[0]
    assert (list(sums.flags), totals.measured_s) == (["counter_reset"], approx(totals.busy_s))
    assert abs(totals.energy_j - trace.true_task_j()[0]) < margin_j(totals) < 0.01 * totals.energy_j


@pytest.mark.parametrize("frozen_s", [0.6, 5, 100])
def test_the_time_for_which_a_counter_stood_still_is_left_out(frozen_s):
    trace = Trace().cycle([(0, 200, 0.02)], 45)
    readings = trace.readings()
    rise_mj = np.diff(readings["energy_mj"], prepend=0)
    readings["energy_mj"] = np.cumsum(rise_mj * ((readings["time_s"] < 30) | (readings["time_s"] > 30 + frozen_s)))
    sums = trace.settled(readings)
    totals = sums.tasks[0]
    assert (list(sums.flags), totals.invocations) == (["counter_frozen"], len(trace.rows))
    assert 23 < totals.measured_s < totals.busy_s - min(frozen_s, 20)
    assert totals.energy_j / totals.measured_s == approx(284, rel=0.005)


def test_a_counter_that_pauses_and_catches_up_loses_nothing():
    trace = Trace().cycle([(0, 200, 0.02)], 10)
    readings = trace.readings()
    paused = (readings["time_s"] > 10) & (readings["time_s"] < 10.8)
    readings["energy_mj"][paused] = readings["energy_mj"][paused][0]
    sums = trace.settled(readings)
    assert (sums.flags, sums.tasks[0].energy_j) == ({}, approx(trace.true_task_j()[0], rel=0.005))


def test_with_no_readings_there_are_counts_and_no_energy():
    trace = Trace().run(0, 200, 0.5).run(0, 200, 0.25)
    totals = trace.settled(trace.readings()[:0]).tasks[0]
    assert (totals.invocations, totals.wall_s, totals.measured_s) == (2, 0.75, 0)


@given(seeds, loads, st.floats(0.5, 25))
@example(seed=5624, loads=[(0, 195.0, 1.25), (1, 291.0, 1.5)], seconds=1.0)  # the second window opens under load
def test_energy_is_conserved(seed, loads, seconds):
    """Tasks that tile the time from one update of a noisy counter to another add up to what the counter gained."""
    trace = Trace(seed, noise=0.02).cycle(loads, seconds)
    busy_until_s = trace.now_s
    trace.rows += [span(4, 1, 6), span(5, busy_until_s, busy_until_s + 5)]
    trace.opened_s = 0.999
    sums = trace.settled()
    assert sum(totals.energy_j for totals in sums.tasks.values()) == approx(sums.total_j, rel=1e-9)
    update_s, counter_mj = trace.updates()
    gained_j = np.ptp(np.interp([1, busy_until_s + 5], update_s - trace.delay_s, counter_mj)) / 1000
    assert sums.total_j == approx(gained_j, abs=3)  # 30 ms of offset at either end, at idle power


def test_settling_changes_nothing_that_it_is_given():
    trace = Trace().cycle(TWO_TASKS, 15)
    window, state = RawWindow(5, 15, trace.readings(), trace.spans()), FitState()
    first, second = (settle(window, state, IdleRule())[0] for _ in range(2))
    assert (first.finished.costs == second.finished.costs).all()
    assert (window.spans["task"] == trace.spans()["task"]).all()
    assert (state.running, state.sensor.period_s) == ({}, None)


@pytest.mark.parametrize("tail_s", [0, 0.008, 0.02, 0.045])
def test_the_sensors_tail_is_learned_and_kept_out_of_a_light_task(tail_s):
    errors, held = [], []
    for seed in range(6):
        trace = Trace(seed, tail_s=tail_s, delay_s=seed / 300).cycle([(0, 450, 0.08), (1, 60, 0.05)], 15)
        light, true_j = trace.settled().tasks[1], trace.true_task_j()[1]
        errors.append(abs(light.energy_j / true_j - 1))
        held.append(abs(light.energy_j - true_j) < margin_j(light))
    assert (np.median(errors) < 0.03, sum(held) >= 5) == (True, True)


@settings(max_examples=10)
@given(seeds, st.floats(4, 20))
def test_the_length_of_a_window_moves_a_figure_by_less_than_its_margin(seed, window_s):
    trace = Trace(seed).cycle(TWO_TASKS, 20)
    usual, other = trace.settled(), trace.settled(window_s=window_s)
    assert other.total_j == approx(usual.total_j, rel=0.001)
    assert other.tasks[1].invocations == usual.tasks[1].invocations
    assert other.tasks[1].energy_j == approx(usual.tasks[1].energy_j, abs=margin_j(usual.tasks[1]))


class Polled(Trace):
    """A GPU that a program polls at nearly its own rate, and so now and then repeats or skips a reading."""

    def readings(self):
        chance, often = np.random.default_rng(self.seed), super().readings()
        asked_s = np.cumsum(0.1 + chance.exponential(0.004, 200))
        readings = often[np.searchsorted(often["time_s"], asked_s[asked_s < often["time_s"][-1]])]
        readings["time_s"] = asked_s[: len(readings)]
        return readings


def test_a_short_jobs_margin_allows_for_a_program_that_skips_readings():
    held = []
    for seed in range(30):
        trace = Polled(seed, source="power_samples", period_s=0.1, power_window_s=0.1).run(0, 250, 3 + seed / 30)
        figures = task_figures([trace.segment()], "0")
        held.append(
            abs(figures["idle_adjusted_mj_per_task"] - trace.true_adjusted_mj(0)) / figures["margin_mj_per_task"]
        )
    assert max(held) < 1
