"""Load balancing by IPVS. An nftables table brings packets to it, and does the filtering and masquerade."""

from vipline_backends.ipvs.backend import IpvsBackend

__all__ = ["IpvsBackend"]
