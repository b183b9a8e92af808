"""Boards that warm up, stay awake and pay for a context. The truth is what the launches themselves drew."""

import itertools

import numpy as np
import pytest
from pytest import approx

import rig
from energy_tracking import flush, measure, track_energy
from energy_tracking.runs import session
from habits import program, random_job, steps
from support import ADJUSTED, UNADJUSTED


@pytest.fixture
def add_board(monkeypatch):
    def add(model, **settings):
        board = rig.add_board(model, **settings)
        rig.stand_in_for_cuda(patch=monkeypatch.setattr)
        return board

    return add


def last_segment():
    (ledger,) = session.current().ledgers.all
    return session.current().close(ledger.run)[-1]


def check(outcome, within=0.01, quality="ok"):
    assert outcome.record["quality"] == quality
    assert abs(outcome.error) <= min(within, outcome.margin)
    return outcome


@pytest.mark.parametrize("warmed_s", [0, 300])
def test_a_step_costs_the_same_on_a_cold_board_and_a_hot_one(add_board, warmed_s):
    board = add_board("l40s", slow_s=20)
    board.run(200, warmed_s)
    figures = check(steps(board, seconds=25), within=0.005).figures
    assert figures["idle_w"] > figures["paired_idle_w"] - 1.4 * (warmed_s > 0)


def test_each_task_has_the_idle_power_of_its_own_temperature(add_board):
    board = add_board("l40s", slow_s=20)
    board.open_context()
    for name in ("cold", "hot"):
        track_energy(name=name, trackers=[])(board.run)(190, 20)
    cold, hot = flush()["tasks"].values()
    assert (cold[ADJUSTED], hot[ADJUSTED]) == approx((3_800_000, 3_800_000), rel=0.005)
    assert hot["idle_w"] > cold["idle_w"] + 5


@pytest.mark.parametrize("loading_s", [0, 12.5, 13.5, 14.5, 19])
def test_a_geforce_may_fall_asleep_before_or_in_the_opening_idle(add_board, loading_s):
    board = add_board("rtx3070ti")
    board.add_desktop()
    board.open_context()
    rig.sleep(loading_s)
    assert check(steps(board)).figures["idle_w"] == approx(77, abs=2)


@pytest.mark.parametrize("then_s", [13.5, 16.5, 100])
def test_or_in_or_before_the_closing_one(add_board, then_s):
    check(steps(add_board("rtx5090"), then_s=then_s))


def test_a_board_that_sleeps_inside_a_call_is_not_taken_to_be_awake(add_board):
    board = add_board("rtx3070ti")
    with track_energy(name="job", trackers=[]):
        for _ in range(2):
            board.run(200, 5)
            rig.sleep(40)
    job = flush()["tasks"]["job"]
    assert job[ADJUSTED] == approx(2_000_000, abs=min(job["margin_mj_per_task"], 60_000))


def test_a_lone_short_call_wakes_the_board_at_once(add_board):
    check(steps(add_board("rtx3070ti"), step_s=0.3, seconds=0.3), within=0.03)


def test_a_context_that_the_first_step_makes_is_idle_and_the_record_says_what_it_drew(add_board):
    outcome = check(steps(add_board("h100-real")))
    assert outcome.record["context_w"] == approx(50, abs=2)
    assert outcome.figures["paired_idle_w"] == approx((72 + 123) / 2 + 1.3, abs=2)


def test_so_is_a_programs_if_it_is_seen_at_rest():
    assert check(program(rig.add_board("h100-real")), within=0.02).record["context_w"] == approx(50, abs=2)


def test_or_else_it_is_said_to_be_included():
    record = program(rig.add_board("h100-real"), loading_s=0).record
    assert (record["quality"], record["spoiled"], record["context_w"]) == ("includes_context", False, None)
    assert record["tasks"]["step"][ADJUSTED] == approx((250 + 50) * 10_000, rel=0.02)


def test_an_idle_taken_asleep_gives_no_figure_on_its_own(add_board):
    track_energy(name="step", trackers=[])(add_board("rtx3070ti").run)(200, 5)
    record = session.current().flush(failed=True)
    step = record["tasks"]["step"]
    assert (record["quality"], step[ADJUSTED]) == ("idle_asleep,interrupted", None)
    assert step[UNADJUSTED] == approx(5 * 277_000, rel=0.02)


@pytest.mark.parametrize("awake_s", [2, 4])
def test_raised_clocks_that_fall_again_stay_charged_to_the_work(add_board, awake_s):
    assert check(steps(add_board("a100", awake_s=awake_s))).true_mj == approx(217 * 30)


def test_our_own_reads_are_not_in_the_figures_with_idle(add_board):
    outcome = steps(add_board("a100", query_cost_j=0.3))  # 4.8 W, of 284
    assert outcome.figures[UNADJUSTED] == approx(outcome.true_with_idle_mj, rel=0.005)
    assert abs(outcome.with_idle_error) < outcome.with_idle_margin < 0.01
    assert outcome.figures["paired_idle_w"] - outcome.figures["idle_w"] == approx(4.8, abs=1.2)


