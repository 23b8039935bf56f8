"""IPVS over generic netlink, with many messages in each system call."""

import contextlib
import os
import socket
import struct
import subprocess
from collections.abc import Iterator, Sequence
from functools import lru_cache

from vipline.addresses import Family, pack, unpack
from vipline.errors import Unavailable
from vipline.kernel.netlink import (
    NETLINK_GENERIC,
    NLM_F_DUMP,
    Netlink,
    attribute,
    attributes,
    message,
    nested,
    string,
    text_of,
)
from vipline.model import PROTOCOL_NAMES, PROTOCOL_NUMBERS, Endpoint, FrontendKey
from vipline_backends.ipvs.servers import (
    IP_VS_SVC_F_HASHED,
    IP_VS_SVC_F_PERSISTENT,
    TAMPERED,
    Mark,
    Server,
    ServerId,
    ServerOptions,
    Step,
)

_GENL_ID_CTRL, _CTRL_CMD_GETFAMILY, _CTRL_ATTR_FAMILY_ID, _CTRL_ATTR_FAMILY_NAME = 16, 3, 1, 2
# The kernel calls a virtual server a service, and a real server a destination.
_IPVS_CMD_NEW_SERVICE, _IPVS_CMD_SET_SERVICE, _IPVS_CMD_DEL_SERVICE, _IPVS_CMD_GET_SERVICE = 1, 2, 3, 4
_IPVS_CMD_NEW_DEST, _IPVS_CMD_SET_DEST, _IPVS_CMD_DEL_DEST, _IPVS_CMD_GET_DEST = 5, 6, 7, 8
_IPVS_CMD_SET_CONFIG = 12
_COMMANDS = {
    "A": _IPVS_CMD_NEW_SERVICE,
    "E": _IPVS_CMD_SET_SERVICE,
    "D": _IPVS_CMD_DEL_SERVICE,
    "a": _IPVS_CMD_NEW_DEST,
    "e": _IPVS_CMD_SET_DEST,
    "d": _IPVS_CMD_DEL_DEST,
}
_IPVS_CMD_ATTR_SERVICE, _IPVS_CMD_ATTR_DEST, _IPVS_CMD_ATTR_TIMEOUT_TCP = 1, 2, 4
_IPVS_SVC_ATTR_AF, _IPVS_SVC_ATTR_PROTOCOL, _IPVS_SVC_ATTR_ADDR, _IPVS_SVC_ATTR_PORT = 1, 2, 3, 4
_IPVS_SVC_ATTR_FWMARK, _IPVS_SVC_ATTR_SCHED_NAME, _IPVS_SVC_ATTR_FLAGS = 5, 6, 7
_IPVS_SVC_ATTR_TIMEOUT, _IPVS_SVC_ATTR_NETMASK = 8, 9
_IPVS_DEST_ATTR_ADDR, _IPVS_DEST_ATTR_PORT, _IPVS_DEST_ATTR_FWD_METHOD, _IPVS_DEST_ATTR_WEIGHT = 1, 2, 3, 4
_IPVS_DEST_ATTR_U_THRESH, _IPVS_DEST_ATTR_L_THRESH = 5, 6
_IPVS_DEST_ATTR_ACTIVE_CONNS, _IPVS_DEST_ATTR_INACT_CONNS = 7, 8
_NLA_F_NESTED = 0x8000
_U16 = struct.Struct("=H").pack
_U32 = struct.Struct("=I").pack
_ZERO = bytes(4)
_WHOLE_MASKS = {4: b"\xff" * 4, 6: _U32(128)}
# With these at zero, a real server is reached by NAT and has no limit on its connections.
_ALWAYS_ZERO = _IPVS_DEST_ATTR_FWD_METHOD, _IPVS_DEST_ATTR_U_THRESH, _IPVS_DEST_ATTR_L_THRESH
_NAT_WITHOUT_LIMITS = b"".join(attribute(kind, _ZERO) for kind in _ALWAYS_ZERO)
_IPVS_GENL_NAME = "IPVS"
_MODPROBE_SECONDS = 30.0
_STEPS_PER_CALL = 500
_IP_VS_SO_GET_INFO = 0x481


def _number(data: bytes) -> int:
    return int(struct.unpack_from("=I", data.ljust(4, b"\0"))[0])


