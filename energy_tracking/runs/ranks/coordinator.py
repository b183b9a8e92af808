"""What the rest of the package knows of other ranks."""

from __future__ import annotations

from collections.abc import Sequence

from energy_tracking.record.chart_data import ChartData
from energy_tracking.record.segment import Segment


class Coordinator:
    """This one does nothing, and serves a lone process. The methods are in the order of an idle pair's life.

    Every wait is on the CPU, so that no GPU spins, and has a time limit.
    """

    rank, size = 0, 1
    snapshot_request: str | None = None  # the label under which rank 0 wants this rank's sums up to now, if it does
    progress_every_s = 5.0

    def change_run(self) -> None:
        """What the ranks measure from here on belongs to another run."""

    def new_pair(self) -> None:
        """The segments that the ranks open next cover the same steps."""

    def wait_to_open(self) -> None:
        """So that all idle together."""

    def wait_to_work(self, idle_s: float) -> None:
        """A rank that went ahead would spin on its GPU in its first collective, or spoil a shared GPU's idle."""

    def resume_work(self) -> None:
        """In a pair that is open already."""

    def reduce_charts(self, data: ChartData, closing: bool) -> ChartData:
        """What this rank is to log, given its own."""
        return data

    def gather(self, segments: Sequence[Segment], closing: bool = False, label: str | None = None) -> list[Segment]:
        """What this rank is to log, given its own. With a label, each rank's are a snapshot taken under it."""
        return list(segments)

    def wait_to_close(self, patient: bool) -> None:
        """`patient` is for the end of the job, when it waits for as long as the others go on working."""

    def wait_for_segments(self, failed: bool, idle_s: float) -> None:
        """For the others' last ones."""

    def close(self, failed: bool, idle_s: float) -> None:
        """Waits for this rank's last segments to be taken."""

    def shutdown(self) -> None:
        pass
