from energy_tracking.devices.simulated import SimulatedDevice


def test_the_counter_shows_work_only_at_the_next_update():
    moments = iter([0.0, 0.02, 0.07, 0.09, 0.11, 0.19, 1.01])
    device = SimulatedDevice(clock=lambda: next(moments))
    device.load(+1)
    device.load(-1)
    assert [device.energy_mj() for _ in range(4)] == [0, 6000 + 7500, 13500, 60000 + 7500]
