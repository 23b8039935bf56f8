"""The options of the matches and targets that we use, as the C structures that the kernel's xt modules take.

To use another match or target in a rule, add it to `EXTENSIONS`. The structures are in <linux/netfilter/xt_*.h>.
"""

import itertools
import struct
from collections.abc import Callable, Mapping
from socket import AF_INET, AF_INET6, inet_pton
from typing import NamedTuple

from vipline.addresses import Family, host_port, pack, unpack
from vipline_backends.iptables.syntax import PROBABILITY_SCALE, every, probability


class Extension(NamedTuple):
    """`pack` takes the words that follow the name in a rule, and `to_text` gives them back as one text.

    `to_text` need not check the fields that we never set, because its caller packs the result again and compares.
    """

    revision: int
    pack: Callable[[list[str], Family], bytes]
    to_text: Callable[[bytes, Family], str]


def _negation(is_inverted: int) -> str:
    return "! " if is_inverted else ""


def _ports(before: bytes, after: bytes) -> Extension:
    """A match of a range of destination ports. The rest of its structure is as iptables initialises it."""

    def pack_ports(words: list[str], _: Family) -> bytes:
        first, _colon, last = words[1].partition(":")
        return before + _PORT_RANGE.pack(int(first), int(last or first)) + after

    return Extension(0, pack_ports, lambda info, _: format_ports(*_PORT_RANGE.unpack_from(info, len(before))))


def format_ports(first: int, last: int) -> str:
    return f"--dport {first}" if first == last else f"--dport {first}:{last}"


_PORT_RANGE = struct.Struct("=HH")
_ANY_PORT = _PORT_RANGE.pack(0, 65535)
_XT_SCTP_DEST_PORTS = 0x2
_REST_OF_XT_SCTP_INFO = struct.pack("=264x12s4xI4x", b"\xff\0\0" * 4, _XT_SCTP_DEST_PORTS)  # flag_info, flags
_XT_COMMENT_INFO = struct.Struct("256s")


_TCP_PORTS = _ports(_ANY_PORT, bytes(4))
_IS_RESET = "--tcp-flags RST RST"
_XT_TCP_IS_RESET = _ANY_PORT * 2 + bytes([0, 0x04, 0x04, 0])  # spts, dpts, option, flg_mask, flg_cmp, invflags


def _pack_tcp(words: list[str], family: Family) -> bytes:
    return _XT_TCP_IS_RESET if " ".join(words) == _IS_RESET else _TCP_PORTS.pack(words, family)


def _format_tcp(info: bytes, family: Family) -> str:
    return _IS_RESET if info.startswith(_XT_TCP_IS_RESET) else _TCP_PORTS.to_text(info, family)


def _pack_comment(words: list[str], _: Family) -> bytes:
    return _XT_COMMENT_INFO.pack(" ".join(words[1:])[1:-1].encode())


def _format_comment(info: bytes, _: Family) -> str:
    return f'--comment "{info.rstrip(bytes(1)).decode()}"'


_XT_ADDRTYPE_INFO_V1 = struct.Struct("=HHI")  # source, dest, flags
_XT_ADDRTYPE_LOCAL, _XT_ADDRTYPE_INVERT_SOURCE, _XT_ADDRTYPE_INVERT_DEST = 0x4, 0x1, 0x2


def _pack_addrtype(words: list[str], _: Family) -> bytes:
    is_inverted = words[0] == "!"
    kind = {"LOCAL": _XT_ADDRTYPE_LOCAL}[words[-1]]
    if words[-2] == "--src-type":
        return _XT_ADDRTYPE_INFO_V1.pack(kind, 0, is_inverted * _XT_ADDRTYPE_INVERT_SOURCE)
    return _XT_ADDRTYPE_INFO_V1.pack(0, kind, is_inverted * _XT_ADDRTYPE_INVERT_DEST)


def _format_addrtype(info: bytes, _: Family) -> str:
    source, _dest, flags = _XT_ADDRTYPE_INFO_V1.unpack_from(info)
    return f"{_negation(flags)}--{'src' if source else 'dst'}-type LOCAL"


