"""Reading the `vipline/` annotations. An invalid one is reported and ignored: it never takes a Service down."""

import re
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from vipline.addresses import parse_address
from vipline.capabilities import Capabilities
from vipline.config.values import parse_duration
from vipline.did_you_mean import probably_meant
from vipline.kube.objects import TRIGGER_TIME, Annotations
from vipline.model import Scheduler
from vipline.resolve.node import NodeView

DEFAULT_WEIGHT = 100
MAX_ANNOTATION_WEIGHT = 10_000
_MIN_SECONDS = 0.5
_MAX_SECONDS = 3600
_MAX_SPLITS = 16
_MAX_PATH = 1024
_MAX_QUOTE = 80
_MAX_DRAINED = 1000
_MAX_MISTAKES = 5
_PREFIX = "vipline/"
_WEIGHT = "weight"
_CHECK_OPTIONS = tuple(f"health-check-{option}" for option in ("path", "host", "port", "interval", "timeout"))
_SERVICE_ANNOTATIONS = "split", "drain", "scheduler", "port-range", "health-check", *_CHECK_OPTIONS
_SEPARATOR = re.compile(r"[,;\n]")
_SPLIT = re.compile(r"([^=\s]+)\s*=\s*([0-9]{1,3}(?:\.[0-9]{1,3})?)\s*%?")
# What a mode that lacks a scheduler uses instead, the nearest first.
_FALLBACK_SCHEDULERS: Mapping[Scheduler, tuple[Scheduler, ...]] = {
    Scheduler.RANDOM: (Scheduler.ROUND_ROBIN,),
    Scheduler.ROUND_ROBIN: (Scheduler.RANDOM,),
    Scheduler.SOURCE_HASH: (Scheduler.RANDOM, Scheduler.ROUND_ROBIN),
    Scheduler.FLOW_HASH: (Scheduler.RANDOM, Scheduler.ROUND_ROBIN),
    Scheduler.LEAST_CONNECTIONS: (Scheduler.ROUND_ROBIN, Scheduler.RANDOM),
}


class Check(Struct, frozen=True, gc=False):
    """How a Service's endpoints are judged. The first two kinds probe only endpoints at which clients have failed.

    "failover" retries and steers new flows. The other kinds also evict: they move sticky clients and open flows.
    """

    kind: Literal["failover", "passive", "tcp", "http"]
    path: str = "/"
    # With zero, each endpoint's own port is probed.
    port: int = 0
    interval: float = 2.0
    timeout: float = 1.0
    # The Host header. Without one, it is the endpoint's address and port.
    host: str = ""

    @property
    def is_active(self) -> bool:
        return self.kind in ("tcp", "http")

    @property
    def evicts(self) -> bool:
        return self.kind != "failover"

    @property
    def judges_whole_address(self) -> bool:
        """Whether one probe stands for every port of an endpoint's address."""
        return self.kind == "http" or bool(self.port)


class Balancing(Struct, frozen=True, gc=False):
    """The parsed `vipline/` annotations of one Service. `read_balancing` fills it in."""

    scheduler: Scheduler | None = None
    # Prefixes of Pod names, the longest first, each with its percentage.
    split: tuple[tuple[str, Fraction], ...] = ()
    check: Check | None = None
    # Names of Pods, and canonical addresses.
    drain: frozenset[str] = frozenset()
    port_ranges: str = ""

    @property
    def is_hashed(self) -> bool:
        return self.scheduler in (Scheduler.SOURCE_HASH, Scheduler.FLOW_HASH)


PLAIN = Balancing()
_FAILOVER = Balancing(check=Check("failover"))
_PASSIVE = Balancing(check=Check("passive"))


def _text(value: object) -> str:
    """YAML reads an unquoted 0 as a number, where the API requires a string."""
    return "" if value is None else str(value).strip()


def items_of(text: str) -> list[str]:
    return [item.strip() for item in _SEPARATOR.split(text) if item.strip()]


def quoted(text: str) -> str:
    return repr(text[:_MAX_QUOTE])


def _ignored(name: str, text: str, expected: str) -> str:
    return f"the annotation vipline/{name} is ignored: {quoted(text)} is not {expected}"


def _read_known(
    annotations: Annotations, known: tuple[str, ...], is_obeyed: bool, warnings: list[str]
) -> dict[str, str]:
    """The text of each of the `known` annotations. Any other that looks like one of ours is noted."""
    found = {}
    mistakes: list[str] = []
    for key, value in annotations.items():
        prefix, _, name = str(key).rpartition("/")
        if f"{prefix}/" == _PREFIX and name in known:
            found[name] = _text(value)
        elif key != TRIGGER_TIME and len(mistakes) < _MAX_MISTAKES and (mistake := _mistake(str(key), known)):
            mistakes.append(mistake)
    if is_obeyed:
        warnings += mistakes
        return found
    if found:
        warnings.append("its vipline/ annotations are ignored: the operator has not turned them on for this namespace")
    return {}


@lru_cache(256)
def _mistake(key: str, known: tuple[str, ...]) -> str | None:
    prefix, _, name = key.rpartition("/") if "/" in key else (key[:7], "", key[8:])
    if not any(probably_meant(part, ["vipline"]) for part in prefix.split(".")[:4]):
        return None
    meant = probably_meant(name, (_WEIGHT, *_SERVICE_ANNOTATIONS))
    if meant in known:
        return f"the annotation {quoted(key)} is ignored: did you mean {_PREFIX}{meant}?"
    if meant:
        place = "an EndpointSlice, Endpoints or Pod" if meant == _WEIGHT else "the Service"
        return f"the annotation {_PREFIX}{meant} is ignored: it belongs on {place}"
    examples = ", ".join(_PREFIX + annotation for annotation in known[:5])
    return f"the annotation {quoted(key)} is ignored: it is not one of {examples}"


