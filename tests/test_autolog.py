import functools
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from pytest import approx

import rig
from energy_tracking import EnergyCallback, autolog, flush, track_energy
from energy_tracking.integrations import autolog as automatic
from jobs import command_line
from support import ADJUSTED, ROOT, energy_warnings


@pytest.fixture
def optimizers(board):
    autolog(trackers=[])
    return [torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1) for _ in range(2)]


def counts():
    return {task: figures["invocations"] for task, figures in flush()["tasks"].items()}


def test_a_plain_loop_goes_round_once_however_many_optimisers_it_has_and_what_follows_is_no_step(board, optimizers):
    for _ in range(41):
        for optimizer in optimizers:
            board.run(200, 0.05), optimizer.step()
    board.run(100, 30)
    train = flush()["tasks"]["train"]
    assert (train["invocations"], train[ADJUSTED]) == (40, approx(20_000, rel=0.02))


def test_an_optimiser_that_calls_its_base_class_steps_once(optimizers):
    class Mine(torch.optim.SGD):
        def step(self):
            super().step()

    mine = Mine([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for _ in range(11):
        rig.sleep(0.1), mine.step()
    assert counts() == {"train": 10}


def test_a_compiled_step_is_followed_and_nothing_of_ours_is_compiled(board, optimizers):
    torch._dynamo.reset()
    (parameter,), graphs = optimizers[0].param_groups[0]["params"], []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step():
        (2 * parameter).sum().backward()
        optimizers[0].step()

    for _ in range(21):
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


def test_a_decorated_step_is_counted_once(board, optimizers):
    step = track_energy(name="step", trackers=[])(lambda: (board.run(200, 0.1), optimizers[0].step()))
    for _ in range(5):
        step()
    assert counts() == {"step": 5}


@pytest.mark.parametrize("explicit", [False, True])
def test_a_trainer_gets_one_callback_until_it_is_disabled(explicit):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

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


@pytest.mark.real_time
def test_an_unchanged_script_has_its_steps_inside_the_commands_total(board, store, monkeypatch):
    """`benchmarks/autolog.py` has the two Trainers too."""
    board.set(query_cost_j=0)  # a given idle leaves our reads in the figure, and a busy machine's steps hold more
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('the site has one too')")
    monkeypatch.setenv("PYTHONPATH", f"site:{ROOT}/tests/rig")
    done = command_line(
        "run", "--autolog", "--idle-w", 67.3, sys.executable, ROOT / "tests/jobs/unchanged.py", "loop", 41
    )
    assert (done.returncode, done.stdout.count("the site has one too")) == (0, 1), done.stderr
    assert "\n  train " in done.stderr  # in the command's table
    record = store.record()
    train, command = record["tasks"]["train"], record["tasks"]["command"]
    assert (train["invocations"], train["parent"], train[ADJUSTED]) == (40, "command", approx(10_000, rel=0.02))
    assert record["total_j"] == approx(command["energy_j"], rel=0.01)


def test_a_second_phase_with_a_new_optimiser_is_followed(board, optimizers):
    for optimizer in optimizers:
        for _ in range(20):
            board.run(200, 0.05), optimizer.step()
    assert counts() == {"train": 19 + 16}
