"""A figure from a faulty board is right, absent or marked spoiled."""

import random

import pytest
from pytest import approx

import rig
from energy_tracking import flush, track_energy
from energy_tracking.analysis.flags import spoiling
from support import ADJUSTED, OFFLINE, UNADJUSTED, energy_warnings, true_mj


def work(board, seconds=1.5, **options):
    """One call at 200 W above idle."""
    track_energy(name="step", **OFFLINE | {"idle_s": 1.5} | options)(board.run)(200, seconds)


def flagged(recwarn):
    lists = [text.rpartition("Flagged ")[2][:-1] for text in energy_warnings(recwarn) if "Flagged" in text]
    return sorted(name for names in lists for name in names.split(", "))


@pytest.mark.parametrize(
    ("settings", "source", "quality"),
    [
        ({}, "counter", "ok"),
        ({"power_error": 3}, "counter", "ok"),
        ({"counter_error": 3}, "power_samples", "ok"),
        ({"query_cost_j": 0, "query_loss_s": 0.01}, "power_samples", "counter_drained"),
        ({"counter_gain": 37 / 65}, "power_samples", "counter_disagrees"),
        ({"mig": 1}, "counter", "mig"),
        ({"throttle_reasons": 0x20 | 0x4}, "counter", "thermal_throttling"),
    ],
)
def test_a_board_gives_a_right_figure_from_what_it_has(board, cuda, recwarn, settings, source, quality):
    board.set(**settings)
    work(board, 2.5, idle_s=2.8)
    record = flush()
    assert (record["source"], record["quality"]) == (source, quality)
    assert record["tasks"]["step"][ADJUSTED] == approx(500_000, rel=0.04)
    assert flagged(recwarn) == list(record["flags"])


def test_readings_that_average_over_a_second_are_allowed_for(board, cuda):
    board.set(counter_error=3, power_window_s=1)
    work(board, settle_s=1.2)
    assert flush()["tasks"]["step"][ADJUSTED] == approx(300_000, rel=0.04)


@pytest.mark.parametrize(
    ("fault", "quality"),
    [
        ({"counter_offset_mj": 0}, "counter_reset"),
        ({"frozen": 1}, "counter_frozen,idle_unpaired,partly_measured"),
        ({"counter_error": 999}, "counter_failing,idle_unpaired,partly_measured"),
        ({"device_error": 15}, "device_lost,idle_unpaired,partly_measured"),
        ({"hang_s": 6}, "driver_hanging,idle_unpaired,partly_measured"),
    ],
)
def test_a_fault_in_mid_run_is_named_and_leaves_a_figure(board, cuda, fault, quality):
    work(board)
    board.set(**fault)
    work(board)
    record = flush()
    assert (record["quality"], record["tasks"]["step"][ADJUSTED]) == (quality, approx(300_000, rel=0.05))
    assert bool(spoiling(record["flags"])) == ("partly_measured" in quality)


def test_after_the_counter_has_failed_the_next_pair_uses_power_readings(board, cuda):
    work(board, 0.2)
    board.set(counter_error=999)
    work(board, 2.0)
    flush()
    track_energy(name="later", **OFFLINE | {"idle_s": 1.5})(board.run)(100, 2.0)
    assert flush()["tasks"]["later"][ADJUSTED] == approx(200_000, rel=0.05)


def test_a_sensor_that_reads_idle_under_load_spoils_the_figure(board, cuda):
    board.set(work_gain=0.005)
    work(board, 4)
    assert spoiling(flush()["flags"]) == ["sensor_unresponsive"]


def test_other_work_during_the_idle_spoils_the_figure(board, cuda):
    work(board)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("energy_tracking.console.say", lambda line: "waiting" in line and board.launch(100, 3))
        assert spoiling(flush()["flags"]) == ["idle_busy"]


def test_too_short_a_settling_spoils_the_figure(board, cuda):
    board.set(awake_w=17, awake_s=2)
    work(board)
    assert spoiling(flush()["flags"]) == ["idle_unsettled"]


@pytest.mark.parametrize(("contexts", "quality"), [(1, "ok"), (2, "gpu_shared")])
def test_a_second_working_process_is_flagged_and_another_boards_fault_is_not(board, cuda, contexts, quality):
    rig.add_board(device_error=15)
    for pid in range(contexts):
        board.add_process(pid + 1, None, sm_percent=40)
    work(board, 1.0, idle_w=68)
    assert flush()["quality"] == quality


