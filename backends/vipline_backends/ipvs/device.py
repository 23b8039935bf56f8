"""The dummy device `kube-ipvs0`.

Calico applies NetworkPolicy to packets that IPVS forwards only while a device of this name exists, and has no setting
for it. So we keep one, without addresses. One that has addresses is kube-proxy's.
"""

import struct

from vipline.kernel.host import KUBE_IPVS_DEVICE, interface_addresses, interface_index
from vipline.kernel.netlink import NETLINK_ROUTE, NLM_F_DUMP, Netlink, message
from vipline_backends.kit.routes import DummyDevice

DEVICE = DummyDevice(KUBE_IPVS_DEVICE)
_RTM_DELLINK, _RTM_DELADDR, _RTM_GETADDR = 17, 21, 22
# Both struct ifaddrmsg and struct ifinfomsg have the interface's index here.
_IFADDRMSG = struct.Struct("=4xI")
_IFINFOMSG = struct.Struct("=4xi8x")
_DELETIONS_PER_CALL = 100


def exists() -> bool:
    return interface_index(DEVICE.name) is not None


def bound_addresses() -> set[str]:
    """The device's addresses, except the link-local one that the kernel assigns."""
    index = interface_index(DEVICE.name)
    found = interface_addresses() if index else ()
    return {
        bound.address for bound in found if bound.interface_index == index and not bound.address.startswith("fe80:")
    }


def unbind_addresses() -> None:
    """Remove the addresses but keep the device. Recreating it would restart Calico twice, with no policy between."""
    index = interface_index(DEVICE.name)
    with Netlink(NETLINK_ROUTE) as netlink:
        listed = netlink.request(_RTM_GETADDR, NLM_F_DUMP, bytes(_IFADDRMSG.size))
        deletions = [message(_RTM_DELADDR, 0, reply) for reply in listed if _IFADDRMSG.unpack_from(reply)[0] == index]
        for start in range(0, len(deletions), _DELETIONS_PER_CALL):
            netlink.write(b"".join(deletions[start : start + _DELETIONS_PER_CALL]))


def delete() -> None:
    if index := interface_index(DEVICE.name):
        with Netlink(NETLINK_ROUTE) as netlink:
            list(netlink.request(_RTM_DELLINK, 0, _IFINFOMSG.pack(index)))
