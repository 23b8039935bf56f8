"""Listing every table that is not a proxy's, each by the most exact method that works on this host."""

import errno
import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vipline.diagnose.doctor.rules import from_netlink
from vipline.diagnose.doctor.rules.child import PLAIN_NAME
from vipline.diagnose.doctor.rules.from_iptables import TABLE_NAMES, fill_legacy_table, rule_from_text, split_save
from vipline.diagnose.doctor.rules.from_json import rules_from_json
from vipline.diagnose.doctor.rules.ipsets import Ipsets
from vipline.diagnose.doctor.rules.model import ForeignRule, ForeignTable
from vipline.diagnose.doctor.rules.ownership import Ownership
from vipline.diagnose.doctor.rules.programs import run, run_child
from vipline.errors import Unavailable
from vipline.kernel.nftables.messages import Nftables
from vipline.wording import some

_PROGRAMS = {"ip": "iptables", "ip6": "ip6tables"}
_MAX_CHILDREN = 4
_FEW_CHAINS = 100
# libnftables takes about 8 kB for each rule that it lists, inside the proxy's Pod. Larger tables are read otherwise.
_LARGE_TABLE_RULES = 10_000
_LARGE_CHAIN_RULES = 1_000


class Listing(NamedTuple):
    tables: list[ForeignTable]
    # One for each table that was not read in full.
    warnings: list[str]


def list_tables(ownership: Ownership) -> Listing:
    """Threads inherit our network namespace."""
    native = [table for table in _nftables_tables() if table.name not in ownership.tables]
    legacy = list(_legacy_tables())
    ipsets = Ipsets()
    tables = native + legacy
    for table in tables:
        table.unread_chains = ownership.unread_chains
    with ThreadPoolExecutor(_MAX_CHILDREN) as pool:
        results = pool.map(lambda table: _fill_nftables(table, ipsets), native)
        warnings = [*_fill_legacy(legacy, ownership, ipsets), *filter(None, results)]
    for table in tables:
        for name in table.chains.keys() & ownership.accepting_chains:
            table.chains[name] = [rule for rule in table.chains[name] if rule.verdict == "accept"]
    return Listing(tables, warnings)


def nft_command(verb: str, table: ForeignTable, chain: str, rest: str) -> str:
    """nft parses its arguments again, so a name with other characters could not be kept as text."""
    if PLAIN_NAME.fullmatch(table.name) and PLAIN_NAME.fullmatch(chain):
        return shlex.join(["nft", verb, "rule", table.family, table.name, chain, *rest.split()])
    return "nft --handle list ruleset  # then edit that chain"


def _nftables_tables() -> list[ForeignTable]:
    try:
        with Nftables() as nftables:
            return list(from_netlink.hooked_tables(nftables))
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):  # The kernel has no nftables.
            return []
        raise


def _legacy_tables() -> Iterator[ForeignTable]:
    """Only the legacy tables that exist: asking the kernel about another would create it."""
    for family, program in _PROGRAMS.items():
        with suppress(FileNotFoundError):
            names = Path(f"/proc/thread-self/net/{family}_tables_names").read_text().split()
            yield from (ForeignTable(family, name, f"{program}-legacy") for name in sorted(names))


def _fill_legacy(tables: list[ForeignTable], ownership: Ownership, ipsets: Ipsets) -> Iterator[str]:
    subjects = {f"{table.family} {table.name}": table for table in tables}
    listings: dict[str, str] = {}
    with suppress(Unavailable, ValueError):
        listings = json.loads(run_child("legacy", ownership.unread_chains.pattern, *subjects)) if subjects else {}
    for subject, table in subjects.items():
        try:
            fill_legacy_table(table, listings.get(subject) or run(f"{table.program}-save", "-t", table.name), ipsets)
        except Unavailable as error:
            yield f"{table} was not checked, because it cannot be listed: {error}"


def _few_chains(table: ForeignTable) -> list[str]:
    """The chains to list one by one, if a proxy's are most of the table. Listing all of a large one takes minutes."""
    desired = [chain for chain in table.chains if not table.is_left_unread(chain)]
    return desired if len(desired) <= _FEW_CHAINS < len(table.chains) - len(desired) else []


def _fill_nftables(table: ForeignTable, ipsets: Ipsets) -> str | None:
    with Nftables() as nftables:
        sizes = from_netlink.chain_sizes(nftables, table)
    try:
        if sizes.total() > _LARGE_TABLE_RULES:
            return _fill_large(table, sizes, ipsets)
        _fill_from_library(table, _few_chains(table), ipsets)
    except (Unavailable, ValueError) as error:
        for chain in (chain for chain in table.chains if not table.is_left_unread(chain)):
            table.chains[chain] = list(_outline(table, chain).values())
        return f"libnftables cannot list {table} ({error}), so only its verdicts and plain tests were read"
    return None


