"""A relay for TCP and UDP in this process. An nftables table sends connections to it, and does the filtering."""

from vipline_backends.userspace.backend import UserspaceBackend

__all__ = ["UserspaceBackend"]
