"""Stand-ins for the vendors' programs, libraries and sysfs files, and the recordings of real ones."""

import contextlib
import os
import struct
import sys
import textwrap
from pathlib import Path

import pytest

import rig
from energy_tracking.runs import session

RECORDED = Path(__file__).parents[2] / "shared" / "data" / "tool-output"
MIB = 2**20

# Every way in which the tools are known to say that they have no value, and some in which they might.
NOT_AVAILABLE = [
    *("N/A", "[N/A]", "[Not Supported]", "[Requested functionality has been deprecated]", "[Function Not Found]"),
    *("[Unknown Error]", "Unknown Error", "[Insufficient Permissions]", "Insufficient Permissions", "[GPU is lost]"),
    *("GPU is lost", "[GPU requires reset]", "N/A (Secondary die)", "UNKNOWN", "-", ""),
]
NOT_NUMBERS = [*NOT_AVAILABLE, "nan", "inf", "-inf", "1e999", "-1", "0x1F", "1_000", "12,5", "ERR!", "1.2.3"]


def recorded(name):
    if not RECORDED.is_dir():
        pytest.skip("the recorded output of the vendors' tools is not at ../shared/data/tool-output")
    return RECORDED / name


class Machine:
    """A sysfs and a folder of programs, both empty until a test fills them."""

    def __init__(self, folder, monkeypatch):
        self.sysfs, self.programs = folder / "sys", folder / "bin"
        self.programs.mkdir()
        monkeypatch.setenv("ENERGY_TRACKING_SYSFS", str(self.sysfs))
        monkeypatch.setenv("PATH", f"{self.programs}{os.pathsep}{os.environ['PATH']}")
        for mask in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            monkeypatch.delenv(mask, raising=False)

    def program(self, name, source):
        """`source` sees its arguments as one string, `asked`."""
        log = f"print(os.getpid(), os.environ.get('LC_ALL'), asked, file=open({str(self.programs / 'log')!r}, 'a'))"
        start = f"#!{sys.executable}\nimport os, sys, time\nasked = ' '.join(sys.argv[1:])\n{log}\n"
        (path := self.programs / name).write_text(start + textwrap.dedent(source))
        path.chmod(0o755)

    def replies(self, name, replies):
        """A program that prints the reply to the first of those words that it is given."""
        self.program(name, f"sys.stdout.write(next((text for word, text in {replies!r}.items() if word in asked), ''))")

    def calls(self):
        """The pid, locale and arguments of each program that was run."""
        return [line.split(" ", 2) for line in (self.programs / "log").read_text().splitlines()]

    def write(self, folder, **contents):
        """Each file whole, as the kernel's are."""
        (folder := self.sysfs / folder).mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (partial := folder / f".{name}").write_bytes(
                content if isinstance(content, bytes) else b"%b\n" % str(content).encode()
            )
            partial.replace(folder / name)

    def card(self, number, bus, model="744C", watts=None, **contents):
        device = f"class/drm/card{number}/device"
        uevent = f"DRIVER=amdgpu\nPCI_ID=1002:{model}\nPCI_SLOT_NAME=0000:{bus:02x}:00.0"
        self.write(device, vendor="0x1002", uevent=uevent, **contents)
        self.write(f"{device}/hwmon/hwmon3", **({} if watts is None else {"power1_average": int(1e6 * watts)}))
        return device

    def zone(self, number, name, energy_uj=1, range_uj=262143328850, control="intel-rapl"):
        folder = f"class/powercap/{control}:{number}"
        self.write(folder, name=name, energy_uj=energy_uj, max_energy_range_uj=range_uj)
        return folder


def gpu_metrics(version, watts, count, size=2048):
    """By the kernel's structs, and so independent of the offsets under test."""
    head = struct.pack("<HBB", size, *version)
    activity = struct.pack("<2H", 77, 12)
    if version[1] <= 3:
        body = struct.pack("<6H", 50, 60, 55, 0, 0, 0) + activity + struct.pack("<2H", 0, watts)
    else:
        engines = {4: 4, 5: 4 + 32, 6: 0}.get(version[1], 4)  # 1.7 has a bandwidth of the same size in their place
        body = struct.pack("<4H", 50, 55, 0, watts) + activity + bytes(2 * engines)
    return (head + body + struct.pack("<Q", count)).ljust(size, b"\xff")


class Load:
    """Something that draws a known power, and shows it through `show(watts, joules)` every few milliseconds."""

    def __init__(self, idle_w, show):
        self._idle_w, self._show = idle_w, show
        self._began_s, self._work = rig.now(), []
        self._update()

    def run(self, watts, seconds):
        start_s = rig.now()
        self._work.append((watts, start_s, start_s + seconds))
        rig.sleep(seconds)

    @contextlib.contextmanager
    def shown(self):
        stop = session.clock.repeat(self._update, "load")
        try:
            yield self
        finally:
            stop()

    def _update(self):
        now_s, work = rig.now(), list(self._work)
        work_j = sum(watts * max(0, min(now_s, end_s) - start_s) for watts, start_s, end_s in work)
        work_w = sum(watts for watts, start_s, end_s in work if start_s <= now_s < end_s)
        self._show(self._idle_w + work_w, self._idle_w * (now_s - self._began_s) + work_j)
        return now_s + 0.007
