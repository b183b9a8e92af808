import json

import numpy as np
import pytest
from click.testing import CliRunner
from pytest import approx

import rig
from energy_tracking.analysis.data import between
from energy_tracking.analysis.updates import fit_updates
from energy_tracking.cli import main
from energy_tracking.record.figures import task_figures
from energy_tracking.tools.doctor import Durations, examine
from energy_tracking.tools.doctor.load import Load
from energy_tracking.tools.doctor.rest import at_rest, shortest_call_s
from traces import Trace

BRIEF = Durations(rest_s=3, trial_s=1.5, settle_s=0.3, idle_s=1.2)


def examined(board, watts=250):
    return examine(
        None, lambda _: Load(lambda: board.launch(watts, 0.02), lambda: rig.sleep_until(board.free_at())), BRIEF
    )


def test_a_sound_board_passes_and_no_setting_is_touched(board, cuda):
    diagnosis = examined(board)
    seen = json.loads(json.dumps(diagnosis.to_json(), allow_nan=False))
    assert (seen["verdict"], seen["source"], seen["flags"], board["setter_calls"]) == ("sound", "counter", {}, 0)
    assert (seen["tick_period_ms"], seen["idle_w"]) == (approx(100.5, abs=1), approx(68.6, abs=1.5))
    assert seen["empty_trial"]["power_w"] == approx(0, abs=1)
    assert [seen[how]["mj_per_call"] for how in ("matmul_singly", "matmul_block")] == approx([5000] * 2, rel=0.04)
    assert "a lone call at 100 W" in diagnosis.table().text()


def test_a_sensor_that_misses_the_load_is_not_to_be_trusted(board, cuda):
    board.set(work_gain=0.005)
    diagnosis = examined(board)
    assert (diagnosis.verdict, diagnosis.usable) == ("untrustworthy", False)
    assert "The matmul read only" in diagnosis.table().text()


def test_with_no_gpu_in_torch_the_verdict_says_what_was_not_tried(board):
    diagnosis = examine(durations=BRIEF)
    assert (diagnosis.verdict, diagnosis.rest.settle_s, diagnosis.block) == ("untested_under_load", None, None)


def test_the_command_says_why_there_is_no_sensor_and_refuses_a_bad_device():
    done = CliRunner().invoke(main, ["doctor", "--json"], catch_exceptions=False)
    assert (done.exit_code, json.loads(done.stdout)["verdict"]) == (1, "no_sensor")
    assert "no working GPU" in CliRunner().invoke(main, ["doctor"]).stdout
    assert CliRunner().invoke(main, ["doctor", "--device", "best"]).exit_code == 2


def test_rest_shows_the_rhythm_the_cost_of_reading_and_the_time_to_settle():
    trace = Trace(read_j=0.08).run(0, 200, 2).pause(9)
    rest = at_rest(trace.readings(), 8, after_load=True)
    assert (rest.tick_period_ms, rest.read_latency_ms) == (approx(100.5, abs=0.2), approx(3, abs=0.3))
    assert (rest.counter_w, rest.power_reading_w) == approx((68.3, 67), abs=0.2)
    assert (rest.reading_effect_pct, rest.settle_s) == (approx(2, abs=0.6), approx(2.2, abs=0.4))


@pytest.mark.parametrize("period_s", [0.02, 0.1005])
def test_a_call_as_short_as_the_estimate_is_resolved(period_s):
    boards = [{"seed": seed, "period_s": period_s, "jitter_s": period_s / 200, "read_j": 0.08} for seed in range(9)]
    seconds = shortest_call_s(fit_updates(between(Trace(**boards[0]).readings(), 0, 8)))
    calls = [task_figures([Trace(**board).run(0, 100, seconds).segment()], "0") for board in boards]
    assert 0.01 < np.median([call["margin_mj_per_task"] / call["idle_adjusted_mj_per_task"] for call in calls]) < 0.1