@lru_cache(8)
def _identity(server: ServerId) -> bytes:
    domain = attribute(_IPVS_SVC_ATTR_AF, _U16(socket.AF_INET if server.family == 4 else socket.AF_INET6))
    if isinstance(server, Mark):
        return domain + attribute(_IPVS_SVC_ATTR_FWMARK, _U32(server.number))
    protocol = attribute(_IPVS_SVC_ATTR_PROTOCOL, _U16(PROTOCOL_NUMBERS[server.protocol]))
    return (
        domain
        + protocol
        + attribute(_IPVS_SVC_ATTR_ADDR, pack(server.address).ljust(16, b"\0"))
        + attribute(_IPVS_SVC_ATTR_PORT, server.port.to_bytes(2))
    )


@lru_cache(8)
def _options(options: ServerOptions, family: Family) -> bytes:
    return (
        string(_IPVS_SVC_ATTR_SCHED_NAME, options.scheduler)
        + attribute(_IPVS_SVC_ATTR_FLAGS, _U32(options.flags) + b"\xff" * 4)
        + attribute(_IPVS_SVC_ATTR_TIMEOUT, _U32(options.persistence_seconds))
        + attribute(_IPVS_SVC_ATTR_NETMASK, _WHOLE_MASKS[family])
    )


@lru_cache(8)
def _real_server_head(verb: str, server: ServerId) -> bytes:
    return _command(_COMMANDS[verb]) + nested(_IPVS_CMD_ATTR_SERVICE, _identity(server))


def _command(number: int) -> bytes:
    return bytes([number, 1, 0, 0])


# Real servers are most of a load, so each is packed in one call: address, port and weight, each with its header.
_REAL_SERVER = struct.Struct(f"=HH HH16s HH2s2x HHI {len(_NAT_WITHOUT_LIMITS)}s")


def _payload(step: Step) -> bytes:
    if step.endpoint is None:
        options = _options(step.options, step.server.family) if step.options else b""
        return _command(_COMMANDS[step.verb]) + nested(_IPVS_CMD_ATTR_SERVICE, _identity(step.server), options)
    return _real_server_head(step.verb, step.server) + _REAL_SERVER.pack(
        *(_REAL_SERVER.size, _IPVS_CMD_ATTR_DEST | _NLA_F_NESTED),
        *(20, _IPVS_DEST_ATTR_ADDR, pack(step.endpoint.address)),
        *(6, _IPVS_DEST_ATTR_PORT, step.endpoint.port.to_bytes(2)),
        *(8, _IPVS_DEST_ATTR_WEIGHT, step.weight),
        _NAT_WITHOUT_LIMITS,
    )


def listed_servers() -> dict[ServerId, ServerOptions]:
    """All programs' virtual servers. Unlike a request, this does not load the module."""
    if not os.path.exists("/proc/thread-self/net/ip_vs"):
        return {}
    with contextlib.closing(Ipvs()) as ipvs:
        return ipvs.virtual_servers()


