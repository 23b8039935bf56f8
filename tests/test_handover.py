"""What a mode that cannot outlive its process leaves to another."""

from types import SimpleNamespace

from support.manifests import annotated, endpoint_slice, service, service_cidr
from support.memory_backend import MemoryBackend
from support.tracking import settings, tracked
from vipline.daemon import handover
from vipline.model import Block, FrontendKey, Scheduler


class Modest(MemoryBackend):
    schedulers = (Scheduler.ROUND_ROBIN,)
    drops_unused_service_addresses = False

    def unsupported(self, frontend):
        return "no UDP" if frontend.key.protocol == "udp" else None

    def plan(self, desired, actual):
        self.desired = desired
        return super().plan(desired, actual)


def test_the_successor_gets_no_more_than_it_declares(monkeypatch):
    web = annotated(service("web", "10.96.0.1"), scheduler="least-connections", health_check="passive")
    heavy = annotated(endpoint_slice("web", ["10.244.2.1"], name="heavy"), weight="300")
    ruleset = tracked(web, heavy, endpoint_slice("web", ["10.244.2.2"]), service_cidr("10.96.0.0/16")).ruleset
    successor = Modest(settings())
    monkeypatch.setattr(handover, "load_backend", lambda *_: successor)
    leaving = handover.Handover(settings(), SimpleNamespace(hands_over_to="modest"))
    leaving.synced(SimpleNamespace(ruleset=ruleset))
    leaving.write_rules()
    pool = successor.kernel[FrontendKey("10.96.0.1", "tcp", 80)].outside
    assert (len(pool.endpoints), pool.scheduler, pool.weights, pool.is_monitored) == (2, "round-robin", (), False)
    assert successor.kernel[FrontendKey("10.96.0.1", "udp", 80)].pod is Block.REJECT
    assert successor.desired.families[4].service_cidrs == ()
