"""What a backend can do, as the one value that the core decides by."""

from collections.abc import Collection

from msgspec import Struct

from vipline.model import Scheduler


class Capabilities(Struct, frozen=True, kw_only=True):
    """Each field is the attribute of `Backend` that has its name. The defaults put no limit on balancing."""

    node_ports_default_to_primary: bool = False
    offers_loopback_node_ports: bool = False
    drops_unused_service_addresses: bool = True
    supports_weights: bool = True
    schedulers: Collection[Scheduler] = frozenset(Scheduler)
    hashes_alike_on_all_ports: bool = True
    notices_unanswered: bool = True
    retries_connections: bool = True

    @classmethod
    def of(cls, backend: object) -> "Capabilities":
        return cls(**{name: getattr(backend, name) for name in cls.__struct_fields__})