def _load_module() -> str:
    """Before 5.16, the kernel does not load ip_vs when it is asked for. Returns what went wrong, if anything did."""
    environment = os.environ | {"PATH": os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"}
    try:
        result = subprocess.run(
            ["modprobe", "ip_vs"], env=environment, capture_output=True, errors="replace", timeout=_MODPROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return " ".join(result.stderr.split())


class Ipvs:
    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_GENERIC)
        self._family_id = self._look_up_family()
        if not self._family_id:
            error = _load_module()
            self._family_id = self._look_up_family()
            if not self._family_id:
                self.close()
                raise Unavailable(
                    f"this kernel has no IPVS, and ip_vs cannot be loaded from here ({error}): list it in the "
                    "host's /etc/modules-load.d, run privileged with /lib/modules mounted, or use --proxy-mode nftables"
                )

    def _look_up_family(self) -> int:
        """Returns 0 while the kernel has no IPVS."""
        request = _command(_CTRL_CMD_GETFAMILY) + string(_CTRL_ATTR_FAMILY_NAME, _IPVS_GENL_NAME)
        try:
            (reply,) = self._netlink.request(_GENL_ID_CTRL, 0, request)
        except FileNotFoundError:
            return 0
        return _number(attributes(reply, 4)[_CTRL_ATTR_FAMILY_ID])

    def close(self) -> None:
        self._netlink.close()

    def write(self, steps: Sequence[Step]) -> dict[Step, int]:
        """Returns the errno of each step that failed. The others have taken effect."""
        failures: dict[Step, int] = {}
        for start in range(0, len(steps), _STEPS_PER_CALL):
            batch = enumerate(steps[start : start + _STEPS_PER_CALL], start)
            messages = b"".join([message(self._family_id, 0, _payload(step), index) for index, step in batch])
            failures |= {steps[index]: number for index, number in self._netlink.write(messages).items()}
        return failures

    def set_timeouts(self, *seconds: int) -> None:
        """The timeouts are for TCP, TCP after a FIN, and UDP. Zero leaves one as it is."""
        fields = b"".join(
            attribute(kind, _U32(timeout)) for kind, timeout in enumerate(seconds, _IPVS_CMD_ATTR_TIMEOUT_TCP)
        )
        list(self._netlink.request(self._family_id, 0, _command(_IPVS_CMD_SET_CONFIG) + fields))

    def count(self) -> int:
        """The number of all programs' virtual servers. Only getsockopt gives it without a dump."""
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            return _number(handle.getsockopt(socket.IPPROTO_IP, _IP_VS_SO_GET_INFO, 12)[8:])

    def virtual_servers(self) -> dict[ServerId, ServerOptions]:
        return dict(self._parse(self._netlink.request(self._family_id, NLM_F_DUMP, _command(_IPVS_CMD_GET_SERVICE))))

    def options(self, server: ServerId) -> ServerOptions | None:
        request = _command(_IPVS_CMD_GET_SERVICE) + nested(_IPVS_CMD_ATTR_SERVICE, _identity(server))
        try:
            return dict(self._parse(self._netlink.request(self._family_id, 0, request))).get(server)
        except ProcessLookupError:
            return None

    def _parse(self, replies: Iterator[bytes]) -> Iterator[tuple[ServerId, ServerOptions]]:
        for reply in replies:
            fields = attributes(attributes(reply, 4)[_IPVS_CMD_ATTR_SERVICE])
            family: Family = 4 if _number(fields[_IPVS_SVC_ATTR_AF]) == socket.AF_INET else 6
            flags = _number(fields[_IPVS_SVC_ATTR_FLAGS]) & ~IP_VS_SVC_F_HASHED
            options = ServerOptions(text_of(fields[_IPVS_SVC_ATTR_SCHED_NAME]), flags)
            if flags & IP_VS_SVC_F_PERSISTENT:
                options = ServerOptions(
                    *options[:2],
                    _number(fields[_IPVS_SVC_ATTR_TIMEOUT]),
                    fields[_IPVS_SVC_ATTR_NETMASK] == _WHOLE_MASKS[family],
                )
            if _IPVS_SVC_ATTR_FWMARK in fields:
                yield Mark(family, _number(fields[_IPVS_SVC_ATTR_FWMARK])), options
            elif protocol := PROTOCOL_NAMES.get(_number(fields[_IPVS_SVC_ATTR_PROTOCOL])):
                address = unpack(fields[_IPVS_SVC_ATTR_ADDR][: 4 if family == 4 else 16])
                yield FrontendKey(address, protocol, int.from_bytes(fields[_IPVS_SVC_ATTR_PORT])), options

    def with_real_servers(self, server: ServerId, options: ServerOptions) -> Server:
        weights = {}
        idle = []
        request = _command(_IPVS_CMD_GET_DEST) + nested(_IPVS_CMD_ATTR_SERVICE, _identity(server))
        for reply in self._netlink.request(self._family_id, NLM_F_DUMP, request):
            fields = attributes(attributes(reply, 4)[_IPVS_CMD_ATTR_DEST])
            address = unpack(fields[_IPVS_DEST_ATTR_ADDR][: 4 if server.family == 4 else 16])
            endpoint = Endpoint(address, int.from_bytes(fields[_IPVS_DEST_ATTR_PORT]))
            is_plain = all(fields[kind] == _ZERO for kind in _ALWAYS_ZERO)
            weights[endpoint] = _number(fields[_IPVS_DEST_ATTR_WEIGHT]) if is_plain else TAMPERED
            if fields[_IPVS_DEST_ATTR_ACTIVE_CONNS] == fields[_IPVS_DEST_ATTR_INACT_CONNS] == _ZERO:
                idle.append(endpoint)
        return Server(options, weights, frozenset(idle))
