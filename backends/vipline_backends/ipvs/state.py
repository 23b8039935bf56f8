"""What was read from the kernel, and what is to be written to it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vipline.backend import Line, Plan, Snapshot
from vipline.model import Endpoint, Frontend, FrontendKey
from vipline_backends.ipvs.layout import outside_pool_marks
from vipline_backends.ipvs.servers import Mark, Server, ServerId, Step
from vipline_backends.kit.nft.names import EXTERNAL
from vipline_backends.kit.nft.tables import TablesPlan, TablesSnapshot
from vipline_backends.kit.routes import Steering, SteeringPlan


@dataclass
class IpvsSnapshot(Snapshot):
    tables: TablesSnapshot
    steering: set[Steering]
    servers: dict[ServerId, Server]
    # Other programs' virtual servers, which lack our flag.
    foreign: dict[ServerId, Server]

    def frontend_keys(self) -> Iterable[FrontendKey]:
        return self.tables.frontend_keys()

    def frontends(self) -> list[Frontend] | None:
        marks = {key: mark for table in self.tables.tables.values() if table for key, mark in outside_pool_marks(table)}
        addressed = set(self.frontend_keys())
        # A node port has a virtual server for each address of the host, and they are all alike.
        servers: dict[ServerId, Server] = {
            server_id.as_node_port()
            if isinstance(server_id, FrontendKey) and server_id not in addressed
            else server_id: server
            for server_id, server in self.servers.items()
        }

        def pool(key: FrontendKey, side: str) -> Counter[Endpoint]:
            server = servers.get(Mark(key.family, marks.get(key, 0)) if side == EXTERNAL else key)
            return +Counter(server.weights if server else {})

        return self.tables.frontends(pool)


@dataclass
class IpvsPlan(Plan):
    tables: TablesPlan
    steering: SteeringPlan
    steps: list[Step]

    def server_lines(self) -> Iterator[Line]:
        for step in sorted(self.steps, key=lambda step: (isinstance(step.server, Mark), step.server)):
            yield Line(
                step.service, "-" if step.verb in "Dd" or (step.verb, step.weight) == ("e", 0) else "+", str(step)
            )

    def lines(self) -> Iterator[Line]:
        yield from self.steering.lines()
        yield from self.tables.lines()
        yield from self.server_lines()

    def __bool__(self) -> bool:
        return bool(self.steps or self.steering.added or self.steering.removed or self.tables)
