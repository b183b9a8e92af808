"""What a long or wide run costs: `python benchmarks/long_runs.py [memory|week|runs|storage|merge]...`

All of it is simulated, and on a virtual clock. It exits with 1 if a limit is passed.
"""

import os

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ENERGY_TRACKING_REPORT": "0"}

import contextlib
import functools
import gc
import io
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

MB = 1e6
STEP_S = 0.001
WEEK_S, BOARDS, WEEK_STEP_S, CHUNK_S = 7 * 86_400, 8, 0.1, 320


def track(steps, folder):
    """The whole package, from the decorator to the journal, with the tracker down throughout."""
    warnings.simplefilter("ignore")
    with socket.socket() as closed, contextlib.redirect_stderr(io.StringIO()):
        closed.bind(("127.0.0.1", 0))
        os.environ |= {"XDG_STATE_HOME": folder, "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        sys.path.append(str(Path(__file__).parents[1] / "tests/rig"))
        from energy_tracking import flush, track_energy
        from energy_tracking.runs import session
        from virtual_clock import VirtualClock

        session.clock = clock = VirtualClock()
        step = track_energy(name="step", samples=32, devices="simulated", idle_w=60)(lambda: clock.sleep(STEP_S))
        step()  # which imports MLflow
        flush()
        before_bytes = psutil.Process().memory_info().rss
        for _ in range(steps):
            step()
        record = flush()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak_bytes - before_bytes, record["tasks"]["step"]["invocations"] - 1, record["total_j"], size_bytes(folder)


def memory():
    grown = []
    for steps in (10**6, 10**7):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            grown_bytes, counted, total_j, journal_bytes = pool.submit(track, steps, folder).result()
        print(
            f"{steps:,} steps: peak memory {grown_bytes / MB:.1f} MB higher; {counted:,} counted, "
            f"{total_j:,.0f} J of {210 * STEP_S * steps:,.0f}; journal {journal_bytes / MB:.1f} MB"
        )
        grown.append(grown_bytes)
    print(f"Ten times the steps: {grown[1] / grown[0]:.2f} times the memory (limits: 1.2, and 50 MB)")
    return grown[1] < 1.2 * grown[0] and grown[1] < 50 * MB


def memory_over_time(job, folder):
    """Run a job that yields at each tenth of its way, and give the process's memory each time."""
    warnings.simplefilter("ignore")
    os.chdir(folder)
    os.environ |= {"XDG_STATE_HOME": folder, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
    from energy_tracking.runs import session
    from energy_tracking.runtime.virtual_clock import VirtualClock

    session.clock, sizes_mb = VirtualClock(), []
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        for _ in job(session.clock):
            gc.collect()
            sizes_mb.append(psutil.Process().memory_info().rss / MB)
    return sizes_mb


def a_week(clock):
    """One run, with steps of 30 s. The sensor is read, and its windows are settled, all the while."""
    from energy_tracking import flush, track_energy

    step = track_energy(name="step", devices="simulated")(clock.sleep)
    for _ in range(10):
        for _ in range(WEEK_S // 10 // 30):
            step(30)
        yield
    assert flush()["tasks"]["step"]["invocations"] == WEEK_S // 30


def many_runs(clock):
    """A sweep of 10,000 MLflow runs, of one short call each."""
    import mlflow

    from energy_tracking import flush, track_energy

    step = track_energy(name="step", devices="simulated")(clock.sleep)
    for _ in range(10):
        for _ in range(1000):
            with mlflow.start_run():
                step(0.5)
        flush()
        yield
    assert len(mlflow.search_runs(filter_string="metrics.`energy/total_j` > 0", output_format="list")) == 10_000


def stays_flat(job):
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        sizes_mb = pool.submit(memory_over_time, job, folder).result()
    grown_mb = sizes_mb[-1] - sizes_mb[1]
    print(f"{job.__name__}: {', '.join(f'{each:.0f}' for each in sizes_mb)} MB at each tenth of the way.")
    print(f"    After the first fifth it grew by {grown_mb:.1f} MB (limit: 20).")
    return grown_mb < 20


def a_segment(rank, ranks):
    from energy_tracking.analysis.data import CounterValue, Window
    from energy_tracking.analysis.idle import Idle
    from energy_tracking.analysis.totals import Totals
    from energy_tracking.devices.base import DeviceInfo
    from energy_tracking.record.provenance import environment
    from energy_tracking.record.segment import Checks, Process, Segment

    idle = Idle(Window.starting(CounterValue(0, 0), 3, 200), 3, error_w=0.1, swing_w=1, power_reading_w=67)
    totals = Totals(
        1000, 32_000.0, 100, 100, 100, 100, 27_000 + rank, variance_j2=4, bias_j=1, first=CounterValue(3, 0)
    )
    return Segment(
        id=f"{rank:032x}", pair_id=str(rank), device=DeviceInfo(f"GPU-{rank}", "counter", "A100"), clock="cuda",
        opened_s=3, closed_s=210, idle_before=idle, idle_after=idle, given_idle_w=None, opening_idle_w=67,
        tick_period_s=0.1, total_j=54_000, tasks={"train": totals, "validation": totals},
        checks={"train": Checks(str(rank), str(-rank))}, flags={}, scope=None, trial=None,
        environment=environment.describe(), process=Process(0, rank, ranks), busy_until_s=203, joint_id="job",
        readings={"temperature_c": 60 + rank % 5},
    )  # fmt: skip


def week_in_parts(chance, rank):
    """One GPU's week, in the parts that its recorder would hand over. The fit is left out, as it stores nothing."""
    from energy_tracking.analysis.data import READING, SPAN, TELEMETRY
    from energy_tracking.analysis.series import Steps
    from energy_tracking.record.trace import TracePart

    def rows(columns, count, start_s):
        noise = chance.normal(100, 5, (count, len(columns)))  # which compresses worse than any real reading
        return noise.view(columns)[:, 0], start_s + (np.arange(count) + chance.random(count)) * CHUNK_S / count

    for number, start_s in enumerate(range(0, WEEK_S, CHUNK_S)):
        readings, readings["time_s"] = rows(READING, 16 * CHUNK_S, start_s)
        readings["energy_mj"] += 270_000 * readings["time_s"]
        telemetry, telemetry["time_s"] = rows(TELEMETRY, CHUNK_S, start_s)
        spans, spans["end_s"] = rows(SPAN, count := round(CHUNK_S / WEEK_STEP_S), start_s)
        spans["task"], spans["invocations"], spans["start_s"] = 0, 1, spans["end_s"] - WEEK_STEP_S
        spans["step"], spans["epoch"] = number * count + np.arange(1, count + 1), number
        (part := TracePart(f"{rank:032x}", number)).add(readings, spans, telemetry)
        yield Steps(spans, chance.normal(27, 1, count), np.ones(count)), readings, telemetry, part


def refreshes(chance):
    """The whole-run figures, every 15 s and then every 30, as each board's sums grow."""
    from energy_tracking.runs.ledger import MAX_REFRESH_S, REFRESH_S, REFRESH_SHARE

    segments, age_s, energy_j = [a_segment(rank, BOARDS) for rank in range(BOARDS)], 0.0, np.zeros(BOARDS)
    totals = segments[0].tasks["train"]
    while age_s < WEEK_S:
        age_s += (gap_s := min(MAX_REFRESH_S, max(REFRESH_S, REFRESH_SHARE * age_s)))
        energy_j += gap_s * chance.normal(270, 10, BOARDS)
        steps, times = round(age_s / WEEK_STEP_S), dict.fromkeys(("wall_s", "device_s", "busy_s", "measured_s"), age_s)
        sums = replace(totals, invocations=steps, samples=32.0 * steps, variance_j2=age_s, bias_j=age_s / 100, **times)
        yield [
            replace(segment, total_j=own_j, tasks={"train": replace(sums, energy_j=own_j)})
            for segment, own_j in zip(segments, energy_j.tolist(), strict=True)
        ]


def storage():
    from energy_tracking.export.base import Batch
    from energy_tracking.export.figures import Figures, record_file, segment_files
    from energy_tracking.export.keys import Keys
    from energy_tracking.export.mlflow import MlflowExporter
    from energy_tracking.record.chart_data import ChartData
    from energy_tracking.record.merge import merge
    from energy_tracking.runs.charts import Charts
    from energy_tracking.runs.run import Run

    chance, sent = np.random.default_rng(0), Batch()
    run = Run(SimpleNamespace(submit=sent.absorb, keys=Keys()))
    for rank in range(BOARDS):
        charts, device, task = Charts(), a_segment(rank, BOARDS).device, SimpleNamespace(name="train", every_n_steps=50)
        for steps, readings, telemetry, part in week_in_parts(chance, rank):
            points = [] if rank else charts.add_steps(task, steps, {})  # the ranks' points are added up
            telemetry_points = charts.add_readings(device, rank, readings, telemetry, closing=False)
            run.log_charts(ChartData(points, telemetry_points, charts.add_trace(part, ["train"], BOARDS)), ["train"])
    figures = Figures(Keys())
    for segments in refreshes(chance):
        sent.absorb(figures.changes(merge(segments), final=False))
    sent.artifacts |= segment_files(segments) | record_file(merge(segments))

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # where the artifacts go
        MlflowExporter(None, "sqlite:///mlflow.db").export(sent)
        database_bytes, whole_bytes = Path("mlflow.db").stat().st_size, size_bytes(folder)
        os.chdir(Path(__file__).parent)
    print(
        f"A week on {BOARDS} boards: {whole_bytes / MB:.1f} MB (limit: 100), of which {database_bytes / MB:.1f} are "
        f"{len(sent.metrics):,} points in SQLite, and the rest {len(sent.artifacts)} artifacts"
    )
    return whole_bytes < 100 * MB


def merge():
    from energy_tracking.record import merge as merging

    jobs = {ranks: [a_segment(rank, ranks) for rank in range(ranks)] for ranks in (102, 1024)}
    took_s = {ranks: [] for ranks in jobs}
    for _ in range(15):  # in turn, so that a busy machine slows both
        for ranks, segments in jobs.items():
            times = 1024 // ranks
            timer = timeit.Timer(lambda segments=segments: merging.merge(segments), timer=time.process_time)
            took_s[ranks].append(timer.timeit(times) / times)
    few_s, many_s = min(took_s[102]), min(took_s[1024])
    print(f"Merging 102: {1000 * few_s:.1f} ms; 1,024: {1000 * many_s:.1f} ms, {many_s / few_s:.1f} times (limit: 12)")
    return many_s < 12 * few_s


def size_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


if __name__ == "__main__":
    parts = {
        "memory": memory,
        "week": functools.partial(stays_flat, a_week),
        "runs": functools.partial(stays_flat, many_runs),
        "storage": storage,
        "merge": merge,
    }
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"{', '.join(unknown)} is not one of {', '.join(parts)}.")
    sys.exit(not all([parts[name]() for name in sys.argv[1:] or parts]))  # noqa: C419 (every one must run)
