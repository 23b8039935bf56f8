"""Listing tables through a C library. It runs as a child process, because the libraries crash on some.

The arguments are `nft FAMILY TABLE [CHAIN...]` or `legacy UNREAD 'FAMILY TABLE'...`, where the pattern UNREAD
matches the chains to leave out.
"""

import json
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_network
from typing import Any

from vipline.diagnose.doctor.rules.model import command_line

# nft's grammar has no way to quote any other name.
PLAIN_NAME = re.compile(r"[A-Za-z_.][A-Za-z0-9/_.-]*")


def list_nftables(family: str, name: str, *chains: str) -> None:
    """The first line is JSON. An optional text listing follows, for quoting rules."""
    import nftables

    library = nftables.Nftables()
    library.set_numeric_proto_output(True)
    subjects = [{"chain": {"family": family, "table": name, "name": chain}} for chain in chains]
    objects = []
    for subject in subjects or [{"table": {"family": family, "name": name}}]:
        status, listing, errors = library.json_cmd({"nftables": [{"list": subject}]})
        if status:
            sys.exit(errors.strip().partition("\n")[0])
        objects += listing["nftables"]
    print(json.dumps(objects), flush=True)
    if all(map(PLAIN_NAME.fullmatch, (name, *chains))):
        library.set_numeric_proto_output(False)
        library.set_handle_output(True)
        for words in [f"chain {family} {name} {chain}" for chain in chains] or [f"table {family} {name}"]:
            print(library.cmd(f"list {words}")[1])


def list_legacy(unread: str, *tables: str) -> None:
    """Print a JSON object that maps each table to its iptables-save text."""
    import iptc

    listings = {}
    for subject in tables:
        family, _, name = subject.partition(" ")
        lines = []
        for chain in (iptc.ForeignTable if family == "ip" else iptc.Table6)(name, autocommit=False).chains:
            if not re.fullmatch(unread, chain.name):
                lines.append(f":{chain.name} {chain.get_policy().name if chain.is_builtin() else '-'}")
                lines += (command_line(["-A", chain.name, *_words(rule)]) for rule in chain.rules)
        listings[subject] = "\n".join(lines)
    print(json.dumps(listings))


def _words(rule: Any) -> Iterator[str]:
    anything = None, "0.0.0.0/0.0.0.0", "::/0", "ip", "0"
    basics = {"-s": rule.src, "-d": rule.dst, "-i": rule.in_interface, "-o": rule.out_interface, "-p": rule.protocol}
    for option, value in basics.items():
        if value not in anything:
            yield from ["!"] * value.startswith("!")
            plain = value.removeprefix("!")
            if option in ("-s", "-d"):
                with suppress(ValueError):  # A mask need not be a prefix.
                    plain = str(ip_network(plain))
            yield from (option, plain)
    if getattr(rule, "fragment", False):
        yield "-f"
    for match in rule.matches:
        yield from ("-m", match.name, *_options(match))
    if (target := rule.target) and target.name:
        yield from ("-g" if target.goto else "-j", target.name, *_options(target))


def _options(extension: Any) -> Iterator[str]:
    for name, values in extension.get_all_parameters().items():
        negation = ["!"] if values[:1] == ["!"] else []
        yield from (*negation, f"--{name}", *values[len(negation) :])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.argv[1] == "nft":
        list_nftables(*sys.argv[2:])
    else:
        list_legacy(*sys.argv[2:])
