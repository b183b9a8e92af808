"""Carbon and cost, from rates that the user gives. Nothing is looked up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from energy_tracking.options import Tariff

JOULES_PER_KWH = 3.6e6
COVERS = "measured devices only"


def footprint(total_j: float | None, tariff: Tariff | None) -> dict[str, Any] | None:
    """Of the total energy, idle included. A figure whose rate was not given is None."""
    if total_j is None or tariff is None:
        return None
    energy_kwh = total_j / JOULES_PER_KWH * (tariff.pue or 1)
    return {
        "energy_kwh": energy_kwh,
        "co2_g": None if tariff.grams_co2_per_kwh is None else energy_kwh * tariff.grams_co2_per_kwh,
        "cost": None if tariff.price_per_kwh is None else energy_kwh * tariff.price_per_kwh,
        **asdict(tariff),
        "covers": COVERS,
    }


def footprint_text(figures: Mapping[str, Any] | None) -> str:
    if not figures:
        return ""
    parts = [
        f"{_short(figures['energy_kwh'])} kWh" + (f" at a PUE of {figures['pue']:g}" if figures["pue"] else ""),
        "" if figures["co2_g"] is None else f"{_short(figures['co2_g'])} g CO2",
        "" if figures["cost"] is None else f"cost {_short(figures['cost'])}",
    ]
    return f"For the {COVERS}: {', '.join(filter(None, parts))}."


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
