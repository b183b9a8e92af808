"""The notebook magics, which `%load_ext energy_tracking` registers. docs/profiling.md describes them."""

from __future__ import annotations

import argparse
import ast
import contextlib
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand
from IPython.display import publish_display_data

from energy_tracking import console
from energy_tracking.errors import InputError, MeasurementError
from energy_tracking.integrations.protocol import measure
from energy_tracking.options import Options, check_text, count_samples
from energy_tracking.record.names import stored_name
from energy_tracking.record.profile_tables import profile_tables
from energy_tracking.record.table import Table
from energy_tracking.recorder.gpus import check_sensors
from energy_tracking.recorder.timeline import Counts
from energy_tracking.runs import session
from energy_tracking.runs.router import one_off
from energy_tracking.runs.task import Task
from energy_tracking.tools.profiling import reports
from energy_tracking.tools.profiling.arguments import OUTPUT, check_for_cell
from energy_tracking.tools.profiling.recorder import Recorder

# The options before a statement, which must keep its own quotes and spaces.
_LEADING_OPTIONS = re.compile(r"""(?:\s*(?:-o(?=\s|$)|--[\w-]+(?:=|\s+)(?:"[^"]*"|'[^']*'|\S+)))*""")


def register(shell: Any) -> None:
    magics = _Magics(shell)
    shell.register_magic_function(magics.energy, "cell")
    shell.register_magic_function(magics.energy_timeit, "line_cell")
    shell.register_magic_function(magics.nsys, "cell")
    shell.register_magic_function(magics.ncu, "cell")


class _Magics:
    """The notebook's magics, bound to one shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def energy(self, line: str, cell: str) -> object:
        """Run the cell once, and show its GPU energy. With -o, the cell's value is the record.

        %%energy [-o] [--name NAME] [--samples N] [--devices D] [--settle-s S] [--idle-s S] [--idle-w W]
                 [--trackers T] [--run-id ID] [--scope TEXT]
        """
        with _usage_errors(ValueError, TypeError):
            given = vars(_energy_parser("%%energy").parse_args(shlex.split(line)))
            wants_record, name = given.pop("o"), check_text("name", given.pop("name")) or self._cell_name()
            options = Options.checked(**given, strict=False, state=None)
        body, current = self._compiled(cell), session.current()
        targets, run = current.gpus.select(options.devices), current.router.route(options, one_off())
        check_sensors(targets, strict=False)
        call, failed = current.start_call(Task(stored_name(name), options, targets), run), True
        current.enter_stage(run)  # tracked functions that the cell calls are shown with it
        try:
            value, failed = body(), False
        finally:
            if call:
                current.end_call(call, Counts(samples=count_samples(options, (), {})))
            current.enter_stage(None)
            with console.showing_with(_display):
                current.finish(run, failed)
        return run.record if wants_record else value

    @no_var_expand
    def energy_timeit(self, line: str, cell: str | None = None) -> object:
        """Repeat a statement or cell with `measure`, and show its GPU energy. With -o, return the result.

        %energy_timeit [-o] [--trials N] [--target-seconds S] [the options of %%energy] STATEMENT
        """
        parser = _energy_parser("%energy_timeit")
        parser.set_defaults(name="statement")
        parser.add_argument("--trials", type=int, default=argparse.SUPPRESS)
        parser.add_argument("--target-seconds", type=float, default=argparse.SUPPRESS)
        leading = line if cell else match[0] if (match := _LEADING_OPTIONS.match(line)) else ""
        with _usage_errors(ValueError):
            given = vars(parser.parse_args(shlex.split(leading)))
        if not (source := (cell or line[len(leading) :]).strip()):
            parser.error("give a statement to repeat")
        body, wants_result = self._compiled(source), given.pop("o")

        def statement() -> None:
            body()  # whose value need not repeat

        with _usage_errors(MeasurementError), console.showing_with(_display):
            result = measure(statement, **given)
        return result if wants_result else None

    def nsys(self, line: str, cell: str) -> object:
        """Profile the cell with Nsight Systems, in a kernel from `energy-tracking kernel --tool nsys`.

        %%nsys [--report PATH] [--name NAME] [options of `nsys start`]
        """
        return self._profile("nsys", line, cell)

    def ncu(self, line: str, cell: str) -> object:
        """Profile the cell's kernels with Nsight Compute, in a kernel from `energy-tracking kernel --tool ncu`.

        %%ncu [--report PATH] [--name NAME] [--kernel-name K] [--launch-skip N] [--launch-count N]
        """
        return self._profile("ncu", line, cell)

    def _profile(self, tool: str, line: str, cell: str) -> object:
        parser = _Parser(f"%%{tool}")
        parser.add_argument("--report", "-o", OUTPUT[tool])
        parser.add_argument("--name")
        body = self._compiled(cell)
        with _usage_errors(ValueError):
            given, options = parser.parse_known_args(shlex.split(line))
            check_for_cell(tool, options)
            recorder = Recorder(given.name or self._cell_name(), given.report, options)
            recorder.start(tool)
        try:
            return body()
        finally:
            _show_capture(recorder)

    def _compiled(self, source: str) -> Callable[[], object]:
        """A function that runs it as a cell, and returns the value of its last expression."""
        shell = self._shell
        python = shell.transform_cell(source)
        # Cached, so that a traceback shows its lines.
        file, namespace = shell.compile.cache(python, shell.displayhook.prompt_count), shell.user_ns
        tree = shell.transform_ast(ast.parse(python, file))
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
        statements = compile(tree, file, "exec")
        expression = compile(ast.fix_missing_locations(ast.Expression(last)), file, "eval")

        def run() -> object:
            exec(statements, namespace)
            return eval(expression, namespace)

        return run

    def _cell_name(self) -> str:
        return f"cell {self._shell.displayhook.prompt_count}"


class _Parser(argparse.ArgumentParser):
    """The parser of a magic's first line, which raises where argparse would exit."""

    def __init__(self, magic: str) -> None:
        super().__init__(magic.replace("%", "%%"), add_help=False, allow_abbrev=False)
        self._magic = magic

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Run {self._magic}? for its options.")


def _energy_parser(magic: str) -> _Parser:
    parser = _Parser(magic)
    parser.add_argument("-o", action="store_true")
    for name in ("--name", "--devices", "--run-id", "--scope"):
        parser.add_argument(name)
    for name in ("--samples", "--settle-s", "--idle-s", "--idle-w"):
        parser.add_argument(name, type=float)
    parser.add_argument("--trackers", type=lambda names: [] if names == "none" else names.split(","))
    return parser


@contextlib.contextmanager
def _usage_errors(*kinds: type[Exception]) -> Iterator[None]:
    """IPython shows these as one line, with no traceback."""
    try:
        yield
    except kinds as error:
        raise UsageError(str(error)) from error


def _show_capture(recorder: Recorder) -> None:
    try:
        found, report = recorder.stop()
    except InputError as error:  # the cell has run, and keeps its own value or error
        tables = [Table("No profile", note=str(error))]
    else:
        tables = [*profile_tables(found), Table("", note=reports.how_to_open(found.tool, report))]
    _publish("\n\n".join(table.text() for table in tables), "".join(table.html() for table in tables))


def _display(table: Any) -> None:
    _publish(repr(table), table._repr_html_())


def _publish(text: str, html: str) -> None:
    publish_display_data({"text/plain": text, "text/html": html})  # type: ignore[no-untyped-call]
