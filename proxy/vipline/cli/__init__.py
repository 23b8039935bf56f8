"""The `vipline` command."""

from vipline.cli.app import main

__all__ = ["main"]