_XT_CONNTRACK_MTINFO3 = struct.Struct("=146xHHHH10x")  # match_flags, invert_flags, state_mask, status_mask
_XT_CONNTRACK_STATE, _XT_CONNTRACK_STATUS, _XT_CONNTRACK_DIRECTION = 0x1, 0x40, 0x1000
_IPS_ASSURED, _IPS_CONFIRMED = 0x4, 0x8
_CONNTRACK_TESTS = {
    "--ctstatus CONFIRMED": (_XT_CONNTRACK_STATUS, 0, 0, _IPS_CONFIRMED),
    "! --ctstatus ASSURED": (_XT_CONNTRACK_STATUS, _XT_CONNTRACK_STATUS, 0, _IPS_ASSURED),
    "--ctdir ORIGINAL": (_XT_CONNTRACK_DIRECTION, 0, 0, 0),
    "--ctdir REPLY": (_XT_CONNTRACK_DIRECTION, _XT_CONNTRACK_DIRECTION, 0, 0),
}
_CONNTRACK_TEXTS = {fields: text for text, fields in _CONNTRACK_TESTS.items()}
# In the order in which iptables-save prints them.
_STATES = {"INVALID": 1, "NEW": 8, "RELATED": 4, "ESTABLISHED": 2, "UNTRACKED": 256, "SNAT": 64, "DNAT": 128}


def _pack_conntrack(words: list[str], _: Family) -> bytes:
    if fields := _CONNTRACK_TESTS.get(" ".join(words)):
        return _XT_CONNTRACK_MTINFO3.pack(*fields)
    states = sum(_STATES[name] for name in words[-1].split(","))
    return _XT_CONNTRACK_MTINFO3.pack(_XT_CONNTRACK_STATE, (words[0] == "!") * _XT_CONNTRACK_STATE, states, 0)


def _format_conntrack(info: bytes, _: Family) -> str:
    flags, inverted, states, status = _XT_CONNTRACK_MTINFO3.unpack_from(info)
    if text := _CONNTRACK_TEXTS.get((flags, inverted, states, status)):
        return text
    return f"{_negation(inverted)}--ctstate {','.join(name for name, bit in _STATES.items() if states & bit)}"


_XT_MARK_MTINFO1 = struct.Struct("=IIB")  # mark, mask, invert
_XT_MARK_TGINFO2 = struct.Struct("=II")  # mark, mask


def _mark_and_mask(words: list[str]) -> list[int]:
    return [int(number, 16) for number in words[-1].split("/")]


def format_mark_test(mark: int, mask: int, is_inverted: int) -> str:
    return f"{_negation(is_inverted)}--mark {mark:#x}/{mask:#x}"


# Its fields are the mode, the probability or one less than `every`, and the count that `every` starts from.
# iptables fills in the last for a probability too.
_XT_STATISTIC_INFO = struct.Struct("=H2xI4xI8x")
_XT_STATISTIC_MODE_RANDOM, _XT_STATISTIC_MODE_NTH = 0, 1


def _pack_statistic(words: list[str], _: Family) -> bytes:
    if words[1] == "nth":
        return _XT_STATISTIC_INFO.pack(_XT_STATISTIC_MODE_NTH, int(words[3]) - 1, int(words[3]) - 1)
    share = round(float(words[-1]) * PROBABILITY_SCALE)
    return _XT_STATISTIC_INFO.pack(_XT_STATISTIC_MODE_RANDOM, share, share)


def _format_statistic(info: bytes, _: Family) -> str:
    mode, value, _count = _XT_STATISTIC_INFO.unpack_from(info)
    return every(value + 1) if mode == _XT_STATISTIC_MODE_NTH else probability(value / PROBABILITY_SCALE)


_XT_RECENT_MTINFO_V1 = struct.Struct("=I4xBx200sBx16s")  # seconds, check_set, name, side, mask
_XT_RECENT_SET, _XT_RECENT_UPDATE, _XT_RECENT_REMOVE, _XT_RECENT_REAP = 0x02, 0x04, 0x08, 0x20
_RECENT_VERBS = {_XT_RECENT_SET: "--set", _XT_RECENT_REMOVE: "--remove"}
_RECENT_FLAGS = {"--update": _XT_RECENT_UPDATE, "--reap": _XT_RECENT_REAP} | {
    verb: n for n, verb in _RECENT_VERBS.items()
}


def _pack_recent(words: list[str], _: Family) -> bytes:
    value_of = dict(itertools.pairwise(words))
    flags = sum(_RECENT_FLAGS.get(word, 0) for word in words)
    seconds = int(value_of.get("--seconds", 0))
    name = value_of["--name"].encode()
    mask = pack(value_of["--mask"])
    return _XT_RECENT_MTINFO_V1.pack(seconds, flags, name, "--rdest" in words, mask)


