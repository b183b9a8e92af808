from pathlib import Path

import pytest
from pytest import approx

from energy_tracking import MeasurementError, flush, track_energy
from energy_tracking.devices import rapl
from energy_tracking.devices.base import DeviceError
from support import OFFLINE, energy_warnings


def test_only_packages_and_memory_are_added_up_and_each_once(machine):
    machine.zone(0, "package-0", 1000), machine.zone("a", "package-10", 2000)
    machine.zone("0:0", "core", 400), machine.zone("0:1", "uncore", 100), machine.zone(1, "psys", 9000)
    machine.zone(0, "package-0", 1000, control="intel-rapl-mmio")
    for folder in ("0:2", "0/intel-rapl:0:2", "a/intel-rapl:a:0"):  # the kernel shows each beside its package and in it
        machine.zone(folder, "dram", 250)
    assert {device.info.kind: device.energy_mj() for device in rapl.open_host()} == approx({"cpu": 3, "dram": 0.5})


def test_each_package_wraps_by_itself_and_a_reset_is_no_wrap(machine):
    one, other = machine.zone(0, "package-0", 262143328000), machine.zone(1, "package-1", 50_000_000_000)
    (cpu,) = rapl.open_host()
    before_mj = cpu.energy_mj()
    machine.write(one, energy_uj=150), machine.write(other, energy_uj=50_000_002_000)
    assert cpu.energy_mj() - before_mj == approx(3, abs=1e-3)
    machine.write(other, energy_uj=10)
    assert cpu.energy_mj() < before_mj


@pytest.mark.parametrize("content", ["", "N/A", "-5", "12.5"])
def test_a_file_with_no_count_is_an_error_and_never_zero(machine, content):
    machine.zone(0, "package-0", content)
    with pytest.raises(DeviceError, match="holds no number"):
        rapl.open_host()[0].energy_mj()


def test_where_only_root_may_read_it_the_remedy_is_given(machine, monkeypatch, recwarn):
    machine.zone(0, "package-0")
    read_bytes = Path.read_bytes

    def as_a_user(path):  # the tests may run as root, whom no mode stops
        if path.name == "energy_uj":
            raise PermissionError(13, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", as_a_user)
    track_energy(lambda: None, devices="cpu", **OFFLINE)()
    record = flush()
    assert (record["source"], record["total_j"], record["cpu"]["total_j"]) == ("none", None, None)
    (warning,) = energy_warnings(recwarn)
    assert f"sudo chmod a+r {machine.sysfs}/class/powercap/intel-rapl:*/energy_uj" in warning


def test_with_no_rapl_nothing_is_estimated(machine):
    with pytest.raises(MeasurementError, match=r"No CPU energy.*has no RAPL package"):
        track_energy(lambda: None, devices="cpu", strict=True, **OFFLINE)()
