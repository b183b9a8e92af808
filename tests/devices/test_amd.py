import json
import os
import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import rig
from energy_tracking.devices import cuda
from energy_tracking.devices.amd import documents, library, sysfs, tools
from energy_tracking.devices.amd.gpu_metrics import parse
from energy_tracking.devices.backends import discover
from energy_tracking.devices.base import DeviceError
from energy_tracking.devices.processes import Process
from energy_tracking.devices.selection import select
from energy_tracking.tools.inventory import look
from support import energy_warnings
from vendors import MIB, NOT_NUMBERS, gpu_metrics, recorded

SHOWN = ("power_w", "power_limit_w", "temperature_c", "utilization_pct", "graphics_clock_mhz", "memory_clock_mhz")
SHOWN += ("memory_used_bytes", "memory_total_bytes")


def shown(gpu):
    return tuple(gpu[name] for name in SHOWN)


def mount(machine, card):
    (machine.sysfs / "class").mkdir(parents=True)
    (machine.sysfs / "class" / "drm").symlink_to(recorded(f"amdgpu-sysfs/{card}"))


@pytest.mark.parametrize(
    ("card", "bus", "method", "is_apu", "expected"),
    [
        ("rx6900xt", "0c", "counter", False, (36, 289, 56, 3, 500, 1000, 668274688, 17163091968)),
        ("rx7800xt", "03", "power_samples", False, (32, 236, 24, 2, 2011, 456, None, None)),
        ("rx580", "09", "power_samples", False, (41.045, 155, 44, 11, 798.08, 1750, 536870912, 4294967296)),
        ("phoenix", "64", "power_samples", True, (3.103, None, 25, 0, 800, 400, 1272893440, 4294967296)),
        ("vangogh", "04", "power_samples", True, (3.218, 15, 56, 0, 200, 687, None, None)),
        ("hd7870", "01", "none", False, (None, None, 27, None, 300, None, None, None)),
    ],
)
def test_a_recorded_sysfs_tree_reads_as_it_shows(machine, card, bus, method, is_apu, expected):
    mount(machine, card)
    (gpu,) = look()
    assert (gpu["pci_address"], gpu["method"], shown(gpu)) == (f"0000:{bus}:00.0", method, expected)
    assert ("includes the CPU" in (gpu["note"] or "")) == is_apu


def test_the_recorded_counter_is_in_units_of_15_microjoules(machine):
    mount(machine, "rx6900xt")
    assert sysfs.open_gpus()[0].energy_mj() == approx(17691682 * 15.259e-3, rel=1e-4)


def test_an_intel_card_is_not_taken_for_amds(machine):
    mount(machine, "intel-b580")
    assert look() == []


def test_connectors_are_not_cards_and_boards_come_by_address(machine):
    machine.card(0, 0x83, watts=20), machine.card("0-DP-1", 0x83, watts=20)
    device = machine.card(7, 0x0A, watts=30, product_name="Radeon Pro", unique_id="2150e7d042a1124")
    machine.write(
        device, current_link_speed="8.0 GT/s PCIe", max_link_speed="Unknown", current_link_width=8, max_link_width=255
    )
    machine.write(f"{device}/hwmon/hwmon3", pwm1=51)
    first, second = look()
    keys = (
        "name",
        "uuid",
        "power_w",
        "fan_pct",
        "pcie_generation",
        "pcie_max_generation",
        "pcie_width",
        "pcie_max_width",
    )
    assert [first[key] for key in keys] == ["Radeon Pro", "GPU-02150e7d042a1124", 30, 20, 3, None, 8, None]
    assert [second[key] for key in keys] == ["AMD GPU 1002:744C", None, 20, *[None] * 5]


@pytest.mark.parametrize("revision", range(1, 9))
def test_each_known_table_gives_its_power_and_counter(revision):
    assert parse(gpu_metrics((1, revision), 310, 2**40)) == {
        "power_w": 310,
        "accumulator": 2**40,
        "temperature_c": 50,
        "utilization_pct": 77,
        "memory_controller_pct": 12,
    }
    assert not {"power_w", "accumulator"} & parse(gpu_metrics((1, revision), 2**16 - 1, 2**64 - 1)).keys()


@given(st.integers(1, 8), st.integers(0, 2047), st.binary(max_size=200))
def test_a_table_that_is_cut_off_gives_nothing_and_junk_no_crash(revision, length, junk):
    assert parse(gpu_metrics((1, revision), 310, 5)[:length]) == {}
    assert all(value >= 0 for value in parse(junk).values())


