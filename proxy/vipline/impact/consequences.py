"""What a change of frontends means for the clients of each Service's port, in words that fit every backend."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from msgspec import Struct

from vipline.addresses import Network, host_port
from vipline.model import (
    Block,
    Change,
    Endpoint,
    Forward,
    Frontend,
    FrontendKey,
    Kind,
    Origin,
    Outcome,
    lost_and_gained,
)
from vipline.wording import some

_MAX_NAMED = 5
# The kernel's shares are rounded to slots, so ignore a smaller difference from the desired shares.
_KERNEL_SHARE_TOLERANCE = 0.05


class Consequence(Struct, frozen=True):
    service: str
    # The Service's port, such as "80" or "53/udp". It is empty where that is not known.
    port: str
    text: str
    # True if connections that work before the change fail after it.
    breaks: bool = False
    # True if it may break traffic, and the manifests do not tell.
    uncertain: bool = False
    # The overlay, chart or directory, where manifests hold several.
    environment: str | None = None

    @property
    def is_of_a_range(self) -> bool:
        return "-" in self.port

    def __str__(self) -> str:
        subject = f"{self.service}:{self.port}" if self.port else self.service
        return f"{subject} {self.text}"


class Facts:
    """What is known of one side of a change, beyond its frontends. This class knows nothing, and gives no reasons."""

    # Frontends that were read from the kernel have only their endpoints, shares, blocks and source ranges right.
    is_from_kernel = False

    def why_left_out(self, frontend: Frontend, origin: Origin, endpoint: Endpoint) -> str | None:
        return None

    def why_empty(self, frontend: Frontend) -> str | None:
        return None

    def why_absent(self, frontend: Frontend) -> str | None:
        return None

    def undeclared_ports(self, frontend: Frontend) -> set[int]:
        """The ports of its endpoints that their Pods do not declare, though they declare others."""
        return set()

    def declares_ports(self, frontend: Frontend) -> bool:
        """Whether any Pod behind it declares a port."""
        return False

    def name(self, address: str) -> str:
        return address

    def is_placeholder(self, key: FrontendKey) -> bool:
        return False


class _Sentence(NamedTuple):
    text: str
    breaks: bool = False


def consequences(
    changes: Iterable[Change], before: Facts, after: Facts, unknown: Set[str] = frozenset()
) -> list[Consequence]:
    """What breaks traffic comes first. A frontend that stays the same may be among `changes`, for its Pods' sake.

    Of the Services in `unknown`, whose Pods were not found, it is not said that they have no endpoint.
    """
    by_port: dict[tuple[str, str, str], list[Change]] = defaultdict(list)
    for old, new in changes:
        changes_hands = old and new and old.service != new.service
        for change in (Change(old, None), Change(None, new)) if changes_hands else (Change(old, new),):
            frontend = _either(change)
            by_port[frontend.service, frontend.port_name, frontend.key.protocol].append(change)
    found: dict[Consequence, None] = {}
    for (service, _, protocol), listed in sorted(by_port.items(), key=lambda item: item[0]):
        found |= dict.fromkeys(_range_changes(service, listed))
        listed = [change for change in listed if _is_listed(change)]
        listed.sort(key=lambda change: (list(Kind).index(_either(change).kind), change.new is not None, change.key))
        number = next((change.key.port for change in listed if not change.key.is_node_port), None)
        said: set[_Sentence] = set()
        for change in listed:
            key = change.key
            ports = number if key.is_node_port else _either(change).port_range or key.port
            port = f"{ports}{f'/{protocol}' * (protocol != 'tcp')}" if number else ""
            for sentence in _Comparison(before, after, said, service in unknown).sentences(change):
                found[Consequence(service, port, *sentence)] = None
    return sorted(found, key=lambda consequence: not consequence.breaks)


def _is_listed(change: Change) -> bool:
    return any(frontend and frontend.is_listed for frontend in change)


def _range_changes(service: str, changes: Sequence[Change]) -> Iterator[Consequence]:
    """Report the ports that a range gains or loses. Endpoint changes are reported for its listed port only."""
    ports: dict[tuple[str, str, bool], list[int]] = defaultdict(list)
    # A range that is added or removed together with its listed port is not reported separately.
    whole = {change.key.address for change in changes if _is_listed(change) and None in change}
    for change in changes:
        if None in change and not _is_listed(change) and change.key.address not in whole:
            ports[change.key.address, change.key.protocol, change.new is None].append(change.key.port)
    for (address, protocol, is_lost), numbers in sorted(ports.items()):
        span = f"{min(numbers)}-{max(numbers)}{f'/{protocol}' * (protocol != 'tcp')}"
        text = f"{'no longer' if is_lost else 'now'} has {len(numbers)} of these ports on {address}"
        yield Consequence(service, span, text, is_lost)


def _either(change: Change) -> Frontend:
    frontend = change.new or change.old
    assert frontend
    return frontend


def _because(reason: str | None) -> str:
    return f" ({reason})" if reason else ""


def _listed(items: Iterable[str]) -> str:
    return some(dict.fromkeys(items), _MAX_NAMED)


def _count(pool: Forward) -> str:
    return f"{len(pool.endpoints)} endpoint{'s' * (len(pool.endpoints) > 1)}"


def percent(share: float) -> str:
    """Three digits are enough to tell a small canary from none."""
    return f"{share * 100:.3g}%"


def _where(frontend: Frontend, facts: Facts) -> str:
    key = frontend.key
    if facts.is_placeholder(key):
        names = {Kind.CLUSTER_IP: "cluster IP", Kind.NODE_PORT: "node port"}
        return f"a placeholder {names.get(frontend.kind, 'load-balancer address')}"
    if frontend.kind is Kind.CLUSTER_IP:
        return key.address
    return str(key.port) if key.is_node_port else host_port(key.address, key.port)


class _Comparison(NamedTuple):
    before: Facts
    after: Facts
    # What has been said of this port's cluster IP is not said again of its other addresses.
    said: set[_Sentence]
    has_unknown_pods: bool

    def sentences(self, change: Change) -> Iterator[_Sentence]:
        old, new = change
        if old and new:
            yield from self._changed(old, new)
        elif old:
            verb = "answers on" if old.kind is Kind.CLUSTER_IP else "open to outside on"
            yield _Sentence(f"no longer {verb} {_where(old, self.before)}{_because(self.after.why_absent(old))}", True)
        elif new and new.kind is not Kind.CLUSTER_IP:
            yield _Sentence(f"newly open to outside on {_where(new, self.after)}")
        elif new and self.has_unknown_pods:
            yield _Sentence(f"is new on {_where(new, self.after)}")
        elif new:
            state = f"with {_count(new.pod)}" if isinstance(new.pod, Forward) else f"and {self._block(new, new.pod)}"
            yield _Sentence(f"is new on {_where(new, self.after)}, {state}")

    def _changed(self, old: Frontend, new: Frontend) -> Iterator[_Sentence]:
        is_cluster_ip = new.kind is Kind.CLUSTER_IP
        place = "" if is_cluster_ip else f"on {_where(new, self.after)} "
        inner = [*self._outcome(old, new, Origin.POD), *self._sources(old.allowed_sources, new.allowed_sources)]
        if not self.before.is_from_kernel:
            inner += self._masquerade(old, new)
        yield from (
            _Sentence(place + sentence.text, sentence.breaks) for sentence in inner if sentence not in self.said
        )
        if is_cluster_ip:
            self.said.update(inner)
        else:
            outside = (sentence for sentence in self._outcome(old, new, Origin.OUTSIDE) if sentence not in inner)
            yield from (
                _Sentence(f"{place}for outside clients {sentence.text}", sentence.breaks) for sentence in outside
            )

    def _block(self, frontend: Frontend, block: Block) -> str:
        if block is Block.DROP:
            return "drops all connections (no endpoint on this node)"
        return f"refuses all connections{_because(self.after.why_empty(frontend))}"

    def _outcome(self, old: Frontend, new: Frontend, origin: Origin) -> Iterator[_Sentence]:
        was = old.outcome(origin)
        now = new.outcome(origin)
        knows_objects = not self.before.is_from_kernel
        if isinstance(now, Block):
            if was != now:
                yield _Sentence(f"now {self._block(new, now)}", isinstance(was, Forward))
            elif (
                now is Block.REJECT
                and knows_objects
                and not self.has_unknown_pods
                and self.before.why_empty(old) != self.after.why_empty(new)
            ):
                yield _Sentence(f"still {self._block(new, now)}")
            return
        if isinstance(was, Block):
            yield _Sentence(f"now serves, with {_count(now)}")
            return
        undeclared = self.after.undeclared_ports(new) if origin is Origin.POD and knows_objects else ()
        # Pods that declared no port at all go on listening where they did, whatever else they declare now.
        is_moved = undeclared and (
            self.before.declares_ports(old) or {*undeclared} - {endpoint.port for endpoint in was.endpoints}
        )
        if is_moved and not self.before.undeclared_ports(old):
            yield _Sentence(f"sends to port {min(undeclared)}, which its Pods do not declare", True)
        if was != now:
            yield from self._pool(was, now, new, origin)

    def _pool(self, was: Forward, now: Forward, frontend: Frontend, origin: Origin) -> Iterator[_Sentence]:
        lost, gained = lost_and_gained(was.endpoints, now.endpoints)
        if moved := {endpoint.address for endpoint in lost} & {endpoint.address for endpoint in gained}:
            ports = [
                _listed(str(endpoint.port) for endpoint in side if endpoint.address in moved) for side in (gained, lost)
            ]
            yield _Sentence(f"now sends to port {ports[0]}, not {ports[1]}")
        count = len(now.endpoints)
        after = self.after
        losses = _listed(
            self.before.name(endpoint.address) + _because(after.why_left_out(frontend, origin, endpoint))
            for endpoint in lost
            if endpoint.address not in moved
        )
        if gains := _listed(after.name(endpoint.address) for endpoint in gained if endpoint.address not in moved):
            yield _Sentence(f"{f'loses {losses} and ' * bool(losses)}gains {gains}; {count} in all")
        elif losses:
            yield _Sentence(f"loses {losses}; {count} remain{'s' * (count == 1)}")
        if self._shares_differ(was, now):
            shares = sorted(now.shares().items(), key=lambda item: -item[1])
            listed = _listed(f"{after.name(endpoint.address)} {percent(share)}" for endpoint, share in shares)
            yield _Sentence(f"now shares connections {f'as {listed}' if now.weights else 'equally'}")
        if not self.before.is_from_kernel:
            yield from _settings(was, now)

    def _shares_differ(self, was: Forward, now: Forward) -> bool:
        if not self.before.is_from_kernel or was.endpoints != now.endpoints:
            is_weighted = now.weights or (was.weights and not self.before.is_from_kernel)
            return bool(is_weighted) and was.shares() != now.shares()
        actual = was.shares()
        return any(abs(actual[endpoint] - share) > _KERNEL_SHARE_TOLERANCE for endpoint, share in now.shares().items())

    def _sources(self, was: Sequence[Network] | None, now: Sequence[Network] | None) -> Iterator[_Sentence]:
        if was == now:
            return
        if now is None:
            yield _Sentence("now admits every source")
            return
        admits_all_it_did = was is not None and all(any(_is_inside(old, new) for new in now) for old in was)
        yield _Sentence(f"now admits {f'only {_listed(map(str, now))}' if now else 'no source'}", not admits_all_it_did)

    def _masquerade(self, old: Frontend, new: Frontend) -> Iterator[_Sentence]:
        for origin, clients in (Origin.POD, "Pods"), (Origin.OUTSIDE, "outside clients"):
            was = old.outcome(origin)
            now = new.outcome(origin)
            if isinstance(was, Forward) and isinstance(now, Forward) and was.masquerade != now.masquerade:
                yield _Sentence(f"now {'hides' if now.masquerade else 'keeps'} the addresses of {clients}")


def _is_inside(inner: Network, outer: Network) -> bool:
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen


def _affinity_seconds(outcome: Outcome) -> int | None:
    return outcome.affinity.seconds if isinstance(outcome, Forward) and outcome.affinity else None


def _settings(was: Forward, now: Forward) -> Iterator[_Sentence]:
    if was.scheduler != now.scheduler:
        yield _Sentence(f"now picks endpoints by {now.scheduler or 'the default scheduler'}")
    if _affinity_seconds(was) != (seconds := _affinity_seconds(now)):
        yield _Sentence(f"now has session affinity for {seconds} s" if seconds else "no longer has session affinity")
    if was.is_monitored != now.is_monitored:
        yield _Sentence(f"{'now' if now.is_monitored else 'no longer'} has failover")
    if was.monitors_data != now.monitors_data:
        yield _Sentence(f"{'now' if now.monitors_data else 'no longer'} has its endpoints' health checked")
