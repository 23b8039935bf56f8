"""The node has other programs' iptables and nftables rules, and those of the proxy that came before."""

import contextlib
import itertools
import re

import pytest

from lab import traffic
from lab.network import V4, V6
from lab.others import NATIVE_RULES, busy_firewall, iptables, leave_kube_proxy_rules
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, MODES, NFTABLES
from support.manifests import endpoint_slice, service, serving
from support.waiting import eventually

BOTH = V4, V6
VARIANTS = "nft", "legacy"
FABRIC = {V4: "192.168.60.2", V6: "fd00:60::2"}
FULL_SYNCS = 'kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}'
in_iptables_mode = pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)


def family_of(at):
    return 4 if at is V4 else 6


def web(pick):
    return [service("web", *(at.cluster + "1" for at in BOTH)), *(endpoint_slice("web", [pick(at)]) for at in BOTH)]


def reached(lab, last="1"):
    return [lab.reached(at.cluster + last, times=2) for at in BOTH]


@contextlib.contextmanager
def rules(lab, variant, at, *lines):
    """Each line is a table, a chain and a rule. It is appended while the block runs."""

    def run(verb):
        command, parts = iptables(lab, variant, family_of(at)), (line.split(" ", 1) for line in lines)
        lab.sh("\n".join(f"{command} -t {table} {verb} {rule}" for table, rule in parts))

    run("-A")
    try:
        yield
    finally:
        run("-D")


def is_masqueraded_by_the_shared_chain(lab, variant, at):
    with rules(lab, variant, at, f"nat PREROUTING -d {at.s} -j KUBE-MARK-MASQ"):
        return {answer.peer for answer in lab.ask(at.s, 8080, times=1)} == {FABRIC[at]}


@pytest.mark.modes(IPTABLES_NFT)
@pytest.mark.parametrize("when", ["before", "after"])
def test_native_rules_in_the_iptables_tables_disturb_nothing_and_stay(lab, mode, when):
    proxy = lab.proxy(mode)
    if when == "after":
        proxy.start()
    lab.sh("nft -f -", stdin=NATIVE_RULES)
    theirs = lab.kernel_state()
    assert "incompatible" in lab.sh("iptables-nft-save 2>&1 || echo incompatible")
    if when == "before":
        proxy.start()
    proxy.serve(*web(lambda at: at.r))
    assert reached(lab) == [{V4.r}, {V6.r}]
    lab.sh("nft flush chain ip nat VIPLINE-SERVICES")
    eventually(lambda: reached(lab), [{V4.r}, {V6.r}])
    proxy.stop()
    proxy.write(*web(lambda at: at.s))
    proxy.start()
    assert reached(lab) == [{V4.s}, {V6.s}]
    assert proxy.agrees()
    proxy.stop()
    assert proxy.command("cleanup").returncode == 0
    left = lab.kernel_state()
    assert left == theirs if when == "before" else "VIPLINE" not in left and left.count("vpn0") == theirs.count("vpn0")


@pytest.mark.modes(*MODES)
def test_a_migration_removes_kube_proxys_rules_beside_native_ones_and_keeps_its_mark_chain_working(lab, mode):
    places = list(itertools.product(VARIANTS, BOTH))
    for variant, at in places:
        leave_kube_proxy_rules(lab, variant, {at.cluster + "1": [at.r], at.cluster + "2": [at.r]}, mark=0x20)
    assert reached(lab, "2") == [{V4.r}, {V6.r}]
    lab.sh("nft -f -", stdin=NATIVE_RULES)
    proxy = lab.proxy(mode)
    proxy.write(*web(lambda at: at.s))
    proxy.start()
    # In its own variant, iptables mode takes the nat table's KUBE-SERVICES over.
    counts = ["8", "8", "9", "9"] if mode.variant else ["9"] * 4
    eventually(lambda: sorted(re.findall("removed kube-proxy's ([0-9]+) IPv", proxy.log())), counts, seconds=30)
    state = lab.kernel_state()
    kept = {"KUBE-FIREWALL", "KUBE-MARK-MASQ", *["KUBE-SERVICES"] * bool(mode.variant)}
    assert set(re.findall(r"KUBE-[A-Z-]+", state)) == kept
    assert "kubernetes service portals" not in state
    assert state.count("vpn0") == NATIVE_RULES.count("vpn0")
    assert reached(lab) == [{V4.s}, {V6.s}]
    # iptables itself cannot add a rule beside native ones.
    lab.sh("nft 'add rule ip nat PREROUTING ip daddr 10.244.2.33 jump KUBE-MARK-MASQ;"
           " add rule ip6 nat PREROUTING ip6 daddr fd00:244:2::33 jump KUBE-MARK-MASQ'")  # fmt: skip
    for at, marked in (V4, "10.244.2.33"), (V6, "fd00:244:2::33"):
        assert {answer.peer for answer in lab.ask(marked, 8080, times=1)} == {FABRIC[at]}
        assert is_masqueraded_by_the_shared_chain(lab, "legacy", at)


