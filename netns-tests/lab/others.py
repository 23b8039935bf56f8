"""Other programs on the node: what kube-proxy's iptables mode leaves behind, and a firewall that keeps changing."""

import base64
import contextlib
import itertools

from lab.background import repeating

# iptables cannot read any of these. Some are in the built-in chains, which they make if those are not there.
NATIVE_RULES = "".join(
    f"""
table {ip} nat {{
    chain vpn-out {{ iifname "vpn0" masquerade; }}
    chain PREROUTING {{ type nat hook prerouting priority -100; iifname "vpn0" tcp dport {{ 1, 2 }} redirect; }}
    chain POSTROUTING {{ type nat hook postrouting priority 100; jump vpn-out; }}
}}
table {ip} filter {{
    chain INPUT {{ type filter hook input priority 0; iifname "vpn0" ct state vmap {{ new : drop }}; }}
    chain FORWARD {{ type filter hook forward priority 0; }}
}}
table {ip} mangle {{
    chain FORWARD {{ type filter hook forward priority -150; iifname "vpn0" meta mark set meta mark & 0xff | 0x100; }}
}}
"""
    for ip in ("ip", "ip6")
)


def iptables(lab, variant, family=4, suffix=""):
    """The command, with the lock that the lab's proxies take."""
    program = f"{'iptables' if family == 4 else 'ip6tables'}-{variant}{suffix}"
    return f"XTABLES_LOCKFILE={lab.directory}/xtables.lock {program} {'' if suffix == '-save' else '--wait'}"


def leave_kube_proxy_rules(lab, variant, services, mark=0x4000, guard=True, flush=False):
    """`services` maps each ClusterIP of one family to its endpoints' addresses. They serve TCP port 80.

    `flush` replaces the tables. Without it, iptables-nft-restore takes minutes to load thousands of Services.
    """
    family = 6 if ":" in next(iter(services)) else 4
    names = (base64.b32encode(number.to_bytes(10)).decode() for number in itertools.count())
    chains = ["KUBE-SERVICES", "KUBE-NODEPORTS", "KUBE-POSTROUTING", "KUBE-MARK-MASQ"]
    rules = []
    for address, endpoints in services.items():
        chains.append(service := f"KUBE-SVC-{next(names)}")
        rules.append(f"-A KUBE-SERVICES -d {address} -p tcp --dport 80 -j {service}")
        for left, endpoint in zip(range(len(endpoints), 0, -1), endpoints, strict=True):
            chains.append(chain := f"KUBE-SEP-{next(names)}")
            rules += [
                f"-A {service} -m statistic --mode random --probability {1 / left} -j {chain}",
                f"-A {chain} -s {endpoint} -j KUBE-MARK-MASQ",
                f"-A {chain} -p tcp -j DNAT --to-destination {endpoint if family == 4 else f'[{endpoint}]'}:8080",
            ]
    note = '-m comment --comment "kubernetes service portals"'
    nl = "\n"
    firewall = """:KUBE-FIREWALL -
-I INPUT -j KUBE-FIREWALL
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" \
-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
"""
    script = f"""*mangle
:KUBE-PROXY-CANARY -
COMMIT
*filter
:KUBE-SERVICES -
{firewall if guard and family == 4 else ""}-I FORWARD -m conntrack --ctstate NEW {note} -j KUBE-SERVICES
COMMIT
*nat
{nl.join(f":{name} -" for name in sorted(chains))}
-I PREROUTING {note} -j KUBE-SERVICES
-I OUTPUT {note} -j KUBE-SERVICES
-I POSTROUTING -j KUBE-POSTROUTING
-A KUBE-MARK-MASQ -j MARK --or-mark {mark}
-A KUBE-POSTROUTING -m mark --mark {mark}/{mark} -j MASQUERADE
{nl.join(rules)}
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
COMMIT
"""
    lab.sh(f"{iptables(lab, variant, family, '-restore')} {'' if flush else '--noflush'}", stdin=script)


def busy_firewall(lab, variant, per_second):
    """While the block runs, chains come and go in a table that is listed before ours, and rules in one that we use.

    The legacy variant has no table to spare, so there they are all in the filter table.
    """
    if variant == "nft":
        lab.sh("nft 'add table ip firewall; add table ip filter'")
        add = "add chain ip firewall ban; add chain ip filter BAN; add rule ip filter BAN ip saddr 192.0.2.1 drop"
        edits = [f"nft '{add}'", "nft 'delete chain ip firewall ban; flush chain ip filter BAN'"]
    else:
        restore = f"printf '%s\\n' '*filter' LINES COMMIT | {iptables(lab, variant, suffix='-restore')} --noflush"
        edits = [
            restore.replace("LINES", lines) for lines in ("':BAN -' '-I INPUT -j BAN'", "'-D INPUT -j BAN' '-X BAN'")
        ]
    turns = itertools.cycle(edits)
    return repeating(lambda: lab.sh(next(turns)), 1 / per_second)


@contextlib.contextmanager
def dropping(lab, match, verdict="drop"):
    """The other node's firewall stops these packets."""
    rules = f"table inet dead {{ chain in {{ type filter hook input priority 0; {match} {verdict}; }}; }}"
    lab.sh("nft -f -", "remote", rules)
    yield
    lab.sh("nft delete table inet dead", "remote")


def silenced(lab, *addresses):
    return dropping(lab, f"{'ip6' if ':' in addresses[0] else 'ip'} daddr {{ {', '.join(addresses)} }}")