@pytest.mark.parametrize("version", [(1, 0), (1, 9), (4, 1)])
def test_a_table_of_an_unknown_version_leaves_it_to_hwmon(machine, version):
    machine.card(0, 3, watts=42.5, gpu_metrics=gpu_metrics(version, 310, 99))
    (board,) = sysfs.open_gpus()
    assert (board.power_w(), board.info.source) == (42.5, "power_samples")


def test_a_counter_of_32_bits_goes_on_through_its_wrap(machine):
    device = machine.card(0, 3, gpu_metrics=gpu_metrics((1, 3), 200, 2**32 - 2**16))
    (board,) = sysfs.open_gpus()
    before_mj = board.energy_mj()
    machine.write(device, gpu_metrics=gpu_metrics((1, 3), 200, 2 * 2**16))
    assert board.energy_mj() - before_mj == 3000


def add_node(machine, order, bus, gpu_id):
    machine.write(
        f"class/kfd/kfd/topology/nodes/{order}", gpu_id=gpu_id, properties=f"location_id {bus << 8}\ndomain 0"
    )


def test_processes_come_from_the_kernel(machine):
    machine.card(0, 3, watts=20), machine.card(1, 4, watts=20)
    add_node(machine, 0, 0, 0), add_node(machine, 1, 3, 111), add_node(machine, 2, 4, 222)
    machine.write("class/kfd/kfd/proc/4000", vram_111=0, vram_222=4096)
    assert [board.processes() for board in sysfs.open_gpus()] == [[], [Process(4000, memory_bytes=4096)]]


def buses(devices=None):
    return [int(target.device.info.pci_address.split(":")[1], 16) for target in select(devices, discover().gpus)]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({}, [3, 1, 2]),
        ({"HIP": "2,0"}, [2, 3]),
        ({"CUDA": "1"}, [1]),
        ({"HIP": "0", "CUDA": "1"}, [3]),
        ({"ROCR": "1,2", "HIP": "1"}, [2]),
        ({"ROCR": "GPU-00000000000000a2,0"}, [2, 3]),
        ({"ROCR": "1,7,0"}, [1]),
    ],
)
def test_the_masks_count_in_hips_order_and_rocrs_comes_first(machine, monkeypatch, masks, expected):
    for order, bus in enumerate([3, 1, 2], start=1):
        machine.card(bus, bus, watts=20, unique_id=f"a{bus}")
        add_node(machine, order, bus, 100 + bus)
    machine.card(9, 9, watts=20)  # which this container may not use, so the kernel shows no node for it
    for name, mask in masks.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", mask)
    assert (buses(), buses((0,))) == (expected, expected[:1])
    ordinals = {int(gpu["pci_address"][5:7]): gpu["cuda_ordinal"] for gpu in look()}
    assert ordinals == dict.fromkeys([1, 2, 3, 9]) | {bus: at for at, bus in enumerate(expected)}


def test_a_mask_that_shows_nothing_is_named(machine, monkeypatch):
    machine.card(0, 3, watts=20)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceError, match="ROCR_VISIBLE_DEVICES='' shows no GPU"):
        buses()


def rocm_torch(monkeypatch, *devices):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    properties = [types.SimpleNamespace(**each) for each in devices]
    started = types.SimpleNamespace(
        device_count=lambda: len(devices),
        current_device=lambda: 0,
        memory_reserved=lambda _: 0,
        get_device_properties=properties.__getitem__,
    )
    monkeypatch.setattr(cuda, "started", lambda: started)


def on_bus(bus):
    return {"pci_domain_id": 0, "pci_bus_id": bus, "pci_device_id": 0}


def test_torchs_devices_are_matched_by_address_or_in_older_torch_by_serial(machine, monkeypatch):
    machine.card(0, 3, watts=20), machine.card(1, 0xC1, watts=20, unique_id="0123456789abcdef")
    rocm_torch(monkeypatch, on_bus(0xC1), on_bus(3))
    assert (buses(), buses((1,)), buses(("all",))) == ([0xC1], [3], [0xC1, 3])
    rocm_torch(monkeypatch, {"uuid": "30313233-3435-3637-3839-616263646566"})
    assert buses() == [0xC1]


def test_a_board_that_reads_no_watts_has_no_sensor(machine):
    machine.card(0, 3, watts=0)
    assert look()[0]["method"] == "none"


