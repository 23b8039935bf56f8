"""A one-node cluster with real packets."""

import contextlib
import http.client
import re
import shutil
import socket
import tempfile
from pathlib import Path

from lab import traffic
from lab.network import HOSTS, Network
from lab.proxy import Proxy
from support.waiting import SLOWDOWN, eventually

# Two endpoints are both seen, but for one chance in eight million.
TRIES = 24
_STATE = """
nft --stateless list ruleset 2>/dev/null
for save in iptables-legacy-save ip6tables-legacy-save; do
    $save | grep -e '^-A' -e '^:[^ ]* [-D]' || true
done
for family in 4 6; do ip -$family rule; ip -$family route show table all | grep -v -e fe80 -e ff00; done
if [ -e /proc/net/ip_vs ]; then ipvsadm -Sn; fi
"""


class Lab(Network):
    def __enter__(self):
        super().__enter__()
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.directory = Path(tempfile.mkdtemp(prefix="vipline-"))
            self.callback(shutil.rmtree, self.directory)
            self.wire()
            self.servers = traffic.Servers(self, HOSTS)
            self.callback(self.servers.close)
            # The first IPv6 packets wait for neighbour discovery, which is slow on a link that has just come up.
            for address in "fd00:244:1::11", "fd00:244:1::12", "fd00:244:2::31", "fd00:50::100":
                eventually(lambda address=address: self.reached(address, 8080, times=1), {address})
            undo.pop_all()
        return self

    def proxy(self, mode, *flags):
        return Proxy(self, mode, *flags)

    def add_addresses(self, host, *addresses):
        """Give a neighbour more addresses, and return once it accepts packets for them."""
        for address in addresses:
            self.sh(f"ip address add {address} dev eth0", host)
            # Even without duplicate address detection, an IPv6 address gets its local route only after `ip` returns.
            eventually(lambda address=address: self.sh(f"ip route get {address}", host).split()[0], "local")

    def ask(self, address, port=80, protocol="tcp", origin="client", times=TRIES, source=None):
        """The distinct answers to new connections."""
        with contextlib.ExitStack() as stack:
            sockets = [
                stack.enter_context(traffic.dial(self, origin, address, port, protocol, source)) for _ in range(times)
            ]
            return set(traffic.exchange(sockets))

    def reached(self, *target, **how):
        return {answer.who for answer in self.ask(*target, **how)}

    def flow(self, address, port=80, protocol="udp", origin="client"):
        """A function that asks again on one socket, and says who answered."""
        sock = self.enter_context(traffic.dial(self, origin, address, port, protocol))
        return lambda: traffic.exchange([sock])[0].who

    def get(self, address, port, path="/", origin="node"):
        """The response, with its body as `text`, or None."""
        connection = http.client.HTTPConnection(address, port, timeout=2 * SLOWDOWN)
        with (
            contextlib.closing(connection),
            self.inside(origin),
            contextlib.suppress(OSError, http.client.HTTPException),
        ):
            connection.request("GET", path)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response
        return None

    def status(self, *target, **how):
        return getattr(self.get(*target, **how), "status", None)

    def metric(self, name):
        eventually(lambda: self.status("127.0.0.1", 10249, "/metrics"), 200)  # It opens just after the first sync.
        page = self.get("127.0.0.1", 10249, "/metrics")
        return float(re.search(rf"^{re.escape(name)} (\S+)", page.text, re.M)[1])

    def listen(self, host, address, port):
        with self.inside(host):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            return self.enter_context(socket.create_server((address, port), family=family))

    def kernel_state(self):
        return self.sh(_STATE)
