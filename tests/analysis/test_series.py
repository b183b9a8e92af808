import math

import numpy as np
from pytest import approx

from energy_tracking.analysis.data import SPAN
from energy_tracking.analysis.series import Point, Series, Steps
from traces import span


def charges(count, energy_j=2.0, updates=0.25, steps=None, epoch=math.nan, task=0):
    spans = np.array(
        [span(task, 0, 1, step=steps[at] if steps else math.nan, epoch=epoch) for at in range(count)], SPAN
    )
    return Steps(spans, np.full(count, energy_j), np.full(count, updates))


def test_a_point_pools_ten_updates_across_blocks():
    series = Series()
    points = series.add(charges(70)) + series.add(charges(70, energy_j=4.0))
    assert [(step, value) for _, step, value in points] == [(39, 2000), (79, 2500), (119, 4000)]


def test_a_point_pools_every_n_steps_when_that_is_more():
    assert [point.step for point in Series(every_n_steps=100).add(charges(250))] == [99, 199]


def test_the_batches_of_an_accumulated_step_stay_in_one_point():
    global_steps = [(batch + 1) // 3 for batch in range(90)]
    points = Series().add(charges(90, steps=global_steps))
    assert [point.step for point in points] == [13, 27]  # after 42 and 84 batches


def test_steps_go_back_when_a_new_trainer_begins():
    series = Series()
    series.add(charges(80, steps=range(1001, 1081)))
    assert [point.step for point in series.add(charges(40, steps=range(1, 41)))] == [39]


def test_an_epoch_has_one_point_with_its_mean():
    series = Series(every_n_steps=1000)
    points = series.add(charges(3, epoch=0)) + series.add(charges(1, 6.0, epoch=0)) + series.add(charges(2, epoch=1))
    by_epoch = "unadjusted_mj_by_epoch"
    assert points + series.end_epoch() == [Point(by_epoch, 0, 3000), Point(by_epoch, 1, 2000)]


def test_a_long_run_has_few_points_and_they_still_cover_every_step():
    series = Series()
    points = [point for epoch in range(5000) for point in series.add(charges(10, updates=10, epoch=epoch))]
    by_step, by_epoch = ([each.step for each in points if each.series.endswith(axis)] for axis in ("step", "epoch"))
    assert (by_step[:500], by_epoch[:500]) == (list(range(500)), list(range(500)))
    assert (len(by_step), len(by_epoch)) == (approx(500 + 2 * 1150, rel=0.1), approx(500 + 1150, rel=0.15))
    assert (by_step[-1], by_epoch[-1]) == (approx(50_000, rel=0.003), approx(5000, rel=0.003))
    assert {each.value_mj for each in points} == {2000}
