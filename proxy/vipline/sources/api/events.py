"""Posting Kubernetes Events. They are optional, so a failure is only logged."""

import asyncio
import logging
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote
from zlib import crc32

import msgspec

from vipline.sources.api.client import ApiClient
from vipline.sources.api.failures import FAILURES, StatusError, describe

log = logging.getLogger(__name__)

# The API server keeps an Event for an hour.
REPEAT_SECONDS = 3000
_MAX_NOTE_BYTES = 1024
_POST_SECONDS = 30


class Event(NamedTuple):
    type: str
    reason: str
    action: str
    note: str
    # What it is about: a Service as namespace/name, or else a Node, which is this one if none is named.
    service: str = ""
    node: str = ""
    # `kubectl describe` finds a Service's Events by this.
    uid: str = ""
    # Several nodes may post it. They all give it one name, so that the server keeps just the first.
    is_shared: bool = False


async def post(client: ApiClient, own_node: str, event: Event) -> None:
    namespace, _, name = event.service.partition("/") if event.service else ("default", "", event.node or own_node)
    subject = {"kind": "Service", "namespace": namespace} if event.service else {"kind": "Node", "uid": name}
    if event.uid:
        subject["uid"] = event.uid
    number = time.time_ns()
    if event.is_shared:
        number = int(time.time() // REPEAT_SECONDS) << 32 | crc32(f"{event.uid} {event.note}".encode(errors="replace"))
    body = {
        "apiVersion": "events.k8s.io/v1",
        "kind": "Event",
        "metadata": {"name": f"{name[:200]}.{number:x}", "namespace": namespace},
        "eventTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "reportingController": "kube-proxy",
        "reportingInstance": f"kube-proxy-{own_node}"[:128],
        "regarding": {**subject, "apiVersion": "v1", "name": name},
        "type": event.type,
        "reason": event.reason,
        "action": event.action,
        "note": event.note.encode(errors="replace")[:_MAX_NOTE_BYTES].decode(errors="ignore"),
    }
    path = f"/apis/events.k8s.io/v1/namespaces/{quote(namespace, safe='')}/events"
    try:
        async with asyncio.timeout(_POST_SECONDS), client.request("POST", path, {}, msgspec.json.encode(body)):
            log.debug("posted the Event %s", event.reason)
    except FAILURES as error:
        if not (isinstance(error, StatusError) and error.code == HTTPStatus.CONFLICT):
            log.warning("cannot post the Event %s: %s", event.reason, describe(error))
