"""The image's /usr/local/bin/kube-proxy: `vipline run`, with iptables as its default mode."""

from vipline.cli.process import block_sighup, tune_gc

if __name__ == "__main__":
    block_sighup()
    tune_gc()
    from vipline.cli.serve import run

    run(prog_name="kube-proxy", obj="iptables")
