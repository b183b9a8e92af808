"""Figures while the job runs: one call's result, calls at the same time, windows and sweeps."""

import contextvars
import functools
import gc
import threading
import weakref
from pathlib import Path
from unittest.mock import ANY

import mlflow
import pytest
from pytest import approx

import rig
from energy_tracking import current_call, flush, snapshot, track_energy
from jobs import wait_until
from support import ADJUSTED, UNADJUSTED, energy_warnings

track = functools.partial(track_energy, trackers=[])
IDLE_W = 67.3


class Request:
    """A call in a context of its own, as an asyncio task has."""

    def __init__(self, name, **options):
        self._block, self._context = track(name=name, **options), contextvars.Context()
        self.call = self._context.run(self._block.__enter__)

    def end(self):
        self._context.run(self._block.__exit__, None)
        return self.call


@pytest.mark.parametrize("seconds", [0.3, 2, 15])
def test_a_call_has_its_own_result_within_half_a_second(board, cuda, seconds):
    for watts in (200, 90):
        with track(name="trial") as call:
            burst = board.launch(watts, seconds)
            call.samples = 7
        result, truth = call.result(), board.joules(*burst)
        assert rig.now() - burst[1] < 0.5
        assert (result["samples"], result["seconds"]) == (7, approx(seconds, rel=0.01))
        assert result["energy_j"] == approx(truth.total, rel=0.02)
        assert abs(result["idle_adjusted_j"] - truth.above_idle) < result["margin_j"] < 0.2 * truth.total


def test_a_result_can_be_asked_for_long_after_and_a_function_reaches_its_handle(board):
    @track(name="generate")
    def generate(tokens):
        board.run(200, tokens / 10)
        current_call().samples = tokens
        return current_call()

    first, _ = generate(10), generate(300)
    assert flush()["tasks"]["generate"]["samples"] == 310
    assert first.result()["idle_adjusted_j"] == approx(200, rel=0.02)


def test_a_generator_may_give_its_samples_at_its_end(board):
    @track(name="stream")
    def stream():
        for token in range(5):
            yield board.run(200, 0.2) and token
        current_call().samples = 5
        return handles.append(current_call())

    handles = []
    assert list(stream()) == [0, 1, 2, 3, 4]
    assert handles[0].result()["idle_adjusted_j"] == approx(200, rel=0.02)
    assert flush()["tasks"]["stream"]["samples"] == 5


def test_a_handle_that_nobody_keeps_goes(board):
    with track(name="step") as call:
        kept = weakref.ref(call)
    del call
    gc.collect()
    assert kept() is None


def test_with_no_sensor_a_result_has_no_energy_and_inside_its_block_there_is_none():
    with track(name="step") as call, pytest.raises(RuntimeError, match="after the `with` block"):
        rig.sleep(1), call.result()
    assert call.result() == dict.fromkeys(("energy_j", "idle_adjusted_j", "margin_j", "samples")) | {
        "seconds": approx(1, abs=0.01),
        "quality": "no_sensor",
        "flags": {"no_sensor": ANY},
        "spoiled": False,
    }


@pytest.mark.parametrize("bad", [-1, "many", float("nan"), [3]])
def test_bad_samples_warn_once_and_are_absent(board, bad, recwarn):
    for _ in range(2):
        with track(name="step") as call:
            call.samples, _ = bad, board.run(200, 1)
    assert (call.result()["samples"], flush()["tasks"]["step"]["samples"]) == (None, None)
    assert len(energy_warnings(recwarn)) == 1


def test_calls_at_the_same_time_share_each_moment(board):
    long = Request("long")
    board.run(200, 4)
    short = [Request("short") for _ in range(3)]
    board.run(200, 20)
    first, *_ = [each.end() for each in short]
    board.run(200, 4)
    long.end()
    assert first.result()["energy_j"] == approx((200 + IDLE_W) * 20 / 4, rel=0.01)
    record = flush()
    tasks = record["tasks"]
    assert (tasks["long"][ADJUSTED], tasks["short"][ADJUSTED]) == approx((200_000 * 13, 200_000 * 5), rel=0.01)
    assert sum(each["energy_j"] for each in tasks.values()) == approx(record["total_j"], rel=0.001)
    assert (record["quality"], [*record["flags"]], tasks["short"]["parent"]) == ("ok", ["tasks_overlap"], None)


def test_a_call_inside_a_request_has_its_requests_share_and_a_block_has_all_of_its_workers(board):
    def worker():
        with track(name="request"), track(name="decode"):
            begun.wait(), done.wait()

    begun, done = threading.Barrier(3), threading.Event()
    with track(name="main"):
        track(name="request")(track(name="decode")(lambda: None))()
        threads = [threading.Thread(target=worker) for _ in range(2)]
        for thread in threads:
            thread.start()
        begun.wait(), board.run(200, 10), done.set()
        for thread in threads:
            thread.join()
    record = flush()
    assert [each["energy_j"] for each in record["tasks"].values()] == approx([record["total_j"]] * 3, rel=0.002)
    assert (record["quality"], record["tasks"]["decode"]["parent"]) == ("ok", "request")


def serve(board, seconds, each_second=lambda: None, **options):
    """Eight requests at a time, of 4 s and 40 tokens, on a board that draws 200 W above idle."""
    requests = []
    for update in range(2 * seconds):
        requests.append(Request("generate", samples=40, **options))
        board.run(200, 0.5)
        if len(requests) == 8:
            requests.pop(0).end()
        if update % 2 and update > 47:
            each_second()
    return requests


