"""Holding the alerts and the dashboard to what a running proxy exports."""

import contextlib
import http.client
import json
import re
import subprocess
import time
import urllib.parse

import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.commands import CHECKOUT
from testbed import programs
from testbed.processes import TIMEOUT_SECONDS

_PROMETHEUS = "127.0.0.1:9090"


def alert_rules():
    return [
        rule
        for group in yaml.safe_load((CHECKOUT / "deploy/chart/alerts.yaml").read_text())["groups"]
        for rule in group["rules"]
    ]


def dashboard_queries():
    panels = json.loads((CHECKOUT / "deploy/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$node", ".*").replace("$__rate_interval", "1m") for query in queries]


def _fetch(address, path):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def unknown_metrics(target):
    queries = " ".join([*dashboard_queries(), *(rule["expr"] for rule in alert_rules())])
    exported = {
        sample.name
        for family in text_string_to_metric_families(_fetch(target, "/metrics"))
        for sample in family.samples
    }
    return set(re.findall(r"\b(?:vipline|kubeproxy|process|rest|go)_\w+", queries)) - exported


def _has_data(query):
    with contextlib.suppress(ConnectionRefusedError, json.JSONDecodeError):
        answer = json.loads(_fetch(_PROMETHEUS, "/api/v1/query?" + urllib.parse.urlencode({"query": query})))
        assert answer["status"] == "success", answer
        return bool(answer["data"]["result"])
    return False


def queries_without_data(targets, directory):
    """A real Prometheus scrapes the targets, and is asked the dashboard's queries until each has an answer."""
    job = {"job_name": "vipline", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
    (directory / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = "--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={_PROMETHEUS}"
    queries, deadline = dashboard_queries(), time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen([programs.promtool().with_name("prometheus"), *flags], cwd=directory) as prometheus:
        try:
            while queries and time.monotonic() < deadline and prometheus.poll() is None:
                time.sleep(0.5)
                queries = [query for query in queries if not _has_data(query)]
        finally:
            prometheus.kill()
    return queries
