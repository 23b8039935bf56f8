"""How each variant is read and written, with other versions of iptables as the judges. It runs in this process."""

import os
import re
import shlex
import socket
import time

import pytest

from lab import debian
from lab.network import V4, V6
from lab.others import iptables, leave_kube_proxy_rules
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT
from support.clusters import every_shape
from support.manifests import serving
from support.tracking import settings, tracked
from vipline.backend import WriteFailed
from vipline.capabilities import Capabilities
from vipline_backends.iptables import IptablesBackend
from vipline_backends.iptables.legacy import programs
from vipline_backends.iptables.legacy.tables import LegacyTables
from vipline_backends.iptables.nft import tables as nft_tables
from vipline_backends.iptables.nft.tables import NftTables

pytestmark = pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)
BY_INTERFACE = {"detect_local_mode": "InterfaceNamePrefix", "pod_interface_name_prefix": "pod-"}


@pytest.fixture
def backend(lab, mode, monkeypatch):
    monkeypatch.setenv("XTABLES_LOCKFILE", str(lab.directory / "xtables.lock"))
    made = IptablesBackend(settings(iptables_variant=mode.variant))
    lab.callback(made.stop)
    return made


def ruleset_of(*objects, **fields):
    return tracked(*objects, capabilities=Capabilities(offers_loopback_node_ports=True), **fields).ruleset


def sync(lab, backend, ruleset):
    """Returns the lines that were written."""
    with lab.inside():
        plan = backend.plan(ruleset, backend.read())
        backend.apply(plan)
    return [line.text for line in plan.lines()]


def put_first_in_path(monkeypatch, directory, scripts):
    for name, text in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{text}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


def use_iptables_1_8_7(monkeypatch, directory, variant):
    root = debian.unpacked("bullseye", "iptables")
    run = shlex.join(debian.command(root, f"usr/sbin/xtables-{variant}-multi"))
    start = f"XTABLES_LIBDIR={next(root.glob('usr/lib/*/xtables'))} exec {run}"
    names = ((program, verb) for program in ("iptables", "ip6tables") for verb in ("save", "restore"))
    put_first_in_path(
        monkeypatch, directory, {f"{it}-{variant}-{verb}": f'{start} {it}-{verb} "$@"' for it, verb in names}
    )


@pytest.mark.parametrize(("is_old", "fields"), [(False, BY_INTERFACE), (True, {})], ids=["installed", "1.8.7"])
def test_iptables_lists_what_we_write_and_we_read_what_it_loads(lab, mode, backend, monkeypatch, is_old, fields):
    if is_old:
        use_iptables_1_8_7(monkeypatch, lab.directory, mode.variant)
        assert "1.8.7" in lab.sh(f"iptables-{mode.variant}-save --version")
    ruleset = ruleset_of(
        *every_shape(), *serving("web", "10.96.1.1", [V4.r]), *serving("six", "fd00:96::1:1", [V6.r]), **fields
    )
    with lab.inside():
        backend.check()
    sync(lab, backend, ruleset)
    for family, part in zip((4, 6), backend.render(ruleset), strict=False):
        desired = [line.replace("-I", "-A", 1) if line[:2] == "-I" else line for line in part.text.split("\n")]
        if is_old and mode.variant == "nft":
            desired = list(map(without_the_port_of_a_cluster_ip, desired))
        listed = lab.sh(iptables(lab, mode.variant, family, "-save")).split("\n")
        # iptables-nft 1.8.7 ends a rule that has no target with a space.
        assert sorted(it.rstrip() for it in listed if it[:2] == "-A") == sorted(it for it in desired if it[:2] == "-A")
        # Without --noflush, this replaces the tables.
        lab.sh(iptables(lab, mode.variant, family, "-restore"), stdin=part.text)
    assert sync(lab, backend, ruleset) == []
    assert lab.reached("10.96.1.1") | lab.reached("fd00:96::1:1") == {V4.r, V6.r}


def without_the_port_of_a_cluster_ip(line):
    """iptables-nft 1.8.7 does not list the native test of a port."""
    if " -d " in line and "-j DNAT" in line:
        return re.sub(r" -m (tcp|udp) --dport \d+", "", line)
    return line


@pytest.mark.modes(IPTABLES_NFT)
def test_a_strange_rule_in_our_chain_is_named_and_removed(lab, backend):
    ruleset = ruleset_of()
    sync(lab, backend, ruleset)
    lab.sh("""
        nft 'add rule ip filter VIPLINE-OUTPUT ip saddr 1.1.1.1 ip daddr 2.2.2.2 fib daddr type local meta mark set 1'
        nft 'add rule ip filter VIPLINE-OUTPUT tcp dport { 1, 2 } ip dscp 3 counter'
        iptables-nft -t nat -A VIPLINE-LOCAL -p tcp -j DNAT --to-destination 10.0.0.1:80 --persistent
    """)
    lines = sync(lab, backend, ruleset)
    assert (len(lines), lines[-1]) == (3, "iptables -t nat -A VIPLINE-LOCAL -p tcp -j DNAT [other options]")
    assert sync(lab, backend, ruleset) == []


