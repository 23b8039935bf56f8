"""What the options of iptables stand for in nf_tables."""

from collections.abc import Mapping

from vipline.addresses import Family
from vipline.kernel.nftables.expressions import (
    NFT_META_IIFNAME,
    NFT_META_OIFNAME,
    NFT_PAYLOAD_NETWORK_HEADER,
    NFT_PAYLOAD_TRANSPORT_HEADER,
)

NFTA_RULE_COMPAT_PROTO, NFTA_RULE_COMPAT_FLAGS = 1, 2

# A rule's user data is a list of records, each a type, a length and a value. iptables and nft skip types that they
# do not know. In this one we keep the rule's text, which spares a restart the decoding. The kernel never changes a
# rule in place, and no tool copies the record to a rule that it writes, so the text cannot go stale.
TEXT_RECORD = ord("v")
MAX_TEXT = 250

VERDICTS = "DROP", "ACCEPT", "RETURN"
JUMPS: Mapping[str, str] = {"-j": "jump", "-g": "goto"}
INTERFACE_KEYS: Mapping[str, int] = {"-i": NFT_META_IIFNAME, "-o": NFT_META_OIFNAME}
ADDRESS_OFFSETS: Mapping[Family, Mapping[str, int]] = {4: {"-s": 12, "-d": 16}, 6: {"-s": 8, "-d": 24}}
# Each of these is a header, an offset in it, and a length.
DESTINATION_PORT = NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2
TCP_FLAGS = NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1
IPV4_PROTOCOL = NFT_PAYLOAD_NETWORK_HEADER, 9, 1
TCP_FLAG_RST = b"\x04"


def xt_align(info: bytes) -> bytes:
    """The kernel's XT_ALIGN, which pads the structure of a match or a target."""
    return info + bytes(-len(info) % 8)
