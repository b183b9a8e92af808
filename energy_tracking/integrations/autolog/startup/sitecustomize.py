"""Python runs this at its start, in the programs that `energy-tracking run` gives this folder as a path.

It notes the MLflow runs that the program starts, and under `--autolog` calls `autolog`. The program may be in any
environment, so the noting needs nothing but the standard library.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

_here = os.path.dirname(os.path.abspath(__file__))
_request = json.loads(os.environ.get("ENERGY_TRACKING_RUN", "{}"))  # an `Enclosing`, from export/enclosing.py


class _RunNoter:
    """An import hook that has MLflow's client note each run that it creates. Every way to start one goes through it."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "mlflow.tracking.client" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # an archive has one loader for all its modules
                    module.MlflowClient.create_run = _noting(module.MlflowClient.create_run)

            spec.loader.exec_module = execute_and_wrap
        return spec


def _noting(create_run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap it so that it leaves a line for integrations/command/joining.py."""

    @functools.wraps(create_run)
    def create_and_note(client: Any, *args: Any, **kwargs: Any) -> Any:
        run = create_run(client, *args, **kwargs)
        with contextlib.suppress(Exception):  # the program must run on, whatever becomes of the note
            note = {
                "uri": str(client.tracking_uri),
                "folder": os.getcwd(),
                "run_id": run.info.run_id,
                "experiment_id": run.info.experiment_id,
                "parent_id": run.data.tags.get("mlflow.parentRunId"),
                "key": run.data.tags.get("energy.run_key"),
            }
            with open(os.path.join(_request["folder"], "runs.jsonl"), "a") as file:
                file.write(json.dumps(note) + "\n")
        return run

    return create_and_note


def _run_hidden_sitecustomize() -> None:
    """Run the one that Python would have found without this folder."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


def _start_autolog(keywords: dict[str, Any]) -> None:
    try:
        import energy_tracking

        energy_tracking.autolog(**keywords)
    except ImportError as error:
        print(f"energy-tracking: --autolog needs the package in {sys.executable} too ({error}).", file=sys.stderr)


if _request.get("run_key"):
    sys.meta_path.insert(0, _RunNoter())
_run_hidden_sitecustomize()
if _request.get("autolog"):
    _start_autolog(_request["autolog"])
