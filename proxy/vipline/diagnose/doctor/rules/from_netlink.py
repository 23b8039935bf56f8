"""Tables and hooks over netlink, and the outline of the rules that libnftables cannot list."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from vipline.diagnose.doctor.rules.model import (
    BaseChain,
    ForeignRule,
    ForeignTable,
    OneOf,
    Prefix,
    RuleVerdict,
    Value,
    always,
    masked,
    read,
)
from vipline.kernel.netlink import attributes, each_attribute, string, text_of
from vipline.kernel.nftables import expressions as nf
from vipline.kernel.nftables import messages as nl
from vipline.kernel.nftables.expressions import Expression, unpack_value, unpack_verdict
from vipline.kernel.nftables.messages import Nftables

_VERBS: Mapping[str, RuleVerdict] = {
    "drop": "drop",
    "accept": "accept",
    "continue": "",
    "jump": "jump",
    "goto": "goto",
    "return": "return",
}
_VERDICTS: Mapping[str, RuleVerdict] = {"reject": "reject", "REJECT": "reject", "queue": "queue", "NFQUEUE": "queue"}
_META_KEYS = {
    nf.NFT_META_MARK: "mark",
    nf.NFT_META_IIFNAME: "iifname",
    nf.NFT_META_OIFNAME: "oifname",
    nf.NFT_META_NFPROTO: "nfproto",
    nf.NFT_META_L4PROTO: "l4proto",
}
_CT_KEYS = {nf.NFT_CT_STATE: "ct state", nf.NFT_CT_DIRECTION: "ct direction", nf.NFT_CT_STATUS: "ct status"}
# Keyed by header, offset and length. An inet table tests the family before any of these.
_PAYLOADS = {
    (nf.NFT_PAYLOAD_NETWORK_HEADER, 9, 1): "l4proto",
    (nf.NFT_PAYLOAD_NETWORK_HEADER, 12, 4): "saddr",
    (nf.NFT_PAYLOAD_NETWORK_HEADER, 16, 4): "daddr",
    (nf.NFT_PAYLOAD_NETWORK_HEADER, 8, 16): "saddr",
    (nf.NFT_PAYLOAD_NETWORK_HEADER, 24, 16): "daddr",
    (nf.NFT_PAYLOAD_TRANSPORT_HEADER, 0, 2): "sport",
    (nf.NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2): "dport",
}


def hooked_tables(nftables: Nftables) -> Iterator[ForeignTable]:
    """The tables that packets go through, with the names of their chains, and no rules yet."""
    for family, nfproto in nl.NFPROTO_BY_NAME.items():
        tables = {
            fields[nl.NFTA_TABLE_NAME]: ForeignTable(family, text_of(fields[nl.NFTA_TABLE_NAME]))
            for fields in nftables.dump_family(nl.NFT_MSG_GETTABLE, nfproto)
            if not int.from_bytes(fields[nl.NFTA_TABLE_FLAGS]) & nl.NFT_TABLE_F_DORMANT
        }
        for chain in nftables.dump_family(nl.NFT_MSG_GETCHAIN, nfproto):
            if table := tables.get(chain[nl.NFTA_TABLE_NAME]):
                table.chains[name := text_of(chain[nl.NFTA_CHAIN_NAME])] = []
                if nl.NFTA_CHAIN_HOOK in chain:
                    table.hooks[name] = _hook(family, chain)
        yield from (table for table in tables.values() if table.hooks)


def _hook(family: str, chain: nl.Fields) -> BaseChain:
    name, priority = nl.hook_of(chain)
    hook = attributes(chain[nl.NFTA_CHAIN_HOOK])
    devices = [
        hook.get(nl.NFTA_HOOK_DEV, b""),
        *(device for _, device in each_attribute(hook.get(nl.NFTA_HOOK_DEVS, b""))),
    ]
    return BaseChain(
        ("ingress", "egress")[nl.HOOKS.index(name)] if family == "netdev" else name,
        priority,
        text_of(chain[nl.NFTA_CHAIN_TYPE]) == "nat",
        int.from_bytes(chain[nl.NFTA_CHAIN_POLICY]) == nf.VERDICT_CODES["drop"],
        tuple(map(text_of, filter(None, devices))),
    )


def chain_sizes(nftables: Nftables, table: ForeignTable) -> Counter[str]:
    """The number of rules in each chain that is not a proxy's."""
    sizes: Counter[str] = Counter()
    for chain in table.chains:
        if not table.is_left_unread(chain):
            with suppress(FileNotFoundError):  # Its program has just deleted it.
                sizes.update(chain for _ in _rules(nftables, table, chain))
    return sizes


