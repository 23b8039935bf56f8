"""A node that is really cut off. Only the Service of the open connections asks for more than the default."""

import json
import subprocess
import time
from pathlib import Path

import pytest

import workload
from testbed import DNS_ADDRESS, NODES
from testbed.processes import TIMEOUT_SECONDS, retry, run
from workload import WEB, apply, ask, patiently, service

pytestmark = pytest.mark.timeout(900)
EVICTING = "10.96.0.84"
DEAD = NODES[-1].name


def attempts_around_a_death():
    """Their times count from the death."""
    script = Path(workload.__file__).with_name("timed_client.py").read_text()
    command = "kubectl", "exec", "client-node1", "--", "python3", "-c", script, DNS_ADDRESS, WEB, EVICTING, "38"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline() == "begun\n"
        time.sleep(2)
        run("ip", "link", "set", DEAD, "nomaster")
        death = time.time()
        try:
            attempts = json.loads(client.communicate(timeout=TIMEOUT_SECONDS)[0])
        finally:
            run("ip", "link", "set", DEAD, "master", "lan")
    return [attempt | {"start": attempt["start"] - death, "end": attempt["end"] - death} for attempt in attempts]


def test_a_dead_node_costs_seconds():
    evicting = service("evicting", EVICTING, "web")
    evicting["metadata"]["annotations"] = {"vipline/health-check": "passive"}
    apply(evicting)
    patiently(lambda: bool(ask(EVICTING, origin="client-node1")))
    attempts = attempts_around_a_death()
    run("kubectl", "delete", "service", "evicting")
    failed = {kind: [] for kind in ("connect", "look_up", "keep_alive")}
    for attempt in attempts:
        failed[attempt["kind"]] += [attempt] * bool(attempt["error"])
    for kind, failures in failed.items():
        last = max([(failure["end" if kind == "keep_alive" else "start"]) for failure in failures], default=0)
        print(
            f"{kind}: {len(failures)} of {sum(it['kind'] == kind for it in attempts)} failed, the last at {last:.1f} s"
        )
    slowest = max(attempt["end"] - attempt["start"] for attempt in attempts if attempt["kind"] == "connect")
    print(f"The slowest connection took {slowest:.1f} s")

    # One that had connected in the instant before the death is an open connection.
    assert [attempt for attempt in failed["connect"] if attempt["start"] > 0] == []
    assert failed["look_up"]
    assert [attempt for attempt in failed["look_up"] if attempt["start"] > 4] == []
    assert {attempt["error"] for attempt in failed["keep_alive"]} == {"ConnectionResetError"}
    assert max(attempt["end"] for attempt in failed["keep_alive"]) < 20
    assert len(failed["keep_alive"]) < 30
    assert run("kubectl", "describe", "node", DEAD).count("NodeSilent") == 1

    retry("kubectl", "wait", "--for=condition=Ready", "--timeout=10s", "nodes", "--all")
    for node in NODES:
        patiently(lambda node=node: ask(WEB, origin=node.name)[:1], [f"web-{DEAD}"])
        # The unanswered flows of that time would be evidence against a healthy endpoint in the next test.
        run(f"on-{node.name}", "sh", "-c", "conntrack -D -p tcp --state SYN_SENT || true")
