"""Serves a cluster on the two sockets in the fabric's folder.

Programs reach their devices through the device socket (see softhca/host/protocol.py). The command line and
the Python API send requests such as `status` and `fault` to the control socket (see control.py).
"""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from softhca.api.environment import FABRIC_VARIABLE
from softhca.api.folder import CONTROL_SOCKET, DEVICE_SOCKET, INTERPRETER
from softhca.api.options import Options
from softhca.daemon.address_range import AddressRange
from softhca.daemon.background_boot import BackgroundBoot
from softhca.daemon.cluster import Cluster
from softhca.daemon.control import ControlConnection
from softhca.daemon.explainer import Explainer
from softhca.daemon.garbage import GarbageCollector
from softhca.daemon.guests import Guests
from softhca.daemon.injector import Injector
from softhca.daemon.internal_errors import InternalErrors
from softhca.daemon.listener import Listener
from softhca.daemon.log import DAEMON_LOG
from softhca.daemon.objects import find_owner
from softhca.daemon.places import begins_with_lid
from softhca.daemon.status import Json, describe, describe_node, describe_traffic
from softhca.host.node import Host
from softhca.host.programs import Programs
from softhca.host.sysfs import COUNTER_INTERVAL
from softhca.loop import Loop
from softhca.native import monotonic_ns
from softhca.scheduler import MILLISECOND, Timer
from softhca.support.errors import FabricError
from softhca.trace import EXPLANATIONS

if TYPE_CHECKING:  # These are imported late, so that a fabric starts sooner.
    from softhca.daemon.sleepers import SleeperWatch
    from softhca.sanitizer.log import FindingLog

POLL_INTERVAL = 20 * MILLISECOND