def test_the_displays_apu_is_not_added_to_a_card(machine):
    machine.card(0, 0x64, model="164E", watts=9)
    assert buses(("all",)) == [0x64]
    rig.add_board()
    assert buses() == buses(("all",)) == [0x1A]
    machine.card(1, 3, watts=20)
    assert (buses(), buses(("all",)), buses(("0000:64:00.0",))) == ([0x1A], [0x1A, 3], [0x64])


@pytest.mark.parametrize("odd_w", [0, None])
def test_an_mi250s_two_dies_count_once_and_the_odd_one_is_read_from_its_partner(machine, monkeypatch, odd_w):
    for card, (bus, watts) in enumerate({0xC1: 89, 0xC6: odd_w, 0xC9: 95, 0xCE: odd_w}.items()):
        machine.card(card, bus, model="740C", watts=watts, gpu_busy_percent=card)
    assert [gpu["power_w"] for gpu in look()] == [89, None, 95, None]
    targets = select(("all",), discover().gpus)
    assert [(each.device.power_w(), each.device.info.caveat) for each in targets] == [
        (89, "includes_other_die"),
        (95, "includes_other_die"),
    ]
    rocm_torch(monkeypatch, on_bus(0xCE))
    (odd,) = select(None, discover().gpus)
    assert (odd.device.power_w(), odd.device.telemetry(), odd.ordinal) == (95, {"power_w": 95, "utilization_pct": 3}, 0)
    assert odd.device.info.uuid == targets[1].device.info.uuid  # so that two ranks on one package count it once


def install_amdsmi(monkeypatch, **answers):
    module = types.ModuleType("amdsmi")
    module.amdsmi_init, module.amdsmi_get_processor_handles = lambda: None, lambda: ["handle"]
    for name in ("AmdSmiClkType", "AmdSmiTemperatureType", "AmdSmiTemperatureMetric", "AmdSmiMemoryType"):
        setattr(
            module,
            name,
            types.SimpleNamespace(**{key: key for key in ("GFX", "MEM", "EDGE", "HOTSPOT", "CURRENT", "VRAM")}),
        )
    for name, answer in answers.items():
        setattr(module, f"amdsmi_get_{name}", answer if callable(answer) else lambda *_, answer=answer: answer)
    monkeypatch.setitem(sys.modules, "amdsmi", module)


PROCESS = {"pid": 77, "name": "python", "memory_usage": {"vram_mem": 4096}}
RELEASES = {
    "6.0": {
        "energy_count": {"power": 10**9, "counter_resolution": 15.3},
        "power_info": {"average_socket_power": 133, "current_socket_power": 0xFFFF},
        "power_cap_info": {"power_cap": 750},
        "clock_info": lambda _, clock: {"cur_clk": {"GFX": 2100, "MEM": 900}[clock]},
        "gpu_vram_usage": {"vram_total": 196592, "vram_used": 283},
        "gpu_process_list": [1],
        "gpu_process_info": PROCESS,
    },
    "7.0": {
        "energy_count": {"energy_accumulator": 10**9, "counter_resolution": 15.3},
        "power_info": {"average_socket_power": "N/A", "current_socket_power": 133, "socket_power": 133},
        "power_cap_info": {"power_cap": 750_000_000},
        "clock_info": lambda _, clock: {"clk": {"GFX": 2100, "MEM": 900}[clock]},
        "gpu_memory_total": 196592 * MIB,
        "gpu_memory_usage": 283 * MIB,
        "gpu_process_list": [PROCESS],
    },
}


@pytest.mark.parametrize("release", RELEASES)
def test_the_library_is_preferred_and_read_in_each_releases_keys_and_units(machine, monkeypatch, release):
    machine.card(0, 0x0C, watts=1)
    install_amdsmi(
        monkeypatch,
        gpu_device_bdf="0000:0c:00.0",
        gpu_asic_info={"market_name": "AMD Instinct MI300X", "device_id": "0x74a1", "asic_serial": "0xAB"},
        gpu_activity={"gfx_activity": 98, "umc_activity": "N/A"},
        temp_metric=lambda _, sensor, metric: {"HOTSPOT": 36}[sensor],
        pcie_info={"pcie_metric": {"pcie_speed": 32000, "pcie_width": 16}, "pcie_static": "N/A"},
        **RELEASES[release],
    )
    (gpu,) = look()
    assert shown(gpu) == (133, 750, 36, 98, 2100, 900, 283 * MIB, 196592 * MIB)
    keys = ("backend", "method", "uuid", "pcie_generation", "memory_controller_pct", "fan_pct")
    assert [gpu[key] for key in keys] == ["amdsmi", "counter", "GPU-00000000000000ab", 5, None, None]
    assert [(each["pid"], each["name"], each["memory_bytes"]) for each in gpu["processes"]] == [(77, "python", 4096)]
    assert library.open_gpus()[0].energy_mj() == approx(15.3e6)


