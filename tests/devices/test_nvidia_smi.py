import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from energy_tracking.devices import programs
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.nvidia_smi import gpus, tables
from energy_tracking.devices.processes import Process
from energy_tracking.runs import session
from energy_tracking.tools.inventory import look
from support import energy_warnings
from vendors import MIB, NOT_AVAILABLE, NOT_NUMBERS, recorded

# Each column of a board written for these tests: its cell, and the reading that it stands for.
COLUMNS = {
    "index": ("0", "index", 0),
    "uuid": ("GPU-1234abcd", "uuid", "GPU-1234abcd"),
    "name": ("NVIDIA L4", "name", "NVIDIA L4"),
    "power.draw [W]": ("61.25 W", "power_w", 61.25),
    "power.limit [W]": ("72.00 W", "power_limit_w", 72),
    "pstate": ("P2", "pstate", 2),
    "temperature.gpu": ("58", "temperature_c", 58),
    "utilization.gpu [%]": ("97 %", "utilization_pct", 97),
    "memory.used [MiB]": ("1200 MiB", "memory_used_bytes", 1200 * MIB),
    "clocks.current.sm [MHz]": ("2040 MHz", "sm_clock_mhz", 2040),
    "clocks_throttle_reasons.active": ("0x0000000000000024", "throttle_reasons", ["power_cap", "software_thermal"]),
    "ecc.errors.corrected.aggregate.total": ("12", "ecc_aggregate_corrected", 12),
}
TRUE = {name: value for _, name, value in COLUMNS.values()}
CELLS = {header: cell for header, (cell, _, _) in COLUMNS.items()}
PMON = {
    "gpu": "0",
    "pid": "4242",
    "type": "C+G",
    "sm": "88",
    "mem": "54",
    "enc": "7",
    "fb": "512",
    "command": "a b.exe",
}
MONITORED = Process(4242, "a b.exe", "compute+graphics", 512 * MIB, 88, 54)


def csv(*rows):
    return "".join(", ".join(line) + "\n" for line in (rows[0], *(row.values() for row in rows)))


def parsed(output):
    return [tables.gpu(row) for row in tables.Table().rows(output)]


def monitored(output):
    return [(int(row["gpu"]), tables.monitored_process(row)) for row in tables.Pmon().rows(output) if "gpu" in row]


def recording(name):
    return recorded(f"nvidia-smi/{name}").read_text()


H100 = {"name": "NVIDIA H100 80GB HBM3", "driver": "590.48.01", "pci_address": "00000000:00:09.0"}
H100 |= {"compute_capability": 9, "power_limit_w": 700, "memory_total_bytes": 81559 * MIB, "memory_clock_mhz": 2619}
H100 |= {"pcie_generation": 5, "pcie_max_generation": 5, "pstate": 0}
H100 |= {f"ecc_{span}_{kind}": 0 for span in ("volatile", "aggregate") for kind in ("corrected", "uncorrected")}
RTX = {"name": "NVIDIA GeForce RTX 2080 SUPER", "pci_address": "00000000:0C:00.0", "compute_capability": 7.5}
RTX |= {"power_limit_w": 250, "memory_total_bytes": 8192 * MIB, "memory_clock_mhz": 7500, "fan_pct": 38}
RTX |= {"pcie_generation": 3, "pcie_max_generation": 3, "pstate": 2}


@pytest.mark.parametrize(
    ("name", "fixed", "watts", "celsius", "use", "memory", "clock", "throttles"),
    [
        ("h100-590/query-gpu-idle", H100 | {"mig": False}, 69.85, 41, (0, 0), (0, 81081), 345, ["idle"]),
        ("h100-590/query-gpu-load", H100 | {"mig": False}, 631.95, 59, (100, 11), (19818, 61263), 1980, []),
        ("h100-mig-590/query-gpu-load", H100 | {"mig": True}, 433.78, 53, (), (11125, 69956), 1980, []),
        ("rtx2080s-610/query-gpu-load", RTX | {"driver": "610.57.04"}, 98.14, 38, (8, 3), (815, 6978), 2070, []),
        (
            "rtx2080s-windows-591/query-gpu-load",
            RTX | {"driver": "591.86"},
            97.43,
            45,
            (7, 3),
            (1296, 6692),
            2055,
            ["idle"],
        ),
    ],
)
def test_a_recorded_board_reads_as_it_shows(name, fixed, watts, celsius, use, memory, clock, throttles):
    expected = fixed | dict(zip(("utilization_pct", "memory_controller_pct"), use, strict=False))
    expected |= {"index": 0, "uuid": "GPU-00000000-0000-0000-0000-000000000000", "pcie_width": 16, "pcie_max_width": 16}
    expected |= {"power_w": watts, "temperature_c": celsius, "throttle_reasons": throttles}
    expected |= {"memory_used_bytes": memory[0] * MIB, "memory_free_bytes": memory[1] * MIB}
    assert parsed(recording(f"{name}.csv")) == [expected | {"graphics_clock_mhz": clock, "sm_clock_mhz": clock}]


