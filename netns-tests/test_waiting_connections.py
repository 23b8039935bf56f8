"""A TCP connection whose SYN went to the wrong place recovers when it sends the SYN again."""

import asyncio
import contextlib
import time

import pytest

from lab import traffic
from lab.network import V4, V6
from lab.proxy import IPTABLES_NFT, IPVS, NFTABLES
from support.manifests import endpoint, endpoint_slice, service
from support.waiting import eventually
from vipline.addresses import pack
from vipline.config.settings import Settings
from vipline.daemon.conntrack.cleaner import FlowCleaner
from vipline.daemon.sync.observer import SyncReport
from vipline.kernel.conntrack.entries import route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.model import Block, Change, Endpoint, FamilyRules, Frontend, FrontendKey, Kind, Ruleset

BOTH = V4, V6
# These are routed to a neighbour that ignores them.
DEAD = {V4: "10.250.0.1", V6: "fd00:250::1"}


def web(number, endpoints_of, **fields):
    name = f"web{number}"
    slices = [endpoint_slice(name, endpoints_of(at), family=4 if at is V4 else 6) for at in BOTH]
    return [service(name, *(f"{at.cluster}{number}" for at in BOTH), **fields), *slices]


def dead(at):
    return [DEAD[at]]


def alive(at):
    return [at.r]


def waiting_ids(lab, port):
    script = f"for f in ipv4 ipv6; do conntrack -L -f $f -p tcp --state SYN_SENT --orig-port-dst {port} -o id; done"
    return {line.split()[-1] for line in lab.sh(script).splitlines()}


def test_a_waiting_connection_gets_what_a_new_one_would(proxy):
    lab = proxy.lab
    proxy.serve(*web(1, dead, node_port=30080), *web(2, dead))
    desired = {}
    for at in BOTH:
        desired |= {
            ("client", at.cluster + "1", 80): at.r,  # Its endpoint is replaced.
            ("node", at.cluster + "1", 80): at.r,
            ("outside", at.node, 30080): at.r,
            ("client", at.cluster + "2", 80): traffic.REFUSED,  # Its last endpoint goes.
            ("client", at.external + "3", 80): at.r,  # It is older than its Service.
            ("client", at.cluster + "3", 80): at.r,
            ("client", at.cluster + "3", 81): traffic.REFUSED,
            ("client", at.cluster + "4", 80): traffic.REFUSED,
        }
        if proxy.mode == IPVS:  # It resets this masqueraded connection, if the SYN comes before the deletion.
            del desired["client", at.external + "3", 80]
    sockets = [lab.enter_context(traffic.dial(lab, *target, "tcp")) for target in desired]
    assert {answer.who for answer in traffic.exchange(sockets, 0.1)} == {traffic.SILENT}
    late = web(3, alive, externalIPs=[at.external + "3" for at in BOTH])
    proxy.serve(*web(1, alive, node_port=30080), *web(2, lambda _: []), *late, *web(4, lambda _: []))
    assert dict(zip(desired, (answer.who for answer in traffic.exchange(sockets, 40)), strict=True)) == desired


@pytest.mark.modes(NFTABLES, IPTABLES_NFT)
def test_a_connection_that_waited_while_we_were_down_recovers(lab, mode):
    proxy = lab.proxy(mode)
    proxy.write(*web(1, dead))
    proxy.start().kill()
    sockets = [lab.enter_context(traffic.dial(lab, "client", at.cluster + "1", 80, "tcp")) for at in BOTH]
    proxy.write(*web(1, alive))
    proxy.start()
    assert [answer.who for answer in traffic.exchange(sockets, 40)] == [V4.r, V6.r]