def test_the_other_ranks_of_a_job_are_not_on_our_board_and_we_are(machine, monkeypatch):
    ranks = [{"pid": 2**22 + rank, "name": "python", "memory_usage": {"vram_mem": 0}} for rank in range(1, 8)]
    install_amdsmi(monkeypatch, gpu_device_bdf="0000:03:00.0", gpu_process_list=ranks)
    add_node(machine, 1, 3, 111)
    machine.write(f"class/kfd/kfd/proc/{os.getpid()}", vram_111=4096)
    assert library.open_gpus()[0].telemetry() == {"own_memory_bytes": 4096, "contexts": 1, "others_working": 0}
    ranks[0]["memory_usage"]["vram_mem"] = MIB
    assert library.open_gpus()[0].telemetry() == {"own_memory_bytes": 4096, "contexts": 2}


@pytest.mark.parametrize("error", ["KeyError('libamd_smi.so')", "OSError('glibc')", "AttributeError('symbol')"])
def test_a_library_that_does_not_load_prints_nothing_and_leaves_it_to_sysfs(machine, monkeypatch, capsys, error):
    (machine.programs / "amdsmi.py").write_text(f"print('Unable to find libamd_smi.so')\nraise {error}")
    monkeypatch.syspath_prepend(machine.programs)
    machine.card(0, 3, watts=20)
    inventory = look()
    assert (inventory[0]["backend"], capsys.readouterr().out) == ("sysfs", "")
    assert error.partition("(")[0] in inventory.tried["amdsmi"]


RX6700 = (211, 45, 0, 500, 96)


@pytest.mark.parametrize(
    ("file", "name", "expected"),
    [
        ("mi100_rocm602", "Arcturus GL-XL [Instinct MI100]", (36, 290, 53, 0, 300, 1200, 6750208, 34342961152)),
        ("rx6700xt_rocm430", "AMD GPU 1002:73DF", (6, *RX6700, 1622728704, 12868124672)),
        ("rx6700xt_rocm602", "Navi 22 [Radeon RX 6700/6700 XT / 6800M]", (None, *RX6700, 1572757504, 12868124672)),
        (
            "rx6700xt_rocm612",
            "Navi 22 [Radeon RX 6700/6700 XT / 6800M]",
            (6, 211, 45, 0, 0, 96, 1572745216, 12868124672),
        ),
        ("vega-10-XT", "AMD GPU 1002:6861", (15, 170, 39, 0, 1269, 167, 17776640, 17163091968)),
        ("rx6600-no-power-key", "Navi 23 [Radeon RX 6600/6600 XT/6600M]", (None, None, None, 0, *[None] * 4)),
    ],
)
def test_recorded_rocm_smi_reads_as_it_shows(machine, file, name, expected):
    machine.replies("rocm-smi", {"--json": (output := recorded(f"rocm-smi/{file}.json").read_text())})
    found, cards = look(), json.loads(output)
    assert (found[0]["name"], shown(found[0])) == (name, expected)
    assert found[0]["method"] == ("none" if expected[0] is None else "power_samples")
    assert {gpu["driver"] for gpu in found} == {cards.pop("system")["Driver version"]}
    assert {gpu["pci_address"]: gpu["temperature_c"] for gpu in found if gpu["temperature_c"]} == {
        card["PCI Bus"]: float(card[key]) for card in cards.values() for key in card if "Sensor edge" in key
    }


@pytest.mark.parametrize("layout", ["{}", '{{"gpu_data": {}}}', "WARNING: not in the render group\n{0}\n{0}"])
def test_recorded_amd_smi_reads_as_it_shows_in_each_layout(machine, layout):
    names = ("metric", "static")
    machine.replies(
        "amd-smi", {name: layout.format(recorded(f"amd-smi/{name}-rx6600.json").read_text()) for name in names}
    )
    (gpu,) = look()
    assert shown(gpu) == (6, 100, 36, 1, 800, 541, 202 * MIB, 8176 * MIB)
    keys = ("name", "pci_address", "driver", "fan_pct", "pcie_generation", "pcie_width", "pcie_max_width", "processes")
    assert [gpu[key] for key in keys] == [
        "Navi 23 [Radeon RX 6600/6600 XT",
        "0000:0b:00.0",
        "7.0.0-3-pve",
        0,
        4,
        8,
        16,
        None,
    ]


