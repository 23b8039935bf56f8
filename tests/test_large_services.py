"""A Service with many slices takes shortcuts, which must change no result."""

import random

from support.manifests import STATES, endpoint, endpoint_slice, service
from support.tracking import feed, tracked
from vipline.model import Endpoint
from vipline_backends.kit.slots import slots


def test_many_slices_give_what_one_would_whatever_their_history():
    rng, web = random.Random(1), service("web", "10.96.0.1")
    tracker, slices = tracked(web), {}
    for _ in range(200):
        name = f"web-{rng.randrange(8)}"
        slices[name] = [endpoint(f"10.244.2.{rng.randrange(1, 30)}", rng.choice(list(STATES))) for _ in range(6)]
        is_present = len(slices) == 1 or rng.random() < 0.85
        feed(tracker, endpoint_slice("web", slices[name], name=name), is_present)
        if not is_present:
            del slices[name]
        tracker.collect()
        whole = tracked(web, endpoint_slice("web", [it for listed in slices.values() for it in listed]))
        assert dict(tracker.ruleset.frontends) == dict(whole.ruleset.frontends)


def test_each_endpoint_of_a_large_pool_has_one_slot_and_most_keep_it_at_a_change():
    pool = tuple(Endpoint(f"10.128.{n // 250}.{n % 250 + 1}", 80) for n in range(5000))
    before, after = slots(pool[1:]), slots(pool[:-1])
    assert set(after) == set(pool[:-1])
    assert sum(old != new for old, new in zip(before, after, strict=True)) < 50
