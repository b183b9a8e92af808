"""`tune`, the callback's search, and the limit that is always put back."""

import asyncio
import os
import signal
import statistics

import lightning.pytorch as pl
import psutil
import pytest
import torch
from click.testing import CliRunner
from lightning.pytorch.strategies import DDPStrategy
from pytest import approx

import jobs
import rig
import tunings
from energy_tracking import EnergyCallback, MeasurementError, autolog, tune
from energy_tracking.analysis.search import verdict_text
from energy_tracking.cli import main
from energy_tracking.devices import limits
from energy_tracking.devices.nvml import NvmlDevice
from energy_tracking.devices.processes import Process
from energy_tracking.integrations.trials import Trial
from support import energy_warnings


@pytest.fixture
def board():
    return rig.add_board("a100-tunable", chosen_limit_w=380)


class Model(pl.LightningModule):
    def __init__(self, step, evaluate=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.step = step
        if evaluate:
            self.validation_step = self.predict_step = lambda *batch: evaluate()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch, index):
        self.step()
        return self.weight.sum()


def trainer(callback, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(callbacks=[callback], max_epochs=2, logger=False, **quiet, **options)


def fit(callback, step, steps, **options):
    trainer(callback, **options).fit(Model(step), range(steps // 2))
    return callback.record


@pytest.mark.parametrize("share", [1, 0], ids=["compute-bound", "memory-bound"])
def test_tune_comes_near_the_best_saving_and_says_it_truly(board, share):
    board.set(chosen_limit_w=0)
    work, started_s = (230, 0.05, share), rig.now()
    result = tune({"step": lambda: board.run(*work)}, power_limits="auto", max_slowdown=0.05, trackers=[])
    assert (rig.now() - started_s < 90, board["chosen_limit_w"], result["verdict"]) == (True, 400, "lower")
    saving_pct, slowdown_pct = tunings.true_change(board, work, result["best"]["power_limit_w"])
    assert (result["saving_pct"], slowdown_pct < 5.5) == (approx(saving_pct, abs=result["margin_pct"]), True)
    assert saving_pct > tunings.best_saving_pct(board, work, 0.05) - 2


def test_candidates_are_judged_per_sample_and_logged_and_one_that_fails_is_listed(board, store, recwarn):
    def too_big():
        raise torch.OutOfMemoryError("CUDA out of memory")

    board.set(may_set=0)
    candidates = {"32": lambda: board.run(200, 0.05), "512": too_big, "128": lambda: board.run(200, 0.15)}
    result = tune(candidates, samples={"32": 32, "128": 128, "512": 512}, power_limits=[200])
    assert (result["best"], result["saving_pct"]) == ({"name": "128", "power_limit_w": 380}, approx(25, abs=0.5))
    assert [row["status"] for row in result["candidates"]] == ["best", "baseline", "failed"]
    (warning,) = energy_warnings(recwarn)
    assert "takes root" in warning
    parent, *nested = store.runs()
    assert [run.data.tags["mlflow.parentRunId"] for run in nested] == [parent.info.run_id] * 3
    assert [run.info.run_name for run in nested] == ["512", "baseline: 32", "best: 128"]
    assert parent.data.metrics["energy/saving_pct"] == approx(25, abs=0.5)
    assert store.record(parent)["tuning"]["candidates"] == result["candidates"]


def test_a_spoiled_search_leaves_no_result_in_its_run(board, store, recwarn, monkeypatch):
    monkeypatch.setattr("energy_tracking.recorder.ranges.attached", lambda: "nsys")
    with pytest.raises(MeasurementError, match="nsys was attached"):
        tune({"slow": lambda: board.run(200, 0.2), "quick": lambda: board.run(200, 0.1)})
    assert (store.record()["tuning"], "energy/saving_pct" in store.only_run().data.metrics) == (None, False)


@pytest.mark.parametrize("kind", ["generator", "coroutine", "async generator"])
def test_work_that_a_call_only_promises_is_run_to_its_end(board, kind):
    def generator():
        yield board.run(200, 0.1)
        yield board.run(200, 0.1)

    async def coroutine():
        await asyncio.sleep(0)
        board.run(200, 0.2)

    async def async_generator():
        for item in generator():
            yield item

    lazy = {"generator": generator, "coroutine": coroutine, "async generator": async_generator}[kind]
    result = tune({"plain": lambda: board.run(200, 0.1), kind: lazy}, trackers=[])
    assert {row["name"]: row["ms_per_sample"] for row in result["candidates"]} == approx(
        {"plain": 100, kind: 200}, 0.01
    )


def test_a_coroutine_is_refused_inside_a_running_loop(board):
    async def notebook_cell():
        tune({"step": lambda: asyncio.sleep(0)}, trackers=[])

    with pytest.raises(MeasurementError, match="to_thread"):
        asyncio.run(notebook_cell())


def test_the_result_has_the_users_own_keys(board):
    result = tune({32: lambda: board.run(200, 0.2), (64, "bf16"): lambda: board.run(200, 0.1)}, trackers=[])
    assert (result["best"]["name"], result["candidates"][1]["name"]) == ((64, "bf16"), 32)
    assert "(64, 'bf16') at 380 W saves" in str(result)
    with pytest.raises(ValueError, match="print alike"):
        tune({1: print, "1": print})


@pytest.mark.parametrize(("may_set", "watts", "cause"), [(0, 200, "takes root"), (1, 10, "the lowest, 100 W")])
def test_a_result_says_why_no_limit_was_tried(board, recwarn, may_set, watts, cause):
    board.set(may_set=may_set)
    result = tune({"step": lambda: board.run(watts, 0.1)}, power_limits="auto", trackers=[])
    assert (cause in result["no_limit"], verdict_text(result)) == (True, result["no_limit"])


def test_equal_candidates_keep_the_first():
    result, _ = tunings.random_case(0, equal=True)
    assert (result["best"]["name"], result["verdict"], result["saving_pct"]) == ("a", "cannot_tell", 0)
    assert "No saving was proved" in str(result)


def test_a_limit_outside_the_range_is_refused_before_anything_is_set(board):
    with pytest.raises(ValueError, match="100 to 400 W"):
        tune({"step": lambda: board.run(200, 0.1)}, power_limits=[200, 50], trackers=[])
    with pytest.raises(ValueError, match="100 to 400 W"):
        fit(EnergyCallback(power_limit=500, devices="all", trackers=[]), lambda: None, 2, accelerator="cpu")
    assert board["setter_calls"] == 0


def test_a_search_takes_no_board_above_the_limit_that_it_had(board):
    other = rig.add_board("a100-tunable", chosen_limit_w=250)
    (limiter := limits.Limiter([board.uuid, other.uuid])).set(300, may_raise=False)
    assert (board["chosen_limit_w"], other["chosen_limit_w"]) == (300, 250)
    assert (limits.Limiter([board.uuid]).found_w, limiter.found_w, board["chosen_limit_w"]) == (380, 380, 380)


def test_with_no_sensor_tune_raises():
    with pytest.raises(MeasurementError, match="no working GPU"):
        tune({"step": lambda: rig.sleep(0.1)})


def test_a_board_with_another_jobs_work_is_left_alone(board, recwarn):
    board.add_process(4_000_001, 2**30, sm_percent=60)
    fit(EnergyCallback(power_limit=200, devices="all", trackers=[]), lambda: board.run(200, 0.1), 4, accelerator="cpu")
    assert (board["setter_calls"], "another job" in energy_warnings(recwarn)[0]) == (0, True)


def limits_seen(board, steps=4, **options):
    """The limits under which a short fit's steps ran, and its record."""
    seen_w = set()

    def step():
        seen_w.add(board["chosen_limit_w"])
        board.run(200, 0.1)

    record = fit(EnergyCallback(devices="all", trackers=[], **options), step, steps, accelerator="cpu")
    return seen_w, record


@pytest.mark.parametrize("steps", [2, 40])
def test_the_record_and_the_tag_give_the_limit_that_was_in_force(board, store, steps):
    step = lambda: board.run(300, 0.1)  # noqa: E731
    fit(EnergyCallback(devices="all", idle_s=0, trackers=[]), step, 10, accelerator="cpu")
    record = fit(EnergyCallback(power_limit=200, devices="all", idle_s=0), step, steps, accelerator="cpu")
    assert (record["hardware"][0]["power_limit_w"], record["boards"][0]["power_limit_w"]) == (200, 200)
    assert float(store.only_run().data.tags["energy.power_limit_w"]) == 200


@pytest.mark.parametrize(("busy_s", "limit_w"), [(60, 380), (0.1, 200)], ids=["another job's", "its own last"])
def test_work_of_no_listed_process_keeps_the_limit_off_only_if_it_goes_on(board, recwarn, busy_s, limit_w):
    board.launch(250, busy_s)
    rig.sleep(0.1)
    assert limits_seen(board, power_limit=200, idle_s=0)[0] == {limit_w}
    assert any("another job is at work" in each for each in energy_warnings(recwarn)) == (limit_w == 380)


def test_a_limit_that_a_resting_neighbour_may_have_set_is_left_alone(board, recwarn):
    for pid in (os.getpid(), 4_000_001):
        board.add_process(pid, 2**30)
    assert limits_seen(board, power_limit=200)[0] == {380}
    assert "may have set the limit" in energy_warnings(recwarn)[0]


@pytest.mark.parametrize("searches_on", [False, True])
def test_the_limit_of_an_unseen_job_that_has_ended_is_not_put_back(board, searches_on):
    board.set(chosen_limit_w=150)
    (limiter := limits.Limiter([board.uuid])).set(300)
    board.set(chosen_limit_w=380)  # as that job does when it ends
    if searches_on:
        limiter.set(250)
    limiter.put_back()
    assert board["chosen_limit_w"] == 380


def test_doctor_leaves_the_note_of_another_nodes_job(board):
    elsewhere = limits.Note("GPU-00000000-0000-0000-0000-00000000beef", 400, 4_000_004, psutil.Process().create_time())
    elsewhere.write()
    elsewhere._replace(uuid=board.uuid).write()
    assert CliRunner().invoke(main, ["doctor", "--restore"]).exit_code == 0
    assert (board["chosen_limit_w"], limits.notes()) == (400, [elsewhere])


def test_the_callback_searches_with_no_pause_keeps_the_best_limit_and_logs_the_saving(board, cuda, store):
    work, bursts, limits_w = (230, 0.1, 1), [], []
    step = lambda: (bursts.append(board.launch(*work)), limits_w.append(board["chosen_limit_w"]))  # noqa: E731
    found = fit(EnergyCallback(power_limit="auto"), step, 900, strategy=cuda.strategy())["tuning"]
    assert sum(end_s - start_s for start_s, end_s in bursts) == approx(bursts[-1][1] - bursts[0][0], rel=0.001)
    assert (set(limits_w[-50:]), board["chosen_limit_w"]) == ({found["best"]["power_limit_w"]}, 380)
    saving_pct, slowdown_pct = tunings.true_change(board, work, limits_w[-1])
    assert (found["saving_pct"], slowdown_pct < 5.5) == (approx(saving_pct, abs=found["margin_pct"]), True)
    assert store.only_run().data.metrics["energy/saving_pct"] > tunings.best_saving_pct(board, work, 0.05) - 2


COMPUTE = (230, 0.2, 1)


@pytest.mark.parametrize(
    "first",
    [tunings.Phase(400, COMPUTE, load_s=0.3), tunings.Phase(600, (230, 0.2, 0))],
    ids=["a slow loader", "memory-bound work"],
)
def test_a_limit_gives_way_to_another_when_the_work_becomes_compute_bound(first):
    saving_pct, slowdown_pct, result = tunings.limited_training([first, tunings.Phase(1800, COMPUTE)])
    assert (slowdown_pct < 6, saving_pct > 8, result["best"]["power_limit_w"] > 220) == (True, True, True)


def test_a_limit_that_was_lifted_is_not_said_to_save():
    *_, result = tunings.limited_training([tunings.Phase(500, COMPUTE, load_s=0.3), tunings.Phase(60, COMPUTE)])
    assert (result["best"]["power_limit_w"], result["saving_pct"]) == (400, 0)
    assert "the work changed" in verdict_text(result)


def test_a_search_is_broken_off_when_the_job_speeds_up(board):
    limits_w = []

    def step():
        loaded_s = rig.now() + (0.2 if len(limits_w) < 150 else 0)
        limits_w.append(board["chosen_limit_w"])
        board.run(230, 0.1)
        rig.sleep_until(loaded_s)

    fit(EnergyCallback(power_limit="auto", devices="all", trackers=[]), step, 300, accelerator="cpu")
    assert (min(limits_w[:150]) < 200, set(limits_w[220:])) == (True, {380})


def test_a_training_that_ends_early_in_the_search_keeps_its_pace():
    assert tunings.limited_training([tunings.Phase(100, COMPUTE)])[1] < 6


def test_a_search_lifts_its_limit_for_a_job_that_comes_later(board):
    limits_w = []

    def step():
        if len(limits_w) == 500:
            board.add_process(os.getpid(), 2**30, sm_percent=50)
            board.add_process(4_000_001, 2**30, sm_percent=50)
        limits_w.append(board["chosen_limit_w"])
        board.run(*COMPUTE)

    fit(EnergyCallback(power_limit="auto", devices="all", trackers=[]), step, 700, accelerator="cpu")
    assert (min(limits_w[480:500]) < 300, set(limits_w[-60:])) == (True, {380})


@pytest.mark.parametrize("loop", ["fit", "predict", "plain"])
def test_a_given_limit_is_lifted_for_as_long_as_another_job_works(board, monkeypatch, recwarn, loop):
    limits_w = []
    is_shared = lambda: 50 <= len(limits_w) < 100  # noqa: E731
    processes = [Process(os.getpid(), sm_pct=50), Process(4_000_001, sm_pct=50)]
    monkeypatch.setattr(NvmlDevice, "processes", lambda gpu: processes if is_shared() else processes[:1])

    def step():
        limits_w.append(board["chosen_limit_w"])
        board.run(200, 0.1)

    options = {"power_limit": 300, "devices": "all", "trackers": []}
    if loop == "plain":
        autolog(**options)
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        for _ in range(150):
            step(), optimizer.step()
    elif loop == "fit":
        fit(EnergyCallback(**options), step, 150, accelerator="cpu")
    else:
        trainer(EnergyCallback(**options), accelerator="cpu").predict(Model(step, step), range(150))
    assert [set(limits_w[at : at + 25]) for at in (25, 75, 125)] == [{300}, {380}, {300}]
    assert any("power limit is lifted" in each for each in energy_warnings(recwarn))


@pytest.mark.parametrize("loop", ["fit", "eval", "no_grad"])
def test_a_limit_that_suits_the_training_steps_does_not_slow_the_evaluation(board, loop):
    limits_w, evaluation_s = [], []

    def step():
        limits_w.append(board["chosen_limit_w"])
        board.run(230, 0.2, 0)

    def evaluate():
        start_s, end_s = board.run(*COMPUTE)
        evaluation_s.append(end_s - start_s)

    options = {"power_limit": "auto", "devices": "all", "trackers": []}
    if loop == "fit":
        model, callback = Model(step, evaluate), EnergyCallback(**options)
        trainer(callback, accelerator="cpu", num_sanity_val_steps=0).fit(model, range(300), range(50))
    else:
        autolog(**options)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            for _ in torch.utils.data.DataLoader(range(300)):
                step(), optimizer.step()
            model.train(loop != "eval")
            for _ in torch.utils.data.DataLoader(range(50)):
                with torch.no_grad():
                    evaluate()
            model.train()
    assert statistics.median(limits_w[-100:]) < 250
    assert sum(evaluation_s) == approx(100 * 0.2, rel=0.05)


@pytest.mark.parametrize("in_training", [False, True], ids=["tune", "callback"])
def test_a_trial_that_the_sensor_missed_is_repeated(board, monkeypatch, in_training):
    costs, true_cost = [], Trial.cost

    def third_is_missed(trial):
        costs.append(true_cost(trial))
        return None if len(costs) == 3 else costs[-1]

    monkeypatch.setattr(Trial, "cost", third_is_missed)
    step = lambda: board.run(*COMPUTE)  # noqa: E731
    if in_training:
        callback = EnergyCallback(power_limit="auto", devices="all", trackers=[])
        result = fit(callback, step, 600, accelerator="cpu")["tuning"]
    else:
        result = tune({"step": step}, power_limits="auto", max_slowdown=0.05, trackers=[])
    saving_pct, _ = tunings.true_change(board, COMPUTE, result["best"]["power_limit_w"])
    assert (saving_pct > 9, result["saving_pct"]) == (True, approx(saving_pct, abs=1))


def two_ranks():
    jobs.use_virtual_clock()
    board = rig.boards()[rank := int(os.environ["LOCAL_RANK"])]
    limits_w = []
    step = lambda: (board.run(230, 0.25), limits_w.append(board["chosen_limit_w"]))  # noqa: E731
    callback = EnergyCallback(power_limit="auto", devices=board.uuid, idle_w=67, trackers=[])
    fit(callback, step, 80, accelerator="cpu", devices=2, strategy=DDPStrategy())
    jobs.note(f"limits-{rank}", limits_w)


@pytest.mark.real_time
def test_all_ranks_use_one_limit():
    boards = [rig.add_board("a100-tunable", chosen_limit_w=380) for _ in range(2)]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    for job in [jobs.Job(two_ranks, **place, LOCAL_RANK=rank, RANK=rank) for rank in range(2)]:
        job.ends_with(0)
    (first,), (second,) = (jobs.notes(f"limits-{rank}") for rank in range(2))
    assert (first == second, len(set(first)) > 3, [each["chosen_limit_w"] for each in boards]) == (
        True,
        True,
        [380] * 2,
    )


def limited_job(ending):
    def step():
        jobs.note("limit", rig.boards()[0]["chosen_limit_w"])
        if ending == "both killed":
            for watchdog in psutil.Process().children():
                watchdog.kill()
        os.kill(os.getpid(), signal.SIGKILL if ending == "both killed" else ending) if ending else 1 / 0
        rig.sleep(0.2)

    fit(EnergyCallback(power_limit="250 W", devices="all", idle_w=67, trackers=[]), step, 50, accelerator="cpu")


@pytest.mark.real_time
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "both killed"], ids=str)
def test_the_limit_that_was_found_is_put_back_however_the_job_ends(board, ending):
    jobs.Job(limited_job, ending).process.wait(jobs.TIMEOUT_S)
    assert jobs.notes("limit")[0] == 250
    if ending == "both killed":
        assert board["chosen_limit_w"] == 250
        assert "left the power limit" in CliRunner().invoke(main, ["doctor", "--device", "7"]).stdout
        assert "back to 380 W" in CliRunner().invoke(main, ["doctor", "--restore"]).stdout
    if ending == signal.SIGKILL:
        jobs.wait_until(lambda: not limits.notes())
    assert (board["chosen_limit_w"], limits.notes()) == (380, [])
