"""Boots all nodes of a fabric, one at a time, while the fabric goes on serving programs and requests."""

from softhca.daemon.cluster import Cluster
from softhca.native import monotonic_ns
from softhca.scheduler import MILLISECOND, Timer

PAUSE = 10 * MILLISECOND


class BackgroundBoot:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.timer = Timer(cluster.scheduler, self.boot_next)

    def start(self) -> None:
        """The sysfs folders are made at once, because an exporter refuses to start without its folder."""
        for machine in self.cluster.in_order:
            (self.cluster.root(machine) / "sys").mkdir(parents=True, exist_ok=True)
        self.pause()

    def pause(self) -> None:
        """The scheduler's time is that at which this work began, and the pause must begin at its end."""
        self.timer.start(monotonic_ns() - self.cluster.scheduler.now + PAUSE)

    def boot_next(self) -> None:
        """It gives up when a node's files cannot be written, since further nodes would only fill the disk."""
        machine = next((one for one in self.cluster.in_order if one.host is None), None)
        if machine is not None:
            files = self.cluster.boot(machine).files
            files.retry_writes()
            if not files.tree.backlog:
                self.pause()
