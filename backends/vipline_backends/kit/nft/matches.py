"""The keys and tests that the layouts' rules are made of."""

from ipaddress import ip_network

from vipline.addresses import Family, Network
from vipline.model import PROTOCOL_NUMBERS, FamilyRules, Origin, PodInterface, Protocol
from vipline_backends.kit.nft import datatypes, values
from vipline_backends.kit.nft.datatypes import Type, host_u32
from vipline_backends.kit.nft.statements import Assign, Match, Rule
from vipline_backends.kit.nft.values import DADDR, SADDR, Bitwise, Constant, Key, PacketField, concatenate

_LOOPBACK = {4: ip_network("127.0.0.0/8"), 6: ip_network("::1/128")}
_LOCAL = host_u32(datatypes.RTN_LOCAL)
IS_TO_HOST = Match(values.DADDR_TYPE, _LOCAL)


def key_type(family: Family) -> Type:
    return datatypes.ADDRESS[family], datatypes.PROTOCOL, datatypes.PORT


def frontend_key(family: Family, is_node_port: bool = False, *, before_dnat: bool = False) -> Key:
    """The packet's frontend. A node port's has no address, so the packet's is masked away."""
    address = values.CT_ORIGINAL_DADDR[family] if before_dnat else DADDR[family]
    port = values.CT_ORIGINAL_DPORT if before_dnat else values.DPORT
    return concatenate(prefix_of(address, 0) if is_node_port else address, values.L4PROTO, port)


def prefix_of(address: PacketField, length: int) -> PacketField | Bitwise:
    bits = 8 * address.type.size
    mask = ((1 << length) - 1) << (bits - length)
    return address if length == bits else Bitwise(address, "&", mask.to_bytes(address.type.size))


def is_in(address: PacketField, network: Network, negated: bool = False) -> Match:
    return Match(prefix_of(address, network.prefixlen), network.network_address.packed, negated)


def is_protocol(protocol: Protocol, field: PacketField = values.L4PROTO) -> Match:
    return Match(field, bytes([PROTOCOL_NUMBERS[protocol]]))


def is_interface(field: PacketField, name: str, *, is_prefix: bool = False, negated: bool = False) -> Match:
    return Match(field, name.encode() if is_prefix else name.encode().ljust(datatypes.IFNAMSIZ, b"\0"), negated)


def bits_equal(field: PacketField, mask: int, desired: int, negated: bool = False) -> Match:
    return Match(Bitwise(field, "&", host_u32(mask)), host_u32(desired), negated)


def has_any_bit(field: PacketField, mask: int) -> Match:
    return bits_equal(field, mask, 0, negated=True)


def in_state(*states: str) -> Match:
    return has_any_bit(values.CT_STATE, sum(datatypes.CT_STATES[state] for state in states))


def set_number(field: PacketField, number: int) -> Assign:
    return Assign(field, Constant(field.type, host_u32(number)))


def set_mark_bits(bits: int) -> Assign:
    return Assign(values.MARK, Bitwise(values.MARK, "|", host_u32(bits)))


def flip_mark_bits(bits: int) -> Assign:
    return Assign(values.MARK, Bitwise(values.MARK, "^", host_u32(bits)))


def node_port_tests(family: Family, rules: FamilyRules) -> list[Rule]:
    """Alternative tests of whether the destination address serves node ports. Empty if no address does."""
    local = is_in(DADDR[family], _LOOPBACK[family], negated=True), IS_TO_HOST
    if rules.node_port_ranges is None:
        return [local]
    in_vrfs: list[Rule] = [(is_in(DADDR[family], ip_network(address)),) for address in rules.vrf_node_port_addresses]
    return [*((is_in(DADDR[family], network), *local) for network in rules.node_port_ranges), *in_vrfs]


def origin_test(family: Family, origins: tuple[Origin, ...], rules: FamilyRules) -> Rule:
    """The test for one of the groups of `masquerade_tests`."""
    if len(origins) == len(Origin):
        return ()
    detector = rules.pod_detector
    negated = Origin.POD not in origins
    test: Rule = ()
    if isinstance(detector, PodInterface):
        test = (is_interface(values.IIFNAME, detector.name, is_prefix=detector.is_prefix, negated=negated),)
    elif detector:
        test = (is_in(SADDR[family], detector, negated),)
    if origins in ((Origin.NODE,), (Origin.OUTSIDE,)):
        return *test, Match(values.SADDR_TYPE, _LOCAL, negated=origins == (Origin.OUTSIDE,))
    return test
