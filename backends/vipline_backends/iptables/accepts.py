"""Where the jumps to our ACCEPT rules go in a built-in chain.

An ACCEPT hides a packet from all later rules, so it must come after a NetworkPolicy engine's jump. It must also come
before a firewall's catch-all, as kube-proxy's does. Our drops and rejects have chains of their own, which go first.
"""

import re
from collections.abc import Callable, Sequence

from vipline_backends.iptables.syntax import PREFIX, is_ours, target_of

INPUT_ACCEPT = f"{PREFIX}INPUT-ACCEPT"
FORWARD_ACCEPT = f"{PREFIX}FORWARD-ACCEPT"

# Any other program's chain may enforce NetworkPolicy. These are known to be a host firewall's: ufw's and firewalld's.
_HOST_FIREWALL_CHAIN = re.compile("ufw6?-|(INPUT|FORWARD)_")
_STANDARD_TARGETS = "", "ACCEPT", "DROP", "RETURN", "REJECT", "LOG", "NFLOG"
_COMMENT = re.compile(r'-m comment (?:--comment (?:"[^"]*"|\S+)|\[other options\]) ')
# The last form is a native nft rule, as our decoder shows it.
_CATCH_ALL = re.compile(r"-j DROP|-j REJECT.*|\[reject\]")


def is_accept_jump(rule: str) -> bool:
    return target_of(rule) in (INPUT_ACCEPT, FORWARD_ACCEPT)


def position(rules: Sequence[str], rules_of: Callable[[str], Sequence[str]]) -> int:
    """How many of these rules of other programs our jump must follow. `rules_of` lists a chain of the same table."""
    count = 0
    for number, rule in enumerate(rules, 1):
        target = target_of(rule)
        if _is_catch_all(rule):
            break
        if target in _STANDARD_TARGETS or is_ours(target) or _HOST_FIREWALL_CHAIN.match(target):
            continue
        if _COMMENT.sub("", rule) == f"-j {target}" and _never_returns(rules_of(target)):
            break
        count = number
    return count


def _is_catch_all(rule: str) -> bool:
    return _CATCH_ALL.fullmatch(_COMMENT.sub("", rule)) is not None


def _never_returns(rules: Sequence[str]) -> bool:
    """A policy engine's chain may end in a drop too, but it returns the packets that it allows."""
    return bool(rules) and _is_catch_all(rules[-1]) and not any(target_of(rule) == "RETURN" for rule in rules)