def _format_recent(info: bytes, family: Family) -> str:
    seconds, flags, name, is_destination, mask = _XT_RECENT_MTINFO_V1.unpack_from(info)
    verb = _RECENT_VERBS.get(flags, f"--update --seconds {seconds} --reap")
    side = "--rdest" if is_destination else "--rsource"
    return f"{verb} --name {name.rstrip(bytes(1)).decode()} --mask {unpack(mask[: _ADDRESS_SIZE[family]])} {side}"


_ADDRESS_SIZE = {4: 4, 6: 16}
_NF_NAT_RANGE_MAP_IPS, _NF_NAT_RANGE_PROTO_SPECIFIED, _NF_NAT_RANGE_PROTO_RANDOM_FULLY = 0x1, 0x2, 0x10
_NF_NAT_RANGE2 = struct.Struct("=I16s16s2s2s4x")  # flags, min_addr, max_addr, min_proto, max_proto
_MASQUERADE_RANDOM_FULLY = {
    4: struct.pack("=II12x", 1, _NF_NAT_RANGE_PROTO_RANDOM_FULLY),  # nf_nat_ipv4_multi_range_compat
    6: struct.pack("=I36x", _NF_NAT_RANGE_PROTO_RANDOM_FULLY),  # nf_nat_range
}


def _pack_dnat(words: list[str], family: Family) -> bytes:
    host, _, number = words[1].rpartition(":")
    address = inet_pton(AF_INET, host) if family == 4 else inet_pton(AF_INET6, host[1:-1])
    port = int(number).to_bytes(2)
    return _NF_NAT_RANGE2.pack(_NF_NAT_RANGE_MAP_IPS | _NF_NAT_RANGE_PROTO_SPECIFIED, address, address, port, port)


def _format_dnat(info: bytes, family: Family) -> str:
    _, address, _, port, _ = _NF_NAT_RANGE2.unpack_from(info)
    return f"--to-destination {host_port(unpack(address[: _ADDRESS_SIZE[family]]), int.from_bytes(port))}"


_REJECT_INFO = struct.Struct("=I")
# From enum ipt_reject_with and enum ip6t_reject_with.
_REJECT_WITH = {4: {"icmp-port-unreachable": 3, "tcp-reset": 7}, 6: {"icmp6-port-unreachable": 4, "tcp-reset": 6}}


def _format_reject(info: bytes, family: Family) -> str:
    names = {number: name for name, number in _REJECT_WITH[family].items()}
    return f"--reject-with {names[_REJECT_INFO.unpack_from(info)[0]]}"


# Matches have names in lower case, and targets in upper case.
EXTENSIONS: Mapping[str, Extension] = {
    "tcp": Extension(0, _pack_tcp, _format_tcp),
    "udp": _ports(_ANY_PORT, bytes(2)),
    "sctp": _ports(b"", _REST_OF_XT_SCTP_INFO),
    "comment": Extension(0, _pack_comment, _format_comment),
    "addrtype": Extension(1, _pack_addrtype, _format_addrtype),
    "conntrack": Extension(3, _pack_conntrack, _format_conntrack),
    "statistic": Extension(0, _pack_statistic, _format_statistic),
    "recent": Extension(1, _pack_recent, _format_recent),
    "mark": Extension(
        1,
        lambda words, _: _XT_MARK_MTINFO1.pack(*_mark_and_mask(words), words[0] == "!"),
        lambda info, _: format_mark_test(*_XT_MARK_MTINFO1.unpack_from(info)),
    ),
    "MARK": Extension(
        2,
        lambda words, _: _XT_MARK_TGINFO2.pack(*_mark_and_mask(words)),
        lambda info, _: "--set-xmark {:#x}/{:#x}".format(*_XT_MARK_TGINFO2.unpack_from(info)),
    ),
    "DNAT": Extension(2, _pack_dnat, _format_dnat),
    "MASQUERADE": Extension(0, lambda _, family: _MASQUERADE_RANDOM_FULLY[family], lambda *_: "--random-fully"),
    "REJECT": Extension(0, lambda words, family: _REJECT_INFO.pack(_REJECT_WITH[family][words[1]]), _format_reject),
}
