"""The host's routes, and the sysctls that decide what it forwards."""

import shlex
from collections import defaultdict
from ipaddress import ip_address, ip_network
from pathlib import Path

from vipline.addresses import Family, family_of
from vipline.diagnose.doctor.context import Context
from vipline.diagnose.traffic.frontends import endpoints_of
from vipline.kernel.sysctl import read_sysctl
from vipline.model import Kind
from vipline.report.diagnosis import Finding, Results
from vipline.wording import some

# The bridge, kubenet and kube-router plug-ins give their bridges these names.
_POD_BRIDGES = "cni0", "cbr0", "kube-bridge"


def interface_setting(interface: str, name: str) -> int | None:
    """`read_sysctl` would take a dot in the interface's name for a separator."""
    try:
        return int(Path("/proc/sys/net/ipv4/conf", interface, name).read_text())
    except OSError:
        return None


def set_on_interfaces(interfaces: list[str], name: str, value: int) -> str:
    return shlex.join(
        ["sysctl", "-w", *(f"net.ipv4.conf.{interface.replace('.', '/')}.{name}={value}" for interface in interfaces)]
    )


def service_interfaces(context: Context) -> list[str]:
    """The interfaces on which IPv4 clients' packets, or endpoints' replies, arrive."""
    routes = (
        context.router.towards(endpoint.address)
        for endpoint, _ in context.endpoints
        if family_of(endpoint.address) == 4
    )
    names: set[str | None] = {route.interface for route in routes if route}
    names.update(pod.interface for pod in context.pods)
    names.update(name for address in context.node_addresses for name in context.interfaces_with(address))
    if any(frontend.kind is not Kind.CLUSTER_IP for frontend in context.frontends):
        names.add(context.external_client(4).interface)
    return sorted(interface for interface in names if interface and interface != "lo")


def check_forwarding(context: Context) -> Results:
    if not context.serves_others or (context.path.kind == "relayed" and not context.pods):
        return
    for family in context.families or [4]:
        name = "net.ipv4.ip_forward" if family == 4 else "net.ipv6.conf.all.forwarding"
        interfaces = service_interfaces(context) if family == 4 else []
        closed = [interface for interface in interfaces if interface_setting(interface, "forwarding") == 0]
        if read_sysctl(name) == 0 and (closed or not interfaces):
            summary = f"IPv{family} forwarding is off, so Pods and outside clients reach nothing beyond this host"
            yield Finding("forwarding", summary, [f"{name} = 0"], f"sysctl -w {name}=1")
        elif closed:
            evidence = [f"net.ipv4.conf.{interface}.forwarding = 0" for interface in closed]
            summary = f"Packets that arrive on {some(closed)} are not forwarded, whatever {name} says"
            yield Finding("forwarding", summary, evidence, set_on_interfaces(closed, "forwarding", 1))


def check_bridges(context: Context) -> Results:
    """Without bridge netfilter, a reply between two Pods on one bridge skips conntrack and is not un-DNATed."""
    if not context.serves_others or context.path.kind == "relayed" or context.settings.masquerade_all:
        return
    from pyroute2 import IPRoute

    names = {*_POD_BRIDGES, context.settings.pod_bridge_interface, *(pod.interface for pod in context.pods)}
    with IPRoute(groups=0) as iproute:
        links = list(iproute.get_links())
    indexes = {index for link in links if link.get("ifname") in names for index in (link["index"], link.get("master"))}
    bridges = [link for link in links if link["index"] in indexes and link.get(("linkinfo", "kind")) == "bridge"]
    for family in context.families:
        tables = "iptables" if family == 4 else "ip6tables"
        name = f"net.bridge.bridge-nf-call-{tables}"
        value = read_sysctl(name)
        bypassing = [
            bridge.get("ifname") for bridge in bridges if not bridge.get(("linkinfo", "data", f"br_nf_call_{tables}"))
        ]
        if bridges and (value is None or (value == 0 and bypassing)):
            yield Finding(
                "bridge-netfilter",
                f"Bridge netfilter is off, so Pods on {some(bypassing)} get no IPv{family} reply from endpoints there",
                [f"{name} = 0" if value == 0 else f"{name} is missing: br_netfilter is not loaded."],
                "modprobe br_netfilter && " * (value is None) + f"sysctl -w {name}=1",
            )


def check_routes(context: Context) -> Results:
    """The kernel routes the host's own packet before any rule can translate it."""
    ranges = context.tracker.ruleset.service_ranges
    unrouted: dict[Family, dict[str, str]] = defaultdict(dict)
    for frontend in context.frontends:
        if (
            frontend.kind is Kind.CLUSTER_IP
            and endpoints_of(frontend)
            and not context.router.towards(frontend.key.address)
        ):
            unrouted[frontend.key.family][frontend.key.address] = frontend.service
    for family, services in unrouted.items():
        first = next(iter(services))
        network = next((cidr for cidr in ranges if ip_address(first) in cidr), None) or ip_network(first)
        while not all(ip_address(service) in network for service in services):
            network = network.supernet()
        own = (
            name
            for address in context.node_addresses
            if family_of(address) == family
            for name in context.interfaces_with(address)
        )
        yield Finding(
            "route",
            f"There is no route to the Service range {network}, so this host's own programs cannot reach it",
            [f"`ip route get {first}` fails."],
            f"ip route replace {network} dev {shlex.quote(next(own, 'INTERFACE'))}",
            sorted(set(services.values())),
        )
    lost = {
        target: services
        for target, services in context.endpoints.items()
        if not context.router.towards(target[0].address)
    }
    if lost:
        addresses = sorted({endpoint.address for endpoint, _ in lost})
        yield Finding(
            "route",
            f"There is no route to the endpoints at {some(addresses)}",
            [f"`ip route get {addresses[0]}` fails. The network plug-in should have made this route."],
            f"ip route replace {addresses[0]} via GATEWAY  # or restart the network plug-in",
            sorted(set().union(*lost.values())),
        )
