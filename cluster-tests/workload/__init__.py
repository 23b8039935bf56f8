"""What runs in the cluster while its proxy is replaced: servers, and on each node a client that counts failures."""

import contextlib
import itertools
import json
import socket
from pathlib import Path

from support.waiting import eventually
from testbed import DNS_ADDRESS, NODES, images, in_each_family
from testbed.processes import TIMEOUT_SECONDS, retry, run

WEB, HOST_PORT = "10.96.0.80", 8888
WEB_ADDRESSES = in_each_family(WEB, "fd00:96::80")


def patiently(look, desired=True):
    eventually(look, desired, seconds=TIMEOUT_SECONDS)


def get(*words):
    return json.loads(run("kubectl", "get", "--output=json", *words))


def apply(*objects):
    run("kubectl", "apply", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def pod(name, app, node, script="server.py", *arguments, **fields):
    source = Path(__file__).with_name(script).read_text()
    container = {"name": app, "image": images.TOOLBOX, "command": ["python3", "-c", source, *arguments], **fields}
    spec = {"nodeName": node, "containers": [container], "terminationGracePeriodSeconds": 1}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": app}}, "spec": spec}


def service(name, address, app, node_port=None, **fields):
    port = {"port": 80, "targetPort": 8080, "nodePort": node_port}
    spec = {"clusterIP": address, "selector": {"app": app}, "ports": [port], **fields}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def address_of(name):
    return get("pod", name)["status"]["podIP"]


_ASK = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 2) as connection:
    connection.settimeout(10)
    connection.sendall(b"\\n")
    print(connection.recv(200).decode())
"""


def ask(address, port=80, origin=None):
    """Returns the Pod that answers and the client's address as it sees that, or nothing.

    `origin` is a Pod or a node. Without one, the connection comes from outside the cluster.
    """
    is_node = origin in [node.name for node in NODES]
    enter = [f"on-{origin}"] if is_node else ["kubectl", "exec", origin, "--"] if origin else []
    with contextlib.suppress(RuntimeError):
        return run(*enter, "python3", "-ISc", _ASK, address, port).split()
    return []


class Workload:
    def __init__(self):
        retry("kubectl", "get", "serviceaccount", "default")
        # A host port makes the portmap plug-in add a nat table, whose place among the others matters.
        ports = [{"containerPort": 8080, "hostPort": HOST_PORT}]
        servers = [pod(f"web-{node.name}", "web", node.name, ports=ports) for node in NODES]
        clients = [
            pod(f"client-{node.name}", "client", node.name, "client.py", DNS_ADDRESS, *WEB_ADDRESSES) for node in NODES
        ]
        apply(service("web", WEB, "web", clusterIPs=WEB_ADDRESSES, ipFamilyPolicy="PreferDualStack"), *servers)
        for address, node, server in itertools.product(WEB_ADDRESSES, NODES, servers):
            patiently(lambda question=(address, 80, node.name): ask(*question)[:1], [server["metadata"]["name"]])
        apply(*clients)
        retry("kubectl", "wait", "--for=condition=Ready", "--timeout=10s", "pods", "--all")
        self._clients = {node.name: address_of(f"client-{node.name}") for node in NODES}
        self._moves = 0
        patiently(self._are_listening)

    def _are_listening(self):
        with contextlib.suppress(ConnectionRefusedError):
            return bool(self._counts())

    def _counts(self):
        counts = {}
        for node, address in self._clients.items():
            with socket.create_connection((address, 8080), TIMEOUT_SECONDS) as client, client.makefile() as answer:
                counts |= {(node, kind): count for kind, count in json.load(answer).items()}
        return counts

    def await_answers(self):
        """Returns the counts once every stream has had new answers, so that no earlier attempt is still pending."""
        before = self._counts()
        patiently(
            lambda: all(counts["answered"] > before[key]["answered"] + 5 for key, counts in self._counts().items())
        )
        return self._counts()

    @contextlib.contextmanager
    def counting(self):
        """The dictionary that it yields gets the failures of each node and kind of stream when the block ends."""
        before, failures = self.await_answers(), {}
        yield failures
        after = self.await_answers()
        failures |= {
            key: new for key, counts in after.items() if (new := counts["failures"][len(before[key]["failures"]) :])
        }
        answered = sum(counts["answered"] - before[key]["answered"] for key, counts in after.items())
        print(f"{answered} attempts were answered, and {sum(map(len, failures.values()))} failed.")

    @contextlib.contextmanager
    def losing_nothing(self):
        with self.counting() as failures:
            yield
        assert failures == {}

    def see_a_change_arrive(self):
        """Rules that nobody maintains serve the streams just as well. So a Service gets another endpoint, whose
        predecessor still answers, and every node must follow."""
        self._moves += 1
        name = f"web-{NODES[self._moves % len(NODES)].name}"
        run("kubectl", "label", "pod", name, "--overwrite", f"turn={self._moves}")
        apply(service("moving", "10.96.0.81", "web", selector={"turn": str(self._moves)}))
        for node in NODES:
            for origin in node.name, f"client-{node.name}":
                patiently(lambda origin=origin: ask("10.96.0.81", origin=origin)[:1], [name])
