"""The manual's code runs as it is written, and prints what the manual shows. Only the numbers may differ."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import click
import lightning
import prometheus_client
import pytest
from click.testing import CliRunner
from lightning.pytorch.demos.boring_classes import BoringModel

import rig
from energy_tracking import EnergyCallback, autolog, flush, track_energy
from energy_tracking.asgi import EnergyMiddleware
from energy_tracking.cli import main
from generating import prompts, tiny_gpt2
from llm_server import Server
from support import ROOT, energy_warnings
from watched import WARM_UP_S, serving_board

BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
PAGES = sorted(path.stem for path in (ROOT / "docs").glob("*.md") if BLOCK.search(path.read_text()))


def wording(text):
    """Leave only the words, and a mark for each number."""
    return " ".join(re.findall(r"[^\W\d]+|#", re.sub(r"\d[\d,.]*", "#", text)))


def assert_shown(shown, printed):
    assert [line for line in shown.splitlines() if wording(line) not in wording(printed)] == [], printed


class Reader:
    """Follows one page from top to bottom. A command with no output after it is only checked for its options."""

    def __init__(self, capsys, recwarn, clock):
        self.capsys, self.recwarn, self.clock = capsys, recwarn, clock
        rows = [{"input_ids": row, "labels": row} for row in prompts(*[8] * 16)["input_ids"]]
        self.names = {"language_model": tiny_gpt2(), "prompts": prompts(5, 8), "dataset": rows}
        self.names["virtual_sleep"] = rig.sleep

    def follow(self, path):
        for language, code, shown in BLOCK.findall(path.read_text()):
            printed = self.run_python(code) if language == "python" else self.run_commands(code, bool(shown))
            assert_shown(shown, printed)

    def run_python(self, code):
        self.recwarn.clear()
        exec(code.replace("time.sleep", "virtual_sleep"), self.names)
        warned = [f"{each.category.__name__}: {each.message}\n" for each in self.recwarn]
        return "".join([*warned, *self.capsys.readouterr()])

    def run_commands(self, lines, has_output):
        printed = ""
        for line in re.findall(r"^energy-tracking (.*)", lines, re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            if has_output:
                printed += self.run_command(name, arguments)
            else:
                command = main.get_command(click.Context(main), name)
                assert command.make_context(name, arguments)
        return printed

    def run_command(self, name, arguments):
        with pytest.MonkeyPatch.context() as patch:
            if name in ("gpus", "watch"):
                patch.delenv("ENERGY_TRACKING_DEVICES")
                board = serving_board()
            if name != "watch":
                return self.invoke(name, *arguments)
            with Server(board, self.clock) as server:
                rig.sleep(WARM_UP_S)
                return self.invoke(name, server.url, *arguments[1:])

    def invoke(self, *arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output


@pytest.fixture
def reader(as_a_reader, store, loggers_on_clock, capsys, recwarn, clock, monkeypatch):
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    return Reader(capsys, recwarn, clock)


@pytest.mark.parametrize("page", [page for page in PAGES if page != "tutorial"])
def test_a_page(page, reader):
    reader.follow(ROOT / f"docs/{page}.md")


def test_the_tutorial(reader, store):
    reader.follow(page := ROOT / "docs/tutorial.md")
    assert [run.info.run_name for run in store.runs()] == ["wide", "narrow", "inference"]
    assert {run.data.tags["energy.quality"] for run in store.runs()} == {"ok"}
    [report] = re.findall(r"^energy-tracking (report .*)", page.read_text(), re.MULTILINE)
    reader.invoke(*shlex.split(report, comments=True))
    assert "Simulated energy" in Path("wide.html").read_text()


def test_the_readme(reader):
    reader.names |= {"Trainer": lightning.Trainer, "model": BoringModel()}
    reader.follow(ROOT / "README.md")


def test_the_spoiled_run_that_is_shown(board, recwarn):
    step = track_energy(name="step", trackers=[])(lambda: board.launch(200, 0.5))
    for _ in range(10):
        rig.sleep_until(step()[1])
    printed = "\n".join([str(flush()), *(f"EnergyWarning: {each}" for each in energy_warnings(recwarn))])
    [shown] = re.findall(r"```text\n([^`]*SPOILED.*?)^```", (ROOT / "docs/doubts.md").read_text(), re.DOTALL | re.M)
    assert_shown(shown, printed)


def test_what_is_generated_from_the_code_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]()
    stale = [path for path, content in generated.items() if (ROOT / "docs" / path).read_text() != content]
    assert stale == [], "Run: python docs/generate.py"


@pytest.mark.parametrize(
    "way_in", [EnergyCallback, track_energy, autolog, EnergyMiddleware], ids=lambda way: way.__name__
)
def test_the_reference_has_every_option(way_in):
    reference = (ROOT / "docs/reference.md").read_text()
    options = [each.name for each in inspect.signature(way_in).parameters.values() if each.kind is each.KEYWORD_ONLY]
    assert [name for name in options if f"| `{name}` |" not in reference] == []
