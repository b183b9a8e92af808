import csv
import io
import json
import re
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from energy_tracking.errors import InputError
from energy_tracking.record.profile import Kernel, Range, Row
from energy_tracking.tools.profiling.importing import import_file, read_text
from energy_tracking.tools.profiling.numbers import readings

NSYS = [
    ["Time (%)", "Total Time (ns)", "Instances", "Avg (ns)", "Name"],
    [0.2, 2272, 1, 2272.0, "void copy<float, (int)4>(T1; T2)"],
    [99.8, 1234567, 1200, 1028.8, "gemm"],
]
NSYS_KERNELS = [Kernel("gemm", 1234567, 1200), Kernel("void copy<float, (int)4>(T1; T2)", 2272, 1)]
NCU = [
    ["ID", "Host Name", "Kernel Name", "CC", "Metric Name", "Metric Unit", "Metric Value"],
    ["0", "10.100.200.100", "scale(int, float *)", "8.6", "Duration", "usecond", 1500.5],
    ["0", "10.100.200.100", "scale(int, float *)", "8.6", "Memory Throughput", "%", 80.5],
    ["0", "10.100.200.100", "scale(int, float *)", "8.6", "Memory Throughput", "Gbyte/s", 400.25],
    ["1", "10.100.200.100", "scale(int, float *)", "8.6", "Duration", "ms", 4.502],
    ["1", "10.100.200.100", "scale(int, float *)", "8.6", "Memory Throughput", "%", 40.5],
    ["1", "10.100.200.100", "scale(int, float *)", "8.6", "Achieved Occupancy", "%", "n/a"],
]
NCU_KERNELS = [Kernel("scale(int, float *)", 6002500, 2, memory_pct=50.5)]


def saved(rows, delimiter=",", mark=".", thousands="", title="", newline="\n"):
    def cell(value):
        return value if isinstance(value, str) else f"{value:,}".translate({44: thousands, 46: mark})

    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=newline).writerows(
        map(cell, row) for row in rows
    )
    return title + text.getvalue()


@pytest.mark.parametrize(("rows", "kernels"), [(NSYS, NSYS_KERNELS), (NCU, NCU_KERNELS)], ids=["nsys", "ncu"])
@pytest.mark.parametrize(
    ("form", "encoding"),
    [
        ({}, "utf-8"),
        ({"newline": "\r\n"}, "utf-8-sig"),
        ({"thousands": ","}, "utf-8"),
        ({"delimiter": ";", "mark": ","}, "utf-8-sig"),
        ({"delimiter": ";", "mark": ",", "thousands": "."}, "utf-8"),
        ({"delimiter": ";", "mark": ",", "thousands": "\xa0"}, "cp1252"),
        ({"delimiter": ";", "thousands": "'"}, "utf-8"),
        ({"mark": ",", "thousands": "\u202f"}, "utf-8"),
        ({"delimiter": "\t", "newline": "\r"}, "utf-16"),
        ({"delimiter": ";", "title": 'sep=;\n"Kernels, run 3;;;\nSaved on;3.5.2026;;\n;;;\n'}, "utf-8"),
    ],
)
def test_a_table_that_went_through_a_spreadsheet_gives_the_same(tmp_path, rows, kernels, form, encoding):
    (file := tmp_path / "table.csv").write_bytes(saved(rows, **form).encode(encoding))
    assert import_file(file).kernels == kernels


@pytest.mark.parametrize(("rows", "kernels"), [(NSYS, NSYS_KERNELS), (NCU, NCU_KERNELS)], ids=["nsys", "ncu"])
def test_json_gives_the_same(tmp_path, rows, kernels):
    (file := tmp_path / "table.json").write_text(json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]))
    assert import_file(file).kernels == kernels


def test_a_number_that_could_be_either_is_refused_until_the_mark_is_given():
    text = "Total Time (ms);Instances;Name\n1,234;2;gemm\n"
    with pytest.raises(InputError, match=r"line 2: '1,234' is ambiguous: it is 1.234 or 1234.*--decimal-mark"):
        read_text(text, "table.csv")
    assert read_text(text, "table.csv", ",").kernels == [Kernel("gemm", 1_234_000, 2)]
    assert read_text(text, "table.csv", ".").kernels == [Kernel("gemm", 1_234_000_000, 2)]


@pytest.mark.parametrize(
    ("text", "total_ns", "count"),
    [
        ("Total Time (ns);Instances;Name\n1.234;2.000;k", 1234, 2000),  # neither can have a fraction
        ("Total Time (us),Instances,Name\n1.234,2,k", 1234, 2),  # as nsys itself writes it
        ("Total Time (ns);Avg (ns);Instances;Name\n500,000;250,5;2,000;k", 500, 2),  # a format with three decimals
        ("Total Time (ns),Instances,Name\n3.1E+07,2,k", 31_000_000, 2),
        ("Name,Instances,Total Time (µs),Avg (µs)\nk,1,0.5,0.5\nk,1,1,1\nTotal,2,1.5,\n\nExported by hand", 1500, 2),
        ("Time (%),Total Time (ns),Instances,Name\n100,7,2,k\nTotal,7,2,", 7, 2),
        ('Processing [a.sqlite]...\n[\n{"Total Time (ns)": 7, "Instances": 2, "Name": "k"}]\nSKIPPED: b', 7, 2),
        ("Start (ns),Duration (ns),GrdX,Name\n1,10,4,k\n20,5,,[CUDA memcpy]\n30,11,4,k", 21, 2),
        ("Total Time (ns),Instances,Category,Operation\n9,3,CUDA_KERNEL,k\n50,1,MEMORY_OPER,[CUDA memset]", 9, 3),
        ("ID,Kernel Name,gpu__time_duration.sum\n,,us\n0,k,1.5\n1,k,2\n2,k,n/a", 3500, 2),
        ("Kernel Name,Invocations,Metric Name,Metric Unit,Average\nk,4,Duration,ns,10.25", 41, 4),
    ],
)
def test_other_forms(text, total_ns, count):
    assert read_text(text, "table.csv").kernels == [Kernel("k", total_ns, count)]


