"""Strict reverse-path filtering, where it drops Service traffic."""

from ipaddress import ip_network
from pathlib import Path

from vipline.addresses import family_of
from vipline.diagnose.doctor.context import INTERNET_ADDRESS, Context
from vipline.diagnose.doctor.network import interface_setting, service_interfaces, set_on_interfaces
from vipline.kernel.routing import read_routes
from vipline.report.diagnosis import Finding, Note, Results
from vipline.wording import some

_STRICT = 1
_LOOSE = 2
_ATF_COM = 0x2
_MAX_ROUTES = 1000


def reverse_path_drops() -> int:
    names, values = Path("/proc/thread-self/net/netstat").read_text().splitlines()[:2]
    return int(dict(zip(names.split(), values.split(), strict=True)).get("IPReversePathFilter", 0))


def check_reverse_path(context: Context, drops_before: int, has_silent_endpoints: bool) -> Results:
    """Strict filtering is common and mostly harmless, so it is a finding only with evidence that it drops packets."""
    everywhere = interface_setting("all", "rp_filter") or 0
    strict = [
        name
        for name in service_interfaces(context)
        if max(everywhere, interface_setting(name, "rp_filter") or 0) == _STRICT
    ]
    if not strict:
        return
    drops = reverse_path_drops()
    evidence = []
    dropping = set()
    # Distant clients may never arrive on the wrong interface, so consider them only once a packet has been dropped.
    distant = _distant_clients(context) if drops else {}
    own = [
        (name, node_address)
        for node_address in context.node_addresses
        if family_of(node_address) == 4
        for name in context.interfaces_with(node_address)
    ]
    for interface, address in (entry for entry in own if entry[0] in strict):
        for client, who in ({neighbour: neighbour for neighbour in _neighbours(interface)} | distant).items():
            if context.router.fails_reverse_path(client, address, interface):
                route = context.router.towards(client)
                way_back = f"the route back leaves by {route.interface}" if route else "there is no route back"
                evidence.append(f"Packets from {who} that arrive on {interface} are dropped: {way_back}.")
                dropping.add(interface)
    if evidence or drops > drops_before or (drops and has_silent_endpoints):
        interfaces = sorted(dropping) or strict
        evidence = [f"rp_filter is 1 for {some(interfaces)}.", *evidence[:3], f"IPReversePathFilter counts {drops:,}."]
        fix = set_on_interfaces(sorted(dropping) or ["all"], "rp_filter", _LOOSE)
        yield Finding("rp-filter", "Strict reverse-path filtering drops packets", evidence, fix)
    elif drops:
        text = (
            f"strict rp_filter has dropped {drops:,} packet(s) since boot, and nothing shows that they were a Service's"
        )
        yield Note("rp-filter", text)


def _neighbours(interface: str) -> list[str]:
    rows = [line.split() for line in Path("/proc/thread-self/net/arp").read_text(errors="replace").splitlines()[1:]]
    return [row[0] for row in rows if row[-1] == interface and int(row[2], 16) & _ATF_COM]


def _distant_clients(context: Context) -> dict[str, str]:
    """An address in each network that is behind a router and is not the Pods', with that network's name."""
    clients = {INTERNET_ADDRESS[4]: "the Internet"}
    for network in sorted(read_routes([ip_network("0.0.0.0/0")]), key=lambda route: -route.prefixlen)[:_MAX_ROUTES]:
        address = str(network[min(1, network.num_addresses - 1)])
        if (
            (route := context.router.towards(address))
            and route.gateway
            and not any(map(network.overlaps, context.pod_ranges))
        ):
            clients[address] = str(network)
    return clients