def test_under_steady_load_a_window_has_the_true_joules_per_token(board):
    windows = []
    serve(board, 27, lambda: windows.append((snapshot(last_s=15), rig.now())))
    for record, _ in windows:
        figures = record["tasks"]["generate"]
        assert figures["energy_j"] / figures["samples"] == approx((200 + IDLE_W) / 80, rel=0.01)
        assert record["total_j"] == approx(15 * (200 + IDLE_W), rel=0.03)
    assert windows[-1][1] - windows[0][1] == approx(len(windows) - 1, abs=0.05)


def test_a_call_that_spans_a_flush_is_counted_whole_once_and_nobody_waits(board):
    done, running = Request("generate", samples=10), None
    board.run(200, 2), done.end()
    running = Request("generate", samples=30)
    start_s, _ = board.launch(200, 6)
    rig.sleep(3)
    first = flush(reset=True)["tasks"]["generate"]
    assert rig.now() - start_s < 3.5
    rig.sleep_until(board.free_at()), running.end()
    second = flush()["tasks"]["generate"]
    assert [(each["invocations"], each["samples"]) for each in (first, second)] == [(1, 10), (1, 30)]
    assert (first[ADJUSTED], second[ADJUSTED]) == approx((400_000, 1_200_000), rel=0.015)


def test_so_is_one_that_flushes_itself(board):
    track(name="step", samples=1)(board.run)(200, 1)
    with track(name="step", samples=1) as call:
        board.run(200, 3)
        early = flush()["tasks"]["step"]
        board.run(200, 2)
    assert (early[ADJUSTED], flush()["tasks"]["step"][ADJUSTED]) == approx((200_000, 600_000), rel=0.015)
    assert call.result()["idle_adjusted_j"] == approx(1_000, rel=0.015)


def test_a_flush_gives_up_its_wait_when_a_call_comes(board, clock):
    def call_once():
        if asked_s + 0.5 < rig.now() and not requests:
            requests.append(Request("step"))
        return rig.now() + 0.1

    track(name="step")(board.run)(200, 2)
    asked_s, requests = rig.now(), []
    stop = clock.repeat(call_once, "server")
    record = flush()
    stop()
    assert (record["tasks"]["step"][ADJUSTED], record["quality"]) == (approx(400_000, rel=0.015), "idle_unpaired")
    assert rig.now() - asked_s < 0.9


def test_without_a_wait_idle_is_learned_from_a_quiet_moment(board):
    step, start_s = track(name="step", wait=False)(board.run), rig.now()
    step(200, 2), rig.sleep(0.5)
    early = snapshot()
    assert (rig.now() - start_s < 3.1, early["quality"]) == (True, "idle_not_seen")
    assert (early["tasks"]["step"][ADJUSTED], early["tasks"]["step"][UNADJUSTED]) == (None, approx(537_000, rel=0.02))
    rig.sleep(8), step(200, 2)
    end_s, record = rig.now(), flush()
    assert (rig.now() - end_s < 0.5, record["quality"]) == (True, "ok")
    assert record["tasks"]["step"][ADJUSTED] == approx(400_000, rel=0.015)


def test_the_runs_of_a_sweep_share_their_idles_and_get_the_closing_one_later(board, store, recwarn):
    ends_s = []
    for trial in range(4):
        with mlflow.start_run(), track_energy(name="trial"):
            ends_s.append(board.run(100 + 30 * trial, 2)[1])
    flush()
    assert (ends_s[-1] - ends_s[0]) / 3 < 2.5
    runs = store.runs()
    assert [run.data.metrics["energy/task_mj"] for run in runs] == approx([200e3, 260e3, 320e3, 380e3], rel=0.015)
    assert ({run.data.tags["energy.quality"] for run in runs}, energy_warnings(recwarn)) == ({"ok"}, [])


def test_a_reset_starts_a_new_record(board):
    records = [track(name="trial")(board.run)(200, 2) and flush(reset=True) for _ in range(3)]
    assert [each["total_j"] for each in records] == approx([2 * (200 + IDLE_W)] * 3, rel=0.015)


def test_a_window_in_which_no_call_finished_still_has_its_energy(board, recwarn):
    track(name="step")(board.run)(200, 1), rig.sleep(30)
    record = snapshot(last_s=10)
    assert (record["duration_s"], energy_warnings(recwarn)) == (approx(10, abs=0.3), [])
    assert record["total_j"] == approx(record["duration_s"] * IDLE_W, rel=0.03)


def test_a_trials_description_and_report_follow_its_closing_idle(store, monkeypatch):
    monkeypatch.delenv("ENERGY_TRACKING_REPORT")
    gpu = rig.add_board("a100", drift_w_per_s=0.05)
    for seconds in (1, 20):  # the first is closed and drawn during the second
        with mlflow.start_run(), track_energy(name="trial"):
            gpu.run(60, seconds)
            if seconds > 1:
                wait_until(lambda: "idle_unpaired" in store.runs()[0].data.tags.get("mlflow.note.content", ""))
    flush()
    first = store.runs()[0]
    page = Path(store.client.download_artifacts(first.info.run_id, "energy/report.html", ".")).read_text("utf-8")
    assert first.data.tags["energy.quality"] == "ok"
    assert "idle_unpaired" not in first.data.tags["mlflow.note.content"] + page
