"""`make hardware` and `python -m hardware`, as a whole."""

import json
import os
import subprocess
import sys
import tarfile

import pytest
from pytest import approx

from hardware import __main__ as command
from support import ROOT, run_python

MISSING = ("pydantic", "mlflow", "nvtx")


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """Every Python that starts from now on lacks those packages, and notes its command in the file that is returned."""
    started, folder = tmp_path / "started.txt", tmp_path / "startup"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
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


def test_a_bare_machine_runs_every_check(bare_machine, tmp_path):
    arguments = ["--simulated", "h100-real", "--virtual-clock", "--out", tmp_path / "new folder"]
    child = subprocess.run([sys.executable, "-m", "hardware", *arguments], capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr

    files = archived(tmp_path / "new folder")
    verdicts = {name: json.loads(files[f"{name}.json"])["verdict"] for name in command.LIMITS_S}
    assert verdicts == dict.fromkeys(command.LIMITS_S, "passed") | {"gpu-tests": "skipped"}
    for name in command.LIMITS_S:
        assert f"hardware.checks {name} " in bare_machine.read_text()
        assert not [package for package in MISSING if f"import of {package}".encode() in files[f"{name}.log"]]
    settings = json.loads(files["rig_settings.json"])
    assert (settings["idle_w"], settings["tail_s"]) == (approx(72, abs=1), approx(0.02, abs=0.003))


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
