"""Running vipline as a user does."""

import json
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
VIPLINE = [sys.executable, "-m", "vipline"]
CLUSTER_FLAGS = ["--hostname-override=node-1", "--cluster-cidr=10.244.0.0/16,fd00:244::/32"]


def vipline(*arguments, **options):
    return subprocess.run([*VIPLINE, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def write_manifests(path, objects):
    """In one step, as a careful tool would."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)}))
    draft.replace(path)
    return path
