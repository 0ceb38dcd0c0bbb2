"""Target: flows over links with a capacity, while rates, lanes, lifetimes and cables change."""

from rig import ADAPTERS
from slow_links import MTU, SLOWDOWN, Flow, SlowRig

from fuzz.draw import Draw
from softhca.fabric.capacity.arbiter import ARBITRATION_ENTRIES, NO_HIGH_LIMIT
from softhca.fabric.capacity.lane import BUFFER_CREDITS, credits_for
from softhca.fabric.rates import Width
from softhca.scheduler import MICROSECOND, MILLISECOND, SECOND
from softhca.transport.codes import QpState
from softhca.transport.codes import WorkOpcode as Op
from softhca.wire.headers import NO_LIFETIME
from softhca.wire.opcodes import Service
from softhca.wire.sa import RATE_CODES

MOST_SWITCHES, MOST_FLOWS, MOST_MESSAGES, MOST_ACTIONS, LANES = 5, 8, 12, 60, 4
SILENCE, MOST_WAITS = 10 * SECOND, 100  # No lifetime or retry takes as long as one such silence.
USUAL_LIFETIME = 18
KINDS = [(Op.RDMA_WRITE, Service.RC), (Op.RDMA_READ, Service.RC)]
KINDS += [(Op.SEND, service) for service in (Service.RC, Service.UC, Service.UD)]
SIZES = [1, MTU, MTU + 1, 50_000, 150_000]
RATES = [None, 1e6, 3e6, 4e7, 1e9, 1e13]
DELAYS = [0, 10 * MICROSECOND, MILLISECOND]
TIMES = [0, MICROSECOND, MILLISECOND, 20 * MILLISECOND, 300 * MILLISECOND]


