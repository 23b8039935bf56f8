"""`doctor --all-nodes` in a large cluster, with a kubectl that answers from files after a delay."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmark import measure
from support.commands import vipline
from support.scripted_kubectl import diagnosis, install, printing


def all_nodes(nodes: int, seconds: int) -> Iterator[measure.Row]:
    answer = diagnosis({f"web-{n} on node{n}": "ok" if n else "refused!" for n in range(20)})
    with tempfile.TemporaryDirectory() as directory:
        env = install(Path(directory), {f"node{n}": printing(answer, seconds) for n in range(nodes)})
        for flags in [], ["--sample=0"], ["--sample=0", "--parallel=64"]:
            started = time.monotonic()
            output = vipline("doctor", "--all-nodes", "shop/web", *flags, env=env, timeout=600).stdout
            assert "the fault is in the Pod" in output
            yield {"nodes": nodes, "flags": flags, "seconds": time.monotonic() - started}
