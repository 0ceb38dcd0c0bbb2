from topology_files import subnet_of

from softhca.agents.port_info import get_port_info, set_port_info
from softhca.fabric.rates import Speed
from softhca.management.queries import rate_of
from softhca.wire.mad import PortInfo
from softhca.wire.sa import RATE_CODES


def link_at(rate):
    return subnet_of(f'Hca 1 "a"\n[1] "b"[1] # {rate}\nHca 1 "b"\n').links[0]


def test_a_manager_disables_and_enables_xdr_in_its_own_field():
    link = link_at("4xXDR")
    for enabled, speed in ((0b110, Speed.NDR), (0, Speed.NDR), (0b001, Speed.XDR)):  # zero changes nothing
        set_port_info(link.near, 1, bytes(PortInfo(extended_speed_2_enabled=enabled)))
        link.retrain()
        info = PortInfo.parse(get_port_info(link.near, 1))
        assert (link.speed, info.extended_speed_2_active) == (speed, speed is Speed.XDR)


def test_a_path_over_the_widest_xdr_link_has_the_highest_rate_that_has_a_code():
    assert rate_of([link_at("12xXDR").near]) == RATE_CODES[1200]
