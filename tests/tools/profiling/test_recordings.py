"""The output of real profilers, on other people's GPUs."""

import csv

import pytest

from energy_tracking.errors import InputError
from energy_tracking.record.profile import Kernel, Range, Row
from energy_tracking.tools.profiling.importing import import_file
from energy_tracking.tools.profiling.tools import parse_version

RTX3070 = {"daxpy_kernel": 249216, "check_results_kernel": 88512, "init_data_kernel": 84480}


def figures(rows):
    return {row.name: (row.total_ns, row.count) for row in rows}


def shown(file, count):
    with file.open() as text:
        return {row["Name"]: (int(row["Total Time (ns)"]), int(row[count])) for row in csv.DictReader(text)}


@pytest.mark.parametrize(
    "name", ["h100-cuda_gpu_kern_sum.csv", "h100-cuda_gpu_kern_sum.json", "julia-cuda_gpu_kern_sum.csv"]
)
def test_kernel_summaries(recorded, name):
    file = recorded / "nsys" / name
    kernels = import_file(file).kernels
    assert figures(kernels) == shown(file.with_suffix(".csv"), "Instances")
    assert (kernels[0].total_ns, kernels[0].count) == ((31121662, 248) if "h100" in name else (2272, 1))


def test_cuda_calls(recorded):
    profile = import_file(file := recorded / "nsys/h100-cuda_api_sum.csv")
    assert profile.cuda_api[0] == Row("cudaStreamSynchronize", 856929451, 8)
    assert sorted(figures(profile.cuda_api).values()) == sorted(shown(file, "Num Calls").values())
    assert profile.kernels == []


@pytest.mark.parametrize("name", ["cpu-nvtx_sum.json", "cpu-stats-stdout-2026.1.txt"])
def test_ranges(recorded, name):
    assert import_file(recorded / "nsys" / name).ranges == [
        Range("step", 40391242, 4),
        Range("et:forward", 40308669, 4),
        Range("et:cap", 40188404, 2),
        Range("inner", 40166984, 2),
        Range("se", 5086908, 1),
    ]


def test_a_database(recorded):
    (kernel,) = import_file(recorded / "nsys/julia-one-kernel.sqlite").kernels
    assert (kernel.name[:17], kernel.total_ns, kernel.count) == ("broadcast_kernel(", 13935631, 1)


def test_a_database_gives_what_nsys_stats_does(recorded, nsys, tmp_path):
    (database := tmp_path / "one.sqlite").write_bytes((recorded / "nsys/julia-one-kernel.sqlite").read_bytes())
    done = nsys.run("stats", "--report=cuda_gpu_kern_sum,cuda_api_sum", "--format=csv", database)
    (table := tmp_path / "stats.csv").write_text(done.stdout)
    assert import_file(table).cuda_api
    assert import_file(database) == import_file(table)


@pytest.mark.parametrize("page", ["details", "details-ncu2023.2", "raw", "raw-base"])
def test_every_page_of_one_ncu_report(recorded, page):
    kernels = import_file(recorded / f"ncu/rtx3070-nvtx-{page}.csv").kernels
    assert [kernel.name.partition("(")[0] for kernel in kernels] == list(RTX3070)
    # The details page rounds to two decimals of a microsecond.
    assert [kernel.total_ns for kernel in kernels] == [
        ns if "raw" in page else round(ns, -1) for ns in RTX3070.values()
    ]
    assert kernels[2] == Kernel("init_data_kernel(int, double *)", 84480, 1, 36.86, 88.2, 79.18)


def test_one_launch(recorded):
    assert import_file(recorded / "ncu/a4500-details-base.csv").kernels == [
        Kernel("addConstDouble(int, double *, double, double *)", 89728, 1, 31.02, 90.58, 73.53)
    ]


def test_a_live_log_among_the_programs_output(recorded):
    (kernel,) = import_file(recorded / "ncu/blackwell-live-details.log").kernels
    assert kernel.name.startswith("cutlass3x_sm100_tensorop")
    assert kernel == Kernel(kernel.name, 406240, 1, 23.59, 21.68, 15.53)


def test_versions(recorded):
    lines = (recorded / "nsys/versions.txt").read_text().splitlines()
    assert list(map(parse_version, lines)) == [(2022, 4, 2), (2023, 4, 4), (2026, 1, 0)]
    assert parse_version((recorded / "ncu/version.txt").read_text()) == (2026, 1, 0)


def test_no_driver(recorded):
    with pytest.raises(InputError, match="failed to connect to the CUDA driver"):
        import_file(recorded / "ncu/no-driver.txt")
