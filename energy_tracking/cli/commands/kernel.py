"""`energy-tracking kernel`."""

from __future__ import annotations

import click


@click.command("kernel", context_settings={"ignore_unknown_options": True})
@click.option("--tool", type=click.Choice(["nsys", "ncu"]), default="nsys", show_default=True)
@click.option("--tool-path", help="The profiler, or the folder that it was installed into.")
@click.option("--name", help="Of the kernel.  [default: energy-nsys or energy-ncu]")
@click.option("--prefix", help="An environment to install it into.  [default: this user's Jupyter folder]")
@click.argument("options", metavar="[PROFILER OPTIONS]", nargs=-1, type=click.UNPROCESSED)
def command(tool: str, tool_path: str | None, name: str | None, prefix: str | None, options: tuple[str, ...]) -> None:
    """Install a Jupyter kernel that starts under a profiler, for %%nsys or %%ncu."""
    from energy_tracking.tools.profiling.arguments import check_for_command
    from energy_tracking.tools.profiling.kernelspec import install_kernel
    from energy_tracking.tools.profiling.tools import find_tool

    check_for_command(tool, options, on_demand=True)
    shown, folder = install_kernel(find_tool(tool, tool_path), options, name or f"energy-{tool}", prefix)
    click.echo(f"Installed into {folder}. In Jupyter, choose the kernel {shown!r}, and run %load_ext energy_tracking.")