class Server:
    def __init__(
        self,
        options: Options,
        folder: Path,
        loop: Loop,
        topology: BinaryIO | None,
        roce_port: int | None,
        report_progress: Callable[[str], None],
        errors: InternalErrors,
    ) -> None:
        self.is_stopped = False
        self.loop = loop
        scheduler = loop.scheduler
        scheduler.on_internal_error = errors.report
        self.explainer = Explainer(scheduler, options.quiet)
        EXPLANATIONS.addFilter(self.explainer)
        self.address_range = AddressRange(options.listen, FABRIC_VARIABLE in os.environ)
        self.cluster = Cluster(
            options, folder, scheduler, topology, report_progress, self.address_range.claim
        )
        find_in_cluster = partial(find_owner, self.cluster.in_order)
        for adapter in self.cluster.subnet.adapters:
            adapter.find_owner = find_in_cluster
        (folder / INTERPRETER).write_bytes(os.fsencode(f"{sys.executable}\n"))
        if roce_port is not None:
            from softhca.daemon.gateway import open_gateway

            open_gateway(self.loop, self.cluster, socket.socket(fileno=roce_port))
        guests = Guests(self.loop, self.cluster)
        injector = self.injector = Injector(self.cluster, guests)
        self.awaiting_lids: list[Callable[[], None]] = []
        for spec in options.fault:
            self.set_up(spec.partition("@")[2], partial(injector.inject, spec))
        if options.capture is not None:
            at, has_payload = options.capture_at, not options.capture_headers
            self.set_up(at, partial(injector.start_capture, options.capture, at, has_payload))
        self.after_work = self.loop.after_work = Timer(scheduler, self.on_work)
        self.loop.after_work_delay = COUNTER_INTERVAL
        self.collector = GarbageCollector(scheduler, self.count_objects, self.after_work.is_running)
        self.requests: dict[str, Callable[..., object]] = {
            "ping": dict,
            "status": self.status,
            "traffic": lambda: describe_traffic(self.cluster, injector),
            "boot": self.boot,
            "boot_in_background": BackgroundBoot(self.cluster).start,
            "login": self.login,
            "localhost_of": self.localhost_of,
            "detach": self.detach,
            "stop": self.stop_on_request,
            "lend_cards": guests.lend,
            "fault": injector.inject,
            "start_capture": injector.start_capture,
            "stop_capture": injector.stop_capture,
            "explanations": self.explainer.recent,
            "findings": self.list_findings,
            "internal_errors": errors.describe,
            "default_nodes": self.default_nodes,
        }
        Listener(self.loop, folder / CONTROL_SOCKET, socket.SOCK_STREAM, self.admit_controller)
        programs = Programs(self.loop, self.find_host, self.on_program_exit)
        self.findings: FindingLog | None = None
        if options.sanitize:
            self.start_sanitizer(programs)
        self.program_listener = Listener(
            self.loop, folder / DEVICE_SOCKET, socket.SOCK_SEQPACKET, programs.admit
        )

    def set_up(self, at: str | None, step: Callable[[], None]) -> None:
        """Takes a step that an option asks for. If its place is a LID, OpenSM has to assign that first."""
        if self.cluster.options.sm == "opensm" and at is not None and begins_with_lid(at):
            self.awaiting_lids.append(step)
        else:
            step()

    def start(self) -> None:
        """The fabric is ready for programs."""
        self.loop.scheduler.now = monotonic_ns()  # It has stood still while the cluster was built.
        for step in self.awaiting_lids:
            step()
        self.injector.timetable.start()

    def start_sanitizer(self, programs: Programs) -> None:
        from softhca.sanitizer.log import FindingLog
        from softhca.sanitizer.sessions import Sanitizer

        options, machines = self.cluster.options, self.cluster.machines
        self.findings = FindingLog(self.loop, DAEMON_LOG.warning, options.suppressions, options.quiet)
        sanitizer = Sanitizer(self.findings, lambda node, device: machines[node].adapters[device])
        programs.wrap_session = sanitizer.wrap_session

    def list_findings(self, start: int) -> tuple[int, list[object]] | None:
        if self.findings is None:
            return None
        occurrences, findings = self.findings.since(start)
        return occurrences, list(map(astuple, findings))

    def stop(self) -> None:
        self.is_stopped = True
        self.loop.stop()

    def run_for(self, duration: int) -> None:
        pause = Timer(self.loop.scheduler, self.loop.stop)
        pause.start(duration)
        self.loop.run()
        pause.cancel()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not self.is_stopped and not is_done():
            self.run_for(POLL_INTERVAL)

    def shut_down(self) -> None:
        if self.cluster.options.listen is not None:
            from softhca.daemon.shutdown import finish_disconnects

            self.program_listener.close()
            finish_disconnects(self.cluster, self.run_for)
        self.explainer.report_suppressed()
        if self.findings is not None:
            self.findings.publish_all()

    def detach(self) -> Json:
        """Lets the fabric outlive its owner, for `softhca up`."""
        self.loop.unwatch(sys.stdin.fileno())
        return {}

    def stop_on_request(self) -> Json:
        Timer(self.loop.scheduler, self.stop).start(POLL_INTERVAL)  # The delay lets the answer leave.
        return {}

    def admit_controller(self, client: socket.socket, pid: int) -> None:
        ControlConnection(self.loop, client, self.requests)

    def on_program_exit(self) -> None:
        self.publish_counters()
        self.collector.on_program_exit()

    def count_objects(self) -> int:
        devices = (device for host in self.cluster.hosts for device in host.devices.values())
        return sum(device.objects.counts.total() for device in devices)

    def find_host(self, name: str) -> Host | None:
        machine = self.cluster.machines.get(name)
        return None if machine is None else machine.host

    @cached_property
    def sleeper_watch(self) -> "SleeperWatch":
        from softhca.daemon.sleepers import SleeperWatch

        return SleeperWatch(self.loop.scheduler, self.cluster)

    def on_work(self) -> None:
        self.publish_counters()
        self.collector.on_work()
        if any(host.open_devices for host in self.cluster.hosts):
            # A daemon that has no descriptor left cannot import the watch. It tries again after more work.
            with suppress(OSError):
                self.sleeper_watch.look_soon()

    def publish_counters(self) -> None:
        for host in self.cluster.hosts:
            for device in host.devices.values():
                host.files.publish_counters(device)
            host.files.retry_writes()

    def status(self, at: str | None = None, counters: bool = True) -> Json:
        self.on_work()
        return describe(self.cluster, self.injector, at, counters)

    def default_nodes(self) -> list[str]:
        return [machine.name for machine in self.cluster.default_machines]

    def login(self, host: str) -> Json | None:
        """A login on a node begins with the environment in which the fabric was started."""
        machine = self.cluster.find_by_host_name(host)
        if machine is not None and machine.is_guest:
            raise FabricError(
                f"{machine.name} is a guest, which only its own `softhca vm` can run commands in"
            )
        return None if machine is None else {"node": machine.name, "environment": dict(os.environ)}

    def localhost_of(self, node: str) -> str:
        return str(self.cluster.addresses.localhost_of(self.cluster.find(node).number))

    def boot(self, node: str | None) -> Json:
        machine = self.cluster.find(node)
        self.cluster.boot(machine).files.require_complete()
        return describe_node(self.cluster, machine)