@in_iptables_mode
def test_the_mark_chain_works_after_leaving_iptables_mode_though_nobody_uses_it_yet(lab, mode):
    assert lab.proxy(mode, "--iptables-masquerade-bit=5").command("run", "--once").returncode == 0
    proxy = lab.proxy(NFTABLES).start()
    assert "VIPLINE-" not in lab.kernel_state()
    assert f"IPv6 chains in iptables-{mode.variant}" in proxy.log()
    assert [is_masqueraded_by_the_shared_chain(lab, mode.variant, at) for at in BOTH] == [True, True]


@in_iptables_mode
def test_cleanup_leaves_a_mark_chain_that_somebody_else_made(lab, mode):
    lab.sh(f"{iptables(lab, mode.variant)} -t nat -N KUBE-MARK-MASQ")
    proxy = lab.proxy(mode)
    for command in ["run", "--once"], ["run", "--once"], ["cleanup"]:
        assert proxy.command(*command).returncode == 0
    has_chain = ["KUBE-MARK-MASQ" in lab.sh(iptables(lab, mode.variant, family, "-save")) for family in (4, 6)]
    assert has_chain == [True, False]


@in_iptables_mode
def test_a_firewall_that_never_rests_holds_nothing_up_and_causes_no_read(lab, mode):
    crowd = [
        obj
        for n in range(1500)
        for obj in serving(
            f"s{n}", f"10.97.{n >> 8}.{n & 255}", [f"10.128.0.{k}" for k in range(1, 6)], protocols=["TCP"]
        )
    ]
    leave_kube_proxy_rules(lab, mode.variant, {f"10.97.{n >> 8}.{n & 255}": [V4.r] for n in range(600)}, flush=True)
    proxy = lab.proxy(mode)
    proxy.write(*crowd)
    with busy_firewall(lab, mode.variant, per_second=20):
        proxy.start()
        for pick in (lambda at: at.r), (lambda at: at.s):
            proxy.serve(*crowd, *web(pick))
            assert reached(lab) == [{pick(V4)}, {pick(V6)}]
        eventually(lambda: "removed kube-proxy's" in proxy.log())
        assert (lab.metric(FULL_SYNCS), "failed" in proxy.log()) == (1, False)
        proxy.kill()
        proxy.start()
        assert lab.metric('kubeproxy_sync_proxy_rules_iptables_last{ip_family="IPv4",table="nat"}') == 0
        proxy.kill()
        assert proxy.command("cleanup").returncode == 0
    assert not re.search("VIPLINE|KUBE-S", lab.kernel_state())


def test_later_nat_rules_see_what_we_do_not_translate(proxy, at):
    """As those of a host port or a mesh do. The Services have no endpoint, none here, and none for this client."""
    lab, here = proxy.lab, {"ingress": [at.node]}
    proxy.serve(
        *serving("empty", at.cluster + "1", [], port=81, **here),
        *serving("remote", at.cluster + "2", [at.r], port=82, externalTrafficPolicy="Local", **here),
        *serving("closed", at.cluster + "3", [at.r], port=83, loadBalancerSourceRanges=["junk"], **here),
    )
    pod = f"{at.b}:8080" if at is V4 else f"[{at.b}]:8080"
    host_ports = f"nat PREROUTING -p tcp --dport 81:83 -m addrtype --dst-type LOCAL -j DNAT --to-destination {pod}"
    with rules(lab, proxy.mode.variant or "nft", at, host_ports):
        assert [lab.reached(at.node, port, origin="outside", times=1) for port in (81, 82, 83)] == [{at.b}] * 3
    assert lab.reached(at.node, 81, origin="outside", times=1) == {traffic.REFUSED}


