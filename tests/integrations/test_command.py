import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import mlflow
import pytest
from pytest import approx

import rig
from energy_tracking import flush, track_energy
from energy_tracking.cli import main
from energy_tracking.export.enclosing import VARIABLE, Enclosing
from energy_tracking.record.segment import segments_to_json
from jobs import command_line, free_port
from records import segment_of
from support import ADJUSTED, QUICK_START, ROOT, Store

RUN = [sys.executable, "-c", "from energy_tracking.cli import main; main()", "run"]
NO_WAIT = ["--devices", "simulated", "--idle-w", "60"]
OFFLINE = [*NO_WAIT, "--trackers", "none"]
QUICK = ["--settle-s", "0.15", "--idle-s", "0.8"]


def python(source):
    return ["--", sys.executable, "-c", "import os, signal, sys, time\n" + textwrap.dedent(source)]


def run(*arguments, **settings):
    return subprocess.run([*RUN, *arguments], capture_output=True, text=True, timeout=120, **settings)


@pytest.fixture
def run_here(capfd, monkeypatch):
    """In this process, and so on the virtual clock. `work` gets the command's pid, and plays its use of the boards."""

    def run_here(*arguments, work=None):
        def wait(process, timeout=None):
            if work and process.args == ["true"]:
                work(process.pid)
            return really_wait(process, timeout)

        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        with pytest.raises(SystemExit) as ended:
            main(["run", *arguments])
        return subprocess.CompletedProcess(arguments, ended.value.code, *capfd.readouterr())

    really_wait = subprocess.Popen.wait
    return run_here


def test_a_command_on_two_boards_is_one_task_without_the_tail_after_it(store, run_here):
    one, other = rig.add_board(awake_w=60, awake_s=1), rig.add_board(awake_w=0, awake_s=0)
    rig.add_board()  # which it leaves alone

    def work(pid):
        one.add_process(pid, 2**30, sm_percent=80)
        other.add_process(pid, 2**29)
        other.add_process(pid + 2**22, 5 * 2**29)
        other.launch(50, 2.5)
        one.run(100, 2.5)

    done = run_here(
        "--settle-s", "1.2", "--idle-s", "1", "--run-name", "big", "--experiment", "trials", "true", work=work
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    logged = store.only_run()
    assert logged.data.metrics["energy/task_mj"] == approx(2.5 * (100 + 60 + 50) * 1000, rel=0.04)  # the tail is 11%
    assert logged.data.metrics["energy_command/invocations"] == 1
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "big")
    assert store.client.get_experiment(logged.info.experiment_id).name == "trials"
    assert (logged.data.tags["energy.command"], logged.data.tags["energy.exit_code"]) == ("true", "0")
    assert "Devices: 2 GPUs" in done.stderr
    assert re.search(r"whole GPU +\| +3,072 MiB \| +100%\nprocess tree +\| +1,024 MiB \| +80%", done.stderr)


def test_a_command_that_uses_mlflow_joins_the_run(store, run_here):
    work = """
        import mlflow
        with mlflow.start_run():
            mlflow.log_metric("loss", 0.25)
    """
    done = run_here(*NO_WAIT, "--experiment", "trials", *python(work))
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    logged = store.only_run()
    assert (logged.data.metrics["loss"], logged.data.metrics["energy_command/invocations"]) == (0.25, 1)
    assert logged.info.status == "FINISHED"


def runs_by_name(store):
    return {run.info.run_name: run for run in store.runs()}


def test_a_script_keeps_its_own_store_and_experiment_and_its_run_gets_the_record(store, run_here):
    Path("project").mkdir()
    shutil.copy("mlflow.db", "project/mine.db")
    work = """
        import mlflow
        os.chdir("project")
        mlflow.set_tracking_uri("sqlite:///mine.db")
        mlflow.set_experiment("mine")
        with mlflow.start_run(run_name="search"), mlflow.start_run(run_name="trial", nested=True):
            mlflow.log_metric("loss", 0.25)
        sys.exit(3)
    """
    done = run_here(*NO_WAIT, *python(work))
    assert (done.returncode, store.runs()) == (3, []), done.stderr
    runs = runs_by_name(Store(f"sqlite:///{Path('project/mine.db').absolute()}"))
    assert (set(runs), runs["trial"].data.metrics) == ({"search", "trial"}, {"loss": 0.25})
    assert (runs["search"].data.metrics["energy_command/invocations"], runs["search"].info.status) == (1, "FAILED")