def read_weight(annotations: Annotations, is_obeyed: bool, warnings: list[str]) -> int | None:
    """The `vipline/weight` of a slice or a Pod."""
    text = _read_known(annotations, (_WEIGHT,), is_obeyed, warnings).get(_WEIGHT, "")
    if text and re.fullmatch("[0-9]{1,5}", text) and int(text) <= MAX_ANNOTATION_WEIGHT:
        return int(text)
    if text:
        warnings.append(_ignored(_WEIGHT, text, f"a whole number from 0 to {MAX_ANNOTATION_WEIGHT}"))
    return None


def read_balancing(annotations: Annotations | None, is_obeyed: bool, node: NodeView, warnings: list[str]) -> Balancing:
    default = PLAIN
    if node.capabilities.notices_unanswered:
        default = _PASSIVE if node.checks_passively else _FAILOVER if node.fails_over else PLAIN
    if not annotations:
        return default
    texts = defaultdict(str, _read_known(annotations, _SERVICE_ANNOTATIONS, is_obeyed, warnings))
    return Balancing(
        _scheduler(texts["scheduler"], node, warnings),
        _split(texts["split"], warnings),
        _check(texts, default.check, node, warnings),
        _drain(texts["drain"], warnings),
        texts["port-range"],
    )


def _drain(text: str, warnings: list[str]) -> frozenset[str]:
    names = [name for item in items_of(text) for name in item.split()]
    if len(names) > _MAX_DRAINED:
        warnings.append(_ignored("drain", text, f"a list of up to {_MAX_DRAINED} Pod names or addresses"))
        return frozenset()
    return frozenset(parse_address(name) or name for name in names)


def nearest_scheduler(desired: Scheduler, capabilities: Capabilities) -> Scheduler | None:
    return next(
        (scheduler for scheduler in (desired, *_FALLBACK_SCHEDULERS[desired]) if scheduler in capabilities.schedulers),
        None,
    )


def _scheduler(text: str, node: NodeView, warnings: list[str]) -> Scheduler | None:
    if not text:
        return None
    try:
        desired = Scheduler(text.lower())
    except ValueError:
        warnings.append(_ignored("scheduler", text, f"one of {', '.join(Scheduler)}"))
        return None
    chosen = nearest_scheduler(desired, node.capabilities)
    if chosen is not desired:
        warnings.append(f"this mode has no {desired} scheduler, and uses {chosen or 'its own'}")
    return chosen


def _split(text: str, warnings: list[str]) -> tuple[tuple[str, Fraction], ...]:
    parts = [_SPLIT.fullmatch(part) for part in items_of(text)]
    shares = {part[1]: Fraction(part[2]) for part in parts if part}
    if len(shares) < len(parts) or len(shares) > _MAX_SPLITS or sum(shares.values()) > 100:
        expected = f"up to {_MAX_SPLITS} distinct PREFIX=PERCENT, like web-canary=10, that add up to 100 at most"
        warnings.append(_ignored("split", text, expected))
        return ()
    return tuple(sorted(shares.items(), key=lambda share: (-len(share[0]), share[0])))


def _check(texts: Mapping[str, str], default: Check | None, node: NodeView, warnings: list[str]) -> Check | None:
    check = default
    match kind := texts["health-check"].lower():
        case "":
            pass
        case "none":
            return None
        case "passive" if not node.capabilities.notices_unanswered:
            warnings.append("this mode cannot check health passively, and probes by tcp instead")
            check = Check("tcp")
        case "passive" | "tcp" | "http":
            check = Check(kind)
        case _:
            warnings.append(_ignored("health-check", kind, "one of passive, tcp, http, none"))
    if check is None or not check.evicts:
        if not kind and (unused := [option for option in _CHECK_OPTIONS if texts[option]]):
            warnings.append(f"the annotation vipline/{unused[0]} is ignored: the Service has no vipline/health-check")
        return check
    path = texts["health-check-path"] or check.path
    port = texts["health-check-port"] or "0"
    if not re.fullmatch(f"/[!-~]{{0,{_MAX_PATH}}}", path):
        warnings.append(_ignored("health-check-path", path, "a path like /healthz, without spaces"))
        path = check.path
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        warnings.append(_ignored("health-check-port", port, "a port number"))
        port = "0"
    host = texts["health-check-host"]
    if not re.fullmatch(r"[A-Za-z0-9._:\[\]-]{0,260}", host):
        warnings.append(_ignored("health-check-host", host, "a host name like shop.example.com"))
        host = ""
    interval = _seconds("health-check-interval", texts, check.interval, warnings)
    timeout = _seconds("health-check-timeout", texts, check.timeout, warnings)
    return Check(check.kind, path, int(port), interval, timeout, host)


def _seconds(name: str, texts: Mapping[str, str], default: float, warnings: list[str]) -> float:
    text = texts[name]
    try:
        if len(text) < _MAX_QUOTE and _MIN_SECONDS <= (seconds := parse_duration(text)) <= _MAX_SECONDS:
            return seconds
    except ValueError:
        pass
    if text:
        warnings.append(_ignored(name, text, "a duration from 500ms to 1h"))
    return default
