import json
import tarfile

import numpy as np
import pytest
from pytest import approx

import rig
from hardware import __main__ as command
from hardware import checks, machines, training


@pytest.mark.parametrize("model", ["h100-real", "rtx3070ti"])
def test_the_recording_gives_back_the_board_that_made_it(model, monkeypatch, tmp_path):
    board = rig.add_board(model)
    outcome = checks.board_habits(machines.Simulated(monkeypatch.setattr), tmp_path)
    fitted = outcome.figures["rig_settings"]
    within = {"idle_w": 1, "context_w": 3, "awake_w": 3, "awake_s": 1.5, "leak_w_per_c": 0.2, "period_s": 0.001}
    within |= {"query_cost_j": 0.03, "slow_c_per_w": 0.02, "max_clock_mhz": 0, "asleep_pstate": 0}
    assert {name: fitted[name] for name in within} == {name: approx(board[name], abs=by) for name, by in within.items()}
    assert rig.add_board(model, **fitted)["idle_w"] == fitted["idle_w"]


@pytest.fixture
def machine(monkeypatch):
    for name, seconds in {"WARM_UP_S": 0.2, "UNTRACKED_S": 1, "TRACKED_S": 6}.items():
        monkeypatch.setattr(training, name, seconds)
    rig.add_board("h100-real")
    return machines.Simulated(monkeypatch.setattr)


def test_the_transformers_figure_is_held_against_the_counter(machine, tmp_path):
    outcome = checks.transformer(machine, tmp_path)
    assert (outcome.verdict, outcome.figures["step_mj"]) == ("passed", approx(50 * (72 + 50 + 400 + 8), rel=0.02))
    assert len(np.load(tmp_path / "training.npz")["stamps"]) > 100


def test_a_tracker_that_slows_the_job_fails_the_check(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(training.EnergyCallback, "on_before_backward", lambda *_: rig.sleep(0.055))
    outcome = checks.transformer(machine, tmp_path)
    assert (outcome.verdict, outcome.figures["slowdown_pct"]) == ("failed", approx(10, abs=5))


@pytest.mark.parametrize("simulated", [False, True])
def test_skipped_tests_pass_only_in_a_run_that_is_called_simulated(simulated, monkeypatch, tmp_path, capsys):
    def run(name, folder, _):
        (folder / f"{name}.json").write_text(json.dumps(outcome := {"verdict": "skipped", "summary": "no GPU"}))
        return outcome

    monkeypatch.setattr(command, "run", run)
    assert command.check_all(tmp_path, simulated) == simulated == ("SIMULATED" in capsys.readouterr().out)
    with tarfile.open(*tmp_path.glob("hardware-*.tar.gz")) as archive:
        assert {"summary.txt", "doctor.json"} <= {name.rpartition("/")[2] for name in archive.getnames()}


def test_a_check_that_hangs_is_ended_and_fails(monkeypatch, tmp_path):
    monkeypatch.setitem(command.LIMITS_S, "doctor", 0.01)
    assert command.run("doctor", tmp_path, simulated=True)["verdict"] == "failed"
