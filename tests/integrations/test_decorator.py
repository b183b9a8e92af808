import asyncio
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from pytest import approx

import rig
from energy_tracking import flush, track_energy
from energy_tracking.analysis.flags import spoiling
from energy_tracking.runs import session
from support import ADJUSTED, NO_WAIT, OFFLINE, UNADJUSTED, energy_warnings, true_mj

track = lambda **options: track_energy(trackers=[], **NO_WAIT | options)  # noqa: E731


def figures(name):
    return flush()["tasks"][name]


def test_steps_are_measured_without_waiting_for_the_gpu_or_reading_its_sensor(board, cuda):
    bursts = []
    step = track_energy(name="step", samples=len, **OFFLINE)(lambda batch: bursts.append(board.launch(200, 0.002)))
    step("warm")
    waits, queries, started_s = cuda.waits, board["counter_queries"], rig.now()
    for _ in range(999):
        step("four")
    assert cuda.waits == waits
    assert board["counter_queries"] - queries < 25 * (rig.now() - started_s)
    found = figures("step")
    assert found[ADJUSTED] == approx(true_mj(board, bursts), rel=0.02)
    assert found["idle_adjusted_mj_per_sample"] == approx(100, rel=0.02)
    assert (found["invocations"], found["cuda_ms_per_task"]) == (1000, approx(2, rel=0.05))


def test_result_exception_and_signature_pass_through():
    @track()
    def divide(a: int, b: int = 2) -> float:
        """Halves by default."""
        return a / b

    assert divide(84) == 42
    with pytest.raises(ZeroDivisionError):
        divide(1, b=0)
    assert (str(inspect.signature(divide)), divide.__doc__) == ("(a: int, b: int = 2) -> float", "Halves by default.")
    assert figures("test_result_exception_and_signature_pass_through.divide")["invocations"] == 2


class Model:
    @track_energy
    def bare(self):
        return self

    @track_energy
    @classmethod
    def of_class(cls):
        return cls

    @track_energy
    @staticmethod
    def static(value):
        return value


def test_bare_on_methods_with_no_gpu_warns_once_and_logs_times(store, recwarn):
    model = Model()
    assert (model.bare(), model.of_class(), model.static(3)) == (model, Model, 3)
    record = flush()
    assert list(record["tasks"]) == ["Model.bare", "Model.of_class", "Model.static"]
    assert (record["source"], record["quality"], record["tasks"]["Model.bare"][UNADJUSTED]) == (
        "none",
        "no_sensor",
        None,
    )
    assert not [key for key in store.only_run().data.metrics if "_mj" in key or "_j" in key]
    assert store.only_run().data.metrics["energy_Model.bare/wall_ms_per_task"] > 0
    (warning,) = energy_warnings(recwarn)
    assert "no working GPU" in warning


def test_nested_tasks_include_their_children_and_the_total_counts_each_joule_once(board, cuda):
    with track_energy(name="outer", **OFFLINE):
        board.launch(100, 0.6)
        for _ in range(3):
            with track_energy(name="inner", samples=5, **OFFLINE):
                board.launch(250, 0.3)
    record = flush()
    assert record["tasks"]["inner"][ADJUSTED] == approx(75_000, rel=0.04)
    assert record["tasks"]["outer"][ADJUSTED] == approx(60_000 + 3 * 75_000, rel=0.03)
    assert record["total_j"] == approx(record["tasks"]["outer"][UNADJUSTED] / 1000)
    assert (record["tasks"]["inner"]["samples"], record["quality"]) == (15, "ok")


def test_a_generator_is_charged_for_its_own_work_and_not_its_consumers(board, cuda):
    @track_energy(name="tokens", **OFFLINE)
    def tokens():
        for token in range(3):
            board.launch(200, 0.3)
            yield token

    assert inspect.isgeneratorfunction(tokens)
    for _ in tokens():
        board.launch(100, 0.25)
    found = figures("tokens")
    assert (found["invocations"], found[ADJUSTED]) == (1, approx(3 * 60_000, rel=0.04))


def test_a_generator_still_takes_send_throw_and_close_and_returns():
    closed = []

    @track(name="echo")
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            return "caught"
        finally:
            closed.append(True)

    first, second = echo(), echo()
    assert (next(first), first.send("again")) == ("ready", "again")
    with pytest.raises(StopIteration, match="caught"):
        first.throw(KeyError())
    next(second), second.close()
    assert (closed, figures("echo")["invocations"]) == ([True, True], 2)


@pytest.mark.real_time
def test_coroutines_and_async_generators_are_tracked_while_awaited():
    @track(name="reply")
    async def reply(value):
        await asyncio.sleep(0.05)
        return value

    @track(name="stream")
    async def stream():
        for value in range(2):
            yield await reply(value)

    async def main():
        return await asyncio.gather(reply(7), reply(8)), [value async for value in stream()]

    assert inspect.iscoroutinefunction(reply)
    assert asyncio.run(main()) == ([7, 8], [0, 1])
    tasks = flush()["tasks"]
    assert (tasks["reply"]["invocations"], tasks["stream"]["invocations"]) == (4, 1)
    assert tasks["reply"]["wall_ms_per_task"] >= 49
    assert tasks["stream"]["wall_ms_per_task"] >= 99


@pytest.mark.real_time
def test_no_call_is_lost_among_threads_and_flushes(board, cuda):
    step, stop = track_energy(name="step", trackers=[], idle_w=67)(lambda: rig.sleep(0)), threading.Event()

    def work(_):
        calls = 0
        while not stop.is_set():
            step()
            calls += 1
        return calls

    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(work, range(4))
        for _ in range(3):
            rig.sleep(0.5)
            flush()
        stop.set()
    assert figures("step")["invocations"] == sum(counts) > 0


