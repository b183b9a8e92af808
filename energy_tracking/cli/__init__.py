"""The `energy-tracking` command."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

import click

from energy_tracking import __version__, packages
from energy_tracking.cli import commands
from energy_tracking.errors import InputError


class _BadInput(click.ClickException):
    """An error in what the user gave, which is shown without a traceback."""

    exit_code = 2


class _Commands(click.Group):
    """The group of subcommands, each of which is imported only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with packages.needed_by("This command"):
                return super().invoke(ctx)
        except InputError as error:
            raise _BadInput(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(__version__)
def main() -> None:
    """GPU energy per training step, prediction or function."""
