"""The real ncu reads reports without a GPU, but launches nothing, so a stand-in does that part."""

import json
from pathlib import Path

import pytest

NAME = "addConstDouble(int, double *, double, double *)"
KERNEL = {"name": NAME, "total_ns": 89728, "count": 1}


def test_a_sample_report_is_imported(invoke, ncu, ncu_sample, store):
    done = invoke("profile", "--import", ncu_sample, "--tool-path", ncu.path, "--json")
    percentages = dict(zip(("compute_pct", "memory_pct", "occupancy_pct"), (31.02, 90.58, 73.53), strict=True))
    assert json.loads(done.stdout)["kernels"] == [KERNEL | percentages]
    assert "occupancy" in (store.artifacts() / "report.html").read_text()
    assert not list(store.artifacts().rglob("*.ncu-rep"))


def test_a_file_that_is_no_report(invoke, ncu):
    Path("x.ncu-rep").write_text("text")
    done = invoke("profile", "--import", "x.ncu-rep", "--tool-path", ncu.path)
    assert done.exit_code == 2
    assert "not an Nsight Compute profiler report" in done.stderr


def test_steps_are_chosen_by_a_filter_on_the_capture_range(run, ncu, ncu_without_gpu, ncu_sample):
    program = f"import os, shutil; shutil.copy({str(ncu_sample)!r}, os.environ['NCU_EXPORT'])"
    done = run(
        "--tool=ncu", "--tool-path", ncu_without_gpu, "--steps=1:3", "--set", "full", "--no-log", program=program
    )
    assert done.returncode == 0, done.stderr
    assert "Kernels by GPU time in train 1:3, from ncu" in done.stdout
    assert "90.6" in done.stdout
    assert "ncu-ui" in done.stderr
    arguments = json.loads(Path("arguments.json").read_text())
    assert "--nvtx --nvtx-include energy_tracking@energy_tracking.capture " in " ".join(arguments)
    assert arguments[-4:-2] == ["--set", "full"]


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")
def test_the_real_one_takes_our_options_and_misses_its_driver(run, ncu):
    done = run("--tool=ncu", "--tool-path", ncu.path, "--steps=1:3", program="")
    assert done.returncode == 1
    assert "failed to connect to the CUDA driver" in done.stderr
    assert "use a machine with a GPU" in done.stderr


def test_missing_permission(run, stand_in):
    body = "open(value('--log-file'), 'w').write('==ERROR== ERR_NVGPUCTRPERM - The user does not have permission')"
    done = run("--tool=ncu", "--tool-path", stand_in("ncu", "2025.1.0.0", body), program="")
    assert done.returncode == 2
    assert "NVreg_RestrictProfilingToAdminUsers=0" in done.stderr


def test_an_old_one_gives_console_output_only(run, stand_in):
    body = """
        assert "--export" not in arguments and "--csv" in arguments
        table = '==PROF== Connected\\n"ID","Kernel Name","gpu__time_duration.sum"\\n"","","nsecond"\\n"0","k","5,120"'
        open(value("--log-file"), "w").write(table)
    """
    done = run("--tool=ncu", "--tool-path", stand_in("ncu", "2024.2.1.0", body), "--json", "--no-log", program="")
    assert json.loads(done.stdout)["kernels"] == [{"name": "k", "total_ns": 5120, "count": 1}]
    assert "ncu 2024.2.1 gives console output only" in done.stderr
    assert not list(Path().glob("*.ncu-rep"))


def test_each_block_gets_only_its_own_launches(run, ncu_without_gpu, ncu_sample):
    program = f"""
        import os, shutil
        from energy_tracking import profile

        with profile("first", report="first", options=["--kernel-name", "addConstDouble"]) as capture:
            shutil.copy({str(ncu_sample)!r}, os.environ["NCU_EXPORT"])
        print(capture.tables["kernels"][0]["total_ns"])
        with profile("second") as capture:
            pass
        print(capture.tables)
    """
    done = run("--tool=ncu", "--tool-path", ncu_without_gpu, "--on-demand", program=program)
    assert done.stdout.split() == ["89728", "None"], done.stderr
    assert "ncu profiled no kernel" in done.stderr
    assert [file.name for file in Path().glob("*.ncu-rep")] == ["first.ncu-rep"]