def test_different_tasks_that_overlap_are_flagged():
    first, second = track(name="first"), track(name="second")
    first.__enter__(), second.__enter__()
    rig.sleep(0.1)
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert "tasks_overlap" in flush()["flags"]


def test_very_many_calls_are_all_counted():
    step = track(name="step")(lambda: None)
    for _ in range(100_000):
        step()
    assert figures("step")["invocations"] == 100_000


def test_synchronize_waits_for_work_that_torch_cannot_see(board):
    launch = track_energy(name="jax", synchronize=lambda burst: rig.sleep(burst[1] - rig.now()), **OFFLINE)
    launch(board.launch)(200, 1.0)
    assert figures("jax")[ADJUSTED] == approx(200_000, rel=0.03)


def test_the_arrays_that_jax_returns_are_waited_for_by_default(board, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(block_until_ready=lambda burst: rig.sleep_until(burst[1])))
    track_energy(name="jax", **OFFLINE)(board.launch)(200, 1.0)
    assert figures("jax")[ADJUSTED] == approx(200_000, rel=0.03)


@pytest.mark.parametrize(
    ("method", "synchronize", "flags"),
    [
        ("launch", None, ["work_not_awaited"]),
        ("run", None, []),
        ("launch", id, []),
        ("launch", lambda: "which takes no result, and so raises", ["work_not_awaited"]),
    ],
)
def test_calls_that_only_queue_their_work_spoil_the_run_unless_it_says_how_to_wait(board, method, synchronize, flags):
    step = track_energy(name="step", synchronize=synchronize, **OFFLINE)(getattr(board, method))
    for _ in range(10):
        rig.sleep(0.002)
        rig.sleep_until(step(200, 0.5)[1])
    assert spoiling(flush()["flags"]) == flags


@pytest.mark.parametrize(
    ("on_side_stream", "synchronize", "quality"),
    [(True, None, "maybe_queued"), (True, lambda burst: rig.sleep_until(burst[1]), "ok"), (False, None, "ok")],
)
def test_work_between_calls_is_a_doubt_only_if_they_may_have_left_it_on_a_side_stream(
    board, cuda, on_side_stream, synchronize, quality
):
    @track_energy(synchronize=synchronize, trackers=[])
    def step():
        burst = board.run(200, 0.3)
        return cuda.launch_on_side_stream(200, 0.3) if on_side_stream else burst

    for _ in range(12):
        rig.sleep_until(step()[1])
        if not on_side_stream:
            board.run(200, 0.3)
    assert flush()["quality"] == quality


@pytest.mark.parametrize("error", [RuntimeError, AttributeError, KeyError])
def test_a_torch_that_cannot_list_its_streams_costs_no_figure(board, cuda, monkeypatch, error):
    monkeypatch.setattr("torch.cuda.memory_snapshot", Mock(side_effect=error))
    track_energy(name="step", **OFFLINE)(board.run)(200, 1.0)
    record = flush()
    assert (record["tasks"]["step"][ADJUSTED], record["quality"]) == (approx(200_000, rel=0.03), "ok")


def test_a_graph_capture_is_neither_broken_nor_timed(board, cuda):
    step = track_energy(name="step", trackers=[], idle_w=67)(lambda: board.launch(200, 0.02))
    for _ in range(2):
        with cuda.capture():
            step()
            rig.sleep(0.6)
        for _ in range(5):
            step()
    assert (figures("step")["invocations"], cuda.broken_captures) == (10, 0)


def test_inside_torch_compile_the_call_passes_through_and_is_flagged(recwarn):
    inner = track(name="inner")(lambda values: values + 1)

    def both(values):
        with track_energy(name="block"):
            return inner(values) * 2

    outer = track(name="outer")(torch.compile(both, backend="eager", fullgraph=True))
    assert outer(torch.ones(1)).item() == 4
    record = flush()
    assert (list(record["tasks"]), "task_compiled" in record["flags"]) == (["outer"], True)
    assert any("'inner' was called inside torch.compile" in warning for warning in energy_warnings(recwarn))


def test_names_past_a_thousand_are_refused_with_one_warning(recwarn):
    for index in range(1005):
        with track(name=f"step{index}"):
            pass
    assert len(flush()["tasks"]) == 1000
    assert sum("1,000 task names" in warning for warning in energy_warnings(recwarn)) == 1


@pytest.mark.parametrize("option", ["samples", "state", "synchronize"])
def test_a_failing_option_function_costs_a_warning_and_not_the_call(option, recwarn):
    step = track(name="step", **{option: lambda *_: 1 / 0})(lambda: 42)
    assert (step(), step(), figures("step")["invocations"]) == (42, 42, 2)
    assert sum("ZeroDivisionError" in warning for warning in energy_warnings(recwarn)) == 1


def test_state_given_as_an_iterator_is_hashed_both_times():
    model = torch.nn.Linear(2, 2)
    track(name="step", state=model.parameters())(lambda: None)()
    found = figures("step")
    assert found["state_before"] == found["state_after"] is not None


def test_disabled_it_does_nothing(monkeypatch):
    monkeypatch.setenv("ENERGY_TRACKING_DISABLED", "1")
    with track_energy(strict=True):
        assert track_energy(lambda: 42)() == Model.static(42)
    assert (flush()["tasks"], session.existing()) == ({}, None)
