"""A Service proxy for Linux: a drop-in replacement for kube-proxy."""

__version__ = "0.4.0"
