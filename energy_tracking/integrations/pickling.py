"""A callback's options as plain keywords, so that its pickle names no private class and outlives any move."""

from __future__ import annotations

from typing import Any

from energy_tracking.options import Options


def to_keywords(options: Options) -> dict[str, Any]:
    keywords = dict(vars(options))
    idle, tariff = keywords.pop("idle"), keywords.pop("tariff")
    keywords |= {"settle_s": idle.settle_s, "idle_s": idle.idle_s, "idle_w": idle.idle_w}
    return keywords | (vars(tariff) if tariff else {})


def from_keywords(keywords: dict[str, Any]) -> Options:
    return Options.checked(**keywords)
