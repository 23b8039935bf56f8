"""Asking the one proxy whose answer counts: that of the client's node."""

import subprocess
from collections.abc import Sequence

from vipline.errors import Unavailable
from vipline.fleet.fanout import TOO_SLOW, Fleet
from vipline.fleet.kubectl import last_line
from vipline.kube.objects import Pod
from vipline.resolve.candidates import pod_addresses


def explain_from(fleet: Fleet, pod: str, words: Sequence[str], target: str) -> str:
    """`pod` is the client as namespace/name. Without one, the first node that has a proxy answers."""
    node = min((name for name, proxy in fleet.proxies.items() if proxy), default="")
    if pod:
        namespace, _, name = pod.partition("/")
        found = fleet.kubectl.get(Pod, "pod", f"--namespace={namespace}", name)
        if not (addresses := pod_addresses(found)) or not found.spec:
            raise Unavailable(f"Pod {pod} has no address yet")
        of_family = (address for address in addresses if (":" in address) == target.startswith("["))
        node = found.spec.node_name or ""
        words = [*words, f"--source={next(of_family, addresses[0])}"]
    if not fleet.proxies.get(node):
        raise Unavailable(f"no proxy was found on {node or 'any node'}")
    try:
        done = fleet.run(node, "explain", *words, "--", target)
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{node} {TOO_SLOW}") from None
    if done.returncode:
        raise Unavailable(f"{node}: {last_line(done.stderr)}")
    return done.stdout
