"""The names in a table that more than one module needs, and the numbers that ride in the packet's priority."""

import re

# An empty chain of this name marks the layout. A table's comment cannot do that, since it cannot be changed.
LAYOUT_MARKER = "layout-3"
TABLE_COMMENT = "managed by vipline"
# The table of nftables mode, which also serves while the relay restarts.
DNAT_TABLE = "vipline"

# These lead from a frontend to the number of its shape, and from there to the shape's chain.
FRONTEND_SHAPES = "frontend-shapes"
NODE_PORT_SHAPES = "node-port-shapes"
SHAPES = "shapes"
# The TCP endpoints that connections have been translated to. Packets fill this set.
USED_ENDPOINTS = "used-endpoints"
# The numbers of the shapes whose failed connections are retried.
RETRY_SHAPES = "retry-shapes"
REJECTED = "rejected"
CLUSTER_IPS = "cluster-ips"
SAME_NIBBLE = "same-nibble"
ENDPOINT_PARTS = "endpoint-parts"
SPARED = "spared-"

# The time that the kernel takes to list a map grows with the square of its size. So endpoints are spread over
# several, by the last bits of the frontend's address.
ENDPOINT_MAPS = [f"endpoints-{part}" for part in range(16)]
NODE_PORT_ENDPOINTS = "node-port-endpoints"
# The name of a map that leads from a picked number to a slot starts with this. Its content gives the rest.
SLOT_TABLE = "slots-"

# Pods and the node are internal traffic, and all others external. The names of their sets and chains start so.
INTERNAL = ""
EXTERNAL = "outside-"
# A slot's number is its traffic's base plus its place. The upper bits tell it from any priority of another program's.
SLOT_BASES = {INTERNAL: 0x76800000, EXTERNAL: 0x76900000}
SLOT_TAG_MASK = 0xFFE00000
SLOT_TRAFFIC_MASK = 0xFFF00000
# A shape's chain returns with one of four numbers from here on, to have a connection dropped or rejected.
BLOCKED_BASE = 0x769FFFF0
BLOCKED_MASK = 0xFFFFFFFC
# A connection that still has this number in the late nat chain is left to kube-proxy: see placeholder.py.
KUBE_PROXY_TAG = 0x769FFFE0

# Layout 1 led from a frontend straight to its chain, in these maps. Its others are not worth reading.
LAYOUT_1_FRONTENDS = "frontends", "node-ports"
_LAYOUT_1_ENDPOINTS = re.compile("(outside-)?endpoints-(tcp|udp|sctp)")


def is_worth_reading(set_name: str) -> bool:
    return not _LAYOUT_1_ENDPOINTS.fullmatch(set_name)


def has_fixed_content(set_name: str) -> bool:
    return set_name in (SAME_NIBBLE, ENDPOINT_PARTS)


def holds_members(set_name: str) -> bool:
    """Whether its elements belong to the table's structure, and not to frontends."""
    is_of_shapes = set_name in (SHAPES, RETRY_SHAPES)
    return is_of_shapes or set_name.startswith((SPARED, SLOT_TABLE)) or has_fixed_content(set_name)
