"""A scripted API server with Services a and b, behind TLS, and sources that log in to it."""

import asyncio
import contextlib
import json

from support.certificates import kubeconfig, make_certificate, server_context
from support.following import Following
from support.http2_front import Http2Front
from support.manifests import service
from support.scripted_api import ScriptedApi
from support.tracking import settings, tracked
from support.waiting import eventually
from vipline.sources.api import ApiSource

A, B, C = (service(name, "10.96.0.1") for name in "abc")
PROTOCOLS = "http1", "http2"


@contextlib.contextmanager
def served_api(directory, protocol, certificate="ca"):
    """The server's `front` is what the client connects to: itself for HTTP/1.1."""
    if certificate == "ca":
        make_certificate(directory, "ca")
    tls = server_context(directory, certificate)
    with contextlib.ExitStack() as stack:
        api = stack.enter_context(ScriptedApi(tls if protocol == "http1" else None))
        api.front = api if protocol == "http1" else stack.enter_context(Http2Front(api, tls))
        api.directory = directory
        api.put(A, B)
        yield api


def source(api, user=None, fields=None, **cluster):
    path = api.directory / "kubeconfig"
    path.write_text(json.dumps(kubeconfig(cluster.pop("server", api.front.url), user, **cluster)))
    return ApiSource(settings(kubeconfig=str(path), **fields or {}))


def follow(api, user=None, **fields):
    made = source(api, user, fields)
    following = Following(made)
    following.source = made
    return following


def load(source):
    tracker = tracked()
    asyncio.run(source.load(tracker))
    return {name.partition("/")[2] for name in tracker.services()}


def await_watches(api):
    eventually(
        lambda: all(api.watches[resource] for resource in ("services", "endpointslices", "nodes", "servicecidrs"))
    )


def cut(api):
    if api.front is not api:
        api.front.tell_links("cut")
    api.cut()


def connection_count(api):
    return api.connection_count if api.front is api else len(api.front.attempt_times)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
