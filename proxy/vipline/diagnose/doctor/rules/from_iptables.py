"""Rules from the text of iptables-save."""

import shlex
from collections.abc import Iterator, Mapping
from ipaddress import ip_address

from vipline.diagnose.doctor.rules import model
from vipline.diagnose.doctor.rules.ipsets import Ipsets
from vipline.diagnose.doctor.rules.model import (
    ALL_BITS,
    BaseChain,
    Condition,
    ForeignRule,
    ForeignTable,
    OneOf,
    Prefix,
    RuleVerdict,
    always,
    masked,
    read,
)

# From `enum nf_ip_hook_priorities`.
_PRIORITIES = {"raw": -300, "mangle": -150, "nat": -100, "filter": 0, "security": 50}
TABLE_NAMES = tuple(_PRIORITIES)
_VERDICTS: Mapping[str, RuleVerdict] = {
    "ACCEPT": "accept",
    "DROP": "drop",
    "REJECT": "reject",
    "RETURN": "return",
    "TARPIT": "drop",
    "DNAT": "dnat",
    "REDIRECT": "redirect",
    "SNAT": "accept",
    "MASQUERADE": "accept",
    "NETMAP": "accept",
    "NFQUEUE": "queue",
    "QUEUE": "queue",
    "TPROXY": "queue",
    "SYNPROXY": "queue",
}
_ADDRESSES = {
    "-s": "saddr",
    "-d": "daddr",
    "--src-range": "saddr",
    "--dst-range": "daddr",
    "--ctorigsrc": "ct original saddr",
    "--ctorigdst": "ct original daddr",
    "--ctreplsrc": "ct reply saddr",
    "--ctrepldst": "ct reply daddr",
}
_PORTS = {
    "--sport": "sport",
    "--sports": "sport",
    "--dport": "dport",
    "--dports": "dport",
    "--ctorigsrcport": "ct original proto-src",
    "--ctorigdstport": "ct original proto-dst",
    "--ctreplsrcport": "ct reply proto-src",
    "--ctrepldstport": "ct reply proto-dst",
}
# Rate and history matches: a new client's first connection matches the _MET options, and none of the _UNMET.
_MET = "--limit", "--hashlimit-upto", "--connlimit-upto", "--set"
_UNMET = "-f", "--hashlimit-above", "--connlimit-above", "--rcheck", "--update", "--remove"
# These matches test something even without an option. An ordinary packet has no IPv6 extension header.
_WITHOUT_OPTIONS = {"socket": None, "ipvs": None, "rt": False, "frag": False, "hbh": False, "dst": False}
# The other options of these matches only qualify those above.
_QUALIFIED = "comment", "limit", "hashlimit", "connlimit", "recent", "statistic", "rpfilter"


