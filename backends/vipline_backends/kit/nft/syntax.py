"""Pieces of rules that differ by family."""

from ipaddress import ip_network

from vipline.addresses import Family, Network, unpack
from vipline.model import NODE_PORT_ADDRESS, FamilyRules, Origin, PodInterface, Protocol
from vipline_backends.kit.nft.objects import NFT_FAMILIES


def prefix(network: Network) -> str:
    address = unpack(network.network_address.packed)
    return address if network.prefixlen == network.max_prefixlen else f"{address}/{network.prefixlen}"


class Syntax:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.ip = NFT_FAMILIES[family]
        self.address_type = f"ipv{family}_addr"
        self.key_type = f"{self.address_type} . inet_proto . inet_service"

    def key(self, is_node_port: bool = False, protocol: Protocol | None = None) -> str:
        """The packet's frontend. A node port's has no address, so the packet's is masked away."""
        mask = f" & {NODE_PORT_ADDRESS[self.family]}" if is_node_port else ""
        return f"{self.ip} daddr{mask} . meta l4proto . {protocol or 'th'} dport"

    def source_prefix(self, length: int) -> str:
        network = ip_network((NODE_PORT_ADDRESS[self.family], length))
        return f"{self.ip} saddr" + (f" & {unpack(network.netmask.packed)}" if length < network.max_prefixlen else "")

    def node_port_lookups(self, rules: FamilyRules, action: str) -> list[str]:
        local = f"{self.ip} daddr != {'127.0.0.0/8' if self.family == 4 else '::1'} fib daddr type local"
        ranges = (
            [""]
            if rules.node_port_ranges is None
            else [f"{self.ip} daddr {prefix(it)} " for it in rules.node_port_ranges]
        )
        return [f"{inside}{local} {self.key(is_node_port=True)} {action}" for inside in ranges]

    def origins(self, origins: tuple[Origin, ...], rules: FamilyRules) -> str:
        """A test, with a space after it, for one of the groups of `masquerade_tests`."""
        if len(origins) == len(Origin):
            return ""
        detector, operator = rules.pod_detector, "" if Origin.POD in origins else "!= "
        test = ""
        if isinstance(detector, PodInterface):
            test = f'iifname {operator}"{detector.name}{"*" if detector.is_prefix else ""}" '
        elif detector:
            test = f"{self.ip} saddr {operator}{prefix(detector)} "
        if origins == (Origin.NODE,):
            return test + "fib saddr type local "
        return test + "fib saddr type != local " if origins == (Origin.OUTSIDE,) else test

    def is_hairpin(self) -> str:
        """nftables cannot compare two fields, but it can look up each pair of their bytes. The last differ most."""
        source, size = (96, 32) if self.family == 4 else (64, 128)
        offsets = reversed(range(source, source + size, 8))
        return " ".join(f"@nh,{offset},8 . @nh,{offset + size},8 @same-byte" for offset in offsets)
