"""In real Jupyter kernels."""

import os
import re
import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from support import ROOT

SIMULATED = "--devices simulated --idle-w 60"


class Kernel:
    def __init__(self, name, **options):
        self.manager, self.client = start_new_kernel(kernel_name=name, startup_timeout=200, **options)
        assert self.run("%load_ext energy_tracking\nimport time").error is None

    def run(self, cell):
        """Afterwards `tables`, `streams`, `value` and `error` are the cell's."""
        self.tables, self.streams, self.value = [], "", None
        reply = self.client.execute_interactive(cell, output_hook=self._take, timeout=200)["content"]
        self.error = f"{reply['ename']}: {reply['evalue']}" if reply["status"] == "error" else None
        return self

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def _take(self, message):
        content = message["content"]
        if message["msg_type"] == "display_data":
            self.tables.append(content["data"]["text/html"])
        elif message["msg_type"] == "execute_result":
            self.value = content["data"]["text/plain"]
        self.streams += content.get("text", "")


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    kernel = Kernel("python3", cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder)})
    yield kernel
    kernel.close()


@pytest.fixture
def under_nsys(invoke, nsys, tmp_path, monkeypatch, profilers_left):
    """Installs the kernel, and gives its name."""
    assert invoke("kernel", "--tool-path", nsys.path, "--prefix", tmp_path, "-t", "nvtx").exit_code == 0
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "share/jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    return "energy-nsys"


def test_energy_measures_a_cell_once(ordinary):
    cell = ordinary.run(f"%%energy {SIMULATED} --name '<nap>'\nruns = [time.sleep(0.3)]\nlen(runs) + 41")
    (table,) = cell.tables
    assert "Simulated energy" in table
    assert "<td>&lt;nap&gt;</td><td>1</td>" in table
    assert "invocations" not in cell.streams
    assert cell.value == "42"

    ordinary.run(f"%%energy -o {SIMULATED} --samples 4\n%time time.sleep(0.3)")
    ordinary.run("[(name[:4], each['samples'], each['wall_ms_per_task'] >= 300) for name, each in _['tasks'].items()]")
    assert ordinary.value == "[('cell', 4, True)]"


def test_a_cell_that_fails_keeps_its_error(ordinary):
    cell = ordinary.run(f"%%energy {SIMULATED}\nint('x')")
    assert cell.error.startswith("ValueError: invalid literal")
    assert "interrupted" in cell.tables[0]


def test_energy_timeit_repeats_a_statement(ordinary):
    statement = "calls.append(f'{len(calls)} --trials  $x'); time.sleep(0.01)"
    ordinary.run(f"calls = []\nresult = %energy_timeit -o {SIMULATED} --trials=2 --target-seconds 0.4 {statement}")
    assert ordinary.error is None
    assert "Simulated energy" in ordinary.tables[0]
    assert ordinary.run("len(result['trials']), len(calls) > 10, calls[1]").value == "(2, True, '1 --trials  $x')"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%%nsys", "not started under nsys. For a notebook, run `energy-tracking kernel --tool nsys`"),
        ("%%ncu", "not started under ncu"),
        ("%%nsys --trace=cuda", "--trace works only when nsys launches"),
        ("%%ncu --set full", "--set works only when ncu launches"),
        ("%%energy --idle-s -1", "idle_s=-1.0 is not valid"),
        ("%%energy --trials 2", "unrecognized arguments: --trials"),
    ],
)
def test_what_cannot_work_is_said_and_the_cell_is_not_run(ordinary, line, cause):
    cell = ordinary.run(f"{line}\nprint('it', 'ran')")
    assert cell.error.startswith("UsageError")
    assert cause in cell.error
    assert "it ran" not in cell.streams


def test_two_cells_are_profiled_one_after_the_other(under_nsys):
    kernel = Kernel(under_nsys)
    try:
        kernel.run("import nvtx\ndef work(name, calls):\n for _ in range(calls):\n  with nvtx.annotate(name): pass")
        (first,) = kernel.run("%%nsys -o first --sample none\nwork('alpha', 3)\nkept = 5\nkept").tables
        assert kernel.value == "5"
        kernel.run("work('between', 1)")

        kernel.client.execute("time.sleep(100)", stop_on_error=False)
        while kernel.client.get_iopub_msg(timeout=100)["msg_type"] != "execute_input":
            pass
        time.sleep(1)
        kernel.manager.interrupt_kernel()  # which the session must survive

        (second,) = kernel.run("%%nsys --report second.nsys-rep\nwork('beta', kept)").tables
    finally:
        kernel.close()
    assert "<td>alpha</td><td>3</td>" in first
    assert "<td>beta</td><td>5</td>" in second
    assert not re.search("alpha|between", second)
    assert f"nsys-ui {Path.cwd()}/first.nsys-rep" in first
    assert sorted(file.name for file in Path().glob("*.nsys-rep")) == ["first.nsys-rep", "second.nsys-rep"]


def test_the_example_notebook(under_nsys, monkeypatch):
    monkeypatch.setenv("ENERGY_TRACKING_DEVICES", "simulated")
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    for cell in notebook.cells:  # which spares 30 s of waiting for idles
        cell.source = re.sub(r"^%%?energy\w*", r"\g<0> --idle-w 60", cell.source).replace("range(200)", "range(20)")
    NotebookClient(notebook, kernel_name=under_nsys, startup_timeout=200, timeout=200).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    tables = [output.data["text/html"] for output in outputs if output.output_type == "display_data"]
    assert ["Simulated energy" in table for table in tables] == [True, True, False]
    assert "<td>step</td><td>10</td>" in tables[2]
