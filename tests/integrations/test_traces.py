"""Energy on MLflow's traces, with real traces in a real store."""

import asyncio
import contextvars
import gc
import sys
import threading
import time
import weakref
from pathlib import Path

import httpx
import mlflow
import pytest
from fastapi import FastAPI
from mlflow.tracing.client import TracingClient
from playwright.sync_api import expect
from pytest import approx

import rig
from browser import chromium, new_page
from energy_tracking import current_call, flush, track_energy
from energy_tracking.asgi import EnergyMiddleware
from energy_tracking.export import feedback
from energy_tracking.integrations import trace_calls, traces
from energy_tracking.runs import session
from energy_tracking.transformers import track_generate
from generating import Truth, prompts, tiny_gpt2
from jobs import wait_until
from jobs.servers import Gateway
from support import NO_WAIT, QUICK, energy_warnings, run_python

TOO_OLD = feedback.unsupported("sqlite:///mlflow.db")
pytestmark = pytest.mark.filterwarnings("always::energy_tracking.EnergyWarning")
needs_feedback = pytest.mark.skipif(bool(TOO_OLD), reason="this MLflow takes no feedback on traces")


@pytest.fixture(autouse=True)
def tracing(monkeypatch):
    monkeypatch.setattr(feedback, "RETRY_S", 0.05)
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_TRACE_LOGGING", "false")  # whose every flush takes seconds
    mlflow.tracing.reset()
    yield
    mlflow.tracing.reset()
    traces.live.clear()


@pytest.fixture
def work(board, store):
    """A tracked function that gives its true energy."""
    mlflow.set_tracking_uri(store.uri)

    @track_energy(name="work", **QUICK)
    def work(watts=250, seconds=1.0):
        return board.joules(*board.run(watts, seconds)).total

    work(seconds=0.2)  # so that no test's first call waits for idle
    return work


def feedback_of(span, name="energy_j"):
    return [each for each in TracingClient().get_trace_info(span.trace_id).assessments if each.name == name]


def energies_j(span):
    return [each.value for each in feedback_of(span)]


def counts(recwarn):
    return [each for each in energy_warnings(recwarn) if each.startswith("MLflow traces that have no")]


