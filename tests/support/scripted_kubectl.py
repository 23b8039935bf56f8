"""A kubectl that answers from files, for clusters of any size. It is a shell script, so that it starts quickly."""

import json
import os

_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$@" >>calls
while [ "${1#--}" != "$1" ]; do shift; done
case "$1 $2" in
"get nodes") cat nodes.json ;;
"get pods") case "$*" in *Running*) cat pods.json ;; *) cat clients.json ;; esac ;;
"config view") echo shop ;;
exec*) . "./$4" ;;
esac
"""
KUBE_PROXY = """echo 'OCI runtime exec failed: exec: "vipline": executable file not found in $PATH' >&2; exit 1"""
OLD_RELEASE = "echo 'Error: Got unexpected extra argument (shop/web)' >&2; exit 2"


def printing(answer, seconds=0):
    return f"sleep {seconds}; cat <<'END'\n{json.dumps(answer)}\nEND"


def install(directory, scripts):
    """For each node, `scripts` has what its proxy does, or None if it has none. Returns the environment to use."""

    def pod(node):
        spec = {"nodeName": node, "hostNetwork": True, "containers": [{"name": "kube-proxy", "image": "any"}]}
        return {"metadata": {"name": f"proxy-{node}", "namespace": "kube-system"}, "spec": spec}

    (directory / "kubectl").write_text(_SCRIPT)
    (directory / "kubectl").chmod(0o755)
    (directory / "nodes.json").write_text(json.dumps({"items": [{"metadata": {"name": node}} for node in scripts]}))
    (directory / "pods.json").write_text(
        json.dumps({"items": [pod(node) for node, script in scripts.items() if script]})
    )
    for node, script in scripts.items():
        (directory / f"proxy-{node}").write_text(f"{script}\n")
    return os.environ | {"PATH": f"{directory}:{os.environ['PATH']}"}


def diagnosis(states, findings=()):
    """`states` has each Pod's, by a name such as "web-a on node3". One that ends in ! is a finding on that node."""
    endpoints = [
        {"endpoint": f"10.244.0.{number}:80", "protocol": "tcp", "state": state.rstrip("!"), "isFinding": "!" in state}
        | dict(zip(("pod", "node"), name.split(" on "), strict=True))
        | {"passingBytes": 1400 if "mtu" in state else None}
        for number, (name, state) in enumerate(states.items())
    ]
    return {"findings": list(findings), "notes": [], "endpoints": endpoints}