def test_with_a_given_idle_they_are_and_the_margins_allow_for_them(add_board):
    board = add_board("a100", awake_w=0, leak_w_per_c=0)
    with track_energy(name="light", trackers=[], idle_w=board["idle_w"]) as call:
        board.run(40, 20)
    figures, own = flush()["tasks"]["light"], call.result()
    assert 0.02 * 800_000 < figures[ADJUSTED] - 800_000 < figures["margin_mj_per_task"] < 0.1 * 800_000
    assert own["idle_adjusted_j"] - 800 < own["margin_j"]


def test_sitting_at_the_power_limit_is_recorded_and_raises_no_flag(add_board):
    board = add_board("h100-real", chosen_limit_w=500)
    board.open_context()
    (entry,) = check(steps(board, watts=760, seconds=5)).record["boards"]
    assert (entry["power_limit_w"], entry["power_capped_pct"]) == (500, approx(100))


def test_a_desktop_that_is_listed_as_computing_spoils_nothing(add_board):
    board = add_board("a100")
    for pid, graphics in itertools.product((4_000_001, 4_000_002), (False, True)):
        board.add_process(pid, None, graphics=graphics)
    check(steps(board, seconds=3), quality="maybe_shared")


@pytest.mark.parametrize("model", ["rtx3070ti", "l40s"])
def test_measure_keeps_its_formula_and_its_margin_holds_what_that_misses(add_board, model):
    board = add_board(model)
    result = measure(lambda: board.launch(200, 0.02))
    summary, trial = result["summary"][ADJUSTED], result["trials"][0]
    before_w, after_w = (trial[idle]["average_power_w"] for idle in ("idle_before", "idle_after"))
    active = trial["active"]
    assert trial[ADJUSTED] == approx(
        (active["energy_j"] - (before_w + after_w) / 2 * active["duration_s"]) * 4, rel=0.01
    )
    assert (result["quality"], after_w) == ("ok", approx(before_w, rel=0.03))
    assert abs(summary["mean"] - 4000) < summary["margin"] < 160


@pytest.mark.parametrize(("held_s", "steps"), [(0.2, 40), (1, 15), (25, 4)])
def test_a_step_that_holds_the_interpreter_loses_nothing(clock, held_s, steps):
    board = rig.add_board()

    @track_energy(name="infer", trackers=[])
    def infer():
        clock.frozen = True
        burst = board.run(200, held_s)
        clock.frozen = False
        rig.sleep(0.01)
        return burst

    bursts = [infer() for _ in range(steps)]
    record = flush()
    assert record["quality"] == "ok"
    assert record["total_j"] == approx(board.joules(bursts[0][0], bursts[-1][1]).total, rel=0.01)


def test_a_counter_that_failed_is_tried_again(add_board):
    board = add_board("a100")
    steps(board, seconds=2)
    board.set(frozen=1)
    steps(board, seconds=2)
    board.set(frozen=0)
    rig.sleep(70)
    track_energy(name="later", trackers=[])(board.run)(200, 2)
    assert last_segment().source == "counter"


def test_a_driver_that_was_missing_is_found_later(add_board):
    board = add_board("a100", init_error=9)
    later = track_energy(name="later", trackers=[])(board.run)
    assert steps(board, seconds=1).record["quality"] == "no_sensor"
    board.set(init_error=0)
    for _ in range(100):  # the search is on a thread of its own
        rig.sleep(6)
        if not session.current().gpus.select(None)[0].no_sensor:
            break
    later(200, 2)
    assert flush()["tasks"]["later"][ADJUSTED] == approx(2 * 217_000, rel=0.01)


def test_margins_hold_on_random_boards_and_jobs():
    """`benchmarks/margins.py` runs 300."""
    outcomes = []
    for seed in range(0, 75, 4):
        outcomes.append(random_job(seed))
        session._stop()
        rig.remove_boards()
    assert not any(each.record["spoiled"] for each in outcomes)
    assert np.mean([abs(each.error) <= each.margin for each in outcomes]) >= 0.9
    assert np.median([each.margin for each in outcomes]) < 0.015


def test_a_slow_hash_comes_after_the_closing_idle(add_board):
    board, hashed_s = add_board("l40s"), []

    def state():
        hashed_s.append(rig.now())
        rig.sleep(120)
        return [1.0]

    track_energy(name="step", state=state, trackers=[])(board.run)(200, 5)
    segment = last_segment()
    assert hashed_s[0] < segment.idle_before.window.start.time_s < segment.idle_after.window.end.time_s < hashed_s[1]
    assert segment.checks["step"].state_after == segment.checks["step"].state_before