def test_a_board_with_neither_readout_gives_times_and_never_zero_energy(board, cuda, recwarn, capsys):
    board.set(counter_error=3, power_error=3)
    work(board, 0.2)
    record = flush()
    step = record["tasks"]["step"]
    assert (record["source"], record["total_j"], step[UNADJUSTED]) == ("none", None, None)
    assert step["cuda_ms_per_task"] == approx(200, rel=0.3)
    assert "waiting" not in capsys.readouterr().err
    assert any("Not Supported" in warning for warning in energy_warnings(recwarn))


def test_a_power_reading_that_outlasts_a_short_burst_condemns_no_counter():
    gpu = rig.add_board("h100-real")
    gpu.open_context()
    burst = track_energy(name="burst", idle_w=122, trackers=[])(gpu.run)
    for _ in range(8):
        burst(450, 0.25)
        record = flush()
        assert (record["source"], record["spoiled"]) == ("counter", False)


@pytest.mark.parametrize("seed", range(4))
def test_power_readings_that_repeat_at_rest_still_give_an_idle(monkeypatch, seed):
    gpu = rig.add_board("rtx3070ti", seed, counter_error=3, ticks_per_power=5, noise=0, leak_w_per_c=0)
    rig.stand_in_for_cuda(patch=monkeypatch.setattr)
    step, chance = track_energy(name="step", trackers=[])(gpu.run), random.Random(0)
    bursts = [step(chance.uniform(100, 200), 0.25) for _ in range(40)]
    record = flush()
    assert (record["quality"], record["tasks"]["step"][ADJUSTED]) == ("ok", approx(true_mj(gpu, bursts), rel=0.03))


def test_with_no_idle_to_show_what_our_reads_draw_the_margins_allow_for_them():
    gpu = rig.add_board("a100")
    with track_energy(name="serve", wait=False, trackers=[]) as call:
        true_j = gpu.joules(*gpu.run(60, 20)).total
    result, record = call.result(), flush()
    assert abs(result["energy_j"] - true_j) < result["margin_j"] < 0.03 * true_j
    assert abs(record["total_j"] - true_j) < min(record["total_margin_j"], record["tasks"]["serve"]["margin_j"])


@pytest.mark.parametrize(("model", "step_s"), [("a100", 0.2), ("v100", 0.05), ("l40s", 0.03)])
def test_the_margin_holds_when_calls_end_in_a_moment_of_no_work_before_a_short_gap(model, step_s):
    gpu, chance, spans = rig.add_board(model), random.Random(0), []
    while len(spans) * step_s < 12:
        with track_energy(name="step", trackers=[]):
            start_s, _ = gpu.run(200, step_s * chance.uniform(0.7, 1.3))
            rig.sleep(0.003)
            spans.append((start_s, rig.now()))
        rig.sleep(0.02 * chance.uniform(0.7, 1.3))
    step = flush()["tasks"]["step"]
    assert abs(step[ADJUSTED] - true_mj(gpu, spans)) < step["margin_mj_per_task"] < 0.1 * step[ADJUSTED]


def test_a_call_that_can_fall_between_two_power_readings_spoils_the_figure():
    track_energy(name="step", trackers=[])(rig.add_board("a100", counter_error=3).run)(200, 0.03)
    assert "too_few_readings" in flush()["flags"]


@pytest.mark.parametrize("cycle_s", [0.0503, 0.1005])
def test_steps_that_keep_time_with_the_updates_inside_one_call_condemn_no_counter(board, cycle_s):
    with track_energy(name="epoch", trackers=[]):
        start_s = rig.now()
        for step in range(1, round(30 / cycle_s)):
            board.run(300, 0.4 * cycle_s)
            rig.sleep_until(start_s + step * cycle_s)
        true_j = board.joules(start_s, rig.now()).total
    record = flush()
    assert (record["quality"], record["total_j"]) == ("ok", approx(true_j, rel=0.005))


def test_a_counter_that_was_never_seen_at_rest_is_judged_by_a_long_call(board):
    board.set(counter_gain=37 / 65)
    track_energy(name="serve", wait=False, trackers=[])(board.run)(200, 20)
    assert "counter_disagrees" in flush()["flags"]


def test_the_totals_margin_holds_what_a_frozen_counter_has_missed(board):
    with track_energy(name="epoch", trackers=[]):
        start_s, _ = board.run(200, 45.5)
        board.set(frozen=1)
        board.run(200, 2.6)
        board.set(frozen=0)
        _, end_s = board.run(200, 100)
    record, true_j = flush(), board.joules(start_s, end_s).total
    assert (record["quality"], record["spoiled"]) == ("counter_frozen", False)
    assert abs(record["total_j"] - true_j) < record["total_margin_j"] < 0.05 * true_j
