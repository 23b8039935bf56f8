"""Finding out at start whether the kernel has all that a layout may come to need.

Netlink answers a missing expression with a bare ENOENT, and perhaps only when the first Service needs it.
"""

import os
from collections.abc import Collection, Iterable

from vipline.addresses import Family
from vipline.errors import Unavailable
from vipline.kernel.nftables.messages import Nftables, Table
from vipline.model import NODE_PORT_ADDRESS, Endpoint
from vipline_backends.kit.nft import datatypes, matches, requests, values
from vipline_backends.kit.nft.objects import Chain, Hook
from vipline_backends.kit.nft.statements import Assign, Counter, Dnat, Masquerade, Reject, Statement

EVERY_LAYOUT_NEEDS = "ct", "fib", "reject", "masq"


def _samples(family: Family) -> dict[str, tuple[Statement, str]]:
    """For each expression that the kernel may lack, a statement that uses it and the module that has it."""
    return {
        "ct": (matches.in_state("new"), "nft_ct"),
        "fib": (matches.IS_TO_HOST, f"nft_fib_ipv{family}"),
        "reject": (Reject(family), f"nft_reject_ipv{family}"),
        "masq": (Masquerade(), "nft_masq"),
        "nat": (Dnat(family, Endpoint(NODE_PORT_ADDRESS[family], 1)), "nft_nat"),
        "numgen": (Assign(values.PRIORITY, values.Numgen("random", 2, 0)), "nft_numgen"),
        "hash": (Assign(values.PRIORITY, values.Jhash(values.SADDR[family], 2)), "nft_hash"),
        "counter": (Counter(), "nft_counter"),
    }


def require_support(nftables: Nftables, families: Iterable[Family], expressions: Collection[str]) -> None:
    """Test the kernel's features with a transaction that is never committed. That also loads their modules."""
    if not nftables.is_supported():
        raise Unavailable("this kernel has no nftables: load the nf_tables module")
    checks = []
    for family in families:
        table = Table(family, f"vipline-trial-{os.getpid()}")
        samples = _samples(family)
        nat_chain = Chain("nat", hook=Hook("nat", "output", 0))
        checks.append((requests.new_table(table), f"IPv{family} tables (CONFIG_NF_TABLES_IPV{family})"))
        checks.append((requests.new_chain(table, nat_chain), "nat chains (module nft_chain_nat)"))
        checks.append((requests.new_chain(table, Chain("plain")), "chains"))
        for name in expressions:
            statement, module = samples[name]
            checks.append((requests.new_rule(table, "plain", (statement,)), f"the {name} expression (module {module})"))
    failures = nftables.attempt([request for request, _ in checks], commits=False)
    if missing := dict.fromkeys(checks[index][1] for index in sorted(failures) if index >= 0):
        reason = os.strerror(failures[max(failures)])
        raise Unavailable(
            f"this kernel's nftables lacks {', '.join(missing)} ({reason}): load it, or use --proxy-mode iptables"
        )


def can_rewrite_packets(nftables: Nftables) -> bool:
    """Recent kernels refuse a rule that writes to a packet in any user namespace but the first."""
    table = Table(4, f"vipline-trial-{os.getpid()}")
    rewrite = Assign(values.TCP_ACKSEQ, values.Constant(datatypes.SEQUENCE_NUMBER, bytes(4)))
    setup = requests.new_table(table), requests.new_chain(table, Chain("plain"))
    return not nftables.attempt([*setup, requests.new_rule(table, "plain", (rewrite,))], commits=False)
