"""The `vipline` command."""

from vipline.cli.process import block_sighup, tune_gc


def main() -> None:
    block_sighup()
    tune_gc()
    from vipline.cli.app import vipline

    vipline(prog_name="vipline")
