"""DNAT by iptables, in either variant, dispatched through a tree of small chains."""

from vipline_backends.iptables.backend import IptablesBackend

__all__ = ["IptablesBackend"]