def test_a_cluster_ip_that_is_bound_here_keeps_its_other_ports_tracked_or_not(proxy, at):
    lab, address = proxy.lab, at.cluster + "10"
    proxy.serve(*serving("names", address, [at.r]))
    assert lab.reached(address, 8081, times=1) == {traffic.REFUSED}
    untracked = [
        f"raw {hook} -p {protocol} {match} 8080 -j NOTRACK"
        for protocol in ("tcp", "udp")
        for hook in ("PREROUTING", "OUTPUT")
        for match in (f"-d {address} --dport", f"-s {address} --sport")
    ]
    lab.sh(f"ip address add {address} dev lo")
    try:
        with rules(lab, "nft", at, *untracked):
            eventually(lambda: lab.reached(address, 8081, times=1), {address})
            for origin, protocol in itertools.product(("client", "node"), ("tcp", "udp")):
                found = [lab.reached(address, port, protocol, origin, times=1) for port in (8080, 8081, 80)]
                assert found == [{address}, {address}, {at.r}], (origin, protocol)
    finally:
        lab.sh(f"ip address del {address}/{32 if at is V4 else 128} dev lo")


@in_iptables_mode
def test_a_saved_copy_loaded_over_the_live_rules_leaves_no_duplicates(lab, mode):
    proxy, variant = lab.proxy(mode).start(), mode.variant
    proxy.serve(*web(lambda at: at.r))
    saves, restores = (
        [iptables(lab, variant, family, suffix) for family in (4, 6)] for suffix in ("-save", "-restore")
    )

    def listed():
        return [re.findall("^-A.*", lab.sh(save), re.MULTILINE) for save in saves]

    before = listed()
    with proxy.paused():
        for save, restore in zip(saves, restores, strict=True):
            lab.sh(f"{restore} --noflush", stdin=lab.sh(save))
        assert listed()[1].count("-A PREROUTING -j VIPLINE-SERVICES") == 2
    eventually(listed, before)
    assert reached(lab) == [{V4.r}, {V6.r}]


@in_iptables_mode
def test_kube_proxy_wins_over_our_leftovers_and_no_stale_block_stops_it(lab, mode):
    proxy, objects, served = lab.proxy(mode), [], []
    for at in BOTH:
        name = f"v{family_of(at)}"
        objects += serving(f"moved-{name}", at.cluster + "1", [at.r]) + serving(f"empty-{name}", at.cluster + "2", [])
        objects += serving(f"local-{name}", at.cluster + "3", [at.r], internalTrafficPolicy="Local")
        objects += serving(f"port-{name}", at.cluster + "4", [at.r], port=81)
        served += [(at, at.cluster + last) for last in "1234"]
    proxy.write(*objects)
    assert proxy.command("run", "--once").returncode == 0

    def answers():
        return {
            lab.reached(address, origin=origin, times=1).pop() for _, address in served for origin in ("client", "node")
        }

    # This is how its nftables mode hooks in, and then its iptables mode.
    for at, ip in (V4, "ip"), (V6, "ip6"):
        endpoint = at.b if at is V4 else f"[{at.b}]"
        rule = f"{ip} daddr {at.cluster}1-{at.cluster}4 tcp dport 80 dnat to {endpoint}:8080"
        chains = (
            f"chain nat-{hook} {{ type nat hook {hook} priority -100; {rule}; }};" for hook in ("prerouting", "output")
        )
        lab.sh(f"nft 'table {ip} kube-proxy {{ {' '.join(chains)} }}'")
    assert answers() == {V4.b, V6.b}
    lab.sh("nft 'delete table ip kube-proxy; delete table ip6 kube-proxy'")
    for at in BOTH:
        leave_kube_proxy_rules(lab, mode.variant, {address: [at.a] for family, address in served if family is at})
    assert answers() == {V4.a, V6.a}
