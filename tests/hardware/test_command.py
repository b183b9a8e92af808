"""`make hardware` and `python -m hardware`, as a whole."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from pytest import approx

from hardware import __main__ as command
from hardware import checks
from support import QUICK_START, ROOT, run_python

MISSING = ("pydantic", "mlflow", "nvtx")
BY_COMMAND = ["habits", "tail", "gpu-tests"]  # the other checks are forked from one process, to share its imports


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """Every Python that starts from now on lacks those packages, and notes its command in the file that is returned."""
    started, folder = tmp_path / "started.txt", tmp_path / "startup"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        f"{QUICK_START}\n"
        "import sys\n"
        f"sys.modules.update(dict.fromkeys({MISSING}))\n"
        f"with open({str(started)!r}, 'a') as started:\n"
        "    print(*sys.orig_argv, file=started)\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}")
    return started


def archived(folder):
    """The files of the only archive there, by name."""
    (path,) = folder.glob("hardware-*.tar.gz")
    with tarfile.open(path) as archive:
        return {each.name.rpartition("/")[2]: archive.extractfile(each).read() for each in archive if each.isfile()}


def test_a_bare_machine_can_measure(bare_machine):
    child = run_python("""
        import importlib.util
        from energy_tracking import flush, track_energy

        with track_energy(name="step", devices="simulated", idle_s=0, trackers=[], strict=True):
            pass
        print(flush()["tasks"]["step"]["invocations"], importlib.util.find_spec("pydantic"))
    """)
    assert child.stdout.split()[-2:] == ["1", "None"], child.stderr


def test_on_a_bare_machine_each_check_has_a_process_and_a_place_in_the_archive(bare_machine, tmp_path):
    arguments = ["--simulated", "h100-real", "--virtual-clock", "--out", tmp_path / "new folder", "--only", *BY_COMMAND]
    child = subprocess.run([sys.executable, "-m", "hardware", *arguments], capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr

    files = archived(tmp_path / "new folder")
    verdicts = {name: json.loads(files[f"{name}.json"])["verdict"] for name in BY_COMMAND}
    assert verdicts == {"habits": "passed", "tail": "passed", "gpu-tests": "skipped"}
    for name in BY_COMMAND:
        assert f"hardware.checks {name} " in bare_machine.read_text()
        assert not [package for package in MISSING if f"import of {package}".encode() in files[f"{name}.log"]]
    settings = json.loads(files["rig_settings.json"])
    assert (settings["idle_w"], settings["tail_s"]) == (approx(72, abs=1), approx(0.02, abs=0.003))


def test_a_bare_machine_passes_the_other_checks(bare_machine):
    assert set(command.LIMITS_S) == {*checks.ON_A_MACHINE, "gpu-tests"}
    names = [name for name in command.LIMITS_S if name not in BY_COMMAND]
    child = run_python(f"""
        import gc, multiprocessing, sys
        sys.path.append({str(ROOT / "tests/rig")!r})
        from hardware import checks, training

        training.WARM_UP_S, training.UNTRACKED_S, training.TRACKED_S = 0.2, 1, 6
        gc.freeze()  # or each DataLoader worker would walk all that torch and Lightning hold
        for name in {names}:
            sys.argv[1:] = [name, ".", "--simulated", "h100-real", "--virtual-clock"]
            (process := multiprocessing.get_context("fork").Process(target=checks.main)).start()
            process.join()
    """)
    verdicts = {path.stem: json.loads(path.read_text())["verdict"] for path in Path().glob("*.json")}
    assert verdicts == dict.fromkeys(names, "passed"), child.stderr
    assert not [package for package in MISSING if f"import of {package}" in child.stdout + child.stderr]


def test_make_passes_on_the_folder():
    make = ["make", "--dry-run", "-C", ROOT, "hardware", "OUT=my folder"]
    assert '-m hardware --out "my folder"' in subprocess.check_output(make, text=True)


@pytest.mark.parametrize(("simulation", "passes"), [([], False), (["--simulated", "a100"], True)])
def test_skipped_tests_pass_only_in_a_run_that_is_called_simulated(simulation, passes, monkeypatch, tmp_path):
    monkeypatch.setattr(command, "run_check", lambda *_: {"verdict": "skipped", "summary": "no GPU"})
    assert command.check_and_archive(["gpu-tests"], tmp_path, simulation) == passes
    assert (b"SIMULATED" in archived(tmp_path)["summary.txt"]) == passes


def test_a_check_that_hangs_is_ended_and_leaves_no_time_for_the_rest(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'tests/rig'}")
    monkeypatch.setattr(command, "TOTAL_LIMIT_S", 0.2)
    assert not command.check_and_archive(["habits", "tail"], tmp_path, ["--simulated", "a100"])
    printed = capsys.readouterr().out
    assert "It did not end" in printed
    assert "It was not run" in printed
