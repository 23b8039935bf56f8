"""Directories of manifests as teams keep them, and `diff` between two of them."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from vipline.cli.app import vipline

NO_POD = "default/web:80 now refuses all connections (no running Pod matches its selector app={})"
LISTED = "resources: [service.yaml, deployment.yaml]\n"


def service(name="web", app="web", port="port: 80, targetPort: 8080", more=""):
    head = f"apiVersion: v1\nkind: Service\nmetadata:\n  name: {name}\n"
    return f"{head}spec:\n  selector:\n    app: {app}\n  ports: [{{{port}}}]\n  {more}\n"


def workload(kind="apps/v1 Deployment", ports="[{name: http, containerPort: 8080}]", sidecar="", app="web"):
    version, kind = kind.split()
    return (
        f"apiVersion: {version}\nkind: {kind}\nmetadata: {{name: web}}\nspec:\n  replicas: 2\n  template:\n"
        f"    metadata: {{labels: {{app: {app}}}}}\n"
        f"    spec:\n      containers: [{{name: web, image: web, ports: {ports}}}, {sidecar}]\n"
    )


def chart(app, name="shop", more=""):
    templates = under("templates", PLAIN | {"service.yaml": service(app="{{ .Values.app }}")})
    head = f"apiVersion: v2\nname: {name}\nversion: 1.0.0\n{more}"
    return under(name, templates | {"Chart.yaml": head, "values.yaml": f"app: {app}\n"})


PLAIN = {"service.yaml": service(), "deployment.yaml": workload()}
TYPO = PLAIN | {"service.yaml": service(app="wbe")}


def under(directory, files):
    return {f"{directory}/{name}": text for name, text in files.items()}


def save(directory, files):
    """A `Path` in place of the text makes a link."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def git(*arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def commit(files):
    save(Path(), files)
    git("add", ".")
    return git("commit", "--quiet", "--message=change")


def invoke(command, *arguments):
    return CliRunner().invoke(vipline, [command, "--hostname-override=node-1", *arguments], catch_exceptions=False)


class Verdict(NamedTuple):
    status: int
    # The lines of the text that say what happens to a Service.
    said: list[str]
    # The warnings, and then the changes that were not checked.
    remarks: list[str]


def check(*arguments):
    result = invoke("diff", "-R", "--fail-on=breakage", "-o", "json", *arguments)
    if not result.stdout:
        return Verdict(result.exit_code, [], [])
    report = json.loads(result.stdout)
    said = []
    for consequence in report["consequences"]:
        mark = "! " if consequence["breaks"] else "? " if consequence["uncertain"] else ""
        environment = f"[{consequence['environment']}] " if consequence["environment"] not in (None, ".") else ""
        subject = ":".join(filter(None, (consequence["service"], consequence["port"])))
        said.append(f"{mark}{environment}{subject} {consequence['text']}")
    unchecked = [f"Not checked: {reason}" for reason in report["unchecked"]]
    return Verdict(result.exit_code, said, report["remarks"] + unchecked)
