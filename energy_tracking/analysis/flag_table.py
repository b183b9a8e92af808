"""Every flag, under the one remedy that lifts it. The manual's table of flags is generated from this."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    """What one flag means."""

    when: str  # for the manual
    cause: str  # for the user whose run has it, with that run's numbers
    spoils: bool = False  # whether the truth may lie outside a figure's margin


class Remedy(NamedTuple):
    """One thing that a user can do, and the flags that call for it."""

    title: str
    advice: str
    flags: dict[str, Kind]


_OWN_GPU = Remedy(
    "Use a GPU of your own",
    "Stop the other programs that `energy-tracking gpus --full` lists, or move to a free GPU, and measure again.",
    {
        "idle_busy": Kind(
            "The GPU was over 5% busy while idle power was measured",
            "The GPU was {utilization_pct:.0f}% busy, at {power_w:.0f} W, while its idle power was measured, so too "
            "much is subtracted.",
            spoils=True,
        ),
        "gpu_shared": Kind(
            "Another program worked on the GPU, and its use could not be told from yours",
            "Another program was at work on the GPU, so the figures hold its energy too. Its use could not be told "
            "from this one's, as in a container that hides the host's process ids.",
            spoils=True,
        ),
        "share_estimated": Kind(
            "Another program worked on the GPU, and the figures are your estimated share",
            "Another program was at work on the GPU, so the figures are an estimate of this one's share: the energy "
            "above idle by its use, and an even part of idle.",
        ),
        "maybe_shared": Kind(
            "Other programs had the GPU open, and the driver does not say which worked",
            "{contexts} programs had the GPU open, and the driver does not say which were at work. If another was, "
            "the figures hold its energy too.",
        ),
        "mig": Kind(
            "The GPU is split into MIG slices, and the figures cover all of them",
            "The GPU is split into MIG slices, and the figures hold the energy of any work on the others.",
        ),
        "includes_other_die": Kind(
            "The GPU is one of an MI250's two dies, and the figures cover both",
            "The GPU is one of an MI250's two dies, which have one sensor, so the figures hold the other's energy too.",
        ),
    },
)

_FINISH = Remedy(
    "Let the job finish",
    "Let the job run to its end, and through its closing pause for idle power.",
    {
        "interrupted": Kind(
            "The job ended with an exception, a signal or a failing exit code",
            "The job ended with an exception, a signal or a failing exit code. The figures end there too.",
        ),
        "killed": Kind(
            "A process was killed, and up to 30 s of its work are left out",
            "A process was killed, or is still running, and up to 30 s of its work are left out.",
        ),
        "idle_unpaired": Kind(
            "Idle power has been measured before the work, and not yet after it",
            "Idle power has not been measured after the work, so its drift is unknown and the margin is wider.",
        ),
        "idle_asleep": Kind(
            "Idle power has been measured only while the GPU was asleep",
            "Idle power was measured only while the GPU was asleep, when it draws far less than in a pause of the "
            "work, so there are no idle-adjusted figures.",
        ),
    },
)

_REST = Remedy(
    "Let the GPU rest",
    "Let the GPU rest for longer (wait=True, settle_s=5, idle_s=3), or pass its idle power as idle_w.",
    {
        "idle_unsettled": Kind(
            "Power moved by over 5% at rest, and neither clocks nor warmth explain it",
            "Idle power read both {low_w:.0f} and {high_w:.0f} W, so the GPU had not settled.",
            spoils=True,
        ),
        "idle_missing": Kind(
            "The GPU was never measured at rest",
            "The GPU was never measured at rest, so there are no idle-adjusted figures.",
        ),
        "idle_not_seen": Kind(
            "The job never pauses (`wait=False`), and the GPU has not been quiet yet",
            "With wait=False, idle power is learned when the GPU is next quiet for a few seconds. Till then there are "
            "no figures above idle.",
        ),
        "includes_context": Kind(
            "Under `energy-tracking run`, the command never paused, so idle power lacks its CUDA context",
            "The program never rested with its CUDA context open, so the figures above idle include what that drew: "
            "7 to 67 W on the GPUs on record.",
        ),
    },
)

_MORE_WORK = Remedy(
    "Track more work",
    "Run the task more often, or track a longer block.",
    {
        "too_few_readings": Kind(
            "The work was short enough to fall between two power readings",
            "The work took {busy_s:.2g} s and power could be read only every {period_s:.2g} s, so it may have been "
            "missed.",
            spoils=True,
        ),
        "tasks_unresolved": Kind(
            "The sensor cannot tell a large task from the work around it to within 25%",
            "The sensor cannot tell {task!r} from the work around it: its margin is {share:.0%} of its energy.{others}",
        ),
    },
)

_WHOLE_WORK = Remedy(
    "Track the whole of the work",
    "Make the tracked function wait for its GPU work, or give track_energy a synchronize function, which takes the "
    "call's result and waits. Put track_energy around all of the work, and outside any compiled function or graph.",
    {
        "work_not_awaited": Kind(
            "Most of the GPU's work came between the calls, which seem to return before it is done",
            "The GPU did {outside_j:,.0f} J of work between the tracked calls, which drew {inside_j:,.1f} J, so they "
            "may only have queued it.",
            spoils=True,
        ),
        "steps_in_graph": Kind(
            "`autolog` met an optimiser's step in a CUDA graph, whose replays it cannot count",
            "An optimiser's step was captured in a CUDA graph, whose replays autolog cannot see. They are in the "
            "total, and are not counted as steps.",
            spoils=True,
        ),
        "maybe_queued": Kind(
            "Over a tenth of the energy was work between calls that may use other CUDA streams",
            "The GPU did {outside_j:,.0f} J of work between the tracked calls. If they queued it, on a CUDA stream "
            "other than torch's current one, their figures are too low.",
        ),
        "task_compiled": Kind(
            "A tracked function was called inside `torch.compile`, and was not timed",
            "{task!r} was called inside torch.compile, where it cannot be timed.",
        ),
    },
)

_RIGHT_GPU = Remedy(
    "Measure the right GPU",
    "Run `energy-tracking gpus` to see which GPU does the work, and name it in devices.",
    {
        "no_sensor": Kind(
            "There is no GPU, driver or reading, so only times, hashes and tags are kept",
            "No energy is measured: {cause}. Times, hashes and tags are still recorded. To try the package without a "
            'sensor, pass devices="simulated".',
        ),
        "not_above_idle": Kind(
            "A large task drew no more than idle power, within its margin",
            "{task!r} read {energy_mj:.3g} +- {margin_mj:.2g} mJ above idle, which may be nothing.",
        ),
        "server_not_seen": Kind(
            "`watch` did not find the server's processes, and read every GPU in use",
            "The server's processes were not seen on any GPU, so the figures are of every GPU in use, whatever ran "
            "there. A server of another user, or in a container, is found only by its --pid.",
        ),
    },
)

_SENSOR = Remedy(
    "Check the sensor",
    "Run `energy-tracking doctor`. If it finds a fault, measure on another GPU.",
    {
        "sensor_unresponsive": Kind(
            "A busy GPU read within 5% of its idle power",
            "The GPU read {load_w:.1f} W under load and {idle_w:.1f} W idle, so its sensor looks broken.",
            spoils=True,
        ),
        "counter_disagrees": Kind(
            "The energy counter and the power reading differ by over 8%",
            "The energy counter rose at {counter_w:.0f} W while the power reading was {reading_w:.0f} W, so one of "
            "them is wrong. {then}",
            spoils=True,
        ),
        "partly_measured": Kind(
            "The sensor missed over 5% of a task's time",
            "The sensor covered {share:.0%} of the time of {task!r}. Its figures are estimated from that part, and "
            "the total holds only that part.",
            spoils=True,
        ),
        "counter_reset": Kind(
            "The energy counter fell",
            "The energy counter fell by {fall_j:,.0f} J, as it does when the driver reloads. {then}",
        ),
        "counter_frozen": Kind(
            "The energy counter stood still",
            "The energy counter stood still for {still_s:.1f} s or more. {then}",
        ),
        "counter_failing": Kind(
            "The energy counter could not be read for half a second",
            "The energy counter could not be read for {silent_s:.1f} s or more. {then}",
        ),
        "counter_drained": Kind(
            "Reading the counter lowers it, as on GeForce under Windows, so power readings are used",
            "Reading the energy counter drains it, by {lost:.0%}, as on GeForce under Windows and WSL2 but not under "
            "Linux. Figures come from power readings, which are coarser.",
        ),
        "device_lost": Kind(
            "Neither energy nor power could be read for half a second",
            "The GPU gave no reading of any kind for {silent_s:.1f} s or more, and that time may be left out.",
        ),
        "driver_hanging": Kind(
            "The driver did not answer for 2 s",
            "The driver did not answer for {silent_s:.0f} s or more, and that time may be left out.",
        ),
    },
)

_PLAIN_START = Remedy(
    "Start the job plainly",
    "Measure again with no profiler attached, and with CUDA_DEVICE_MAX_CONNECTIONS unset.",
    {
        "profiled": Kind(
            "A profiler was attached",
            "{tool} was attached, and a profiler changes what it measures.",
            spoils=True,
        ),
        "clock_untied": Kind(
            "The GPU's clock could not be set against the host's, so only the total holds",
            "The GPU's clock could not be set against the host's for {untied_s:.0f} s, as its queue was never empty. "
            "The total holds, but energy may be charged to the wrong task.",
            spoils=True,
        ),
    },
)

_EVERY_PROCESS = Remedy(
    "Hear from every process",
    "Read the logs of the other ranks, or of the server, to see why they did not report.",
    {
        "partial": Kind(
            "A rank did not report to the end",
            "{missing} of the job's {ranks} ranks did not report to the end, so the figures lack some of their "
            "energy. Every rank must call flush(), if one does.",
            spoils=True,
        ),
        "one_rank_only": Kind(
            "The job has several ranks, and the figures are one GPU's",
            "The job has {ranks} ranks, and the figures cover this rank's GPU alone. Rank 0 has the whole job's, if "
            "the others can reach it.",
        ),
        "server_lost": Kind(
            "A watched server restarted, stalled or gave no counts",
            "The server restarted, stalled or gave no counts for {lost_s:,.1f} s of {watched_s:,.0f}. That time is in "
            "the total, and is left out of the figures per token.",
        ),
    },
)

_COOLING = Remedy(
    "Cool the GPU",
    "Improve the GPU's cooling, or compare only with runs that were as hot.",
    {
        "thermal_throttling": Kind(
            "Heat slowed the GPU in over a tenth of the readings",
            "The GPU was slowed by heat in {throttled} of {readings} readings, so a cooler one would give other "
            "figures.",
        ),
    },
)

REMEDIES = (
    _OWN_GPU,
    _FINISH,
    _REST,
    _MORE_WORK,
    _WHOLE_WORK,
    _RIGHT_GPU,
    _SENSOR,
    _PLAIN_START,
    _EVERY_PROCESS,
    _COOLING,
)

# These say what a sound figure covers. They are no doubt, so they have no remedy and leave the quality "ok".
NOTES = {
    "tasks_overlap": Kind(
        "Two tasks ran at once, so each one's share is an estimate with a wide margin",
        "{task!r} and {other} ran at the same time. Their sum is measured, and each one's share is an estimate.",
    ),
    "includes_module": Kind(
        "The figures cover a superchip's whole module, such as a GH200 with its CPU",
        "The GPU is part of a superchip, and the figures cover its whole module: the GPU, the CPU and their memory.",
    ),
    "includes_cpu": Kind(
        "The figures cover an APU, and so its CPU too",
        "The GPU is part of an APU, and the figures cover its CPU too.",
    ),
}
