import sqlite3
from pathlib import Path

import pytest

from energy_tracking.errors import InputError
from energy_tracking.record.profile import Kernel, Range, Row
from energy_tracking.tools.profiling.importing import import_file

STRINGS = ["gemm", "softmax", "cudaLaunchKernel_v7000"]
MARK, RANGE, DOMAIN = 34, 60, 75


@pytest.fixture
def database(tmp_path):
    """Two processes. The GPU runs each kernel long after its step has ended on the host."""
    one, two = 1 << 24, 2 << 24
    events = [  # start, end, type, text, thread, step
        (0, None, DOMAIN, "energy_tracking", one + 1, None),
        (0, None, DOMAIN, "energy_tracking", two + 1, None),
        (100, 200, RANGE, "train", one + 1, 0),
        (200, 300, RANGE, "train", one + 1, 1),
        (250, 10**12, RANGE, "left open", one + 1, None),
        (300, 310, RANGE, "train", one + 1, 2),  # the end of an epoch, which is no step
        (305, None, MARK, "cancelled train", one + 1, 2),
        (400, 500, RANGE, "validation", one + 1, 0),
        (500, 650, RANGE, "train", one + 1, 2),
        (200, 300, RANGE, "train", two + 1, 0),
    ]
    launches = [  # time, thread, correlation, kernel
        (150, one + 1, 1, 0),
        (250, one + 2, 2, 0),  # from autograd's thread
        (302, one + 1, 3, 1),
        (450, one + 1, 4, 1),
        (550, one + 1, 5, 0),
        (250, two + 1, 2, 1),
    ]
    with sqlite3.connect(path := tmp_path / "a ?#%.db") as db:
        db.executescript("""
            CREATE TABLE StringIds (id, value);
            CREATE TABLE NVTX_EVENTS (start, end, eventType, text, globalTid, int64Value, domainId, textId);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, globalPid, correlationId, demangledName);
        """)
        db.executemany("INSERT INTO StringIds VALUES (?, ?)", enumerate(STRINGS))
        db.executemany("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?, ?, ?, 1, NULL)", events)
        for ns, thread, correlation, name in launches:
            db.execute(
                "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (?, ?, ?, ?, 2)", (ns, ns + 1, thread, correlation)
            )
            kernel = (ns + 1000, ns + 1000 + 10 * correlation, thread >> 24 << 24, correlation, name)
            db.execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?, ?, ?, ?, ?)", kernel)
    db.close()
    return path


def test_whole(database):
    profile = import_file(database)
    assert profile.kernels == [Kernel("softmax", 90, 3), Kernel("gemm", 80, 3)]
    assert Range("train", 450, 4, 0, 2) in profile.ranges


def test_steps_hold_what_they_launched_and_nothing_between_them(database):
    profile = import_file(database, task="train", steps="1:3")
    assert profile.kernels == [Kernel("gemm", 20 + 50, 2)]
    assert profile.cuda_api == [Row("cudaLaunchKernel", 2, 2)]
    assert profile.ranges == [Range("train", 250, 2, 1, 2), Range("left open", 50, 1)]


def test_a_database_that_is_cut_short(database):
    database.write_bytes(database.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cannot be read .* Export it again"):
        import_file(database)


def test_another_programs_database(store):
    with pytest.raises(InputError, match="not one of nsys's"):
        import_file(Path("mlflow.db"))
