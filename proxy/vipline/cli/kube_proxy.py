"""The image's /usr/local/bin/kube-proxy: `vipline run`, with iptables as its default mode."""

from vipline.cli import collect_seldom, hold_sighup

if __name__ == "__main__":
    hold_sighup()
    collect_seldom()
    from vipline.cli.serve import run

    run(prog_name="kube-proxy", obj="iptables")
