"""Lists and watch streams decode the same however their bytes are cut."""

import json
import random

import pytest

from support.manifests import endpoint, endpoint_slice
from support.tracking import slim
from vipline.kube.objects import EndpointSlice
from vipline.sources.api import wire
from vipline.sources.api.failures import MalformedResponse
from vipline.sources.api.wire import EventSplitter, ObjectDecoder, PageReader, Unreadable

METADATA = {"resourceVersion": "7", "continue": "next"}
PLAIN = [endpoint_slice(f"s{number}", [endpoint("10.244.2.31")]) for number in range(40)]
# Within these are things that look like the end of one item and the start of the next.
DECEPTIVE = [item | {"x": [item, item], "y": '}, {"apiVersion": ]', "items": [item]} for item in PLAIN]
UNALIKE = [dict(random.Random(number).sample(list(item.items()), len(item))) for number, item in enumerate(PLAIN)]


def chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def read_page(data, size):
    """Returns the items that came before the end, those that came at the end, and the list's metadata."""
    page = PageReader(ObjectDecoder(EndpointSlice))
    early = [item for chunk in chunks(data, size) for item in page.feed(chunk)]
    return early, page.end(), page.metadata


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 2}, {"sort_keys": True}], ids=str)
@pytest.mark.parametrize("items", [PLAIN, DECEPTIVE, UNALIKE], ids=["plain", "deceptive", "unalike"])
def test_a_list_is_decoded_as_it_arrives(items, style):
    body = {"before": {"items": []}, "metadata": METADATA, "items": items, "after": [{"a": 1}, *PLAIN[:2]]}
    for size in 1, 97, 2000, 10**6:
        early, late, metadata = read_page(json.dumps(body, **style).encode(), size)
        assert early + late == list(map(slim, PLAIN))
        assert (metadata.version, metadata.next_page) == ("7", "next")
        assert len(early) > 20 or items is UNALIKE or size == 10**6


@pytest.mark.parametrize("items", [None, []])
def test_an_empty_list(items):
    assert read_page(json.dumps({"metadata": METADATA, "items": items}).encode(), 5)[:2] == ([], [])


def test_one_unreadable_item_does_not_hide_its_neighbours():
    items = [PLAIN[0], PLAIN[1] | {"ports": 5}, *PLAIN[2:4]]
    early, late, _ = read_page(json.dumps({"metadata": METADATA, "items": items}).encode(), 10**6)
    assert [isinstance(item, Unreadable) for item in early + late] == [False, True, False, False]


def test_no_part_of_a_list_passes_for_the_whole():
    data = json.dumps({"metadata": METADATA, "items": PLAIN[:3]}).encode()
    for length in range(len(data)):
        with pytest.raises(MalformedResponse):
            read_page(data[:length], 200)


def test_an_endless_item_or_event_is_refused(monkeypatch):
    monkeypatch.setattr(wire, "MAX_UNDECODED_BYTES", 1000)
    monkeypatch.setattr(wire, "MAX_EVENT_BYTES", 1000)
    with pytest.raises(MalformedResponse, match="longer than"):
        read_page(b'{"items":[{"a":"' + b"a" * 2000, 100)
    with pytest.raises(MalformedResponse, match="longer than"):
        list(EventSplitter().feed(b"a" * 2000))


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_events_are_the_same_however_the_stream_is_cut(size):
    objects = [{"n": "\u2028\u0085\r" * n} for n in range(5)]
    stream = b"".join(
        json.dumps({"type": "ADDED", "object": item}, ensure_ascii=False).encode() + b"\r\n\n" for item in objects
    )
    splitter = EventSplitter()
    events = [event for chunk in chunks(stream, size) for event in splitter.feed(chunk)]
    splitter.end()
    assert [json.loads(bytes(event.object)) for event in events] == objects