@pytest.mark.modes(NFTABLES)
def test_entries_to_a_draining_endpoint_to_other_hosts_and_with_an_answer_stay(proxy):
    lab = proxy.lab
    proxy.serve(*web(1, dead, port=81), *web(2, dead, port=82), *web(3, alive))
    opened = [lab.flow(at.cluster + "3", 80, "tcp") for at in BOTH]
    assert [flow() for flow in opened] == [V4.r, V6.r]
    with contextlib.ExitStack() as stack:
        for at in BOTH:
            for target in (at.cluster + "1", 81), (DEAD[at], 81), (at.cluster + "2", 82):
                stack.enter_context(traffic.dial(lab, "client", *target, "tcp"))
        eventually(lambda: (len(waiting_ids(lab, 81)), len(waiting_ids(lab, 82))), (4, 2))
    known = waiting_ids(lab, 81)
    draining = web(1, lambda at: [endpoint(DEAD[at], "draining"), at.s], port=81)
    proxy.serve(*draining, *web(2, alive, port=82), *web(3, lambda at: [at.s]))
    eventually(lambda: waiting_ids(lab, 82), set())
    assert waiting_ids(lab, 81) == known
    assert [flow() for flow in opened] == [V4.r, V6.r]


@pytest.mark.modes(NFTABLES)
def test_a_handshake_that_completes_after_the_dump_is_seen_and_flows_are_listed_with_their_states(proxy, at):
    lab, family = proxy.lab, 4 if at is V4 else 6
    key = FrontendKey(at.cluster + "1", "tcp", 83)
    proxy.serve(*web(1, alive, port=83))
    lab.sh("nft 'table inet deaf { chain in { type filter hook input priority 0; tcp dport 8080 drop; }; }'", "remote")
    sock = lab.enter_context(traffic.dial(lab, "client", key.address, 83, "tcp"))
    client = pack(at.client), sock.getsockname()[1]
    route = pack(key.address), 83, pack(at.r), 8080
    with lab.inside(), contextlib.closing(FlowTable()) as table:
        eventually(lambda: list(table.flows(family, "tcp", [key])), [(client, route, "SYN_SENT", False)])
        (entry,) = (it for it in list(table.waiting(family)) if route_of(it) == route)
        assert table.is_still_waiting(entry)
        lab.sh("nft delete table inet deaf", "remote")
        assert traffic.exchange([sock], 40)[0].who == at.r
        assert not table.is_still_waiting(entry)
        assert list(table.flows(family, "tcp", [key])) == [(client, route, "ESTABLISHED", True)]


def add_waiting(lab, address, port, target):
    lab.sh(
        f"conntrack -I -p tcp --state SYN_SENT -t 100 -s {V4.client} -d {address} --sport 5000 --dport {port}"
        f" -r {target} -q {V4.client} --reply-port-src 8080 --reply-port-dst {port}"
    )


def report(*ports, serving=(), before=None):
    def frontend(port, endpoints):
        return Frontend(
            FrontendKey("10.96.0.1", "tcp", port), Kind.CLUSTER_IP, "", "", *[Block.DROP] * 3, None, endpoints
        )

    changes = [Change(frontend(port, before), frontend(port, serving)) for port in ports if before]
    ruleset = Ruleset({4: FamilyRules()}, {it.key: it for it in (frontend(port, serving) for port in ports)})
    return SyncReport(ruleset, changes, {}, [], None, 0)


@contextlib.asynccontextmanager
async def cleaning(lab):
    cleaner = FlowCleaner(Settings(netns=lab.name()))
    running = asyncio.create_task(cleaner.run())
    yield cleaner
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled()


def test_a_rollout_costs_a_dump_a_second_and_an_entry_gets_a_second_to_be_answered(lab, monkeypatch):
    dumps, waiting = [], FlowTable.waiting
    monkeypatch.setattr(FlowTable, "waiting", lambda *it: dumps.append(time.monotonic()) or waiting(*it))
    add_waiting(lab, "10.96.0.1", 81, V4.r)

    async def scenario():
        async with cleaning(lab) as cleaner, asyncio.timeout(30):
            while len(dumps) < 3:
                cleaner.synced(report(81, before=(Endpoint(V4.r, 8080),)))
                await asyncio.sleep(0.01)
                assert waiting_ids(lab, 81) or time.monotonic() - dumps[0] > 0.9

    started = time.monotonic()
    asyncio.run(scenario())
    assert dumps[-1] - started > 1.9
    assert not waiting_ids(lab, 81)
