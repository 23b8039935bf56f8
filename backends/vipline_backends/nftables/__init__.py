"""The default backend: DNAT by nftables, with every frontend and endpoint an element of a map."""

from vipline_backends.nftables.backend import NftablesBackend

__all__ = ["NftablesBackend"]
