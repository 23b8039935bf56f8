"""Removing what kube-proxy's IPVS mode left, and no other program's virtual server."""

import contextlib
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from ipaddress import ip_address

from vipline.addresses import Network
from vipline.errors import Unavailable
from vipline.kernel.host import read_addresses
from vipline.model import FrontendKey
from vipline_backends.ipvs import device
from vipline_backends.ipvs.servers import OURS, ServerId, Step, counted
from vipline_backends.ipvs.wire import Ipvs, listed_servers

_IPSET_SECONDS = 60
_SET_NAME = re.compile(
    r"KUBE-(6-)?(CLUSTER-IP|LOOP-BACK|EXTERNAL-IP|LOAD-BALANCER|NODE-PORT|HEALTH-CHECK-NODE-PORT|IPVS-IPS)\S*"
)


def kube_proxy_leftovers(excluded: Sequence[Network]) -> list[str]:
    bound = device.bound_addresses()
    if not bound:
        return []
    found = [f"kube-proxy's {counted(len(bound), 'address', 'addresses')} on {device.DEVICE.name}"]
    if shutil.which("ipset"):
        sets = _set_names()
        if servers := _virtual_servers(bound, sets, excluded):
            found.append(f"kube-proxy's {counted(len(servers), 'IPVS virtual server')}")
        if sets:
            found.append(f"kube-proxy's {counted(len(sets), 'ipset')}")
    return found


def remove_kube_proxy(excluded: Sequence[Network], *, keeps_device: bool) -> None:
    """Call after removing kube-proxy's iptables rules. Its addresses go last, since a retry looks for those."""
    bound = device.bound_addresses()
    if not bound:
        return
    if not shutil.which("ipset"):
        raise Unavailable("ipset is needed to remove kube-proxy's IPVS mode: install the ipset package")
    sets = _set_names()
    if servers := _virtual_servers(bound, sets, excluded):
        with contextlib.closing(Ipvs()) as ipvs:
            ipvs.write([Step("D", server, None) for server in servers])
    _ipset("restore", script="".join(f"destroy {name}\n" for name in sets))
    if keeps_device:
        device.unbind_addresses()
    else:
        device.delete()


def _virtual_servers(bound: Collection[str], sets: Sequence[str], excluded: Sequence[Network]) -> list[ServerId]:
    """kube-proxy's virtual servers: those on an address of its dummy device, and those listed in its ipsets."""
    script = "".join(f"save {name}\n" for name in sets if "HEALTH" not in name and "LOOP" not in name)
    members = [line.split()[1:3] for line in _ipset("restore", script=script).splitlines() if line.startswith("add ")]
    # A member is an address, a protocol and a port, or the port alone for a node port.
    listed = {member if "," in member else f"{name[-3:].lower()}:{member}" for name, member in members}
    host_addresses = read_addresses()

    def is_kube_proxys(key: FrontendKey) -> bool:
        port = f"{key.protocol}:{key.port}"
        is_node_port = key.address in host_addresses and port in listed
        return key.address in bound or is_node_port or f"{key.address},{port}" in listed

    return [
        server
        for server, options in listed_servers().items()
        if isinstance(server, FrontendKey)
        and not options.flags & OURS
        and is_kube_proxys(server)
        and not any(ip_address(server.address) in network for network in excluded)
    ]


def _set_names() -> list[str]:
    return [name for name in _ipset("list", "-name").split() if _SET_NAME.fullmatch(name)]


def _ipset(*words: str, script: str = "") -> str:
    try:
        result = subprocess.run(
            ["ipset", *words], input=script, capture_output=True, text=True, check=False, timeout=_IPSET_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"ipset {words[0]} did not finish in {_IPSET_SECONDS} s") from None
    if result.returncode:
        raise Unavailable(f"ipset {words[0]}: {result.stderr.strip()}")
    return result.stdout