def test_several_tables_in_one_output_are_each_read_once():
    profile = read_text(
        "Processing [a.sqlite] with [cuda_gpu_kern_sum.py]...\nTotal Time (ns),Instances,Name\n9,3,k\n\n"
        "Total Time (ns),Count,Operation\n70,1,[CUDA memset]\n\n"
        "Total Time (ns),Instances,GridXYZ,Name\n9,3,1 1 1,k\n\n"
        "Total Time (ns),Num Calls,Name\n800,2,poll\n\nTotal Time (ns),Num Calls,Name\n5,3,cudaLaunchKernel_v7000\n\n"
        "Total Time (ns),Instances,Style,Range\n20,2,StartEnd,energy_tracking:train\n10,1,PushPop,:mine\n",
        "output",
    )
    assert (profile.kernels, profile.cuda_api) == ([Kernel("k", 9, 3)], [Row("cudaLaunchKernel", 5, 3)])
    assert profile.ranges == [Range("train", 20, 2), Range("mine", 10, 1)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no table"),
        ("Total Time (ns),Name\n5,k", "holds no table"),
        ("Total Time,Instances,Name\n5,1,k", "line 2: 'total time' has no unit"),
        ("Total Time (ns),Instances,Name\n-5,1,k", "line 2: 'total time' holds '-5'"),
        ("Total Time (ns),Instances,Name\n####,1,k", "holds '####'"),
        ("Total Time (ns),Instances,Name\n,1,k", "holds ''"),
        ("Total Time (ns),Instances,Name\n5,1.5,k", "which is no count"),
        ("Total Time (ns),Instances,Name\n5,1,k\n4,1", "line 3: it has no name"),
        ('Total Time (ns),Instances,Name\n5,1,"void k<int,', "cut short"),
        ("Total Time (ms),Instances,Name\n5,5,1,k", "4 cells under 3 headings"),
        ("Total Time (ms),Total Time (ns),Instances,Name\n5,5,1,k", "2 columns named 'total time'"),
        ("ID,Kernel Name,Metric Name,Metric Unit,Metric Value\n0,k,SM Frequency,hz,5", "no kernel's duration"),
        ("ID,Kernel Name,gpu__time_duration.sum\n0,k,1.5", "has no unit"),
        ("ID,Kernel Name,gpu__time_duration.sum\n,,ns\n0,,15", "line 3: it has no kernel name"),
        ('[{"Total Time (ns)": 7, "Instances": 2, "Na', "is not valid JSON"),
        ('[{"Total Time (ns)": null, "Instances": 2, "Name": "k"}]', "row 1: 'total time' holds ''"),
        ("==ERROR== No driver.\n", "as ncu failed: No driver"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(text, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read_text(text, "table.csv")


@given(st.integers(0, 10**15), st.integers(0, 99), st.sampled_from([".,", ",.", ", ", ".'", ",\u202f"]))
def test_any_amount_is_read_back(whole, cents, marks):
    text = f"{whole:,}.{cents:02}".translate({46: marks[0], 44: marks[1]})
    assert readings(text) == {marks[0]: Decimal(f"{whole}.{cents:02}")}


@given(st.sampled_from([NSYS, NCU]), st.data())
def test_a_table_cut_anywhere_gives_a_message_or_no_more_than_it_held(rows, data):
    text = saved(rows)
    whole_ns = sum(kernel.total_ns for kernel in read_text(text, "table").kernels)
    try:
        kernels = read_text(text[: data.draw(st.integers(0, len(text)))], "table").kernels
    except InputError:
        return
    assert sum(kernel.total_ns for kernel in kernels) <= whole_ns


SUMMARY = "Time (%),Total Time (ns),Instances,Avg (ns),Name"
TWO_KERNELS = ["75.0,3000,3,1000.0,gemm", "25.0,1000,2,500.0,add"]


@pytest.mark.parametrize("row", ["100,4000,5,,Summe", "100,4000,5,1500,Total", "100,4000,5,800,all", ",4000,5,,合計"])
@pytest.mark.parametrize("place", [0, 2])
def test_a_row_of_totals_is_no_kernel_whatever_it_is_called(row, place):
    text = "\n".join([SUMMARY, *TWO_KERNELS[:place], row, *TWO_KERNELS[place:]])
    assert [kernel.name for kernel in read_text(text, "table").kernels] == ["gemm", "add"]


def test_a_kernel_may_take_as_long_as_all_the_others():
    text = "\n".join([SUMMARY, "50.0,4000,5,800,sum", "37.5,3000,3,1000.0,gemm", "12.5,1000,2,500.0,add"])
    assert len(read_text(text, "table").kernels) == 3
