"""Virtual and real servers, and the steps that change them."""

from typing import Literal, NamedTuple

from msgspec import Struct

from vipline.addresses import Family, host_port
from vipline.model import Endpoint, FrontendKey

PERSISTENT, HASHED, BY_SOURCE_PORT = 0x1, 0x2, 0x10
# A flag that the kernel keeps and no scheduler reads. It tells our virtual servers from other programs'.
OURS = 0x20
# Stands for the weight of a real server whose other settings somebody has changed.
TAMPERED = -1
_PROTOCOL_OPTIONS = {"tcp": "-t", "udp": "-u", "sctp": "--sctp-service"}


class Mark(NamedTuple):
    """The identity of a virtual server that takes packets by their mark."""

    family: Family
    number: int


ServerId = FrontendKey | Mark


class Options(NamedTuple):
    scheduler: str
    flags: int
    persistence_seconds: int = 0
    has_whole_mask: bool = True


class Server(Struct):
    options: Options
    weights: dict[Endpoint, int]
    # Real servers that had no connection when they were last read.
    idle: frozenset[Endpoint] = frozenset()


class Step(NamedTuple):
    """`verb` is ipvsadm's: capitals for a virtual server, with `options`, and else for a real one."""

    verb: Literal["A", "E", "D", "a", "e", "d"]
    server: ServerId
    service: str | None
    options: Options | None = None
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
            text += (
                f" -s {scheduler}"
                + f" -p {seconds}" * bool(seconds)
                + " -b "
                + "flag-2," * bool(flags & BY_SOURCE_PORT)
                + "flag-3"
            )
        if self.endpoint:
            text += f" -r {self.endpoint}" + f" -m -w {self.weight}" * (self.verb != "d")
        return text