def _rules(nftables: Nftables, table: ForeignTable, chain: str) -> Iterable[nl.Fields]:
    selector = string(nl.NFTA_TABLE_NAME, table.name) + string(nl.NFTA_RULE_CHAIN, chain)
    return nftables.dump_family(nl.NFT_MSG_GETRULE, nl.NFPROTO_BY_NAME[table.family], selector)


def outline(nftables: Nftables, table: ForeignTable, chain: str) -> Iterator[tuple[int, ForeignRule]]:
    """Each rule with its handle. Only the verdict and simple comparisons are decoded."""
    for fields in _rules(nftables, table, chain):
        rule = ForeignRule("", "")
        loaded = _UNKNOWN
        for packed in nl.split_expressions(fields.get(nl.NFTA_RULE_EXPRESSIONS, b"")):
            loaded = _follow(rule, Expression.parse(*packed), loaded)
        handle = int.from_bytes(fields[nl.NFTA_RULE_HANDLE])
        rule.text = f"handle {handle}, with the verdict {rule.verdict or 'continue'}"
        yield handle, rule


# What the last expression has loaded, and the name of its field.
_Loaded = tuple[Value, str]
_UNKNOWN: _Loaded = read("unknown"), ""


def _follow(rule: ForeignRule, expression: Expression, loaded: _Loaded) -> _Loaded:
    kind, fields = expression
    number = expression.number
    value, name = loaded
    extension = text_of(fields.get("name", b""))
    is_to_verdict = "dreg" in fields and number("dreg") == nf.VERDICT_REGISTER

    def constant(field: str) -> int:
        return int.from_bytes(unpack_value(fields[field]), "big" if name in _PAYLOADS.values() else sys.byteorder)

    if kind in ("meta", "ct"):
        name = (_META_KEYS if kind == "meta" else _CT_KEYS).get(number("key"), "")
        return read(name), name
    if kind == "payload":
        name = _PAYLOADS.get((number("base"), number("offset"), number("len")), "")
        rule.is_specific |= name.endswith(("addr", "port"))
        return read(name), name
    if kind == "bitwise" and "mask" in fields and "xor" in fields and not name.endswith("name"):
        return masked(value, constant("mask"), constant("xor")), name
    if kind == "cmp" and number("op") in (nf.NFT_CMP_EQ, nf.NFT_CMP_NEQ):
        text = unpack_value(fields["data"])
        interface = text_of(text) if b"\0" in text else Prefix(text_of(text))
        pattern = interface if name.endswith("name") else constant("data")
        rule.conditions.append(OneOf(value, [pattern], negated=number("op") == nf.NFT_CMP_NEQ))
    elif kind == "immediate":
        if is_to_verdict:
            verb, rule.target = unpack_verdict(fields["data"])
            rule.verdict = _VERBS.get(verb, "queue")
    elif kind in _VERDICTS or kind == "target":
        rule.verdict = _VERDICTS.get(extension if kind == "target" else kind, "")
    elif kind == "notrack":
        rule.untracks = True
    elif kind not in ("counter", "log") and (kind, extension) != ("match", "comment"):
        rule.conditions.append(always(None))
        if kind == "lookup" and is_to_verdict:  # A verdict map
            rule.verdict = "queue"
    return _UNKNOWN
