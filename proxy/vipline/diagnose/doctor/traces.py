"""Packet traces: simulated connections to this node's Services, hook by hook. No packet is sent."""

import itertools
from collections.abc import Iterator
from functools import cache
from ipaddress import ip_address
from typing import NamedTuple

from vipline.addresses import Family, family_of, pack
from vipline.diagnose.doctor.context import Client, Context
from vipline.diagnose.doctor.rules.model import CT_STATES, CT_STATUSES, NFPROTO, TCP_FLAGS, Packet
from vipline.diagnose.traffic.frontends import endpoints_of
from vipline.model import PROTOCOL_NUMBERS, Endpoint, Forward, Frontend, FrontendKey, Kind, Origin

_CLIENT_PORT = 49152
_FRONTENDS_PER_POD = 8
_ORIGINS = {Origin.POD: "a Pod", Origin.NODE: "this node", Origin.OUTSIDE: "outside"}
_Peer = tuple[str | None, int]


class HookVisit(NamedTuple):
    """At one hook, the fields of the packet before and after the nat chains."""

    hook: str
    before: Packet
    after: Packet
    # Our rules set these bits of the mark here.
    mark: int = 0


class Trace(NamedTuple):
    # None for a health check's node port.
    frontend: Frontend | None
    text: str
    # Each leg is one packet. The first is the client's.
    legs: list[list[HookVisit]]


def _number(address: str | None) -> int | None:
    return int.from_bytes(pack(address)) if address else None


