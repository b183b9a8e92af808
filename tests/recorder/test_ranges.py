import pytest

from energy_tracking.recorder import handoff
from energy_tracking.recorder.handoff import Request, parse_steps
from energy_tracking.recorder.ranges import CAPTURE, Ranges
from support import run_python


class Nvtx:
    """Notes which ranges each piece of work ran in."""

    def __init__(self):
        self.open, self.captures = [], 0

    def start_range(self, name, domain, payload=None):
        self.captures += name == CAPTURE
        self.open.append(name)
        return name

    def end_range(self, name):
        self.open.remove(name)


@pytest.mark.parametrize(
    ("tool", "captured", "captures"),
    [("nsys", ["train 1", "validation 1", "train 2"], 1), ("ncu", ["train 1", "train 2"], 2)],
)
def test_nsys_gets_one_capture_range_and_ncu_one_for_each_step(tool, captured, captures):
    marks, inside = Ranges(nvtx := Nvtx(), tool, Request("", "train", "1:3")), []
    for step in range(4):
        for task in ("train", "validation"):
            begun = marks.begin(task)
            inside += [f"{task} {step}"] if CAPTURE in nvtx.open else []
            marks.end(begun)
    assert (inside, nvtx.captures, nvtx.open) == (captured, captures, [])


def test_queued_kernels_finish_before_the_capture_ends(cuda, monkeypatch):
    marks, open_at_the_wait = Ranges(nvtx := Nvtx(), "nsys", Request("", "train", "0")), []
    monkeypatch.setattr("torch.cuda.synchronize", lambda _: open_at_the_wait.append(list(nvtx.open)))
    marks.end(marks.begin("train"))
    assert open_at_the_wait == [[CAPTURE]]


@pytest.mark.parametrize("text", ["10:20", ":3", "27:", ":", "4:20:5"])
def test_steps_are_a_python_slice(text):
    assert [step for step in range(30) if step in parse_steps(text)] == eval(f"list(range(30))[{text}]")


def test_a_capture_belongs_to_the_run_in_which_it_ended(tmp_path, monkeypatch):
    request = Request(str(tmp_path))
    monkeypatch.setenv(handoff.VARIABLE, request.environment()[handoff.VARIABLE])
    handoff.note_run("http://server", "before")
    handoff.note_run("sqlite:///mlflow.db", "during")
    handoff.note_captured()
    handoff.note_run("http://server", "after")
    assert handoff.read_notes(request).run == (f"sqlite:///{tmp_path}/mlflow.db", "during")


def test_with_no_profiler_nothing_of_it_is_loaded():
    done = run_python("""
        import sys
        from energy_tracking import flush, track_energy

        track_energy(devices="simulated", idle_w=60, trackers=[])(lambda: None)()
        print([name for name in sys.modules if "nvtx" in name or "profiling" in name], "profiled" in flush()["flags"])
    """)
    assert done.stdout == "[] False\n", done.stderr
