"""An experiment's total as a table, and for a paper or a model card."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from energy_tracking import __version__
from energy_tracking.record.merge import SENSOR_GAIN_ERROR_PCT
from energy_tracking.record.table import Table
from energy_tracking.record.text import number

MAX_NAMED = 10
LEFT_OUT = "Hosts, networks, storage and the time outside tracked work are left out."
NOTES = {
    "runs_without_figures": "Not counted, as they have no energy figure",
    "runs_simulated": "Not counted, as their energy is simulated",
    "runs_without_segments": "Counted as logged, with no hours or check for overlap, as they lack their artifacts",
    "runs_with_estimated_overlap": "They overlapped on a GPU with no counter to tie them, so that time is estimated",
    "runs_spoiled": "Counted, though a flag spoils their figures",
}


def table(total: Mapping[str, Any]) -> str:
    pue = f" at a PUE of {total['pue']:g}" if total["pue"] else ""
    labels = {"energy_kwh": f"energy, kWh{pue}", "gpu_hours": "GPU-hours", "co2_g": "CO2, g", "cost": "cost"}
    rows = [(label, _plain(total[key])) for key, label in labels.items() if total[key] is not None]
    return Table(
        f"{'Simulated energy' if total['simulated'] else 'Energy'} of {total['experiment']}, idle included",
        ("figure", "total"),
        [("runs", f"{total['runs']:,}"), ("energy, J", number(total["total_j"], total["total_margin_j"])), *rows],
        "\n".join([LEFT_OUT, *notes(total)]),
    ).text()


def notes(total: Mapping[str, Any]) -> list[str]:
    return [f"{note}: {_some(total[key])}." for key, note in NOTES.items() if total[key]]


def model_card(total: Mapping[str, Any]) -> str:
    """With no rate for carbon, the paragraph alone."""
    hardware = ", ".join(f"{count} x {name}" for name, count in total["hardware"].items())
    tool = f"energy-tracking {__version__}"
    method = f"simulated by {tool}, and not measured" if total["simulated"] else f"measured with {tool}"
    sentences = [
        f"The {total['runs']:,} runs" if total["runs"] > 1 else "The run",
        f"of this experiment used {_plain(total['energy_kwh'])} kWh",
        f"over {_plain(total['gpu_hours'])} GPU-hours on {hardware}," if total["gpu_hours"] else "in all,",
        "idle power and any failed runs included"
        + (f", at a PUE of {total['pue']:g}." if total["pue"] else ", with no allowance for cooling."),
        f"The energy was {method}"
        + ("." if total["simulated"] else f", from sensors that are accurate to about {SENSOR_GAIN_ERROR_PCT:g}%."),
        LEFT_OUT,
    ]
    if total["co2_g"] is None:
        return " ".join(sentences)
    sentences.append(f"At {total['grams_co2_per_kwh']:g} g CO2eq/kWh, that is {_plain(total['co2_g'])} g CO2eq.")
    fields = {"source": f"{method}; {total['covers']}", "hardware_used": hardware}
    block = [f"  {key}: {json.dumps(value)}" for key, value in fields.items() if value]  # JSON's strings are YAML's
    return "\n".join([" ".join(sentences), "", "co2_eq_emissions:", f"  emissions: {_plain(total['co2_g'])}", *block])


def _plain(value: float) -> str:
    """Never with an exponent or a comma, which YAML would read as text."""
    return np.format_float_positional(value, precision=4, fractional=False, trim="-")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more, which --json lists" * (len(names) > MAX_NAMED)
    return ", ".join(names[:MAX_NAMED]) + more
