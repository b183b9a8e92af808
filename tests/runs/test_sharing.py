"""Runs, threads and processes that meet on a GPU are together charged once for it."""

import json
import math

import mlflow
import pytest
from click.testing import CliRunner
from pytest import approx

import rig
from energy_tracking import flush, track_energy
from energy_tracking.analysis.data import CounterValue, Window
from energy_tracking.cli import main
from energy_tracking.prometheus import EnergyCollector
from energy_tracking.record.merge import merge
from energy_tracking.record.segment import Process
from jobs import Job, note, notes, wait_until
from programs import run_in_threads
from records import segment_of
from support import NO_WAIT, UNADJUSTED


def test_trials_at_once_on_one_gpu_share_it(board, store, clock):
    handles, bursts = [], []
    track_energy(name="warm", trackers=[])(board.run)(200, 0.1)

    def trial():
        with mlflow.start_run(), track_energy(name="trial") as handle:
            handles.append(handle)
            if len(handles) == 2:
                bursts.append(board.launch(200, 6))
            while not bursts:
                rig.sleep(0.001)
            rig.sleep_until(board.free_at())

    run_in_threads(clock, trial, trial)
    flush()
    half_j = board.joules(*bursts[0]).total / 2
    assert [handle.result()["energy_j"] for handle in handles] == approx([half_j] * 2, rel=0.015)
    for run in store.runs():
        assert run.data.metrics[f"energy_trial/{UNADJUSTED}"] == approx(1000 * half_j, rel=0.015)
        assert (run.data.tags["energy.quality"], list(store.record(run)["flags"])) == ("ok", ["tasks_overlap"])


@pytest.mark.parametrize(("flushes", "later_s"), [(False, 0), (True, 0), (True, 3)])
def test_trials_with_a_gpu_each_get_their_own(store, clock, monkeypatch, flushes, later_s):
    gpus, true_j = [rig.add_board("h100-real") for _ in range(2)], {}
    cuda = rig.stand_in_for_cuda(patch=monkeypatch.setattr)

    def trial(ordinal, watts, steps):
        cuda.set_device(ordinal)
        cuda.place_model(ordinal)
        rig.sleep(0.1 + later_s * ordinal)
        with mlflow.start_run(run_name=str(ordinal)):
            step = track_energy(name="step")(gpus[ordinal].run)
            bursts = [step(watts, 0.05) for _ in range(steps)]
            true_j[str(ordinal)] = gpus[ordinal].joules(bursts[0][0], bursts[-1][1]).total
            if flushes:
                assert flush()["total_j"] == approx(true_j[str(ordinal)], rel=0.015)

    run_in_threads(clock, lambda: trial(0, 400, 60), lambda: trial(1, 100, 200))
    flush()
    runs = store.runs()
    assert {run.info.run_name: run.data.metrics["energy/total_j"] for run in runs} == approx(true_j, rel=0.015)
    assert [run.data.tags["energy.quality"] for run in runs] == ["ok", "ok"]
    assert [run.data.tags["energy.gpu_uuid"] for run in runs] == [gpu.uuid for gpu in gpus]


def test_a_thread_that_flushes_closes_its_own_run_and_leaves_the_other_going(board, store, clock):
    short_id, long_id = (store.client.create_run("0").info.run_id for _ in range(2))
    track_energy(name="warm", trackers=[])(board.run)(200, 0.1)
    seen = {}

    def short():
        with track_energy(name="short", run_id=short_id):
            rig.sleep(2)
        ended_s = rig.now()
        seen.update(record=flush(), waited_s=rig.now() - ended_s)

    def long():
        track_energy(name="long", run_id=long_id)(board.run)(200, 8)

    run_in_threads(clock, short, long)
    flush()
    first, second = (store.client.get_run(run_id).data for run_id in (short_id, long_id))
    assert (list(seen["record"]["tasks"]), [*seen["record"]["flags"]]) == (
        ["short"],
        ["idle_unpaired", "tasks_overlap"],
    )
    assert seen["waited_s"] < 1
    assert [each.metrics["energy/total_j"] for each in (first, second)] == approx([267.3, 7 * 267.3], rel=0.015)
    assert first.tags["energy.quality"] == "ok"  # revised with the later idle