def test_no_trial_of_a_sweep_is_charged_for_the_whole_command(store, run_here):
    work = """
        import mlflow
        client = mlflow.MlflowClient()  # as Lightning's MLFlowLogger uses
        experiment_id = client.create_experiment("sweep")
        for name in "ab":
            client.create_run(experiment_id, run_name=name)
    """
    done = run_here(*NO_WAIT, "--run-name", "whole", *python(work))
    assert done.returncode == 0, done.stderr
    runs = runs_by_name(store)
    assert {name: bool(run.data.metrics) for name, run in runs.items()} == {"a": False, "b": False, "whole": True}
    assert (runs["whole"].info.experiment_id, runs["whole"].info.status) == (runs["a"].info.experiment_id, "FINISHED")


def test_a_run_in_a_store_that_the_script_removed_is_not_joined(store, run_here):
    shutil.copy("mlflow.db", "scratch.db")
    work = "import mlflow; mlflow.MlflowClient('sqlite:///scratch.db').create_run('0'); os.remove('scratch.db')"
    done = run_here(*NO_WAIT, *python(work))
    assert (done.returncode, Path("scratch.db").exists()) == (0, False), done.stderr
    assert store.only_run().data.metrics["energy_command/invocations"] == 1


def test_a_run_that_is_named_is_given_to_the_command_to_resume(store, run_here):
    run_id = store.client.create_run("0").info.run_id
    done = run_here(*NO_WAIT, "--run-id", run_id, *python("print(os.environ['MLFLOW_RUN_ID'])"))
    assert (done.stdout, store.only_run().data.metrics["energy_command/invocations"]) == (f"{run_id}\n", 1)


def test_a_command_that_waits_for_its_script_is_not_taken_for_killed(store, board, monkeypatch, tmp_path):
    run_id = store.client.create_run("0").info.run_id
    waiting = segment_of(task="command", finished=False, id="waiting").cut_off()
    store.client.log_dict(run_id, segments_to_json([waiting]), "energy/unfinished/its-journal.json")
    monkeypatch.setenv(VARIABLE, Enclosing(str(tmp_path), journal="its-journal").environment()[VARIABLE])
    with mlflow.start_run(run_id), track_energy(name="step", idle_w=67.3):
        board.run(200, 2)
    assert (flush()["quality"], store.only_run().data.tags["energy.quality"]) == ("ok", "ok")


@pytest.mark.real_time
@pytest.mark.parametrize("options", [[], ["--trackers", "none"], ["--no-join"]], ids=["joined", "no tracker", "apart"])
def test_an_unchanged_script_has_its_steps_in_the_commands_one_table_and_record(board, store, monkeypatch, options):
    """`benchmarks/autolog.py` has the two Trainers too."""
    board.set(query_cost_j=0)  # a given idle leaves our reads in the figure, and a busy machine's steps hold more
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(f"{QUICK_START}\nprint('the site has one too')")
    monkeypatch.setenv("PYTHONPATH", f"site:{ROOT}/tests/rig")
    script = [sys.executable, ROOT / "tests/jobs/unchanged.py", "loop", 40]
    done = command_line("run", "--autolog", "--idle-w", 67.3, "--record", "out.json", *options, *script)
    assert (done.returncode, done.stdout.count("the site has one too")) == (0, 1), done.stderr
    assert (done.stderr.count("\nTotal "), done.stderr.count("\n  train ")) == (1, 1), done.stderr
    record = json.loads(Path("out.json").read_text())
    train, command = record["tasks"]["train"], record["tasks"]["command"]
    assert (train["invocations"], train["parent"], train[ADJUSTED]) == (40, "command", approx(10_000, rel=0.03))
    assert record["total_j"] == approx(command["energy_j"], rel=0.01)
    if "none" in options:
        assert store.runs() == []
    else:
        assert (store.record()["tasks"], done.stderr.count("Logged to")) == (record["tasks"], 1)