class Tracer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._external_client = cache(context.external_client)
        self._node_port_address = cache(self._choose_node_port_address)
        self._pods = cache(self._pods_of)

    def __iter__(self) -> Iterator[Trace]:
        """Every frontend comes once before any comes twice, since there may not be time for all."""
        context = self._context
        # An address that is bound here, as by a node-local DNS cache, is meant to get round our rules.
        frontends = [
            frontend
            for frontend in context.frontends
            if endpoints_of(frontend)
            and not (frontend.kind is Kind.CLUSTER_IP and frontend.key.address in context.addresses)
        ]
        for port, family in itertools.product(sorted(context.tracker.ruleset.health_check_ports), context.families):
            if context.serves_others and (address := self._node_port_address(family)):
                client = self._external_client(family)
                key = FrontendKey(address, "tcp", port)
                legs = self._connection(client, key, Endpoint(address, port), is_translated=False)
                yield Trace(None, f"a load balancer's health check of {key}", legs)
        for frontend in frontends:
            yield from self._to(frontend, slice(1))
        for family in context.families:
            for pod in self._pods(family)[1:]:
                for frontend in itertools.islice(
                    (frontend for frontend in frontends if frontend.key.family == family), _FRONTENDS_PER_POD
                ):
                    yield from self._from(pod, Origin.POD, frontend, slice(1))
        for frontend in frontends:
            yield from self._to(frontend, slice(1, None))

    def blocked(self, family: int) -> Iterator[Trace]:
        """Connections that our rules should reject or drop. Nothing translates them."""
        for frontend in self._context.frontends:
            key = frontend.key
            if key.family != family or key.is_node_port:
                continue
            clients: dict[Origin, Client | None] = {Origin.NODE: None}
            if self._context.serves_others:
                clients[Origin.POD] = next(iter(self._pods(key.family)), Client(None, None))
                if frontend.kind is not Kind.CLUSTER_IP:
                    clients[Origin.OUTSIDE] = self._external_client(key.family)
            for origin, client in clients.items():
                if not isinstance(frontend.outcome(origin), Forward):
                    legs = self._connection(client, key, Endpoint(key.address, key.port), is_translated=False)
                    if legs:
                        yield Trace(frontend, f"a connection from {_ORIGINS[origin]} to {key}", legs)

    def _pods_of(self, family: Family) -> list[Client]:
        return (
            [pod for pod in self._context.pods if family_of(pod.address or "") == family]
            if self._context.serves_others
            else []
        )

    def _choose_node_port_address(self, family: Family) -> str | None:
        context = self._context
        uplink = self._external_client(family).interface
        return min(
            (
                address
                for address in context.tracker.ruleset.node_port_addresses(family)
                if not ip_address(address).is_loopback
            ),
            key=lambda address: (address not in context.node_addresses, uplink not in context.interfaces_with(address)),
            default=None,
        )

    def _to(self, frontend: Frontend, which: slice) -> Iterator[Trace]:
        family = frontend.key.family
        allowed = frontend.allowed_sources
        if self._context.serves_others and frontend.kind is not Kind.CLUSTER_IP:
            client = self._external_client(family)
            if allowed is None:
                yield from self._from(client, Origin.OUTSIDE, frontend, which)
            for network in allowed[:1] if allowed else ():
                inside = str(network[min(1, network.num_addresses - 1)])
                yield from self._from(client._replace(address=inside), Origin.OUTSIDE, frontend, which)
        if allowed is None:
            # Without a route to a Pod of this node, we still know that it has some address and interface.
            for pod in self._pods(family)[:1] or [Client(None, None)] * self._context.serves_others:
                yield from self._from(pod, Origin.POD, frontend, which)
            yield from self._from(None, Origin.NODE, frontend, which)

    def _from(self, client: Client | None, origin: Origin, frontend: Frontend, which: slice) -> Iterator[Trace]:
        key = frontend.key
        pool = frontend.outcome(origin)
        path = self._context.path
        address = self._node_port_address(key.family) if key.is_node_port else key.address
        if not isinstance(pool, Forward) or address is None:
            return
        key = key._replace(address=address)
        source = _ORIGINS[origin] + (f" ({client.address})" if client and client.address else "")
        for endpoint in pool.endpoints[which]:
            if path.kind == "relayed":
                relay = path.relays[key.family][origin is Origin.OUTSIDE and frontend.outside != frontend.node]
                own = FrontendKey(endpoint.address, key.protocol, endpoint.port)
                legs = self._connection(client, key, relay, is_local=True)
                legs += self._connection(None, own, endpoint, is_translated=False)
            else:
                legs = self._connection(client, key, endpoint, masquerades=pool.masquerade)
            yield Trace(frontend, f"a connection from {source} to {key}, for endpoint {endpoint}", legs)

    def _connection(
        self,
        client: Client | None,
        key: FrontendKey,
        target: Endpoint,
        *,
        is_translated: bool = True,
        is_local: bool = False,
        masquerades: bool = False,
    ) -> list[list[HookVisit]]:
        """A connection's first packet and its reply. With no `client`, the node itself connects."""
        context = self._context
        path = self._context.path
        first_route = context.router.towards(key.address)
        route = context.router.towards(target.address)
        if route is None or not (client or first_route):
            return []
        is_local |= target.address in context.addresses
        is_delivered = is_translated and path.kind == "delivered"
        source = (client.address if client else first_route and first_route.source), _CLIENT_PORT
        asked = (key.address, key.port)
        reached = (target.address, target.port)
        seen = (route.source, _CLIENT_PORT) if masquerades and not is_local else source
        near = client.interface if client else "lo"
        far = "lo" if is_local else route.interface
        dnat = CT_STATUSES["dnat"] * (is_translated and not is_delivered)
        common: Packet = {
            "nfproto": NFPROTO[key.family],
            "protocol": 0x0800 if key.family == 4 else 0x86DD,
            "l4proto": PROTOCOL_NUMBERS[key.protocol],
            "pkttype": "host",
            "saddr oif": 1,
            "ct original saddr": _number(source[0]),
            "ct original proto-src": _CLIENT_PORT,
            "ct original daddr": _number(key.address),
            "ct original proto-dst": key.port,
            "ct reply saddr": _number(target.address),
            "ct reply proto-src": target.port,
        }
        new = common | {"ct state": CT_STATES["new"], "ct direction": 0, "flags": TCP_FLAGS["syn"], "ct status": 0}
        status = dnat | CT_STATUSES["seen-reply"] | CT_STATUSES["confirmed"] | CT_STATUSES["snat"] * (seen != source)
        flags = TCP_FLAGS["syn"] | TCP_FLAGS["ack"]
        established = common | {
            "ct state": CT_STATES["established"],
            "ct direction": 1,
            "flags": flags,
            "ct status": status,
        }

        def packet(base: Packet, sender: _Peer, receiver: _Peer, arrival: str | None, departure: str | None) -> Packet:
            fields = base | {"iifname": arrival, "oifname": departure}
            for side, (address, port) in ("s", sender), ("d", receiver):
                is_ours = address in context.addresses or (is_local and address == target.address)
                fields[f"{side}addr"] = _number(address)
                fields[f"{side}port"] = port
                fields[f"{side}addr type"] = "local" if is_ours else "unicast"
            return fields

        def stage(hook: str, fields: Packet) -> HookVisit:
            return HookVisit(hook, fields, fields)

        def onwards(
            base: Packet, sender: _Peer, receiver: _Peer, arrival: str | None, to: str | None
        ) -> list[HookVisit]:
            """What follows the routing decision. An empty `arrival` is for the node's own packet."""
            last = stage("input", packet(base, sender, receiver, arrival or "lo", ""))
            if to == "lo" and arrival != "":
                return [last]
            fields = packet(base, sender, receiver, arrival, to)
            forward = [stage("forward", fields)] if arrival != "" else []

            return [*forward, stage("postrouting", fields), *([last] if to == "lo" else [])]

        translated = new | {"ct status": dnat}
        mark = path.masquerade_mark * masquerades
        if client is None:
            assert first_route
            before = packet(new, source, asked, "", first_route.interface)
            after = packet(translated, source, reached, "", far if is_delivered else first_route.interface)
            request = [HookVisit("output", before, after, mark), *onwards(translated, source, reached, "", far)]
        elif is_delivered:
            before = packet(new, source, asked, near, "")
            steering = path.steering_mark * (key.address not in context.addresses)
            request = [stage("ingress", before), HookVisit("prerouting", before, before, mark | steering)]
            request += stage("input", before), stage("output", packet(new, source, reached, "", far))
            request += onwards(new, source, reached, "", far)
        else:
            before = packet(new, source, asked, near, "")
            after = packet(translated, source, reached, near, "")
            request = [stage("ingress", before), HookVisit("prerouting", before, after, mark)]
            request += onwards(translated, source, reached, near, far)
        if is_local:
            reply = [stage("output", packet(established, reached, source, "", near))]
        else:
            before, after = (packet(established, reached, address, far, "") for address in (seen, source))
            reply = [stage("ingress", before), HookVisit("prerouting", before, after)]
        return [request, reply + onwards(established, reached, source, "" if is_local else far, near)]
