"""The keys of a stored record, which is checked against them. The manual's schema is generated from this."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import NotRequired, TypedDict

from energy_tracking.errors import InputError
from energy_tracking.record.merge import Record
from energy_tracking.record.reading import parsed
from energy_tracking.record.segment import check_version
from energy_tracking.record.upgrade import upgrade

Figure = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=-1e30, lt=1e30)]
Amount = Annotated[Figure, Field(ge=0)]


class _Task(TypedDict):
    """One task's figures. In their names, "per task" means for one step or call."""

    idle_adjusted_mj_per_task: Figure | None  # above idle
    margin_mj_per_task: Amount | None  # half the width of that figure's 95% interval
    unadjusted_mj_per_task: Figure | None  # with idle
    idle_adjusted_mj_per_sample: Figure | None  # only if the samples of every call are known
    cuda_ms_per_task: Figure | None  # time on the GPU
    wall_ms_per_task: Figure | None  # time on the host, which is less where a call only queues its work
    paired_idle_w: Figure | None  # the plain mean of the idle power before and after
    invocations: Annotated[int, Field(strict=True, ge=0, lt=2**63)]  # finished steps or calls
    samples: Amount | None
    energy_j: Figure | None  # with idle, and with the tasks inside it
    state_before: str | None  # a hash, as are the next two
    state_after: str | None
    predictions: str | None
    state_unchanged: NotRequired[bool | None]  # whether the two hashes agree, where they must
    busy_s: NotRequired[Figure | None]  # its time, with each moment shared among the calls in flight
    idle_w: NotRequired[Figure | None]  # the idle power that was subtracted
    unit: NotRequired[str | None]  # what its samples are
    parent: NotRequired[str | None]  # the task that encloses all of it
    inside: NotRequired[dict[str, Amount]]  # the share of its energy that each other task encloses
    own_j: NotRequired[Amount | None]  # without the tasks inside it
    margin_j: NotRequired[Amount | None]  # how far `energy_j` may differ in a repeat
    scatter_above_idle_j: NotRequired[Amount | None]  # the standard deviation that uneven calls give it
    resolved: NotRequired[bool | None]  # whether the sensor could tell it from the work around it


class _Device(TypedDict):
    """One device that was measured."""

    uuid: str
    name: str | None
    kind: NotRequired[str]
    index: NotRequired[int | None]  # its number in nvidia-smi
    host: NotRequired[str | None]  # the name of its machine
    power_limit_w: NotRequired[Figure | None]


class _Gpu(TypedDict):
    """One GPU's own figures, for the main task."""

    uuid: str
    ranks: list[int]
    total_j: Figure | None
    idle_adjusted_mj_per_task: Figure | None
    ms_per_task: Figure | None
    temperature_c: Figure | None
    graphics_clock_mhz: Figure | None
    utilization_pct: Figure | None
    stands_out: list[str]  # any of "straggler" (10% slower than the median), "hot" (8 C), "hungry" (10%), "unused"
    power_limit_w: NotRequired[Figure | None]  # the limit that was enforced
    power_capped_pct: NotRequired[Figure | None]  # the share of its work at that limit


class _Footprint(TypedDict):
    """A stored record's carbon and cost."""

    energy_kwh: Figure
    co2_g: Figure | None
    cost: Figure | None
    pue: Figure | None


class _Finding(TypedDict):
    """One of a stored record's findings."""

    kind: str
    evidence: str
    saving_j: Amount | None  # an estimate of the most that the remedy could save
    remedy: str


class _Best(TypedDict):
    """The setting that a stored search chose."""

    name: str
    power_limit_w: Amount | None


class _Candidate(_Best):
    """One setting that a stored search tried. Its figures include idle."""

    mj_per_sample: Figure | None
    ms_per_sample: Figure | None
    status: str  # "best", "baseline", "dropped", "not_proved", "too_slow" or "failed"
    error: NotRequired[str]  # with which it failed


