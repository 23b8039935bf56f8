"""Strict reverse-path filtering, where it drops Service traffic."""

from ipaddress import ip_network
from pathlib import Path

from vipline.addresses import family_of
from vipline.diagnose.doctor.network import interface_setting, service_interfaces, set_on_interfaces
from vipline.diagnose.doctor.scene import FAR_AWAY, Scene
from vipline.kernel.routing import read_routes
from vipline.report import some
from vipline.report.diagnosis import Finding, Note, Results

_STRICT, _LOOSE = 1, 2
_ATF_COM = 0x2
_MAX_ROUTES = 1000


def reverse_path_drops() -> int:
    names, values = Path("/proc/thread-self/net/netstat").read_text().splitlines()[:2]
    return int(dict(zip(names.split(), values.split(), strict=True)).get("IPReversePathFilter", 0))


def check_reverse_path(scene: Scene, drops_before: int, has_silent_endpoints: bool) -> Results:
    """Strict filtering is common and mostly harmless, so it is a finding only with a sign that it bites."""
    everywhere = interface_setting("all", "rp_filter") or 0
    strict = [
        it for it in service_interfaces(scene) if max(everywhere, interface_setting(it, "rp_filter") or 0) == _STRICT
    ]
    if not strict:
        return
    drops, evidence, biting = reverse_path_drops(), [], set()
    # These may never come by another interface, so they count only once something has been dropped.
    distant = _distant_clients(scene) if drops else {}
    own = [(name, it) for it in scene.node_addresses if family_of(it) == 4 for name in scene.interfaces_with(it)]
    for interface, address in (it for it in own if it[0] in strict):
        for client, who in ({it: it for it in _neighbours(interface)} | distant).items():
            if scene.router.fails_reverse_path(client, address, interface):
                route = scene.router.towards(client)
                way_back = f"the route back leaves by {route.interface}" if route else "there is no route back"
                evidence.append(f"Packets from {who} that arrive on {interface} are dropped: {way_back}.")
                biting.add(interface)
    if evidence or drops > drops_before or (drops and has_silent_endpoints):
        interfaces = sorted(biting) or strict
        evidence = [f"rp_filter is 1 for {some(interfaces)}.", *evidence[:3], f"IPReversePathFilter counts {drops:,}."]
        fix = set_on_interfaces(sorted(biting) or ["all"], "rp_filter", _LOOSE)
        yield Finding("rp-filter", "Strict reverse-path filtering drops packets", evidence, fix)
    elif drops:
        text = (
            f"strict rp_filter has dropped {drops:,} packet(s) since boot, and nothing shows that they were a Service's"
        )
        yield Note("rp-filter", text)


def _neighbours(interface: str) -> list[str]:
    rows = [line.split() for line in Path("/proc/thread-self/net/arp").read_text(errors="replace").splitlines()[1:]]
    return [row[0] for row in rows if row[-1] == interface and int(row[2], 16) & _ATF_COM]


def _distant_clients(scene: Scene) -> dict[str, str]:
    """An address in each network that is behind a router and is not the Pods', with that network's name."""
    clients = {FAR_AWAY[4]: "the Internet"}
    for network in sorted(read_routes([ip_network("0.0.0.0/0")]), key=lambda it: -it.prefixlen)[:_MAX_ROUTES]:
        address = str(network[min(1, network.num_addresses - 1)])
        if (
            (route := scene.router.towards(address))
            and route.gateway
            and not any(map(network.overlaps, scene.pod_ranges))
        ):
            clients[address] = str(network)
    return clients
