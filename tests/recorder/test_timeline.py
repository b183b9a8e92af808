import torch
from pytest import approx

import cuda_stand_in
import rig
from energy_tracking.recorder import timers
from energy_tracking.recorder.timeline import Counts, OpenSpan, Timeline
from energy_tracking.recorder.timers import CudaTimer

ONE = Counts()


def begin(timeline):
    timeline.start(span := OpenSpan(timeline, 0, timeline.mark(), object()))
    return span


def timeline_on_cuda():
    return Timeline(rig.now, lambda: CudaTimer(rig.now, torch.cuda, 0))


def finished_spans(timeline):
    timeline.timer.synchronize()
    timeline.resolve()
    return timeline.take_ended()


def test_spans_are_when_the_gpu_ran_the_work_and_nobody_waits_for_it(board, cuda):
    timeline, bursts = timeline_on_cuda(), []
    board.launch(100, 0.15)
    for _ in range(10):
        span = begin(timeline)
        bursts.append(board.launch(100, 0.02))
        timeline.end(span, ONE)
    assert cuda.waits == 0
    spans = finished_spans(timeline)
    assert spans["end_s"] == approx([end for _, end in bursts], abs=0.001)
    assert (spans["end_s"] - spans["host_end_s"]).max() > 0.1


def test_a_drifting_gpu_clock_is_corrected_across_a_long_span(board, cuda, monkeypatch):
    monkeypatch.setattr(cuda_stand_in, "CLOCK_RATE", 1.01)
    timeline = timeline_on_cuda()
    span = begin(timeline)
    _, end_s = board.launch(100, 1.5)
    timeline.end(span, ONE)
    assert finished_spans(timeline)["end_s"] == approx([end_s], abs=0.002)  # uncorrected, 15 ms late


def test_the_clocks_stay_tied_when_the_side_stream_queues_behind_the_work(board, cuda, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setattr(cuda_stand_in, "CLOCK_RATE", 1.0001)
    monkeypatch.setattr(rig, "QUEUE_DEPTH_S", 0.02)
    timeline, bursts = timeline_on_cuda(), []
    for _ in range(1000):
        span = begin(timeline)
        bursts.append(board.launch(100, 0.05))
        timeline.end(span, ONE)
    ends_s = finished_spans(timeline)["end_s"]
    assert (ends_s[-1], timeline.timer.untied_s) == (approx(bursts[-1][1], abs=0.001), None)  # untied, 5 ms late
    assert bursts[-1][1] - bursts[0][0] == approx(50, abs=0.002)


def test_a_backlog_too_long_to_wait_for_unties_the_clocks(board, cuda, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setattr(timers, "BACKLOG_S", 0.001)
    timer = CudaTimer(rig.now, torch.cuda, 0)
    board.launch(100, 200)
    for _ in range(12):
        rig.sleep(11)
        timer.mark()
    assert timer.untied_s == approx(132, abs=1)


def test_draining_makes_no_cuda_call_and_holds_back_what_is_unresolved(board, cuda):
    timeline = timeline_on_cuda()
    board.launch(100, 0.5)
    timeline.end(begin(timeline), ONE)
    ended_s = rig.now()
    with cuda.capture():
        assert (len(timeline.take_ended()), len(timeline.running())) == (0, 0)
    assert timeline.timer.unresolved_since_s < ended_s


def test_a_wait_needs_a_free_device_and_ends_when_another_call_begins():
    timeline = Timeline(rig.now, lambda: None)
    own = begin(timeline)
    assert timeline.start_wait(set()) is None
    wait = timeline.start_wait({own.call})
    rig.sleep(1)
    other = begin(timeline)
    rig.sleep(1)
    timeline.end_wait(wait, {own.call})
    assert wait.end_s == other.start.host_s


def test_a_mark_on_a_busy_stream_waits_though_later_ones_on_another_are_reached(board, cuda):
    timer = CudaTimer(rig.now, torch.cuda, 0)
    _, end_s = board.launch(100, 0.15)
    behind = timer.mark()
    with torch.cuda.stream(torch.cuda.Stream(0)):
        for _ in range(8):
            timer.mark()
    rig.sleep(0.01), timer.resolve()
    assert behind.device_s is None
    rig.sleep(0.2), timer.resolve()
    assert behind.device_s == approx(end_s, abs=0.001)