@needs_feedback
class TestWhichCalls:
    def test_a_block_in_a_trace_gives_it_the_calls_result_once(self, work, board):
        with mlflow.start_span() as span, track_energy(**QUICK) as call:
            true_j = board.joules(*board.run(250, 2)).total
        flush()
        work()
        flush()
        (figure,), result = feedback_of(span), call.result()
        assert figure.value == approx(result["energy_j"], rel=1e-4)
        assert figure.value == approx(true_j, rel=0.02)
        assert float(figure.metadata["margin_j"]) == approx(result["margin_j"], rel=0.05)
        assert (figure.metadata["quality"], feedback_of(span, "energy_doubt")) == ("ok", [])

    def test_the_figure_comes_with_no_flush_and_the_call_waits_for_nothing(self, work, cuda):
        work()
        began_s = rig.now()
        with mlflow.start_span() as span:
            true_j = work()
            rig.sleep(0.001)
        assert rig.now() - began_s == approx(1, abs=0.01)
        rig.sleep(traces.FIT_AFTER_S + 3)
        wait_until(lambda: energies_j(span))
        assert energies_j(span) == [approx(true_j, rel=0.03)]

    def test_calls_in_a_row_are_added_and_nested_ones_count_once(self, work, board):
        with mlflow.start_span() as span:
            true_j = work(150)
            with mlflow.start_span("child"), track_energy(**QUICK):
                true_j += work(300) + board.joules(*board.run(200, 1)).total + work(100)
        flush()
        assert energies_j(span) == [approx(true_j, rel=0.02)]
        assert feedback_of(span)[0].metadata["calls"] == "2"

    def test_a_trace_that_has_a_call_to_itself_gets_all_of_it(self, work, board):
        with track_energy(**QUICK) as call, mlflow.start_span() as span:
            true_j = work() + board.joules(*board.run(200, 1)).total
        flush()
        assert energies_j(span) == [approx(call.result()["energy_j"], rel=1e-4)]
        assert energies_j(span) == [approx(true_j, rel=0.02)]

    def test_several_traces_in_one_call_get_only_the_calls_inside_them(self, work, board, recwarn):
        with track_energy(**QUICK):
            with mlflow.start_span() as first:
                board.run(250, 0.5)
            with mlflow.start_span() as second:
                true_j = work(300, 1)
            with mlflow.start_span() as third:
                board.run(250, 0.5)
        flush()
        assert [energies_j(each) for each in (first, second, third)] == [[], [approx(true_j, rel=0.05)], []]
        assert counts(recwarn) == [f"MLflow traces that have no energy_j: 2, as {trace_calls.NO_OWN_CALL}."]

    @pytest.mark.parametrize(("before_s", "after_s"), [(20, 0), (0, 20)])
    def test_a_short_trace_does_not_get_a_long_call(self, work, board, before_s, after_s):
        with track_energy(**QUICK):
            board.run(250, before_s + 0.01)
            with mlflow.start_span() as span:
                true_j = work(150)
            board.run(250, after_s + 0.01)
        flush()
        assert energies_j(span) == [approx(true_j, rel=0.05)]

    def test_a_workers_trace_keeps_the_main_threads_from_taking_the_whole_call(self, work, board):
        with track_energy(**QUICK):
            with mlflow.start_span() as span:
                board.run(250, 0.5)
            (worker := threading.Thread(target=mlflow.trace(lambda: board.run(250, 0.5)))).start()
            worker.join()
        flush()
        assert energies_j(span) == []

    @pytest.mark.parametrize("is_trace_outside", [True, False])
    @pytest.mark.parametrize("kind", ["function", "coroutine", "generator", "async generator"])
    def test_each_kind_of_function_under_both_decorators(self, work, board, kind, is_trace_outside):
        seen = []

        def function():
            seen.append((mlflow.get_current_active_span(), board.joules(*board.run(250, 1)).total))

        async def coroutine():
            function()

        def generator():
            for _ in range(3):
                yield function()

        async def async_generator():
            for _ in range(3):
                yield function()

        async def consume(items):
            return [item async for item in items]

        inner, finish = {
            "function": (function, bool),
            "coroutine": (coroutine, asyncio.run),
            "generator": (generator, list),
            "async generator": (async_generator, lambda items: asyncio.run(consume(items))),
        }[kind]
        track = track_energy(**QUICK)
        finish((mlflow.trace(track(inner)) if is_trace_outside else track(mlflow.trace(inner)))())
        flush()
        assert energies_j(seen[0][0]) == [approx(sum(true_j for _, true_j in seen), rel=0.03)]

    def test_a_generator_that_serves_several_traces_gives_none_its_whole(self, work, board, recwarn):
        @track_energy(**QUICK)
        def batches():
            for _ in range(2):
                yield board.run(250, 1)

        items = batches()
        with mlflow.start_span() as first:
            next(items)
        with mlflow.start_span() as second:
            list(items)
        flush()
        assert energies_j(first) == energies_j(second) == []
        assert counts(recwarn) == [f"MLflow traces that have no energy_j: 2, as {trace_calls.TANGLED}."]

    @pytest.mark.parametrize("together_s", [1, 30])
    def test_a_call_that_outlives_the_one_around_it_is_never_counted_twice(self, work, board, together_s):
        inner = track_energy(name="inner", **QUICK)
        with mlflow.start_span() as span:
            with track_energy(**QUICK):
                (context := contextvars.copy_context()).run(inner.__enter__)
                start_s, _ = board.run(250, together_s)
            _, end_s = board.run(250, 1)
        context.run(inner.__exit__)
        flush()
        # After a long time together, the outer call holds a part of the inner, which cannot be taken out.
        assert energies_j(span) == ([approx(board.joules(start_s, end_s).total, rel=0.03)] if together_s == 1 else [])

    def test_requests_side_by_side_each_get_their_own_result(self, work, board):
        app, seen = FastAPI(), []
        app.add_middleware(EnergyMiddleware)

        @app.get("/ask")
        @mlflow.trace
        async def ask(steps: int):
            seen.append((mlflow.get_current_active_span(), current_call()))
            for _ in range(steps):
                board.run(250, 0.25)
                await asyncio.sleep(0.01)

        async def ask_all():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
                await client.get("/ask?steps=0")
                start_s = rig.now()
                await asyncio.gather(*(client.get(f"/ask?steps={steps}") for steps in (2, 4, 8)))
                return board.joules(start_s, rig.now()).total

        true_j = asyncio.run(ask_all())
        flush()
        for span, call in seen[1:]:
            assert energies_j(span) == [approx(call.result()["energy_j"], rel=1e-4)]
        assert sum(energies_j(span)[0] for span, _ in seen[1:]) == approx(true_j, rel=0.03)

    def test_a_call_on_another_gpu_is_added_to_the_one_around_it(self, board, store):
        other = rig.add_board("a100", awake_w=0, awake_s=0)
        with mlflow.start_span() as span, track_energy(name="outer", devices=[0], **QUICK) as outer:
            with track_energy(name="inner", devices=[1], **QUICK) as inner:
                other.run(250, 1)
            board.run(250, 1)
        flush()
        assert energies_j(span) == [approx(outer.result()["energy_j"] + inner.result()["energy_j"], rel=1e-4)]

    def test_generate_counts_once_with_its_prefill_and_decode(self, cuda, board, store):
        truth = Truth(model := track_generate(tiny_gpt2(), **QUICK), board)
        with mlflow.start_span() as span:
            truth.generate(model.generate, **prompts(20, 12), max_new_tokens=10, min_new_tokens=10)
        flush()
        assert energies_j(span) == [approx(sum(truth.joules()), rel=0.03)]

    def test_a_call_that_logs_nowhere_gives_a_trace_nothing(self, work, board, recwarn):
        quiet = track_energy(name="quiet", trackers=[], **QUICK)
        with mlflow.start_span() as outside, quiet:
            board.run(250, 1)
        with quiet, mlflow.start_span() as inside:
            board.run(250, 1)
        flush()
        assert (energies_j(outside), energies_j(inside), counts(recwarn)) == ([], [], [])