class _Tuning(TypedDict):
    """What a stored search found."""

    best: _Best
    candidates: list[_Candidate]  # the cheapest first
    by: NotRequired[str]  # "tune", unless a training searched for its own power limit
    unit: NotRequired[str]  # what its samples are
    verdict: str
    saving_pct: Figure
    margin_pct: Amount
    slowdown_pct: Figure


class _Tokens(TypedDict):
    """What a stored record holds of a language model's tokens."""

    prompt_tokens: Amount | None
    cached_prompt_tokens: Amount | None
    output_tokens: Amount
    energy_j: Figure | None
    prompt_mj_per_token: Figure | None
    prompt_margin_mj: Amount | None
    output_mj_per_token: Figure | None
    output_margin_mj: Amount | None
    with_prefill_mj_per_token: Figure | None
    with_prefill_margin_mj: Amount | None
    no_split_reason: str | None
    mean_batch_size: Amount | None
    mean_prompt_length: Amount | None
    mean_output_length: Amount | None


class _Section(TypedDict):
    """The figures of one kind of device: the GPUs, the CPU or its memory."""

    source: Literal["counter", "power_samples", "simulated", "none"]
    quality: str  # "ok", or the flags that are doubts, joined by commas
    flags: dict[str, str]  # each flag's message
    tasks: dict[str, _Task]
    total_j: Figure | None  # with idle, from the first task's start to the last one's end
    hardware: list[_Device]


class _Record(_Section):
    """A run's figures, merged from its segments."""

    format_version: int
    task: str | None  # the main task
    spoiled: NotRequired[bool]  # whether a flag spoils the figures
    scope: NotRequired[str | None]  # the user's sentence on what the figures cover
    idle_source: str  # "measured", "given" or "none"
    sensor_gain_error_pct: Amount | None  # the sensor's own error, which is in no margin
    total_margin_j: NotRequired[Amount | None]  # how far the total may differ in a repeat
    duration_s: NotRequired[Amount | None]  # the time that the total covers
    waits_j: NotRequired[Figure | None]  # what the GPUs drew, apart from the total, while idle power was measured
    whole_gpu_j: NotRequired[Figure | None]  # all that the GPUs drew, if the total is only this job's share
    context_w: NotRequired[Figure | None]  # what the job's CUDA context drew, if that was seen
    ranks: NotRequired[int]  # how many reported
    resumes: NotRequired[int]  # how often training was resumed
    stopped_by: NotRequired[str | None]  # "budget", if that ended the latest attempt at training
    recovered: NotRequired[bool]  # whether it was cut short and then went on
    repeated: NotRequired[bool]  # whether its calls repeat one piece of work, as those of `measure` do
    findings: NotRequired[list[_Finding]]
    tuning: NotRequired[_Tuning | None]  # what `tune`, or a search for a power limit, found
    tokens: NotRequired[_Tokens]  # absent if nothing was generated
    boards: NotRequired[list[_Gpu]]
    footprint: NotRequired[_Footprint | None]
    peaks: NotRequired[dict[str, Figure | None]]  # the most memory and utilisation on any one GPU
    cpu: NotRequired[_Section]
    dram: NotRequired[_Section]
    software: NotRequired[dict[str, Any]]  # versions
    settings: NotRequired[dict[str, Any]]  # torch's, such as TF32
    packages: NotRequired[dict[str, Any]]  # the version of every one that was installed
    platform: NotRequired[str]
    segments: NotRequired[list[str]]  # their ids


def checked_record(document: Any, origin: object) -> Record:
    """The document whole, extra keys and all. `origin` names it in an error."""
    if not isinstance(document, dict) or "tasks" not in document:
        raise InputError(f"{origin} is not a record, as it has no tasks. Give a run's energy/record.json.")
    check_version(document.get("format_version"), origin)
    parsed(_Record, document, origin)
    return Record(upgrade("record", document))
