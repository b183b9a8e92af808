"""The core's three rules, held against the GPUs' true energy in random programs. `PROGRAMS=500` tries more of them."""

import contextlib
import json
import os
import sys
import traceback
from collections import defaultdict

import pytest
from click.testing import CliRunner
from pytest import approx

from energy_tracking.cli import main
from energy_tracking.export.stored import open_run
from energy_tracking.prometheus import EnergyCollector
from energy_tracking.recorder import recorders
from energy_tracking.runs import session
from energy_tracking.runtime import process
from programs import Program
from support import UNADJUSTED

SEEDS = range(int(os.getenv("PROGRAMS", "12")))
IO_EVENTS = ("open", "socket.", "sqlite3.", "subprocess.", "os.mkdir", "os.rename", "os.remove")
io_listeners = []


def hear(event, _):
    if io_listeners and event.startswith(IO_EVENTS):
        io_listeners[0](event)


sys.addaudithook(hear)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_keeps_the_rules(seed, store, clock, monkeypatch):
    program = Program(seed, store, monkeypatch)
    with no_lock_held_across_a_sleep_a_fit_or_io(clock):
        program.run(clock)
    check_that_every_joule_is_charged_once(program)
    check_that_every_view_agrees(program, store)


def stored_records(program):
    return {run_id: open_run(run_id).record for run_id in {call.run_id for call in program.calls}}


def counters():
    return [sample for family in EnergyCollector().collect() for sample in family.samples]


def command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def check_that_every_joule_is_charged_once(program):
    records = stored_records(program).values()
    stretches = {gpu: found for gpu in program.gpus if (found := program.busy_stretches(gpu))}
    in_calls_j = sum(gpu.joules(*stretch).total for gpu in stretches for stretch in stretches[gpu])
    first_to_last_j = sum(gpu.joules(found[0][0], found[-1][1]).total for gpu, found in stretches.items())

    assert sum(task["own_j"] for record in records for task in record["tasks"].values()) == approx(
        in_calls_j, rel=0.015
    )
    outermost = [each for each in counters() if each.name == "energy_task_joules_total" and "parent" not in each.labels]
    # The calls of one task get equal parts of its energy, though some may enclose more work than others.
    assert sum(each.value for each in outermost) == approx(in_calls_j, rel=0.03)
    total_j = sum(record["total_j"] for record in records)
    assert 0.985 * in_calls_j < total_j < 1.015 * first_to_last_j
    assert json.loads(command("total", "--experiment", "Default", "--json"))["total_j"] == approx(total_j, rel=0.002)


def check_that_every_view_agrees(program, store):
    records, results = stored_records(program), defaultdict(list)
    for call in program.calls:
        results[call.run_id, call.task].append(call.handle.result())
    counted = defaultdict(float)
    for sample in counters():
        counted[sample.name, sample.labels.get("task")] += sample.value

    for (run_id, name), calls in results.items():
        task, data = records[run_id]["tasks"][name], store.client.get_run(run_id).data
        assert task["invocations"] == task["samples"] == data.metrics[f"energy_{name}/invocations"] == len(calls)
        assert task["energy_j"] == approx(sum(call["energy_j"] for call in calls), rel=1e-6)
        assert data.metrics[f"energy_{name}/{UNADJUSTED}"] == approx(task[UNADJUSTED], rel=1e-4)  # it is rounded
        assert data.tags["energy.quality"] == records[run_id]["quality"]
        assert {flag for call in calls for flag in call["quality"].split(",")} <= {"ok", *records[run_id]["flags"]}
    for name in {call.task for call in program.calls}:
        tasks = [record["tasks"][name] for record in records.values() if name in record["tasks"]]
        assert counted["energy_task_calls_total", name] == sum(task["invocations"] for task in tasks)
        # The counters take out the latest estimate of what our own reads draw, and a segment that of its time.
        assert counted["energy_task_joules_total", name] == approx(sum(task["energy_j"] for task in tasks), rel=0.01)


@contextlib.contextmanager
def no_lock_held_across_a_sleep_a_fit_or_io(clock):
    locks, faults, checked = [session.current().recorders.lock, session.current().recorders.calls.lock], [], set()

    def check(what):
        checked.add(what)
        if any(map(process.is_held, locks)):
            faults.append(
                f"{what} under a lock, in {[frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]}"
            )

    def checking(what, function):
        def call(*arguments):
            check(what)
            return function(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "sleep", checking("sleep", clock.sleep))
        patch.setattr(recorders, "settle", checking("fit", recorders.settle))
        io_listeners.append(check)
        try:
            yield
        finally:
            io_listeners.clear()
    assert checked >= {"sleep", "fit", "open"}
    assert faults == []
