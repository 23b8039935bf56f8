"""Loading virtual servers, beside `ipvsadm -R`. It needs a kernel with IPVS."""

import contextlib
import time
from collections.abc import Iterator

from benchmark import measure
from benchmark.clusters import cluster
from lab import Lab
from support.tracking import settings, tracked
from vipline_backends.ipvs import IpvsBackend
from vipline_backends.ipvs.wire import Ipvs


def ipvs_load(services: int) -> Iterator[measure.Row]:
    """Only the write is timed on both sides: each gets its servers ready made."""
    plan = IpvsBackend(settings()).plan(tracked(*cluster("plain", services, 5)).ruleset, None)
    script = "".join(f"{line.text}\n" for line in plan.server_lines())
    with Lab() as lab:
        lab.sh("ipvsadm -A -f 1 -s rr; ipvsadm -C")  # loads the modules
        with lab.inside(), contextlib.closing(Ipvs()) as ipvs:
            started = time.monotonic()
            assert not ipvs.write(plan.steps)
            ours = time.monotonic() - started
        lab.sh("ipvsadm -C")
        started = time.monotonic()
        lab.sh("ipvsadm -R", stdin=script)
        theirs = time.monotonic() - started
    yield {"services": services, "vipline_s": ours, "ipvsadm_s": theirs, "ratio": ours / theirs}
