"""Whether the conntrack table has room."""

import socket
from collections import Counter

from vipline.kernel.conntrack.entries import NFGENMSG
from vipline.kernel.netlink import NETLINK_NETFILTER, NLM_F_DUMP, Netlink, each_attribute
from vipline.kernel.sysctl import read_sysctl
from vipline.report.diagnosis import Finding, Note, Results

_IPCTNL_MSG_CT_GET_STATS_CPU = 0x104
_CTA_STATS_INSERT_FAILED = 9
_CTA_STATS_DROP = 10
_CTA_STATS_EARLY_DROP = 11
_NEARLY_FULL = 0.9
_MAX = "net.netfilter.nf_conntrack_max"


def conntrack_drops() -> int:
    """The packets and flows that were dropped for lack of room. A lost race of two packets also counts as a drop."""
    totals: Counter[int] = Counter()
    with Netlink(NETLINK_NETFILTER) as netlink:
        for cpu in netlink.request(_IPCTNL_MSG_CT_GET_STATS_CPU, NLM_F_DUMP, NFGENMSG.pack(socket.AF_UNSPEC)):
            totals.update({kind: int.from_bytes(value) for kind, value in each_attribute(cpu, NFGENMSG.size)})
    return totals[_CTA_STATS_EARLY_DROP] + max(0, totals[_CTA_STATS_DROP] - totals[_CTA_STATS_INSERT_FAILED])


def check_capacity(drops_before: int) -> Results:
    count = read_sysctl("net.netfilter.nf_conntrack_count")
    limit = read_sysctl(_MAX)
    if count is None or limit is None:
        yield Note("conntrack", "the size of the conntrack table cannot be read")
    else:
        yield from judge_capacity(count, limit, drops_before, conntrack_drops())


def judge_capacity(count: int, limit: int, drops_before: int, drops: int) -> Results:
    evidence = [f"nf_conntrack_count is {count:,}, and nf_conntrack_max is {limit:,}."]
    evidence += [f"It has dropped {drops:,} packet(s) or flow(s) since boot."] if drops else []
    fix = f"sysctl -w {_MAX}={2 * limit}  # and raise --conntrack-min, or the next start undoes it"
    if drops > drops_before:
        yield Finding("conntrack", "The conntrack table is dropping new connections", evidence, fix)
    elif limit and count >= _NEARLY_FULL * limit:
        yield Finding("conntrack", f"The conntrack table is {count / limit:.0%} full", evidence, fix)
    elif drops:
        yield Note("conntrack", f"conntrack has dropped {drops:,} packet(s) or flow(s) since boot, but has room now")
