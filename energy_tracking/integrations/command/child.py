"""Runs the user's command as if nothing stood between it and its caller."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from energy_tracking import console

NOT_EXECUTABLE, NOT_FOUND, SIGNALLED = 126, 127, 128  # exit codes, as shells give them


def _signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_ENDING = _signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_OTHERS = _signals("SIGUSR1", "SIGUSR2")  # with which Slurm warns of a job's end
_FROM_THE_KEYBOARD = _signals("SIGINT", "SIGQUIT")


class CannotStart(Exception):
    """The command cannot be run. It carries the exit code that a shell would give."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Child:
    """The user's command, which is run with this process's streams and is passed its signals."""

    def __init__(self, command: Sequence[str]) -> None:
        """Refuses a command that cannot start, before anyone has waited for an idle."""
        program = command[0]
        if shutil.which(program) is None:
            if os.sep in program and os.path.exists(program):
                raise CannotStart(f"{program} is not executable. Put its interpreter before it.", NOT_EXECUTABLE)
            raise CannotStart(
                f"{program} was not found. It is run without a shell: for one, use sh -c '...'.", NOT_FOUND
            )
        self.environment = dict(os.environ)  # before the libraries that we import add to it
        self.stopped_by: int | None = None  # a signal that asked us to end
        self._command = list(command)
        self._stdout: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._pending: list[int] | None = None  # signals that come while it starts

    def execute(self, variables: Mapping[str, str]) -> int:
        """Its exit code, or minus the signal that ended it."""
        self._pending = []
        try:
            # What our caller left open is the command's. Python opens its own files so that no child gets them.
            environment = self.environment | dict(variables)
            self._process = subprocess.Popen(self._command, env=environment, stdout=self._stdout, close_fds=False)
            for number in self._pending:
                self._process.send_signal(number)
            return self._process.wait()
        except OSError as error:
            raise CannotStart(f"{self._command[0]} did not start ({error.strerror}).", NOT_EXECUTABLE) from error
        finally:
            self._process = self._pending = None

    @contextlib.contextmanager
    def owning_stdout(self) -> Iterator[None]:
        """Meanwhile whatever else is printed goes to stderr: MLflow and W&B both print links to stdout."""
        try:
            with console.stdout_to_stderr() as self._stdout:
                yield
        finally:
            self._stdout = None

    @contextlib.contextmanager
    def taking_signals(self) -> Iterator[None]:
        """While the command runs they go to it. At other times, those that would end us act as Ctrl-C does."""
        # One that is ignored, as under nohup, stays so and is inherited.
        taken = [number for number in _ENDING + _OTHERS if signal.getsignal(number) is not signal.SIG_IGN]
        before = {number: signal.signal(number, self._take) for number in taken}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _take(self, number: int, frame: object) -> None:
        if number in _ENDING:
            self.stopped_by = number
        if self._process:
            if not (number in _FROM_THE_KEYBOARD and _is_in_the_foreground()):  # or it would get Ctrl-C twice
                self._process.send_signal(number)
        elif self._pending is not None:
            self._pending.append(number)
        elif number in _ENDING:
            raise KeyboardInterrupt


def shell_code(code: int) -> int:
    return code if code >= 0 else SIGNALLED - code


def _is_in_the_foreground() -> bool:
    """If so, the terminal sends its signals to the command too."""
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