def test_eight_recorded_boards_without_units():
    found = parsed(recording("query-gpu-8xH100-535-nounits.csv"))
    assert [(gpu["index"], gpu["power_w"]) for gpu in found] == list(enumerate([70.89, 71.71, 70.78, 72.17] * 2))
    assert [gpu["temperature_c"] for gpu in found] == [26, 26, 25, 25] * 2
    assert {(gpu["memory_total_bytes"], gpu["ecc_aggregate_uncorrected"]) for gpu in found} == {(81559 * MIB, 0)}


def test_the_driver_knows_every_field_that_is_asked_for():
    known = recording("h100-590/help-query-gpu.txt")
    assert [field for _, fields in tables.FIELDS.values() for field in fields if f'"{field}"' not in known] == []


def test_recorded_pmon_with_the_older_columns_and_with_no_process():
    found = [
        (gpu, each.pid, each.sm_pct, each.memory_controller_pct) for gpu, each in monitored(recording("pmon-545.txt"))
    ]
    assert found == [
        *((0, 1174916, 88, 54), (0, 1186862, None, None), (1, 1174916, 92, 53)),
        *((1, 1223470, None, None), (2, 1174916, 89, 53), (2, 941737, None, None)),
    ]
    assert monitored(recording("h100-590/pmon-idle.txt")) == [(0, None)] * 5
    assert tables.Table().rows(recording("h100-590/query-compute-apps-idle.csv")) == []


@pytest.mark.parametrize(
    ("folder", "count", "some"),
    [
        (
            "h100-590",
            3,
            [
                Process(11327, "/root/tools/memhog", "compute", 2566 * MIB),
                Process(11345, "./gpu_burn", "compute", 15690 * MIB, 99, 10),
            ],
        ),
        ("h100-mig-590", 3, [Process(21198, "./gpu_burn", "compute", 7484 * MIB)]),
        (
            "rtx2080s-610",
            4,
            [Process(1720, "gnome-shell", "graphics"), Process(28511, "ffmpeg", "compute", 230 * MIB, 3, 1)],
        ),
        ("rtx2080s-windows-591", 12, [Process(20372, r"C:\Program Files\NZXT CAM\NZXT CAM.exe", "compute+graphics")]),
    ],
)
def test_recorded_processes_join_pmon_and_the_compute_list(machine, folder, count, some):
    names = {"query-gpu": "query-gpu-load.csv", "pmon": "pmon-load.txt", "compute-apps": "query-compute-apps-load.csv"}
    machine.replies("nvidia-smi", {word: recording(f"{folder}/{name}") for word, name in names.items()})
    found = gpus.open_gpus()[0].processes()
    assert len(found) == count
    assert [process for process in some if process not in found] == []


@settings(max_examples=300)
@given(
    st.permutations([*CELLS.items(), ("power.draw.future [W]", "5 W"), ("x", "1")]), st.integers(0, 400), st.booleans()
)
def test_reordered_unknown_and_cut_off_columns_invent_no_number(columns, cut, windows):
    output = csv(dict(columns)).replace("\n", "\r\n" if windows else "\n")
    assert parsed(output) == [TRUE]
    for found in parsed(output[: max(0, len(output) - cut)]):
        assert found == {name: TRUE[name] for name in found}


@pytest.mark.parametrize("header", COLUMNS)
def test_every_spelling_of_not_available_costs_that_reading_alone(header):
    for spelling in NOT_AVAILABLE if header in ("uuid", "name") else NOT_NUMBERS:
        assert parsed(csv(CELLS | {header: spelling})) == [
            {name: TRUE[name] for name in TRUE.keys() - {COLUMNS[header][1]}}
        ]


@settings(max_examples=200)
@given(st.permutations([*PMON.items(), ("ofa", "-"), ("new", "3")]), st.integers(0, 60))
def test_pmon_is_read_by_its_first_line(columns, cut):
    names, cells = zip(*columns, strict=True)
    output = f"# {'  '.join(names)}\n# Idx # C/G % %\n   {'   '.join(cells)}\n"
    assert monitored(output) == [(0, MONITORED)]
    for row in tables.Pmon().rows(output[:-cut]):
        found = vars(tables.monitored_process(row) or MONITORED)
        assert all(value in (None, getattr(MONITORED, name)) for name, value in found.items())


