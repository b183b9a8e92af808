"""When the sampler reads the sensor."""

from __future__ import annotations

import random
from collections.abc import Iterator


def read_gaps_s() -> Iterator[float]:
    """The time from each read to the next: 16 reads a second, the same in idle and in work, so their cost cancels.

    Every gap is under 100 ms, so each update of most GPUs is seen. Every third is short, which reveals the period of
    GPUs that update faster than they are read. The lengths are random, so no period falls in step with them.
    """
    chance = random.Random(0)  # our own generator: the job's random numbers must not shift
    while True:
        yield chance.uniform(0.070, 0.098)
        yield chance.uniform(0.005, 0.020)
        yield chance.uniform(0.070, 0.098)


def sample_gaps_s() -> Iterator[float]:
    """For power readings that may be brief: what is not read is lost, and the fastest GPUs update every 20 ms."""
    chance = random.Random(0)
    while True:
        yield chance.uniform(0.010, 0.018)