def split_save(text: str) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The policy of each built-in chain, and the rules of every chain as text. It also takes `iptables -S`."""
    policies: dict[str, str] = {}
    chains: dict[str, list[str]] = {}
    for line in text.split("\n"):
        if line.startswith((":", "-P ")):
            name, policy = line.removeprefix("-P ").removeprefix(":").split()[:2]
            chains[name] = []
            if policy != "-":
                policies[name] = policy
        elif line.startswith("-A "):
            name, _, rule = line[3:].partition(" ")
            chains.setdefault(name.strip("'\""), []).append(rule)
    return policies, chains


def fill_legacy_table(table: ForeignTable, text: str, ipsets: Ipsets) -> None:
    policies, chains = split_save(text)
    for name, policy in policies.items():
        table.hooks[name] = BaseChain(
            name.lower(), _PRIORITIES.get(table.name, 0), table.name == "nat", policy == "DROP"
        )
    for name, rules in chains.items():
        if not table.is_left_unread(name):
            table.chains[name] = [rule_from_text(table, name, rule, ipsets) for rule in rules]


def rule_from_text(table: ForeignTable, chain: str, text: str, ipsets: Ipsets) -> ForeignRule:
    try:
        words = shlex.split(text)
    except ValueError:  # A comment can hold a line break.
        return ForeignRule(text, f"{table.program} -t {table.name} -S", [always(None)], verdict="queue")
    rule = ForeignRule(f"-A {chain} {text}", model.command_line([table.program, "-t", table.name, "-D", chain, *words]))
    extension = ""
    for is_negated, option, values in _options(words):
        try:
            if option in ("-m", "-j", "-g"):
                extension = values[0]
                _begin(rule, option, extension)
            elif rule.verdict or rule.untracks:
                _target_option(rule, extension, option, values)
            else:
                rule.is_specific |= option in _ADDRESSES or option in _PORTS or option == "--match-set"
                condition = _condition(extension, option, values, ipsets)
                rule.conditions.append(_negation(condition) if is_negated else condition)
        except (KeyError, ValueError, IndexError):
            rule.conditions.append(always(None))
    return rule


def _options(words: list[str]) -> Iterator[tuple[bool, str, list[str]]]:
    remaining = words[::-1]
    while remaining:
        is_negated = remaining[-1] == "!" and len(remaining) > 1 and bool(remaining.pop())
        option = remaining.pop()
        values = []
        if remaining and option.endswith(("--comment", "-prefix", "--string")):
            values.append(remaining.pop())  # Free text may look like an option.
        while remaining and remaining[-1] != "!" and not remaining[-1].startswith("-"):
            values.append(remaining.pop())
        yield is_negated, option, values


def _begin(rule: ForeignRule, option: str, name: str) -> None:
    if option == "-m":
        rule.is_random |= name == "statistic"
        if name in _WITHOUT_OPTIONS:
            rule.conditions.append(always(_WITHOUT_OPTIONS[name]))
    elif name in _VERDICTS:
        rule.verdict = _VERDICTS[name]
    else:
        # A target that goes on to the next rule, such as LOG, does what a jump to an empty chain would.
        rule.verdict = "goto" if option == "-g" else "jump"
        rule.target = name
        rule.untracks = name == "NOTRACK"


def _value_and_mask(text: str) -> tuple[int, int]:
    value, _, mask = text.partition("/")
    return int(value, 0), int(mask, 0) if mask else ALL_BITS


def _target_option(rule: ForeignRule, target: str, option: str, values: list[str]) -> None:
    if option == "--notrack":
        rule.untracks = True
    elif option == "--set-xmark":
        name = "mark" if target == "MARK" else "ct mark"
        value, mask = _value_and_mask(values[0])
        rule.assignments.append((name, masked(read(name), ALL_BITS ^ mask, value)))
    elif option in ("--save-mark", "--restore-mark"):
        # With masks the result is not known, unless both marks are equal, as they are when neither is set.
        name = "ct mark" if option == "--save-mark" else "mark"
        is_whole = rule.text.count("mask 0xffffffff") == 2
        source = read("mark" if name == "ct mark" else "ct mark")
        rule.assignments.append(
            (name, lambda packet: source(packet) if is_whole or source(packet) == packet.get(name) else None)
        )


def _negation(condition: Condition) -> Condition:
    return lambda packet: None if (holds := condition(packet)) is None else not holds


def _any(conditions: list[Condition]) -> Condition:
    def condition(packet: model.Packet) -> bool | None:
        results = [condition(packet) for condition in conditions]
        return True if True in results else None if None in results else False

    return condition


def _has_bit(name: str, bits: int) -> Condition:
    return OneOf(masked(read(name), bits), [0], negated=True)


def _bits(names: Mapping[str, int], text: str) -> int:
    return (
        0x3F
        if text == "ALL"
        else sum(names[name.lower().replace("_", "-")] for name in text.split(",") if name != "NONE")
    )


def _ports(text: str) -> list[range]:
    return [range(int(span.partition(":")[0]), int(span.rpartition(":")[2]) + 1) for span in text.split(",")]


def _condition(match: str, option: str, values: list[str], ipsets: Ipsets) -> Condition:
    text = values[0] if values else ""
    if option in _MET or option in _UNMET or match in _QUALIFIED:
        return always(option not in _UNMET and (match, option) != ("rpfilter", "--invert"))
    if option.endswith("-range"):
        first, last = (int(ip_address(address)) for address in text.split("-"))
        return OneOf(read(_ADDRESSES[option]), [range(first, last + 1)])
    if option in _ADDRESSES:
        return OneOf(read(_ADDRESSES[option]), [model.addresses_in(text)])
    if option in _PORTS:
        return OneOf(read(_PORTS[option]), _ports(text))
    match option:
        case "-i" | "-o":
            return OneOf(read(f"{option[1]}ifname"), [Prefix(text[:-1]) if text.endswith("+") else text])
        case "-p" | "--ctproto":
            return OneOf(read("l4proto"), [model.protocol_number(text)])
        case "--ports":
            return _any([OneOf(read(field), _ports(text)) for field in ("sport", "dport")])
        case "--ctstate" | "--state":
            names = text.lower().split(",")
            states, statuses = (
                sum(bits.get(name, 0) for name in names) for bits in (model.CT_STATES, model.CT_STATUSES)
            )
            return _any([_has_bit("ct state", states), _has_bit("ct status", statuses)])
        case "--ctstatus":
            return _has_bit("ct status", _bits(model.CT_STATUSES, text))
        case "--ctdir":
            return OneOf(read("ct direction"), [int(text == "REPLY")])
        case "--tcp-flags":
            return OneOf(masked(read("flags"), _bits(model.TCP_FLAGS, text)), [_bits(model.TCP_FLAGS, values[1])])
        case "--mark":
            value, mask = _value_and_mask(text)
            return OneOf(masked(read("mark" if match == "mark" else "ct mark"), mask), [value])
        case "--src-type" | "--dst-type":
            return OneOf(read(f"{option[2]}addr type"), text.lower().split(","))
        case "--pkt-type":
            return always(text == "unicast")
        case "--match-set":
            return ipsets.condition(text, values[1].split(","))
    raise KeyError(option)