def test_recorded_json_with_no_power_in_it_gives_none():
    gpus = documents.amd_smi_gpus(documents.document(recorded("amd-smi/xgmi-8xMI300X.json").read_text()))
    assert [documents.amd_smi_readings(gpu) for gpu in gpus.values()] == [{}] * 8


def amd_smi_metric(power):
    return [
        {
            "gpu": 0,
            "power": {"socket_power": power},
            "temperature": {"edge": "N/A", "hotspot": {"value": 36, "unit": "C"}},
        }
    ]


@pytest.mark.parametrize("spelling", [*NOT_NUMBERS, 65535, None, True, [], float("nan")])
def test_every_spelling_of_not_available_costs_that_reading_alone(spelling):
    for power in (spelling, {"value": spelling, "unit": "W"}):
        assert documents.amd_smi_readings(amd_smi_metric(power)[0]) == {"temperature_c": 36}
    card = {"Average Graphics Package Power (W)": spelling, "Max Graphics Package Power (W)": "211.0"}
    assert documents.rocm_smi_readings(documents.rocm_smi_cards({"card0": card})[0]) == {"power_limit_w": 211}


@given(st.integers(1, 200), st.sampled_from([None, 0, 4]))
def test_json_that_is_cut_off_gives_no_board(cut, indent):
    output = json.dumps(amd_smi_metric({"value": 133, "unit": "W"}), indent=indent)
    for gpu in documents.amd_smi_gpus(documents.document(output[:-cut])).values():
        assert documents.amd_smi_readings(gpu) == {"power_w": 133, "temperature_c": 36}  # only its bracket was lost


KEYS = [
    "gpu",
    "gpu_data",
    "power",
    "socket_power",
    "value",
    "unit",
    "card0",
    "system",
    "PID1",
    "process_list",
    "process_info",
    "pid",
]
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)


@settings(max_examples=300)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner)))
def test_json_of_any_shape_is_survived(parsed):
    readings = [documents.amd_smi_readings(parsed), documents.amd_smi_limits(parsed)]
    for gpu in documents.amd_smi_gpus(parsed).values():
        documents.amd_smi_identity(gpu), documents.amd_smi_processes(gpu)
    for card in documents.rocm_smi_cards(parsed).values():
        documents.rocm_smi_identity(card), documents.rocm_smi_processes(card)
        readings.append(documents.rocm_smi_readings(card))
    assert all(0 <= value < float("inf") for each in readings for value in each.values())


def test_each_tools_processes(machine):
    info = {"name": "python", "pid": 77, "memory_usage": {"vram_mem": {"value": 4096, "unit": "B"}}}
    listed = [{"gpu": 0, "process_list": [{"process_info": info}, {"process_info": "No running processes detected"}]}]
    listed[0]["process_list"].append({"process_info": {"pid": 78, "memory_usage": {"vram_mem": "0 B"}}})
    machine.replies("amd-smi", {"metric": json.dumps(amd_smi_metric("133 W")), "process": json.dumps(listed)})
    assert tools.open_amd_smi()[0].processes() == [Process(77, "python", memory_bytes=4096)]
    system = {"PID77": "a, b, 1, 4096, 0, 12", "PID78": "idle, 0, 0, 0, 0", "PID79": "x, UNKNOWN, UNKNOWN, 0, 0"}
    machine.replies("rocm-smi", {"--json": json.dumps({"card0": {}, "system": system})})
    assert tools.open_rocm_smi()[0].processes() == [Process(77, "a, b", memory_bytes=4096), Process(79, "x")]
    machine.replies("rocm-smi", {"--json": json.dumps({"card0": {}, "card1": {}, "system": system})})
    assert tools.open_rocm_smi()[0].processes() is None  # it does not say on which board


def test_tools_with_nothing_to_show_give_the_cause_and_broken_json_one_warning(machine, recwarn):
    machine.program(
        "rocm-smi", "print('ERROR:root:Driver not initialized (amdgpu not found in modules)', file=sys.stderr)"
    )
    machine.replies("amd-smi", {"metric": '[{"gpu": 0, "power": {"socket_power": 13'})
    assert look() == []
    assert "Driver not initialized" in look().tried["rocm-smi"]
    (warning,) = energy_warnings(recwarn)
    assert "amd-smi could not be parsed" in warning
