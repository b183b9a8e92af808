import asyncio
import functools
import inspect
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo
from pytest import approx

import rig
from energy_tracking import flush, track_energy
from energy_tracking.integrations.stage import guarded
from energy_tracking.runs import session
from support import energy_warnings

track = functools.partial(track_energy, name="step", idle_w=67.3, trackers=[])


def logged(function):
    @functools.wraps(function)
    def wrapper():
        return function()

    return wrapper


async def collected(values):
    return [value async for value in values]


def generator(work):
    def stream():
        for token in range(3):
            work()
            yield token

    return logged(stream), list


def coroutine(work):
    async def answer():
        return [work() and token for token in range(3)]

    return logged(answer), asyncio.run


def async_generator(work):
    async def stream():
        for token in range(3):
            work()
            yield token

    return logged(stream), lambda values: asyncio.run(collected(values))


def coroutine_that_returns_a_generator(work):
    async def respond():
        return generator(work)[0]()

    return respond, lambda response: list(asyncio.run(response))


@pytest.mark.parametrize("kind", [generator, coroutine, async_generator, coroutine_that_returns_a_generator])
def test_work_that_a_call_returns_undone_is_still_its_own(board, kind):
    function, consume = kind(lambda: board.run(200, 0.1))
    tracked = track(samples=3)(function)
    for _ in range(5):
        result = tracked()
        rig.sleep(0.3)
        assert consume(result) == [0, 1, 2]
    step = flush()["tasks"]["step"]
    assert (step["invocations"], step["samples"]) == (5, 15)
    assert step["idle_adjusted_mj_per_task"] == approx(60_000, rel=0.02)


def test_a_primed_generator_takes_a_value_at_once_and_an_awaitable_one_stays_so(board):
    def echo():
        yield (yield)

    def primed():
        next(made := echo())
        return made

    assert track()(primed)().send(7) == 7
    assert inspect.isawaitable(track()(logged(types.coroutine(echo)))())


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="eager", **options)


@torch._dynamo.config.patch(recompile_limit=2)
def test_tracked_functions_do_not_share_a_recompile_limit():
    torch._dynamo.reset()
    for number in range(3):
        exec(f"def layer(values): return values + {number}", names := {})
        assert torch.compile(track()(names["layer"]), backend="eager", fullgraph=True)(torch.zeros(1)) == number
    flush()


def test_tracking_inside_a_graph_never_has_it_compiled_again():
    inner, graphs = track(name="inner")(lambda values: values + 1), []

    def both(values):
        with track_energy(name="__dict__"):
            return inner(values) * 2

    function = torch.compile(both, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(2):
        assert [track()(function)(torch.ones(1)) for _ in range(2)] == [4, 4]
        assert "task_compiled" in flush(reset=True)["flags"]
    assert len(graphs) == 1


def broken(values):
    torch._dynamo.graph_break()
    return values + 1


def in_a_loop(values, **options):
    for _ in range(1):
        with track_energy(name="step", idle_w=67.3, trackers=[], **options):
            values = broken(values)
    return values


def in_a_block(values):
    with track_energy(name="step", idle_w=67.3, trackers=[]):
        return broken(values)


def made_earlier(values, tracking):
    with tracking:
        return broken(values)


def streamed(values):
    yield broken(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: in_a_loop,
        lambda: functools.partial(made_earlier, tracking=track()),
        lambda: in_a_block,
        lambda: track()(broken),
        lambda: lambda values, stream=track()(streamed): sum(stream(values)),  # noqa: B008
    ],
    ids=["block in a loop", "block made earlier", "block", "function", "generator"],
)
def test_calls_that_a_graph_break_leaves_uncompiled_are_all_tracked(board, make, recwarn):
    function = compiled(make())
    first = function(torch.zeros(1))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [first, function(torch.zeros(1)), function(torch.zeros(1))] == [1, 1, 1]
    assert flush()["tasks"]["step"]["invocations"] == 3
    assert not [warning for warning in energy_warnings(recwarn) if "failed" in warning or "compile" in warning]


def test_a_block_whose_state_draws_dynamo_into_it_passes_through_and_is_flagged(board):
    function = compiled(functools.partial(in_a_loop, state=torch.nn.Linear(1, 1)))
    assert track(name="outer")(function)(torch.zeros(1)) == 1
    record = flush()
    assert (list(record["tasks"]), "task_compiled" in record["flags"]) == (["outer"], True)


def test_a_callbacks_hook_is_not_compiled_with_the_step_that_calls_it():
    """As Lightning's are called, under manual optimisation."""
    compiling = []

    class Callback:
        _stage = types.SimpleNamespace(broken=False)

        @guarded
        def on_before_backward(self, loss):
            compiling.append(torch.compiler.is_dynamo_compiling())

    compiled(lambda loss: Callback().on_before_backward(loss + 1))(torch.zeros(1))
    assert compiling == [False]


def test_a_generator_in_a_whole_graph_passes_through_with_a_warning(recwarn):
    @track()
    def stream(values):
        yield values + 1

    assert compiled(lambda values: sum(stream(values)), fullgraph=True)(torch.zeros(1)) == 1
    flush()
    assert "'step' was called inside torch.compile" in energy_warnings(recwarn)[0]


def test_calls_on_one_thread_leave_a_graph_capture_on_another_unharmed(board, cuda):
    step = track()(lambda: board.launch(200, 0.1))

    def job():
        for _ in range(30):
            step()
        return flush()["tasks"]["step"]

    with cuda.capture(), ThreadPoolExecutor() as pool:
        figures = pool.submit(job).result()
    assert (cuda.broken_captures, figures["idle_adjusted_mj_per_task"]) == (0, approx(20_000, rel=0.02))


def test_a_session_that_cannot_be_made_costs_a_warning_and_not_the_call(monkeypatch, recwarn):
    monkeypatch.setattr(session, "Session", lambda *_: 1 / 0)
    assert track()(lambda: 42)() == 42
    assert "ZeroDivisionError" in energy_warnings(recwarn)[0]
    with pytest.raises(ZeroDivisionError):
        track(strict=True)(lambda: 42)()