@needs_feedback
class TestDoubts:
    def test_with_no_sensor_there_is_no_figure(self, store, recwarn):
        with mlflow.start_span() as span, track_energy():
            rig.sleep(1)
        flush()
        assert energies_j(span) == []
        assert counts(recwarn) == [f"MLflow traces that have no energy_j: 1, as {trace_calls.UNMEASURED}."]

    def test_a_simulated_figure_is_called_that(self, store):
        with mlflow.start_span() as span, track_energy(**NO_WAIT):
            rig.sleep(1)
        flush()
        (figure,), (doubt,) = feedback_of(span), feedback_of(span, "energy_doubt")
        assert (doubt.value, figure.metadata["simulated"], "(simulated)" in figure.rationale) == (
            "simulated",
            "True",
            True,
        )

    def test_a_share_of_a_gpu_is_called_estimated(self, work, board):
        other, context = track_energy(name="other", **QUICK), contextvars.Context()
        context.run(other.__enter__)
        with mlflow.start_span() as span:
            work()
        context.run(other.__exit__)
        flush()
        assert [each.value for each in feedback_of(span, "energy_doubt")] == ["estimated"]
        assert feedback_of(span)[0].metadata["estimated"] == "True"

    def test_a_spoiled_figure_is_called_that(self, board, store):
        with mlflow.start_span() as span, track_energy(**QUICK) as call:
            board.run(250, 2)
        session.current().flush(flags={"profiled": "A profiler was attached."})
        assert call.result()["spoiled"]
        assert [each.value for each in feedback_of(span, "energy_doubt")] == ["spoiled"]


