"""Virtual and real servers, and the steps that change them."""

from typing import Literal, NamedTuple

from msgspec import Struct

from vipline.addresses import Family, host_port
from vipline.model import Endpoint, FrontendKey

IP_VS_SVC_F_PERSISTENT, IP_VS_SVC_F_HASHED = 0x1, 0x2
# The scheduler mh reads the same two bits, as IP_VS_SVC_F_SCHED_MH_FALLBACK and IP_VS_SVC_F_SCHED_MH_PORT.
IP_VS_SVC_F_SCHED_SH_FALLBACK, IP_VS_SVC_F_SCHED_SH_PORT = 0x8, 0x10
# The kernel keeps IP_VS_SVC_F_SCHED3, and no scheduler reads it. We set it to mark a virtual server as ours.
OURS = 0x20
_FLAG_NAMES = {IP_VS_SVC_F_SCHED_SH_FALLBACK: "flag-1", IP_VS_SVC_F_SCHED_SH_PORT: "flag-2", OURS: "flag-3"}
# This stands for the weight of a real server whose other settings somebody has changed.
TAMPERED = -1
_PROTOCOL_OPTIONS = {"tcp": "-t", "udp": "-u", "sctp": "--sctp-service"}


class Mark(NamedTuple):
    """The identity of a virtual server that takes packets by their mark."""

    family: Family
    number: int


ServerId = FrontendKey | Mark


class ServerOptions(NamedTuple):
    scheduler: str
    flags: int
    persistence_seconds: int = 0
    has_whole_mask: bool = True


class Server(Struct):
    options: ServerOptions
    weights: dict[Endpoint, int]
    # These real servers had no connection when they were last read.
    idle: frozenset[Endpoint] = frozenset()


class Step(NamedTuple):
    """`verb` is ipvsadm's: capitals for a virtual server, with `options`, and else for a real one."""

    verb: Literal["A", "E", "D", "a", "e", "d"]
    server: ServerId
    service: str | None
    options: ServerOptions | None = None
    endpoint: Endpoint | None = None
    weight: int = 0

    def __str__(self) -> str:
        if isinstance(self.server, Mark):
            text = f"-{self.verb} -f {self.server.number}" + " -6" * (self.server.family == 6)
        else:
            address, protocol, port = self.server
            text = f"-{self.verb} {_PROTOCOL_OPTIONS[protocol]} {host_port(address, port)}"
        if self.options:
            scheduler, flags, seconds, _ = self.options
            text += f" -s {scheduler}" + (f" -p {seconds}" if seconds else "")
            text += " -b " + ",".join(name for flag, name in _FLAG_NAMES.items() if flags & flag)
        if self.endpoint:
            text += f" -r {self.endpoint}" + f" -m -w {self.weight}" * (self.verb != "d")
        return text


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