@pytest.mark.modes(IPTABLES_NFT)
def test_a_write_that_is_cut_into_transactions_serves_after_each_of_them(lab, backend, monkeypatch):
    def cluster(addresses, **fields):
        sticky = serving("sticky", "10.96.0.2", [f"10.244.2.{n}" for n in range(40, 70)], sessionAffinity="ClientIP")
        return ruleset_of(*sticky, *serving("web", "10.96.0.1", addresses, ingress=["203.0.113.1"], **fields))

    def commit_and_look(self, batch):
        commit(self, batch)
        seen.append(set().union(*(lab.reached(it, times=2) for it in ("10.96.0.1", "203.0.113.1", "10.96.0.2"))))

    sync(lab, backend, cluster([V4.r]))
    commit, seen, desired = NftTables._commit, [], {V4.r} | lab.reached("10.96.0.2", times=1)
    monkeypatch.setattr(nft_tables, "_BATCH_BYTES", 1)
    monkeypatch.setattr(NftTables, "_commit", commit_and_look)
    for fields in {"sessionAffinity": "ClientIP"}, {}:
        sync(lab, backend, cluster([V4.r], **fields))
    assert len(seen) > 10
    assert seen == [desired] * len(seen)


@pytest.mark.modes(IPTABLES_NFT)
def test_a_chain_that_outgrows_the_socket_is_written_whole(lab, backend):
    addresses = {f"10.128.{n >> 8}.{n & 255}" for n in range(1, 600)}
    sync(lab, backend, ruleset_of())
    backend._tables._nftables.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
    sync(lab, backend, ruleset_of(*serving("big", "10.96.0.1", sorted(addresses))))
    assert lab.reached("10.96.0.1") <= addresses


@pytest.mark.modes(IPTABLES_LEGACY)
@pytest.mark.parametrize("verb", ["save", "restore"])
def test_a_program_that_hangs_is_killed_and_named(lab, backend, monkeypatch, verb):
    sync(lab, backend, ruleset_of())
    with monkeypatch.context() as patch:
        put_first_in_path(patch, lab.directory, {f"iptables-legacy-{verb}": "exec sleep 600"})
        patch.setattr(programs, "TIMEOUT_SECONDS", 1)
        started = time.monotonic()
        with pytest.raises(WriteFailed, match=f"iptables-legacy-{verb} did not finish within 1 s, and was killed"):
            sync(lab, backend, ruleset_of(*serving("web", "10.96.0.1", [V4.r])))
        assert time.monotonic() - started < 60
    sync(lab, backend, ruleset_of(*serving("web", "10.96.0.1", [V4.r])))
    assert lab.reached("10.96.0.1") == {V4.r}


def test_removable_counts_what_each_removal_would_find_and_writes_nothing(lab, mode, backend):
    def removable():
        with lab.inside():
            return [list(backend.removable(removal)) for removal in ("kube-proxy", "cleanup", "leftovers")]

    other, pristine = "legacy" if mode.variant == "nft" else "nft", lab.kernel_state()
    assert removable() == [[], [], []]
    assert lab.kernel_state() == pristine
    lab.sh(f"{iptables(lab, mode.variant, 6)} -t nat -N KUBE-SERVICES; {iptables(lab, other)} -N KUBE-FIREWALL")
    lab.sh(f"{iptables(lab, other)} -N VIPLINE-ONE; {iptables(lab, other)} -t nat -N VIPLINE-TWO")
    ours = [f"vipline's 2 IPv4 chains in iptables-{other}, such as VIPLINE-ONE"]
    assert removable() == [[f"kube-proxy's 1 IPv6 chain in iptables-{mode.variant}, such as KUBE-SERVICES"], ours, ours]
    with lab.inside():
        backend.remove_kube_proxy()
        backend.remove_leftovers()
    assert removable() == [[], [], []]


@pytest.mark.modes(IPTABLES_NFT)
def test_kube_proxy_is_unhooked_everywhere_though_deleting_fails_and_others_jumps_block_nothing(
    lab, backend, monkeypatch
):
    def fail(*_, **__):
        raise WriteFailed("too slow")

    for variant in "nft", "legacy":
        for at in V4, V6:
            leave_kube_proxy_rules(lab, variant, {at.cluster + "1": [at.r]})
        lab.sh(f"{iptables(lab, variant)} -t nat -N THEIRS; {iptables(lab, variant)} -t nat -A THEIRS -j KUBE-SERVICES")
    with monkeypatch.context() as patch, lab.inside():
        patch.setattr(NftTables, "delete", fail)
        patch.setattr(LegacyTables, "delete", fail)
        with pytest.raises(WriteFailed, match="too slow"):
            backend.remove_kube_proxy()
    assert "KUBE-SEP" in lab.kernel_state()
    assert not {V4.r, V6.r} & (lab.reached(V4.cluster + "1", times=1) | lab.reached(V6.cluster + "1", times=1))
    with lab.inside():
        backend.remove_kube_proxy()
        assert backend.removable("kube-proxy") == [
            f"kube-proxy's 1 IPv4 chain in iptables-{it}, such as KUBE-SERVICES" for it in ("nft", "legacy")
        ]
    assert "10.96.0.1" not in lab.kernel_state()
