import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from energy_tracking.cli import main
from energy_tracking.errors import InputError
from energy_tracking.tools.profiling.tools import find_tool
from jobs import command_line
from support import ROOT

INSTALLED = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "energy-tracking", "nsight").expanduser()
CLI = [sys.executable, "-c", "from energy_tracking.cli import main; main()"]


def real_tool(name):
    try:
        return find_tool(name, INSTALLED)
    except InputError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"Run .ci/install-nsight first. {error}")


@pytest.fixture(scope="session")
def nsys():
    return real_tool("nsys")


@pytest.fixture(scope="session")
def ncu():
    return real_tool("ncu")


@pytest.fixture
def ncu_sample(ncu):
    """A report that comes with ncu: one launch of addConstDouble on an RTX A4500."""
    return next(INSTALLED.glob("nsight-compute-*/extras/samples/uncoalescedGlobalAccesses/addConstDouble.ncu-rep"))


@pytest.fixture
def recorded():
    if not (folder := ROOT.parent / "shared" / "data" / "tool-output").is_dir():
        pytest.skip(f"the recordings of real profilers' output are not at {folder}")
    return folder


@pytest.fixture
def invoke():
    """The command line, in this process."""
    return lambda *arguments: CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )


@pytest.fixture
def profilers_left(tmp_path, tmp_path_factory, monkeypatch):
    """Gives the profilers' processes that this test has caused, and that still run. None may outlast it."""
    monkeypatch.setenv("STARTED_BY_TEST", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))  # nsys leaves its sessions' state there

    def left():
        processes = psutil.process_iter(["name", "environ"])
        ours = [each for each in processes if (each.info["environ"] or {}).get("STARTED_BY_TEST") == str(tmp_path)]
        return [each for each in ours if each.info["name"].startswith(("nsys", "ncu"))]

    yield left
    for process in (remaining := left()):
        process.kill()
    assert not remaining


@pytest.fixture
def start(profilers_left):
    """Starts `energy-tracking profile` on a Python program."""
    started = []

    def start(*arguments, program):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*CLI, *_profiling(program, arguments)]
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **streams))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def run(profilers_left):
    return lambda *arguments, program, stdin="": command_line(*_profiling(program, arguments), stdin=stdin)


def _profiling(program, arguments):
    Path("program.py").write_text(textwrap.dedent(program))
    return ["profile", *map(str, arguments), "--", sys.executable, "program.py"]


@pytest.fixture
def stand_in(tmp_path):
    """Writes a program that gives ncu's or nsys's version, and otherwise runs `body` with its `arguments`."""

    def write(name, version, body="", folder="tools"):
        product = {"nsys": "NVIDIA Nsight Systems version", "ncu": "NVIDIA (R) Nsight Compute\nVersion"}[name]
        (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
        lines = [
            f"#!{sys.executable}",
            "import json, os, shutil, subprocess, sys",
            "arguments = sys.argv[1:]",
            f"if arguments == ['--version']: print({product!r}, {version!r}); sys.exit()",
            "def value(option): return arguments[arguments.index(option) + 1]",
            textwrap.dedent(body),
        ]
        path.write_text("\n".join(lines))
        path.chmod(0o755)
        return path

    return write


@pytest.fixture
def ncu_without_gpu(stand_in, ncu):
    """The real ncu launches nothing without a driver. This one launches, and leaves imports to the real one.

    The program stands in for its kernels by copying a report to $NCU_EXPORT.
    """
    return stand_in(
        "ncu",
        "2026.1.0.0",
        f"""
        if "--import" in arguments:
            os.execv({ncu.path!r}, [{ncu.path!r}, *arguments])
        json.dump(arguments, open("arguments.json", "w"))
        os.environ.update(NV_NSIGHT_INJECTION_PORT_BASE="49152", NCU_EXPORT=value("--export"))
        sys.exit(subprocess.call(arguments[arguments.index(sys.executable):]))
        """,
    )
