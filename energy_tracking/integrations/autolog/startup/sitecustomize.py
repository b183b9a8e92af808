"""Python runs this at its start, in the programs that `energy-tracking run --autolog` gives this folder as a path."""

import importlib.machinery
import importlib.util
import json
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

if _options := os.environ.get("ENERGY_TRACKING_AUTOLOG"):
    try:
        import energy_tracking

        energy_tracking.autolog(**json.loads(_options))
    except ImportError as _error:
        print(f"energy-tracking: --autolog needs the package in {sys.executable} too ({_error}).", file=sys.stderr)
