"""Comparing nftables elements, in nft's syntax, whatever the order of each pool's slots."""

import re

_KEY = r"(?P<key>\S+ \. \w+ \. \d+)"
_SLOT = r"(?P<slot>(?P<traffic>76[0-9a-f]0):[0-9a-f]+)"
_ENDPOINT = re.compile(rf"{_KEY} \. {_SLOT} : (?P<endpoint>\S+ \. \d+)")
_STICKY = re.compile(rf"{_KEY} \. \S+ : {_SLOT}")


def without_slot_order(lines):
    """A pool's slot numbers and endpoints become separate lines. Affinity names the endpoint, and not its slot."""
    endpoints = {(match["key"], match["slot"]): match["endpoint"] for match in map(_ENDPOINT.search, lines) if match}
    result = []
    for line in lines:
        if found := _ENDPOINT.search(line):
            result += line.replace(found["endpoint"], "ENDPOINT"), line.replace(found["slot"], found["traffic"])
        elif found := _STICKY.search(line):
            result.append(line.replace(f": {found['slot']}", f": {endpoints[found['key'], found['slot']]}"))
        else:
            result.append(line)
    return sorted(result)
