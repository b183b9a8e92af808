"""A figure from a faulty board is right, absent or marked spoiled."""

import pytest
from pytest import approx

import rig
from energy_tracking import flush, track_energy
from energy_tracking.analysis.flags import spoiling
from support import ADJUSTED, OFFLINE, UNADJUSTED, energy_warnings


def work(board, seconds=1.5, **options):
    """One call at 200 W above idle."""
    track_energy(name="step", **OFFLINE | {"idle_s": 1.5} | options)(board.run)(200, seconds)


def flagged(recwarn):
    return sorted(text.rpartition("Flagged ")[2][:-1] for text in energy_warnings(recwarn) if "Flagged" in text)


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
