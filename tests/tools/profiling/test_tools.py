import re
import sys

import pytest

from energy_tracking.errors import InputError
from energy_tracking.tools.profiling import tools
from energy_tracking.tools.profiling.arguments import check_for_cell, check_for_command, with_defaults
from energy_tracking.tools.profiling.tools import find_tool


@pytest.fixture(autouse=True)
def nothing_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(tools, "ROOTS", (f"{tmp_path}/opt/nvidia",))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    for name in tools.ROOT_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_the_given_path_comes_first_then_path_then_the_usual_folders(stand_in, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"nsys was not found.*conda install.*--tool-path"):
        find_tool("nsys")
    stand_in("nsys", "2024.2.1.1", folder="opt/nvidia/nsight-systems/2024.2.1/bin")
    stand_in("nsys", "2024.5.1.1", folder="opt/nvidia/nsight-systems/2024.5.1/bin")
    assert find_tool("nsys").version == (2024, 5, 1)
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    stand_in("nsys", "2025.1.0.0", folder="conda/nsight-compute-2025.1.0/host/target-linux-x64")
    assert find_tool("nsys").version == (2025, 1, 0)
    stand_in("nsys", "2024.1.1.59", folder="path")
    assert find_tool("nsys").version == (2024, 1, 1)
    assert find_tool("nsys", stand_in("nsys", "2026.1.0.0")).version == (2026, 1, 0)


def test_a_wrong_path_is_not_passed_over(stand_in):
    stand_in("nsys", "2026.1.0.0", folder="path")
    with pytest.raises(InputError, match="There is no nsys at /nowhere"):
        find_tool("nsys", "/nowhere")


def test_an_old_nsys_is_refused_unless_a_newer_one_is_installed_too(stand_in):
    stand_in("nsys", "2024.1.0.9-33", folder="path")
    with pytest.raises(InputError, match=r"is nsys 2024.1.0, and 2024.1.1 or later is needed"):
        find_tool("nsys")
    stand_in("nsys", "2025.3.1.0", folder="opt/nvidia/nsight-systems/2025.3.1/bin")
    assert find_tool("nsys").version == (2025, 3, 1)


def test_another_program_of_that_name():
    with pytest.raises(InputError, match="is not NVIDIA's ncu"):
        find_tool("ncu", sys.executable)


@pytest.mark.parametrize(
    ("tool", "option"),
    [
        ("nsys", each)
        for each in ("-o", "--output", "--outp", "--session-new", "-c", "--capture-range-end", "-p", "--kill")
    ]
    + [("ncu", each) for each in ("-o", "--export", "--log-file", "--nvtx-include", "--mode")],
)
def test_options_that_the_command_owns_are_refused_by_name(tool, option):
    for written in ([option, "x"], [f"{option}=x"], [f"{option}x" if len(option) == 2 else option]):
        with pytest.raises(InputError, match=f"^{re.escape(option)} cannot be passed to {tool}"):
            check_for_command(tool, ["--verbose", *written])


def test_other_options_pass_and_replace_our_defaults():
    check_for_command("ncu", ["--nvtx", "-c", "5", "--set", "full"])
    check_for_command("nsys", options := ["-t", "cuda,nvtx,cudnn", "--samp=cpu"])
    defaults = {"--trace": "nvtx", "--sample": "none", "--wait": "primary"}
    assert with_defaults("nsys", options, defaults) == ["--wait=primary", *options]


@pytest.mark.parametrize(("tool", "option"), [("nsys", "-t"), ("nsys", "--cuda-memory-usage"), ("ncu", "--set")])
def test_a_cell_refuses_what_works_only_at_launch(tool, option):
    check_for_command(tool, [option, "x"], on_demand=True)
    with pytest.raises(InputError, match=f"^{option} works only when {tool} launches.*energy-tracking kernel"):
        check_for_cell(tool, [option, "x"])


def test_a_launch_refuses_what_belongs_to_a_cell():
    check_for_cell("nsys", ["--gpu-metrics-devices=all"])
    with pytest.raises(InputError, match=r"^--gpu-metrics-devices belongs to each capture"):
        check_for_command("nsys", ["--gpu-metrics-devices=all"], on_demand=True)