def test_a_worker_flushes_its_run_alone_though_another_thread_began_that_run(board, store, clock):
    shared_id, other_id = (store.client.create_run("0").info.run_id for _ in range(2))
    step, records = track_energy(name="step", run_id=shared_id)(board.run), []
    track_energy(name="other", run_id=other_id)(board.run)(200, 1)

    def work():
        step(200, 1)
        records.append(flush())

    def begin():
        step(200, 1)
        clock.repeat(lambda: work() or math.inf, "job")
        while not records:
            rig.sleep(0.1)

    run_in_threads(clock, begin)
    assert records[0]["tasks"]["step"]["invocations"] == 2
    assert "energy/total_j" not in store.client.get_run(other_id).data.metrics


def test_another_threads_error_does_not_fail_a_run(board, store, clock):
    def fail():
        with pytest.raises(ZeroDivisionError), track_energy(name="other", trackers=[]):
            raise ZeroDivisionError

    track_energy(name="step")(board.run)(200, 1)
    run_in_threads(clock, fail)
    flush()
    assert store.only_run().info.status == "FINISHED"


@pytest.mark.real_time
def test_the_total_of_jobs_that_overlap_is_what_the_gpu_drew(board, store):
    def job(name, after_s, loads):
        track_energy(name="warm", idle_s=0, trackers=[])(rig.sleep)(0)
        with mlflow.start_run():
            note("ready", name)
            wait_until(lambda: len(notes("ready")) == 2)
            rig.sleep(after_s)
            with track_energy(name="work", idle_s=0):
                note("edges", rig.now())
                for watts, seconds in loads:
                    board.run(watts, seconds) if watts else rig.sleep(seconds)
                note("edges", rig.now())
            flush()

    for each in [Job(job, "first", 0, [(300, 2), (0, 3)]), Job(job, "second", 2, [(0, 3), (300, 2)])]:
        each.ends_with(0)
    total = json.loads(CliRunner().invoke(main, ["total", "--experiment", "Default", "--json"]).stdout)
    assert total["total_j"] == approx(board.joules(min(notes("edges")), max(notes("edges"))).total, rel=0.05)


def two_routes_with_one_part():
    decode = track_energy(name="decode", trackers=[], **NO_WAIT)(rig.sleep)
    for route in ["/chat", "/summary"] * 5:
        with track_energy(name=route, trackers=[], **NO_WAIT):
            decode(0.3)
    rig.sleep(1)


def test_a_part_that_two_routes_share_is_shown_under_each():
    two_routes_with_one_part()
    record = flush()
    decode = record["tasks"]["decode"]
    assert (decode["parent"], decode["inside"]) == (None, approx({"/chat": 0.5, "/summary": 0.5}, abs=0.01))
    assert sum(task["own_j"] for task in record["tasks"].values()) == approx(record["total_j"], rel=0.01)
    assert str(record).count("\n  decode") == 2


def test_prometheus_tells_a_part_from_the_routes_around_it():
    two_routes_with_one_part()
    flush()
    samples = [sample for family in EnergyCollector().collect() for sample in family.samples]
    joules = [sample for sample in samples if sample.name == "energy_task_joules_total"]
    assert sum(each.value for each in joules if "parent" not in each.labels) == approx(3 * 210, rel=0.01)
    assert sorted(each.labels["parent"] for each in joules if each.labels["task"] == "decode") == ["/chat", "/summary"]


def test_a_scripts_waits_are_in_its_commands_total_and_not_also_apart_from_it():
    def waits(*starts_s):
        return [Window.starting(CounterValue(start_s, 0), 1, 60) for start_s in starts_s]

    command = segment_of(task="command", step_s=0.1, process=Process(1000.0), busy_until_s=13, waits=waits(1, 14))
    script = segment_of(
        id="t", pair_id="q", within="command", process=Process(1002.0), busy_until_s=4, waits=waits(2, 5)
    )
    assert merge([command, script])["waits_j"] == 120