@needs_feedback
class TestLimits:
    def test_above_the_rate_traces_are_skipped_and_counted(self, work, monkeypatch, recwarn):
        monkeypatch.setattr(traces, "MAX_BURST", 4)
        spans = []
        for _ in range(20):  # at 100 a second, which earns three more
            with mlflow.start_span() as span:
                work(seconds=0.01)
            spans.append(span)
        flush()
        given = [figure for span in spans for figure in feedback_of(span)]
        assert (len(given), given[-1].metadata["traces_skipped"]) == (7, "13")
        flush()
        assert counts(recwarn) == [f"MLflow traces that have no energy_j: 13, as {traces.TOO_FAST}."]

    def test_only_the_outermost_calls_are_kept_and_those_up_to_a_limit(self, work, monkeypatch, recwarn):
        monkeypatch.setattr(trace_calls, "MAX_CALLS", 5)
        with mlflow.start_span() as nested, track_energy(**QUICK):
            true_j = sum(work(seconds=0.1) for _ in range(20))
        with mlflow.start_span() as flat:
            for _ in range(6):
                work(seconds=0.1)
        flush()
        assert (energies_j(nested), energies_j(flat)) == ([approx(true_j, rel=0.03)], [])
        assert counts(recwarn) == [f"MLflow traces that have no energy_j: 1, as {trace_calls.TOO_MANY_CALLS}."]

    def test_nothing_is_kept_of_a_trace_that_has_its_figure(self, work):
        with mlflow.start_span(), track_energy(**QUICK) as call:
            work()
        call = weakref.ref(call)
        flush()
        gc.collect()
        assert (call(), traces.live) == (None, {})

    def test_traces_that_never_end_are_not_all_kept(self, store, monkeypatch):
        monkeypatch.setattr(traces, "MAX_KEPT", 3)
        spans = [mlflow.start_span_no_context("forgotten") for _ in range(5)]
        assert list(traces.live) == [span.trace_id for span in spans[2:]]

    def test_a_call_between_traces_runs_none_of_their_code(self, work):
        with mlflow.start_span():
            work()
        files = set()
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename).name))
        try:
            work(seconds=0.001)
        finally:
            sys.setprofile(None)
        assert "function.py" in files
        assert not files & {"traces.py", "trace_calls.py"}