@pytest.mark.real_time
def test_the_ranks_under_torchrun_give_one_table_with_no_tracker():
    Path("train.py").write_text(
        textwrap.dedent("""
            import time, torch
            torch.distributed.init_process_group("gloo")
            optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.ones(1))], lr=0.1)
            for _ in range(20):
                time.sleep(0.05), weight.sum().backward(), optimizer.step()
        """)
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    done = run(*OFFLINE, "--autolog", "--record", "out.json", "--", *torchrun, "train.py")
    assert (done.returncode, done.stderr.count("\nTotal ")) == (0, 1), done.stderr
    record = json.loads(Path("out.json").read_text())
    assert (record["ranks"], record["tasks"]["train"]["invocations"]) == (2, 20)
    # Each rank has a simulated GPU of its own, as a further node would, and the command measures only the first.
    assert record["tasks"]["train"]["inside"] == {"command": approx(0.5, abs=0.2)}


def test_repeats_give_a_spread_and_a_container_says_unknown(board, run_here):
    board.add_process(1, 2**30)
    watts = iter([100, 120, 140])
    arguments = [*QUICK, "--trackers", "none", "--repeat", "3", "--samples", "10", "--record", "out.json", "true"]
    done = run_here(*arguments, work=lambda _: board.run(next(watts), 1))
    figures = json.loads(Path("out.json").read_text())["tasks"]["command"]
    assert (figures["invocations"], figures[ADJUSTED]) == (3, approx(120_000, rel=0.03))
    assert figures["idle_adjusted_mj_per_sample"] == approx(12_000, rel=0.03)
    assert figures["margin_mj_per_task"] == approx(4.30 * 20_000 / 3**0.5, rel=0.1)
    assert float(re.search(r"Spread of 3 executions: SD ([\d,]+)", done.stderr)[1].replace(",", "")) == approx(
        20_000, rel=0.1
    )
    assert re.search(r"process tree +\| +unknown \| +unknown", done.stderr)
    assert done.stderr.count("waiting") <= 4


def test_a_failure_passes_through_ends_the_repeats_and_fails_the_run(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)  # with a server, MLflow prints links to stdout
    done = run(*NO_WAIT, "--repeat", "3", "--no-join", *python("print('MLFLOW_RUN_ID' in os.environ); sys.exit(7)"))
    assert (done.returncode, done.stdout) == (7, "False\n")
    logged = server.only_run()
    assert (logged.info.status, logged.data.tags["energy.exit_code"]) == ("FAILED", "7")


def test_streams_arguments_and_open_files_pass_through_even_with_no_gpu():
    reading, writing = os.pipe()
    script = f'cat; echo "$0 $1" >&2; echo more > /dev/fd/{writing}'
    done = run("--trackers", "none", "sh", "-c", script, "--repeat", "$HOME;", input="in\n", pass_fds=[writing])
    os.close(writing)
    assert (done.returncode, done.stdout, os.read(reading, 99)) == (0, "in\n", b"more\n")
    assert all(part in done.stderr for part in ("--repeat $HOME;\n", "times only", "Devices: 0 GPUs"))
    os.close(reading)


@pytest.mark.parametrize(
    ("number", "handled", "code"),
    [
        (signal.SIGTERM, False, 143),
        (signal.SIGINT, False, -signal.SIGINT),
        (signal.SIGUSR1, True, 5),
        (signal.SIGTERM, True, 5),
    ],
)
def test_a_signal_reaches_the_command_and_the_figures_are_kept(number, handled, code):
    handler = "lambda *_: sys.exit(5)" if handled else "signal.SIG_DFL"
    command = [*RUN, *OFFLINE, *python(f"signal.signal({int(number)}, {handler}); print(flush=True); time.sleep(60)")]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        _, said = process.communicate(timeout=50)
    assert (process.returncode, "with idle" in said, "Traceback" in said) == (code, True, False)


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    work = """
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        print("ready", sys.stdin.isatty(), flush=True)
        while not seen:
            time.sleep(0.001)
        time.sleep(1)
        sys.exit(10 + len(seen))
    """
    terminal, its_end = pty.openpty()
    # The first terminal that a session's leader opens becomes its own.
    opened = ["sh", "-c", 'exec "$@" <"$0" >"$0" 2>/dev/null', os.ttyname(its_end)]
    with subprocess.Popen([*opened, *RUN, *OFFLINE, *python(work)], start_new_session=True) as process:
        with open(terminal, "rb", closefd=False) as screen:
            assert screen.readline().strip() == b"ready True"
        os.write(terminal, b"\x03")
    os.close(terminal), os.close(its_end)
    assert process.returncode == 11


@pytest.mark.parametrize(("wait", "code", "ran"), [("before", 143, False), ("after", 0, True)])
def test_a_signal_during_a_wait_ends_it(wait, code, ran):
    command = [*RUN, "--devices", "simulated", "--trackers", "none", "--settle-s", "0", "--idle-s", "2", "touch", "ran"]
    with subprocess.Popen(command, stderr=-1, text=True) as process:
        next(line for line in process.stderr if f"{wait} the work" in line)
        process.terminate()
        said = process.stderr.read()
    assert (process.returncode, Path("ran").exists(), "idle_unpaired" in said) == (code, ran, ran)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["no-such-program"], 127, "was not found"),
        (["./script"], 126, "is not executable"),
        (["--strict", "--trackers", "none", "touch", "ran"], 2, "Leave out --strict"),
        (["--idle-s", "-1", "touch", "ran"], 2, "idle_s=-1.0 is not valid"),
        (["--devices", "gpu", "touch", "ran"], 2, "devices='gpu' is not valid"),
        (["--record", "nowhere/out.json", "touch", "ran"], 2, "there is no folder"),
    ],
)
def test_what_cannot_work_is_refused_before_any_wait(run_here, arguments, code, message):
    Path("script").touch()
    done = run_here(*arguments)
    assert (done.returncode, message in done.stderr, "waiting" in done.stderr) == (code, True, False)
    assert not Path("ran").exists()
    assert not Path("mlflow.db").exists()