class Traffic:
    """The switches form a tree, or a ring, which can deadlock. `harmed` has the flows that may lose data."""

    def __init__(self, draw):
        count = 1 + draw.below(MOST_SWITCHES)
        if count == MOST_SWITCHES:
            cables = [(number, (number + 1) % count) for number in range(count)]
        else:
            cables = [(number, draw.below(number)) for number in range(1, count)]
        nodes = [*range(count), *(draw.below(count) for _ in range(1 + draw.below(2)))]
        self.rig = SlowRig(draw.choice(ADAPTERS), nodes, cables, draw.choice([None, 100, SLOWDOWN]))
        self.draw, self.flows, self.harmed = draw, [], set()
        self.ports = [port for link in self.rig.links for port in (link.near, link.far)]
        for port in self.ports:  # A later change of lanes would let packets overtake each other.
            if draw.below(2):
                lanes = bytes(draw.below(LANES) for _ in range(LANES))
                port.sl_to_vl = dict.fromkeys(range(len(self.ports) + 1), lanes)

    def start_flow(self):
        draw, nodes = self.draw, len(self.rig.devices)
        if len(self.flows) < MOST_FLOWS:
            source = draw.below(nodes)
            target = (source + 1 + draw.below(nodes - 1)) % nodes
            options = {"size": draw.choice(SIZES), "sl": draw.below(LANES), "timeout": draw.choice([14, 16])}
            options["static_rate"] = draw.choice([0, 0, RATE_CODES[2.5], RATE_CODES[10]])
            self.flows.append(Flow(self.rig, source, target, *draw.choice(KINDS), **options))
            self.flows[-1].post()

    def post(self):
        flow = self.draw.choice(self.flows)
        if all(end.state is QpState.RTS for end in (flow.source, flow.target)):
            flow.post(self.draw.below(MOST_MESSAGES - flow.posted + 1))

    def wait(self):
        self.rig.run(self.draw.choice(TIMES))

    def set_rate(self):
        self.rig.flow_control.set_rate(self.draw.choice(self.rig.links), self.draw.choice(RATES))

    def end_rates(self):
        for link in self.rig.links:
            self.rig.flow_control.set_rate(link, None)

    def set_delay(self):
        self.draw.choice(self.ports).egress.set_delay(self.draw.choice(DELAYS), self.rig.scheduler)

    def arbitrate(self):
        draw, port = self.draw, self.draw.choice(self.ports)

        def table():
            entries = ([draw.below(LANES), draw.choice([0, 1, 64, 255])] for _ in range(ARBITRATION_ENTRIES))
            return b"".join(map(bytes, entries))

        port.low_priority, port.high_priority = table(), table()
        port.vl_high_limit = draw.choice([0, 1, 8, NO_HIGH_LIMIT])
        port.update_transmitter()

    def set_lifetimes(self, codes=(0, 10, USUAL_LIFETIME, NO_LIFETIME), switches=None):
        for switch in switches or [self.draw.choice(self.rig.subnet.switches)]:
            switch.lifetime = self.draw.choice(codes)
            for port in switch.by_number:
                port.head_of_queue_life = self.draw.choice(codes)
                port.update_transmitter()

    def stop_qp(self):
        flow = self.draw.choice(self.flows)
        end = self.draw.choice([flow.source, flow.target])
        self.harmed.add(flow)
        if end.state is not QpState.RESET:
            end.modify(state=self.draw.choice([QpState.RESET, QpState.ERR]))

    def pull_cable(self):
        link = self.draw.choice(self.rig.links)
        self.harmed.update(self.flows)
        link.unplug()
        self.wait()
        link.plug()
        self.rig.narrow(link, self.draw.choice([Width.X1, Width.X4]))

    def lanes(self):
        transmitters = self.rig.flow_control.transmitters.values()
        return [(one, lane) for one in transmitters for lane in one.lanes.values()]

    def check_buffers(self):
        for transmitter, lane in self.lanes():
            # A cable holds bytes too. The fastest link, and so the most bytes, is that of the highest rate.
            on_cable = max(DELAYS) * int(RATES[-1]) // (8 * SECOND)
            spare = 0 if transmitter.port.egress.delay_line is None else credits_for(on_cable)
            assert 0 <= lane.credits_spent <= BUFFER_CREDITS + spare
            assert lane.size == sum(entry.size for entry in lane.entries())

    def drain(self):
        """Lifetimes end any deadlock. Then all must come to rest, with every credit given back."""
        self.set_lifetimes([USUAL_LIFETIME], self.rig.subnet.switches)
        for _ in range(MOST_WAITS):
            self.rig.crossings.clear()
            self.rig.run(SILENCE)
            if not self.rig.crossings:
                break
        else:
            raise AssertionError("the links never come to rest")
        assert not any(lane.size or lane.credits_spent for _, lane in self.lanes())

    def check_arrivals(self):
        has_discarded = self.rig.total("switch_lifetime_discards") or self.rig.total("hoq_lifetime_discards")
        for flow in self.flows:
            if flow in self.harmed:
                continue
            if has_discarded:
                assert len(flow.requester.send_cq.poll(MOST_MESSAGES + 1)) == flow.posted
            else:
                assert flow.has_arrived()
        if not (has_discarded or self.harmed):
            assert (self.rig.total("xmit_discards"), self.rig.total("retries")) == (0, 0)


def slow_links(data):
    traffic = Traffic(draw := Draw(data))
    usual = [traffic.start_flow, traffic.post, traffic.wait, traffic.set_rate] * 2
    usual += [traffic.end_rates, traffic.set_delay, traffic.arbitrate]
    harmful = [traffic.set_lifetimes, traffic.stop_qp, traffic.pull_cable]
    traffic.start_flow()
    for _ in range(draw.below(MOST_ACTIONS)):
        draw.choice(harmful if draw.is_unusual() else usual)()
        traffic.check_buffers()
    traffic.drain()
    traffic.check_arrivals()
    traffic.flows.clear()
    traffic.start_flow()
    traffic.drain()
    assert traffic.flows[0].has_arrived()