@settings(max_examples=200)
@given(st.text())
def test_any_text_after_a_header_is_survived(junk):
    assert all(isinstance(found, dict) for found in parsed(csv(CELLS) + junk))
    assert parsed(csv(CELLS) + junk)[0] == TRUE


def test_rows_that_do_not_fit_are_left_out_with_one_warning(recwarn):
    assert parsed(csv(CELLS) + "1, 2\n3, 4, 5\n") == [TRUE]
    (warning,) = energy_warnings(recwarn)
    assert "nvidia-smi could not be parsed ('1, 2')" in warning


def test_only_a_cell_that_is_no_known_way_of_saying_nothing_gives_a_warning(recwarn):
    parsed(csv(*(CELLS | {"power.draw [W]": spelling} for spelling in NOT_AVAILABLE)))
    assert energy_warnings(recwarn) == []
    parsed(csv(CELLS | {"power.draw [W]": "61.25 kW", "temperature.gpu": "hot"}))
    (warning,) = energy_warnings(recwarn)
    assert "power.draw: 61.25 kW" in warning


def test_a_comma_in_a_process_name_shifts_nothing():
    (row,) = tables.Table().rows("pid, process_name, used_gpu_memory [MiB]\n7, a, 99, b, 12 MiB\n")
    assert tables.compute_process(row) == Process(7, "a, 99, b", memory_bytes=12 * MIB)


def test_fields_that_the_driver_does_not_know_are_dropped(machine):
    machine.program(
        "nvidia-smi",
        f"""
        for field in ("power.draw.instant", "clocks_event_reasons.active", "compute_cap"):
            if field in asked:
                print(f'Field "{{field}}" is not a valid field to query.')
                sys.exit(2)
        print({csv(CELLS)!r})
        """,
    )
    (board,) = gpus.open_gpus()
    assert (board.status(), board.info.source, board.processes()) == (TRUE, "power_samples", None)
    assert {locale for _, locale, _ in machine.calls()} == {"C"}


def test_a_lost_board_hides_no_other(machine):
    lost = "Unable to determine the device handle for GPU0: 0000:3B:00.0: Unknown Error\n"
    machine.program("nvidia-smi", f"print({lost + csv(CELLS | {'index': '1'}) + lost!r}); sys.exit(15)")
    assert [(gpu["power_w"], gpu["method"]) for gpu in look()] == [
        (None, "none"),
        (61.25, "power_samples"),
        (None, "none"),
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "print('NVIDIA-SMI has failed because it could not reach the driver.'); sys.exit(9)",
            "9 and said 'NVIDIA-SMI has",
        ),
        ("sys.stdout.buffer.write(bytes(range(256)))", "exited with 0"),
        ("time.sleep(60)", "did not answer in 2 s"),
    ],
)
def test_a_program_that_fails_gives_the_cause(machine, monkeypatch, source, cause):
    monkeypatch.setattr(programs, "TIMEOUT_S", 2)
    machine.program("nvidia-smi", source)
    with pytest.raises(DeviceError, match=cause):
        gpus.open_gpus()


def eventually(condition):
    deadline_s = time.perf_counter() + 20
    while not condition():
        assert time.perf_counter() < deadline_s
        time.sleep(0.05)


def fails(read):
    try:
        read()
    except DeviceError:
        return True
    return False


@pytest.mark.real_time
def test_one_child_serves_all_boards_and_is_replaced_if_it_falls_silent(machine, monkeypatch):
    monkeypatch.setattr(gpus, "STALE_S", 0.5)
    header, *rows = csv(CELLS, CELLS | {"index": "1", "uuid": "GPU-5", "power.draw [W]": "30 W"}).splitlines()
    machine.program(
        "nvidia-smi",
        f"""
        if "pmon" in asked:
            sys.exit(3)
        print({header!r}, *{rows!r}, sep="\\n", flush=True)
        while "-lms" in asked:
            time.sleep(60 if os.path.exists("silent") else 0.05)
            print(*{rows!r}, sep="\\n", flush=True)
        """,
    )

    def followers():
        return [int(pid) for pid, _, asked in machine.calls() if "-lms" in asked]

    one, other = (target.device for target in session.current().gpus.select(("all",)))
    assert (one.power_w(), other.power_w(), len(followers())) == (61.25, 30, 1)
    open("silent", "w").close()
    eventually(lambda: fails(one.power_w))
    assert one.telemetry() == {}
    monkeypatch.setattr(programs, "TIMEOUT_S", 1)
    eventually(lambda: len(followers()) > 1)
    assert sum("pmon" in asked for _, _, asked in machine.calls()) == 1  # what is refused is not asked for again
    session._stop()
    eventually(lambda: not any(map(psutil.pid_exists, followers())))
