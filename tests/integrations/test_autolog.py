import functools
import threading

import lightning.pytorch as pl
import mlflow
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from pytest import approx

import rig
from energy_tracking import EnergyCallback, autolog, flush, track_energy
from energy_tracking.integrations import autolog as automatic
from lightning_parts import OneWeight
from plain_loops import Net, adam, loader, loss_of, train_step
from support import ADJUSTED, energy_warnings


@pytest.fixture
def optimizers(board):
    autolog(trackers=[])
    return [torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1) for _ in range(2)]


def counts():
    return {task: figures["invocations"] for task, figures in flush()["tasks"].items()}


def steps(board, optimizer, count):
    for _ in range(count):
        board.run(200, 0.05)
        optimizer.step()


def test_a_plain_loop_goes_round_once_however_many_optimisers_it_has_and_what_follows_is_no_step(board, optimizers):
    for _ in range(40):
        for optimizer in optimizers:
            board.run(200, 0.05), optimizer.step()
    board.run(100, 30)
    record = flush()
    train = record["tasks"]["train"]
    assert (train["invocations"], train[ADJUSTED]) == (40, approx(20_000, rel=0.02))
    assert record["total_j"] == approx(4 * 267.3 + 30 * 167.3, rel=0.01)


def test_an_optimiser_that_calls_its_base_class_steps_once(optimizers):
    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    mine = Mine([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for _ in range(10):
        rig.sleep(0.1), mine.step()
    assert counts() == {"train": 10}


def test_a_compiled_step_is_followed_and_nothing_of_ours_is_compiled(board, optimizers):
    torch._dynamo.reset()
    (parameter,), graphs = optimizers[0].param_groups[0]["params"], []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step():
        (2 * parameter).sum().backward()
        optimizers[0].step()

    for _ in range(20):
        board.run(200, 0.1), step()
    train = flush()["tasks"]["train"]
    assert (train["invocations"], train[ADJUSTED], len(graphs)) == (20, approx(20_000, rel=0.02), 2)


@pytest.mark.parametrize("decorated", [False, True])
def test_a_resumed_optimiser_that_is_compiled_whole_stays_so(optimizers, recwarn, monkeypatch, decorated):
    class Whole(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].add_(1)

    monkeypatch.setattr(automatic, "_missed_steps", False)
    whole = Whole([values := torch.zeros(1)], {})
    whole.load_state_dict(whole.state_dict())
    step = torch.compile(lambda: whole.step(), backend="eager", fullgraph=True)
    step = track_energy(name="step", trackers=[])(step) if decorated else step
    step(), step()
    automatic._warn_of_missed_steps()
    assert (values, counts()) == (2, {"step": 2} if decorated else {})
    assert any("torch.compile" in warning for warning in energy_warnings(recwarn)) != decorated


def test_a_decorated_step_is_counted_once_and_its_loader_sets_nothing_going(cuda, monkeypatch):
    autolog(trackers=[])
    model, chains = Net(), []
    optimizer = adam(model)
    step = track_energy(name="step", trackers=[])(train_step)
    monkeypatch.setattr("energy_tracking.integrations.autolog.loop.Chain", lambda *arguments: chains.append(arguments))
    for batch in loader(32 * 20):
        step(model, optimizer, *batch)
    assert (counts(), chains) == ({"step": 20}, [])


@pytest.mark.parametrize("explicit", [False, True])
def test_a_trainer_gets_one_callback_until_it_is_disabled(explicit):
    class Model(OneWeight):
        def training_step(self, batch, index):
            return rig.sleep(0.1) or self.weight.sum()

    original, options = pl.Trainer.fit, {"devices": "simulated", "trackers": []}
    autolog(**options), autolog(**options)
    quiet = functools.partial(pl.Trainer, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = quiet(callbacks=[EnergyCallback(**options)] * explicit, max_epochs=1, accelerator="cpu")
    trainer.fit(Model(), range(7))
    assert counts() == {"train": 7}
    autolog(disable=True)
    assert (pl.Trainer.fit, sum(isinstance(each, EnergyCallback) for each in trainer.callbacks)) == (original, explicit)


@pytest.mark.parametrize(
    ("turns", "expected"), [("a" * 20 + "b" * 20, 40), ("aaaabbbb" * 5, 40), ("aaaaab" * 6, 30), ("ab" * 20, 20)]
)
def test_optimisers_that_take_turns_are_counted_by_the_loop_s_rounds(board, optimizers, turns, expected):
    for turn in turns:
        steps(board, optimizers["ab".index(turn)], 1)
    train = flush()["tasks"]["train"]
    assert (train["invocations"], train["energy_j"]) == (expected, approx(len(turns) * 0.05 * 267.3, rel=0.02))


@pytest.mark.parametrize("has_one_each", [False, True])
def test_a_step_for_each_group_or_parameter_is_one_step(board, optimizers, has_one_each):
    parameters = [torch.nn.Parameter(torch.ones(1)) for _ in range(10)]
    own = [torch.optim.SGD([each]) for each in parameters]
    shared = torch.optim.SGD([{"params": [each]} for each in parameters])
    groups = shared.param_groups
    for _ in range(30):
        board.run(200, 0.05)
        for optimizer, group in zip(own, groups, strict=True):
            shared.param_groups = [group]
            (optimizer if has_one_each else shared).step()
    assert counts() == {"train": 30}


@pytest.mark.parametrize("start_up_s", [5, 100])
def test_start_up_is_not_in_the_first_step(board, optimizers, start_up_s):
    rig.sleep(start_up_s)
    steps(board, optimizers[0], 20)
    train = flush()["tasks"]["train"]
    assert (train["invocations"], train["unadjusted_mj_per_task"]) == (20, approx(50 * 267.3, rel=0.02))


@pytest.mark.parametrize(("every", "seconds"), [(1, 0.2), (10, 1), (20, 45)])
def test_a_tracked_block_between_steps_is_its_own_task(board, optimizers, every, seconds):
    for _ in range(40 // every):
        steps(board, optimizers[0], every)
        with track_energy(name="sample", trackers=[]) as call, torch.no_grad():
            board.run(100, seconds)
    result = call.result()
    assert result["energy_j"] == approx(seconds * 167.3, abs=result["margin_j"])
    tasks = flush()["tasks"]
    assert {name: (each["invocations"], each["parent"]) for name, each in tasks.items()} == {
        "train": (40, None),
        "sample": (40 // every, None),
    }
    assert tasks["train"][ADJUSTED] == approx(10_000, rel=0.03)
    assert tasks["sample"][ADJUSTED] == approx(100_000 * seconds, rel=0.03)


def test_one_block_of_evaluation_may_outlast_many_windows(board, optimizers):
    for _ in range(2):
        steps(board, optimizers[0], 20)
        with torch.no_grad():
            board.run(100, 90)
    tasks = flush()["tasks"]
    assert (tasks["train"][ADJUSTED], tasks["validation"][ADJUSTED]) == approx((10_000, 9_000_000), rel=0.02)


def test_a_pause_between_cells_is_in_no_step(board, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell(user_ns={"board": board, "steps": steps})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    autolog(trackers=[])
    shell.user_ns["optimizer"] = adam(Net())
    for _ in range(2):
        shell.run_cell("steps(board, optimizer, 30)").raise_error()
        rig.sleep(12)
    train = flush()["tasks"]["train"]
    assert (train["invocations"], train["unadjusted_mj_per_task"]) == (60, approx(50 * 267.3, rel=0.02))


def test_each_run_has_its_own_steps_and_nothing_after_its_end(board, store):
    autolog()
    optimizer, run_ids = adam(Net()), []
    for count in (20, 30):
        with mlflow.start_run() as run:
            steps(board, optimizer, count)
        run_ids.append(run.info.run_id)
        board.run(100, 5)
    flush()
    assert len(mlflow.search_runs()) == 2
    for run_id, count in zip(run_ids, (20, 30), strict=True):
        record = mlflow.artifacts.load_dict(f"runs:/{run_id}/energy/record.json")
        assert record["tasks"]["train"]["invocations"] == count
        assert record["total_j"] == approx(count * 0.05 * 267.3, rel=0.02)


def test_each_thread_has_a_loop_of_its_own(board, optimizers):
    for count in (20, 30):
        thread = threading.Thread(target=lambda count=count: steps(board, adam(Net()), count))
        thread.start()
        while thread.is_alive():
            rig.sleep(0.1)
        rig.sleep(20)
    train = flush()["tasks"]["train"]
    assert (train["invocations"], train[ADJUSTED]) == (50, approx(10_000, rel=0.03))


def test_the_loop_of_a_thread_that_has_ended_takes_nothing_from_later_work(board, optimizers):
    thread = threading.Thread(target=steps, args=(board, optimizers[0], 20))
    thread.start()
    while thread.is_alive():
        rig.sleep(0.1)
    rig.sleep(2)
    with track_energy(name="later", trackers=[]):
        board.run(100, 60)
    record = flush()
    assert (record["tasks"]["later"][ADJUSTED], record["quality"]) == (approx(6_000_000, rel=0.01), "ok")


def test_steps_in_a_graph_are_said_to_be_missed_and_are_in_the_total(board, cuda, optimizers, recwarn):
    steps(board, optimizers[0], 3)
    with cuda.capture(), torch.no_grad():
        optimizers[0].step()
    board.run(200, 5)
    record = flush()
    assert (record["quality"], record["spoiled"], cuda.broken_captures) == ("steps_in_graph", True, 0)
    assert record["total_j"] == approx(5.15 * 267.3, rel=0.01)
    assert "CUDA graph" in energy_warnings(recwarn)[0]


def test_a_given_power_limit_holds_until_the_flush():
    board = rig.add_board("a100-tunable")
    autolog(trackers=[], power_limit=250)
    steps(board, adam(Net()), 20)
    during_w = board["chosen_limit_w"]
    flush()
    assert (during_w, board["chosen_limit_w"]) == (250, board["power_limit_w"])


def test_a_search_for_a_power_limit_runs_on_a_plain_loop_s_steps():
    board = rig.add_board("a100-tunable")
    autolog(trackers=[], power_limit="auto", max_slowdown=0.15)
    optimizer = adam(Net())
    for _ in range(1000):
        board.run(280, 0.1)
        optimizer.step()
    tuning = flush()["tuning"]
    assert tuning["best"]["power_limit_w"] < 400
    assert tuning["saving_pct"] > 5


def test_a_breakdown_has_the_phases_of_a_plain_step(cuda):
    autolog(trackers=[], breakdown=True)
    model = Net(0.11)
    optimizer = adam(model)
    for index, batch in enumerate(loader(32 * 60)):
        train_step(model, optimizer, *batch)
        if index == 30:
            with track_energy(name="sample", trackers=[]):
                model(batch[0])
    tasks = flush()["tasks"]
    assert (tasks["train.forward"][ADJUSTED], tasks["train.backward"][ADJUSTED]) == approx((18_700, 50_600), rel=0.03)
    assert (tasks["train.forward"]["parent"], tasks["sample"]["parent"]) == ("train", None)


@pytest.mark.parametrize(("samples", "expected"), [(5, 100), (lambda batch: batch[0].numel(), 2560)])
def test_the_samples_option_counts_in_place_of_the_loader(cuda, samples, expected):
    autolog(trackers=[], samples=samples, unit="token")
    model = Net()
    optimizer = adam(model)
    for batch in loader(640):
        train_step(model, optimizer, *batch)
    train = flush()["tasks"]["train"]
    assert (train["samples"], train["unit"]) == (expected, "token")


def test_steps_on_one_batch_that_was_kept_have_no_samples(cuda):
    autolog(trackers=[])
    model = Net()
    optimizer, batch = adam(model), next(iter(loader(640)))
    for _ in range(50):
        train_step(model, optimizer, *batch)
    assert flush()["tasks"]["train"]["samples"] is None


def test_turning_it_off_leaves_what_another_library_has_wrapped_since(board, monkeypatch):
    originals = torch.no_grad.__enter__, torch.nn.Module.train, torch.optim.Optimizer.__init__
    monkeypatch.setattr(torch, "save", torch.save)
    autolog(trackers=[])
    optimizer, ours = adam(Net()), torch.save
    torch.save = theirs = lambda *arguments: ours(*arguments)
    autolog(disable=True)
    steps(board, optimizer, 5)
    torch.save(1, "one.pt")
    assert (torch.save, torch.load("one.pt"), counts()) == (theirs, 1, {})
    assert (torch.no_grad.__enter__, torch.nn.Module.train, torch.optim.Optimizer.__init__) == originals


def test_it_changes_no_result_and_no_graph(cuda):
    def train():
        torch._dynamo.reset()
        torch.manual_seed(0)
        model, graphs = Net(), []
        optimizer = adam(model)

        @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
        def step(inputs):
            model.eval()
            with torch.no_grad():
                targets = model(inputs) + 1
                torch._dynamo.graph_break()
                targets = 2 * targets
            model.train()
            loss_of(model, inputs, targets).backward()
            optimizer.step()

        for inputs, _ in loader(320, shuffle=True):
            step(inputs)
        return [each.tolist() for each in model.parameters()], graphs

    plain = train()
    autolog(trackers=[])
    assert train() == plain
    assert counts() == {"train": 10}
