"""The token counters of the servers that are known, and how they are read from a metrics page."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from energy_tracking.tools.watch.page import Page, PageError


class ServerKind(NamedTuple):
    """What a server calls its series, and how it counts."""

    name: str
    series: dict[str, str]  # by the fields of `Counts`
    prompts_include_cached: bool = True
    counts_outputs_late: bool = False  # only when their request ends
    omits_zeros: bool = False  # a counter is not on the page until it first rises


KINDS = (
    ServerKind(
        "vLLM",
        {
            "prompt_tokens": "vllm:prompt_tokens_total",
            "cached_tokens": "vllm:prompt_tokens_cached_total",
            "output_tokens": "vllm:generation_tokens_total",
            "iterations": "vllm:iteration_tokens_total_count",
            "sequences": "vllm:request_success_total",
            "running": "vllm:num_requests_running",
        },
    ),
    ServerKind(
        "SGLang",
        {
            "prompt_tokens": "sglang:prompt_tokens_total",
            "cached_tokens": "sglang:cached_tokens_total",
            "output_tokens": "sglang:generation_tokens_total",
            "sequences": "sglang:num_requests_total",
            "running": "sglang:num_running_reqs",
        },
        counts_outputs_late=True,
        omits_zeros=True,
    ),
    ServerKind(
        "llama.cpp",
        {
            "prompt_tokens": "llamacpp:prompt_tokens_total",
            "cached_tokens": "llamacpp:prompt_tokens_cached_total",
            "output_tokens": "llamacpp:tokens_predicted_total",
            "iterations": "llamacpp:n_decode_total",
            "running": "llamacpp:requests_processing",
        },
        prompts_include_cached=False,
        counts_outputs_late=True,
    ),
)
_NAMES = "|".join(name for kind in KINDS for name in kind.series.values())
# A page has hundreds of other lines, which would take the parser longer than all else that a watch does.
_KNOWN_LINE = re.compile(rf"\n((?:{_NAMES})[ \t{{].*)".encode())


class Counts(NamedTuple):
    """A server's counters, each summed over its labels. One that the page lacks is None."""

    output_tokens: float
    prompt_tokens: float | None = None
    cached_tokens: float | None = None
    iterations: float | None = None
    sequences: float | None = None  # that have ended
    running: float | None = None  # requests. Unlike the others, it falls


def read_counts(page: Page) -> tuple[ServerKind, Counts]:
    """Fetch the page, and give the kind of server that it is of and its counts."""
    lines = b"\n".join(_KNOWN_LINE.findall(b"\n" + page.fetch())).decode(errors="replace")
    sums: defaultdict[str, float] = defaultdict(float)
    try:
        for family in text_string_to_metric_families(lines):
            for sample in family.samples:
                sums[sample.name] += sample.value
        if not all(map(math.isfinite, sums.values())):
            raise ValueError("a count is not a number")
    except (ValueError, IndexError):
        raise PageError(f"The counters at {page.name} cannot be parsed. Give the server's own metrics page.") from None
    for kind in KINDS:
        found = {field: sums[name] for field, name in kind.series.items() if name in sums}
        if found and kind.omits_zeros:
            found = dict.fromkeys(kind.series, 0.0) | found
        if "output_tokens" in found:
            return kind, Counts(**found)
    raise PageError(
        f"{page.name} has none of the token counters of vLLM, SGLang or llama.cpp. Give the metrics page of one of "
        "those. If it has only just started, send it a request first."
    )
