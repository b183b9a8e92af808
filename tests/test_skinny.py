"""The small install. `make test-install` builds it, and here an environment is linked together from what it lists."""

import importlib.metadata
import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from energy_tracking import packages
from energy_tracking.errors import MissingPackageError
from support import ROOT

tomllib = pytest.importorskip("tomllib", reason="Python reads TOML from 3.11 on")
FULL, SKINNY = (tomllib.loads((ROOT / each / "pyproject.toml").read_text())["project"] for each in (".", "skinny"))
LEFT_OUT = {"jinja2", "lightning", "markupsafe", "matplotlib", "mlflow", "nvtx", "pandas", "pytorch-lightning"}
LEFT_OUT |= {"scikit-learn", "sqlalchemy", "torch"}

JOB = """
import inspect, json, pathlib, time
from click.testing import CliRunner
import energy_tracking
from energy_tracking import autolog, cli, flush, gpus, measure, track_energy
import energy_tracking.asgi, energy_tracking.prometheus, energy_tracking.tools.watch.watching

def command(*arguments):
    result = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
    return result.exit_code, result.output

def refusal(statement):
    try:
        exec(statement)
    except ImportError as error:
        return str(error)

inspect.getmembers(energy_tracking)  # as `help` does
autolog()
for _ in range(2):
    track_energy(name="step", devices="simulated", idle_w=60)(time.sleep)(0.2)
    flush(reset=True)
runs = [str(each) for each in pathlib.Path("energy-runs").iterdir()]
lines = ["--help", "gpus", "doctor", "demo", "ui", "audit nothing", f"report {runs[0]}", f"compare {' '.join(runs)}"]
seen = {line.split()[0]: command(*line.split()) for line in lines}
seen["callback"] = refusal("from energy_tracking import EnergyCallback")
seen["transformers"] = refusal("import energy_tracking.transformers")
seen["trackers"] = refusal("track_energy(trackers=['mlflow'])")
print(json.dumps(seen))
"""


def brought_by(requirements):
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield (distribution := importlib.metadata.distribution(requirement.name))
            yield from brought_by(distribution.requires or ())


def test_it_lists_what_the_full_install_does_but_for_the_large_packages():
    assert SKINNY["dependencies"] == [each for each in FULL["dependencies"] if Requirement(each).name not in LEFT_OUT]
    extras = {name: each for name, each in FULL["optional-dependencies"].items() if name != "dev"}
    assert SKINNY["optional-dependencies"] == extras
    for key in ("requires-python", "classifiers", "scripts"):
        assert SKINNY[key] == FULL[key]


def test_it_measures_and_compares_and_each_other_feature_names_what_to_install(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    brought = list(brought_by(SKINNY["dependencies"]))
    for path in {each.locate_file(file.parts[0]) for each in brought for file in each.files}:
        if path.name not in ("..", "__pycache__"):
            (site / path.name).symlink_to(path)
    (site / "energy_tracking").symlink_to(ROOT / "energy_tracking")
    (tmp_path / "mlflow").mkdir()  # a folder of the user's, which Python would import

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    job = subprocess.run([tmp_path / "env/bin/python", "-c", JOB], env=environment, capture_output=True, text=True)

    assert job.returncode == 0, job.stderr
    assert job.stderr.count(f"Logged to {tmp_path}/energy-runs/") == 2
    assert "MLflow" not in job.stderr
    seen = json.loads(job.stdout)
    assert [seen[name][0] for name in ("--help", "gpus", "compare", "demo", "ui", "audit", "report")] == [0] * 3 + [
        2
    ] * 4
    assert "watch" in seen["--help"][1]
    remedies = {name: str(said).partition("pip install ")[2].strip("\\n']\"") for name, said in seen.items()}
    assert {name: remedy for name, remedy in remedies.items() if remedy} == {
        "demo": "torch lightning mlflow scikit-learn matplotlib jinja2",
        "ui": "mlflow",
        "audit": "mlflow",
        "report": "matplotlib jinja2",
        "callback": "lightning",
        "transformers": "accelerate torch transformers",
        "trackers": "mlflow",
    }


@pytest.mark.parametrize("name", ["a_typo", "matplotlib.a_typo"])
def test_an_import_that_fails_for_another_reason_is_left_as_it_is(name):
    with pytest.raises(ModuleNotFoundError, match="a_typo") as raised, packages.needed_by("This"):
        importlib.import_module(name)
    assert not isinstance(raised.value, MissingPackageError)