def _fill_from_library(table: ForeignTable, chains: list[str], ipsets: Ipsets) -> None:
    """No `chains` means the whole table. The chains that are not listed get an outline."""
    listing, _, text = run_child("nft", table.family, table.name, *chains).partition("\n")
    _fill_from_json(table, json.loads(listing), text, ipsets)


def _fill_large(table: ForeignTable, sizes: Counter[str], ipsets: Ipsets) -> str | None:
    saved = _as_iptables_lists_it(table)
    if all(len(saved.get(chain, ())) == size for chain, size in sizes.items()):
        for chain in sizes:
            table.chains[chain] = [rule_from_text(table, chain, line, ipsets) for line in saved.pop(chain)]
        return None
    outlined = [chain for chain, size in sizes.items() if size > _LARGE_CHAIN_RULES]
    listed = [chain for chain in table.chains if chain not in outlined and not table.is_left_unread(chain)]
    if 0 < len(listed) <= _FEW_CHAINS:
        _fill_from_library(table, listed, ipsets)
    else:
        outlined = list(sizes)
        for chain in outlined:
            table.chains[chain] = list(_outline(table, chain).values())
    of_outlined = f", and of chain {some(outlined)} only verdicts and plain tests" if outlined else ""
    return f"{table} has {sizes.total():,} rules, so to save memory its sets were not read{of_outlined}"


def _outline(table: ForeignTable, chain: str) -> dict[int, ForeignRule]:
    with Nftables() as nftables:
        rules = dict(from_netlink.outline(nftables, table, chain))
    for handle, rule in rules.items():
        rule.deletion = nft_command("delete", table, chain, f"handle {handle}")
    return rules


def _fill_from_json(table: ForeignTable, objects: list[dict[str, Any]], text: str, ipsets: Ipsets) -> None:
    quotes = {int(handle): line for line, handle in re.findall(r"^\s*(.*) # handle ([0-9]+)$", text, re.MULTILINE)}
    sets = {body["name"]: body.get("elem", []) for item in objects if (body := item.get("set") or item.get("map"))}
    chains: dict[str, list[Any]] = defaultdict(list)
    for entry in objects:
        if "rule" in entry and not table.is_left_unread(entry["rule"]["chain"]):
            chains[entry["rule"]["chain"]].append(entry["rule"])
    saved = _as_iptables_lists_it(table)
    for chain, listed in chains.items():
        rules = table.chains[chain] = []
        lines = saved[chain] if len(saved.get(chain, ())) == len(listed) else [None] * len(listed)
        for rule, line in zip(listed, lines, strict=True):
            handle = rule["handle"]
            statements = rule.get("expr", [])
            blank = ForeignRule(
                quotes.get(handle, f"handle {handle}"),
                nft_command("delete", table, chain, f"handle {handle}"),
            )
            # The JSON only names an iptables extension, and iptables may misread a rule that nft wrote.
            if line is not None and any("xt" in statement for statement in statements):
                rules.append(rule_from_text(table, chain, line, ipsets))
            elif all(isinstance(statement, dict) for statement in statements):
                rules += rules_from_json(blank, statements, sets)
            else:  # A statement has no form in JSON, such as a jump to an anonymous chain.
                rules.append(_outline(table, chain).get(handle, blank))
    named = {item["chain"]["name"] for item in objects if "chain" in item}
    for chain in (chain for chain in table.chains.keys() - named if not table.is_left_unread(chain)):
        table.chains[chain] = list(_outline(table, chain).values())
        for outlined in table.chains[chain] if len(table.chains[chain]) <= _LARGE_CHAIN_RULES else ():
            outlined.is_specific = False  # The chain is anonymous, so its rules cannot be deleted one by one.


def _as_iptables_lists_it(table: ForeignTable) -> dict[str, list[str]]:
    """Each chain's rules as iptables-nft prints them. Sets `table.program` if that program can list the table."""
    if table.family in _PROGRAMS and table.name in TABLE_NAMES:
        program = f"{_PROGRAMS[table.family]}-nft"
        with suppress(Unavailable):
            parts = [run(program, "-t", table.name, "-S", chain) for chain in _few_chains(table)]
            _, chains = split_save("".join(parts) or run(f"{program}-save", "-t", table.name))
            if table.hooks.keys() <= chains.keys():
                table.program = program
                return chains
    return {}
