"""The package's virtual clock, in a form that the rig's driver can read too."""

import ctypes

from energy_tracking.runtime import virtual_clock


class VirtualClock(virtual_clock.VirtualClock):
    def __init__(self):
        self.time = ctypes.c_double()
        self.frozen = False  # plays a job that holds the interpreter: no other thread runs
        super().__init__()

    @property
    def time_s(self):
        return self.time.value

    @time_s.setter
    def time_s(self, moment_s):
        self.time.value = moment_s

    def sleep(self, seconds):
        if self.frozen:
            self.time_s += max(0.0, seconds)
        else:
            super().sleep(seconds)
