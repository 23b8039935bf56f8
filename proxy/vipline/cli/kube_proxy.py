"""The image's /usr/local/bin/kube-proxy: `vipline run`, with iptables as its default mode."""

from vipline.cli.serve import run

if __name__ == "__main__":
    run(prog_name="kube-proxy", obj="iptables")
