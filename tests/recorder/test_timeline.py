import math

import torch
from pytest import approx

import cuda_stand_in
import rig
from energy_tracking.recorder import timers
from energy_tracking.recorder.timeline import Timeline
from energy_tracking.recorder.timers import CudaTimer

ONE = (1, math.nan, math.nan, math.nan)


def timeline_on_cuda():
    return Timeline(rig.now, lambda: CudaTimer(rig.now, torch.cuda, 0))


def finished_spans(timeline):
    timeline.timer.synchronize()
    timeline.resolve()
    return timeline.drain().spans


def test_spans_are_when_the_gpu_ran_the_work_and_nobody_waits_for_it(board, cuda):
    timeline, bursts = timeline_on_cuda(), []
    board.launch(100, 0.15)
    for _ in range(10):
        span = timeline.begin(0, [])
        bursts.append(board.launch(100, 0.02))
        timeline.end(span, ONE)
    assert cuda.waits == 0
    spans = finished_spans(timeline)
    assert spans["end_s"] == approx([end for _, end in bursts], abs=0.001)
    assert (spans["end_s"] - spans["host_end_s"]).max() > 0.1


def test_a_drifting_gpu_clock_is_corrected_across_a_long_span(board, cuda, monkeypatch):
    monkeypatch.setattr(cuda_stand_in, "CLOCK_RATE", 1.01)
    timeline = timeline_on_cuda()
    span = timeline.begin(0, [])
    _, end_s = board.launch(100, 1.5)
    timeline.end(span, ONE)
    assert finished_spans(timeline)["end_s"] == approx([end_s], abs=0.002)  # uncorrected, 15 ms late


def test_the_clocks_stay_tied_when_the_side_stream_queues_behind_the_work(board, cuda, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setattr(cuda_stand_in, "CLOCK_RATE", 1.0001)
    monkeypatch.setattr(rig, "QUEUE_DEPTH_S", 0.02)
    timeline, bursts = timeline_on_cuda(), []
    for _ in range(1000):
        span = timeline.begin(0, [])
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
    timeline.end(timeline.begin(0, []), ONE)
    ended_s = rig.now()
    with cuda.capture():
        drained = timeline.drain()
    assert len(drained.spans) == 0
    assert drained.known_until_s < ended_s


def test_a_pause_is_cut_out_of_an_open_span():
    timeline = Timeline(rig.now, lambda: None)
    span = timeline.begin(7, [])
    timeline.pause()
    paused_s = rig.now()
    timeline.resume()
    assert timeline.drain().running["start_s"] > paused_s
    timeline.end(span, ONE)
    (rest,) = timeline.drain().spans
    assert (rest["task"], rest["invocations"]) == (7, 1)
    assert rest["start_s"] > paused_s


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