@needs_feedback
class TestSending:
    def test_a_figure_waits_for_a_tracker_that_is_down(self, board, server, recwarn):
        with Gateway(server.uri) as gateway:
            gateway.mode("up")
            mlflow.set_tracking_uri(gateway.uri)
            with mlflow.start_span() as span, track_energy(**QUICK):
                board.run(250, 1)
            gateway.mode(503)
            rig.sleep(traces.FIT_AFTER_S + 3)
            wait_until(lambda: any("log energy_j" in each and "HTTP 503" in each for each in energy_warnings(recwarn)))
            gateway.mode("up")
            wait_until(lambda: energies_j(span))
            flush()
            assert (len(energies_j(span)), counts(recwarn)) == (1, [])

    @pytest.mark.parametrize("is_stored", [True, False])
    def test_a_try_that_fails_is_counted_and_then_made_good_once(self, work, monkeypatch, recwarn, is_stored):
        log, is_broken = TracingClient.log_assessment, True

        def fail(*args):
            if is_stored or not is_broken:
                log(*args)
            if is_broken:
                raise TimeoutError

        with mlflow.start_span() as span:
            work()
        monkeypatch.setattr(feedback, "RETRY_S", 100)
        monkeypatch.setattr(TracingClient, "log_assessment", fail)
        flush()
        is_broken = False
        flush()
        assert len(energies_j(span)) == 1
        assert traces._ended._sender.missed() == {}
        assert is_stored or counts(recwarn)[0].endswith("1, as the tracker has not taken it so far.")

    def test_a_dead_tracker_is_owed_only_so_many(self, monkeypatch):
        monkeypatch.setattr(feedback, "MAX_UNSENT", 3)
        with Gateway() as gateway:
            sender = feedback.FeedbackSender((stopped := threading.Event()).is_set)
            for number in range(5):
                sender.submit(gateway.uri, f"tr-{number}", [])
            assert sender.missed() == {"the tracker was down or too slow": 2, "the tracker has not taken it so far": 3}
            stopped.set()

    def test_a_tracker_that_hangs_holds_up_one_flush_until_its_deadline(self):
        with Gateway() as gateway:
            gateway.mode("hung")
            sender = feedback.FeedbackSender((stopped := threading.Event()).is_set)
            sender.submit(gateway.uri, "tr-1", [])
            sender.flush(time.perf_counter() + 0.1)
            sender.flush(time.perf_counter() + 3600)
            assert sender.missed() == {"the tracker has not taken it so far": 1}
            stopped.set()

    def test_a_trace_that_never_arrives_is_given_up(self, store, monkeypatch):
        monkeypatch.setattr(feedback, "RETRY_S", 0.002)
        sender = feedback.FeedbackSender((stopped := threading.Event()).is_set)
        sender.submit(store.uri, "tr-deleted", [feedback.Feedback("energy_j", 1.0, "", {})])
        wait_until(lambda: sender.missed() == {"the tracker lacks them": 1})
        stopped.set()

    def test_a_script_that_just_ends_gives_its_last_trace_a_figure(self, store):
        done = run_python(
            f"""
            import time, mlflow
            with mlflow.start_span():
                from energy_tracking import track_energy
                with track_energy(**{NO_WAIT}):
                    time.sleep(0.5)
        """,
            MLFLOW_ENABLE_ASYNC_TRACE_LOGGING="true",
        )
        assert (done.returncode, "Traceback" in done.stderr, "energy_j" in done.stderr) == (0, False, False), (
            done.stderr
        )
        (trace,) = store.client.search_traces(["0"])
        assert sorted(each.name for each in trace.info.assessments) == ["energy_doubt", "energy_j"]


def test_an_old_mlflow_is_named_as_the_cause(work, monkeypatch, recwarn):
    if not TOO_OLD:
        monkeypatch.setattr(mlflow, "__version__", "3.1.0")
    with mlflow.start_span():
        work()
    assert flush()["tasks"]["work"]["invocations"] == 2
    assert ["mlflow>=3.2" in each for each in energy_warnings(recwarn) if "trace" in each] == [True]


@needs_feedback
def test_the_traces_table_has_a_column_of_energy(server, monkeypatch):
    monkeypatch.delenv("MLFLOW_ENABLE_ASYNC_TRACE_LOGGING")
    mlflow.set_tracking_uri(server.uri)
    experiment, calls = mlflow.set_experiment("chat").experiment_id, []

    @mlflow.trace
    def answer(seconds):
        with track_energy(name="answer", **NO_WAIT) as call:
            rig.sleep(seconds)
        calls.append(call)

    for seconds in (1, 2, 3):
        answer(seconds)
    flush()
    with chromium() as browser:
        page = new_page(browser, 1600, 800)
        page.goto(f"{server.uri}/#/experiments/{experiment}/traces")
        page.get_by_role("button", name="Got it").click()  # a first visit's advice, which covers the table
        (header := page.get_by_role("columnheader").filter(has_text="energy_j")).scroll_into_view_if_needed()
        expect(header).to_be_in_viewport()
        rows = [row.splitlines()[-2:] for row in page.get_by_role("row").all_inner_texts()]
        assert rows[0] == ["energy_doubt", "energy_j"]
        assert [doubt for doubt, _ in rows[1:]] == ["simulated"] * 3
        shown_j = sorted(float(figure) for _, figure in rows[1:])
        assert shown_j == approx([call.result()["energy_j"] for call in calls], rel=1e-4)
        assert page.outside == []
