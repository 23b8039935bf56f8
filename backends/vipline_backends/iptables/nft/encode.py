"""From the text of a rule to nf_tables expressions that every version of iptables-nft can list.

iptables 1.8.8 and later test a port with a native expression, which 1.8.7 leaves out of its listing without a word.
A copy that it saves would then open or redirect every port, so we use the xt match. The DNAT rules of ClusterIPs are
the exception. Their address has no other use, and they are so many that the match would slow each change by a third.
"""

import re
import struct
from functools import cache, lru_cache

from vipline.addresses import Family, pack
from vipline.kernel.netlink import attribute, nested
from vipline.kernel.nftables.expressions import (
    NFT_CMP_EQ,
    NFT_CMP_NEQ,
    NFT_META_L4PROTO,
    NFT_PAYLOAD_NETWORK_HEADER,
    VERDICT_REGISTER,
    Expression,
    pack_expressions,
    pack_value,
    pack_verdict,
    register,
)
from vipline.kernel.nftables.messages import (
    NFTA_RULE_COMPAT,
    NFTA_RULE_EXPRESSIONS,
    NFTA_RULE_USERDATA,
)
from vipline.model import PROTOCOL_NUMBERS
from vipline_backends.iptables.nft import constants as nf
from vipline_backends.iptables.nft.extensions import EXTENSIONS
from vipline_backends.iptables.syntax import address_bits

# A clause is one test, match or target with its options. Our comments have no spaces, so none is cut in two.
_split_clauses = re.compile(r" (?<!! )(?=(?:! )?-[sdiopmjg] )").split
_FIRST = register(0)
_PROTOCOL = re.compile(r"-p (\w+)")
_NUMBERS = {str(name): code for name, code in PROTOCOL_NUMBERS.items()}


def encode_rule(rule: str, family: Family) -> bytes:
    """The attributes of NFT_MSG_NEWRULE that follow the name of the chain."""
    clauses = _split_clauses(rule)
    protocol = _PROTOCOL.search(rule)
    has_native_port = clauses[0].startswith("-d ") and clauses[-1].startswith("-j DNAT ")
    packed = b"".join([_clause(clause, family, has_native_port) for clause in clauses])
    return attribute(NFTA_RULE_EXPRESSIONS, packed) + (_compat(protocol[1]) if protocol else b"") + _text_record(rule)


def _text_record(rule: str) -> bytes:
    text = rule.encode()
    return attribute(NFTA_RULE_USERDATA, bytes([nf.TEXT_RECORD, len(text)]) + text) if len(text) <= nf.MAX_TEXT else b""


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!i", value))


@cache
def _compat(protocol: str) -> bytes:
    """An xt module checks the rule's protocol when it is loaded, and cannot see it in the expressions."""
    return nested(
        NFTA_RULE_COMPAT, _number(nf.NFTA_RULE_COMPAT_PROTO, _NUMBERS[protocol]), _number(nf.NFTA_RULE_COMPAT_FLAGS, 0)
    )


@lru_cache(256)
def _clause(clause: str, family: Family, has_native_port: bool) -> bytes:
    option, value, *options = clause.removeprefix("! ").split(" ")
    if has_native_port and option == "-m" and value in ("tcp", "udp"):  # iptables cannot list it for SCTP.
        return _payload(*nf.DESTINATION_PORT) + _compare(NFT_CMP_EQ, int(options[1]).to_bytes(2))
    if option == "-m":
        return _extension("match", value, options, family)
    if option in nf.JUMPS:
        return _COUNTER + (_extension("target", value, options, family) if options else _verdict(option, value))
    operator = NFT_CMP_NEQ if clause[0] == "!" else NFT_CMP_EQ
    if option == "-p":
        return _meta(NFT_META_L4PROTO) + _compare(operator, bytes([_NUMBERS[value]]))
    if option in nf.INTERFACE_KEYS:
        name = value[:-1] if value.endswith("+") else value + "\0"
        return _meta(nf.INTERFACE_KEYS[option]) + _compare(operator, name.encode())
    address, _, mask = value.partition("/")
    return _load_address(option, mask, family) + _compare(operator, pack(address))


def _expression(name: str, /, **fields: int | bytes) -> bytes:
    return pack_expressions([Expression.of(name, **fields)])


_COUNTER = _expression("counter")


def _extension(kind: str, name: str, options: list[str], family: Family) -> bytes:
    info = nf.xt_align(EXTENSIONS[name].pack(options, family))
    return _extension_header(kind, name, len(info)) + info


@cache
def _extension_header(kind: str, name: str, size: int) -> bytes:
    """The bytes before an extension's struct. Cached, since there is one DNAT target for every endpoint."""
    return _expression(kind, name=name.encode() + b"\0", rev=EXTENSIONS[name].revision, info=bytes(size))[:-size]


def _verdict(option: str, target: str) -> bytes:
    data = pack_verdict(target.lower()) if target in nf.VERDICTS else pack_verdict(nf.JUMPS[option], target)
    return _expression("immediate", dreg=VERDICT_REGISTER, data=data)


def _meta(key: int) -> bytes:
    return _expression("meta", dreg=_FIRST, key=key)


def _payload(header: int, offset: int, length: int) -> bytes:
    return _expression("payload", dreg=_FIRST, base=header, offset=offset, len=length)


def _compare(operator: int, data: bytes) -> bytes:
    return _compare_header(operator, len(data)) + data + bytes(-len(data) % 4)


@cache
def _compare_header(operator: int, size: int) -> bytes:
    """The bytes before a comparison's value. Cached, since every frontend has an address to compare."""
    whole = _expression("cmp", sreg=_FIRST, op=operator, data=pack_value(bytes(size)))
    return whole[: -(size + 3 & ~3)]


@lru_cache(32)
def _load_address(option: str, mask: str, family: Family) -> bytes:
    """`mask` is the length of a prefix, or an address."""
    size = address_bits(family) // 8
    load = _payload(NFT_PAYLOAD_NETWORK_HEADER, nf.ADDRESS_OFFSETS[family][option], size)
    if mask == str(8 * size):
        return load
    bits = ((1 << 8 * size) - (1 << 8 * size - int(mask))).to_bytes(size) if mask.isdigit() else pack(mask)
    return load + _expression(
        "bitwise", sreg=_FIRST, dreg=_FIRST, len=size, mask=pack_value(bits), xor=pack_value(bytes(size))
    )
