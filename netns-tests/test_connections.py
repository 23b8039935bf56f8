"""`vipline connections --by client`: who talks to a Service, and what fails."""

import json
import signal
import socket
import struct
import subprocess

import pytest

from lab import traffic
from lab.background import repeating
from lab.network import V4
from lab.proxy import NFTABLES, USERSPACE
from support.manifests import endpoint_slice, pod_endpoint, service, serving
from support.waiting import eventually
from vipline.config.load import load_settings
from vipline.diagnose.connections import report_connections
from vipline.diagnose.traffic import flows
from vipline.diagnose.traffic.watch import TrafficWatch
from vipline.subject import ask_running_proxy


@pytest.fixture
def watch(monkeypatch):
    """Makes a report in this process. The clients act just after it has started to listen."""
    finish = TrafficWatch.finish

    def report(proxy, name, clients):
        monkeypatch.setattr(TrafficWatch, "finish", lambda self, seconds: (clients(), finish(self, seconds))[1])
        subject = ask_running_proxy(load_settings({"--netns": proxy.lab.name()}, "nftables")[0])
        return report_connections(subject, name, "client" if name else "service", 0.2)

    return report


def reset(lab, address, port=80):
    with traffic.dial(lab, "client", address, port, "tcp") as sock:
        traffic.exchange([sock])
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def test_open_short_refused_unanswered_and_reset_connections_are_counted(proxy, at, watch):
    lab, address = proxy.lab, f"{at.cluster}91"
    nowhere = "10.244.9.9" if at is V4 else "fd00:244:9::9"
    ports = {"good": (80, at.r, 8080), "closed": (81, at.s, 9), "lost": (82, nowhere, 8080)}
    db = service("db", address)
    db["spec"]["ports"] = [{"name": name, "port": port} for name, (port, _, _) in ports.items()]
    slices = [
        endpoint_slice("db", [pod_endpoint(name, target)], name=name) | {"ports": [{"name": name, "port": port}]}
        for name, (_, target, port) in ports.items()
    ]
    proxy.serve(db, *slices)
    open_sockets = [traffic.dial(lab, origin, address, 80, "tcp") for origin in ("client", "client", "outside")]
    traffic.exchange(open_sockets)

    def clients():
        lab.ask(address, times=5)
        lab.ask(address, 81, times=3)
        reset(lab, address)
        lab.ask(address, 82, times=2)

    report = watch(proxy, "default/db", clients)
    for sock in open_sockets:
        sock.close()
    rows = {(client.client, client.pod): client for client in report.clients}
    is_relayed = proxy.mode == USERSPACE
    good, connector = (None, "(relay)") if is_relayed else ("good", at.client)
    assert rows[at.outside, good].open == 1
    if is_relayed:  # The relay accepts every client, and resets those whose endpoint fails.
        assert (rows[at.client, None].open >= 2, rows[at.client, None].reset >= 4) == (True, True)
    else:
        assert (rows[at.client, good].open, rows[at.client, good].reset) == (2, 1)
    assert (rows[connector, "good"].refused, rows[connector, "good"].unanswered) == (0, 0)
    counted = round(rows[connector, "good"].new_per_second * report.seconds), rows[connector, "closed"].refused
    if is_relayed:  # The proxy's own probes look like the relay's connections.
        assert (counted[0] >= 6, counted[1] >= 3) == (True, True)
    else:
        assert counted == (6, 3)
    assert rows[connector, "lost"].unanswered >= 2
    assert report.warnings == []


def test_what_our_rules_stop_is_listed_with_the_reason(proxy, at, watch):
    lab, balancer, empty = proxy.lab, f"{at.balancer}92", f"{at.cluster}93"
    ranges = {"loadBalancerSourceRanges": ["172.31.0.0/16", "fd00:31::/64"], "internalTrafficPolicy": "Local"}
    proxy.serve(*serving("db", f"{at.cluster}92", [at.r], ingress=[balancer], **ranges), *serving("empty", empty, []))

    def clients():
        targets = [("outside", balancer, 80, "tcp"), ("client", f"{at.cluster}92", 80, "udp")] * 2
        targets += [("client", f"{at.cluster}92", 99, "tcp"), *[("client", empty, 80, "tcp")] * 7]
        sockets = [traffic.dial(lab, *target) for target in targets]
        traffic.exchange(sockets, 0.1)
        for sock in sockets:
            sock.close()

    assert {
        (blocked.client, blocked.action, blocked.reason, blocked.connections)
        for blocked in watch(proxy, "default/db", clients).blocked
    } == {
        (at.outside, "drop", "outside loadBalancerSourceRanges", 2),
        (at.client, "drop", "internalTrafficPolicy: Local, and no endpoint on this node", 2),
        (at.client, "reject", "the Service has no such port", 1),
    }
    services = watch(proxy, None, clients).services
    assert [(entry.service, entry.blocked) for entry in services] == [("default/empty", 7), ("default/db", 5)]


def test_clients_past_the_limit_are_counted_together(lab, watch, monkeypatch):
    monkeypatch.setattr(flows, "_MAX_GROUPS", 3)
    proxy = lab.proxy(NFTABLES).start()
    proxy.serve(*serving("db", "10.96.0.1", [V4.r]))
    lab.sh("ip route add local 172.20.0.0/24 dev lo", "outside")
    sockets = [traffic.dial(lab, "outside", "10.96.0.1", 80, "tcp", f"172.20.0.{n}") for n in range(1, 11)]
    traffic.exchange(list(map(lab.enter_context, sockets)))
    rows = watch(proxy, "default/db", lambda: None).clients
    assert [(row.client == "other clients", row.open) for row in rows] == [(True, 7), *[(False, 1)] * 3]


def test_watch_goes_on_with_one_line_of_json_for_each_report(lab):
    proxy = lab.proxy(NFTABLES).start()
    proxy.serve(*serving("db", "10.96.0.1", [V4.r]))
    flags = "--by=client", "--watch", "--seconds=1", "-o", "json", f"--netns={lab.name()}"
    process = lab.spawn(*proxy.program, "connections", "db", *flags, stdout=subprocess.PIPE)
    with process.stdout, repeating(lambda: lab.ask("10.96.0.1", times=1), 0.1):
        reports = [json.loads(process.stdout.readline()) for _ in range(2)]
        process.send_signal(signal.SIGINT)
        eventually(process.poll, 128 + signal.SIGINT)
    for report in reports:
        assert {"service", "source", "flows", "endpoints", "runningProxy"} <= report.keys()
        assert [(client["client"], client["newPerSecond"] > 0) for client in report["clients"]] == [(V4.client, True)]
