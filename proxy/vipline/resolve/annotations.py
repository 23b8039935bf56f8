"""Reading the `vipline/` annotations. One that makes no sense is named and ignored: it never takes a Service down."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Literal

from msgspec import Struct

from vipline.abilities import Abilities
from vipline.config.values import parse_duration
from vipline.kube.objects import ProxyAnnotations
from vipline.model import Scheduler
from vipline.resolve.node import NodeView

DEFAULT_WEIGHT, HEAVIEST_WEIGHT = 100, 10_000
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.5, 3600
_MOST_SPLITS, _LONGEST_PATH, _LONGEST_QUOTE = 16, 1024, 80
_SPLIT = re.compile(r"([^=\s]+)\s*=\s*([0-9]{1,3}(?:\.[0-9]{1,3})?)\s*%?")
# These are what a mode that lacks a scheduler uses instead, the nearest first.
_NEAREST: Mapping[Scheduler, tuple[Scheduler, ...]] = {
    Scheduler.RANDOM: (Scheduler.ROUND_ROBIN,),
    Scheduler.ROUND_ROBIN: (Scheduler.RANDOM,),
    Scheduler.SOURCE_HASH: (Scheduler.RANDOM, Scheduler.ROUND_ROBIN),
    Scheduler.FLOW_HASH: (Scheduler.RANDOM, Scheduler.ROUND_ROBIN),
    Scheduler.LEAST_CONNECTIONS: (Scheduler.ROUND_ROBIN, Scheduler.RANDOM),
}


class Check(Struct, frozen=True, gc=False):
    """How a Service's endpoints are probed. A passive check probes only those that packets have made suspect."""

    kind: Literal["passive", "tcp", "http"]
    path: str = "/"
    # With zero, each endpoint's own port is probed.
    port: int = 0
    interval: float = 2.0
    timeout: float = 1.0

    @property
    def judges_whole_address(self) -> bool:
        """Whether one probe stands for every port of an endpoint's address."""
        return self.kind == "http" or bool(self.port)


class Balancing(Struct, frozen=True, gc=False):
    scheduler: Scheduler | None = None
    # These are prefixes of Pod names, the longest first, each with its percentage.
    split: tuple[tuple[str, Fraction], ...] = ()
    check: Check | None = None


PLAIN, _PASSIVE = Balancing(), Check("passive")


def _text(value: object) -> str:
    """YAML reads an unquoted 0 as a number, where the API would have insisted on text."""
    return "" if value is None else str(value).strip()


def _ignored(name: str, text: str, expected: str) -> str:
    return f"the annotation vipline/{name} is ignored: {text[:_LONGEST_QUOTE]!r} is not {expected}"


def read_weight(value: object, notes: list[str]) -> int | None:
    text = _text(value)
    if re.fullmatch("[0-9]{1,5}", text) and int(text) <= HEAVIEST_WEIGHT:
        return int(text)
    if text:
        notes.append(_ignored("weight", text, f"a whole number from 0 to {HEAVIEST_WEIGHT}"))
    return None


def read_balancing(annotations: ProxyAnnotations | None, node: NodeView, notes: list[str]) -> Balancing:
    default_check = _PASSIVE if node.checks_passively and node.abilities.notices_unanswered else None
    if annotations is None:
        return Balancing(check=default_check) if default_check else PLAIN
    if annotations.weight is not None:
        notes.append("the annotation vipline/weight is ignored: it belongs on an EndpointSlice, Endpoints or Pod")
    return Balancing(
        _scheduler(_text(annotations.scheduler), node, notes),
        _split(_text(annotations.split), notes),
        _check(annotations, default_check, node, notes),
    )


def nearest_scheduler(wanted: Scheduler, abilities: Abilities) -> Scheduler | None:
    return next((it for it in (wanted, *_NEAREST[wanted]) if it in abilities.schedulers), None)


def _scheduler(text: str, node: NodeView, notes: list[str]) -> Scheduler | None:
    if not text:
        return None
    try:
        wanted = Scheduler(text.lower())
    except ValueError:
        notes.append(_ignored("scheduler", text, f"one of {', '.join(Scheduler)}"))
        return None
    chosen = nearest_scheduler(wanted, node.abilities)
    if chosen is not wanted:
        notes.append(f"this mode has no {wanted} scheduler, and uses {chosen or 'its own'}")
    return chosen


def _split(text: str, notes: list[str]) -> tuple[tuple[str, Fraction], ...]:
    parts = [_SPLIT.fullmatch(part.strip()) for part in re.split(r"[,;\n]", text) if part.strip()]
    shares = {part[1]: Fraction(part[2]) for part in parts if part}
    if len(shares) < len(parts) or len(shares) > _MOST_SPLITS or sum(shares.values()) > 100:
        expected = f"up to {_MOST_SPLITS} distinct PREFIX=PERCENT, like web-canary=10, that add up to 100 at most"
        notes.append(_ignored("split", text, expected))
        return ()
    return tuple(sorted(shares.items(), key=lambda share: (-len(share[0]), share[0])))


def _check(annotations: ProxyAnnotations, default: Check | None, node: NodeView, notes: list[str]) -> Check | None:
    check = default
    match kind := _text(annotations.health_check).lower():
        case "":
            pass
        case "none":
            return None
        case "passive" if not node.abilities.notices_unanswered:
            notes.append("this mode cannot check health passively, and probes by tcp instead")
            check = Check("tcp")
        case "passive" | "tcp" | "http":
            check = Check(kind)
        case _:
            notes.append(_ignored("health-check", kind, "one of passive, tcp, http, none"))
    if check is None:
        return None
    path, port = _text(annotations.health_check_path) or check.path, _text(annotations.health_check_port) or "0"
    if not re.fullmatch(f"/[!-~]{{0,{_LONGEST_PATH}}}", path):
        notes.append(_ignored("health-check-path", path, "a path like /healthz, without spaces"))
        path = check.path
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        notes.append(_ignored("health-check-port", port, "a port number"))
        port = "0"
    interval = _seconds("health-check-interval", annotations.health_check_interval, check.interval, notes)
    timeout = _seconds("health-check-timeout", annotations.health_check_timeout, check.timeout, notes)
    return Check(check.kind, path, int(port), interval, timeout)


def _seconds(name: str, value: object, default: float, notes: list[str]) -> float:
    text = _text(value)
    try:
        if len(text) < _LONGEST_QUOTE and _SHORTEST_SECONDS <= (seconds := parse_duration(text)) <= _LONGEST_SECONDS:
            return seconds
    except ValueError:
        pass
    if text:
        notes.append(_ignored(name, text, "a duration from 500ms to 1h"))
    return default
