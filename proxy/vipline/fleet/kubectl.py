"""Running the user's own kubectl, so that every way of logging in works."""

import os
import shutil
import subprocess
from typing import NamedTuple, TypeVar

import msgspec

from vipline.errors import Unavailable

_T = TypeVar("_T")
_GET_SECONDS = 120
_KUBECONFIG = "~/.kube/config"


class Kubectl(NamedTuple):
    kubeconfig: str = ""
    context: str = ""

    def start(self, *words: str) -> "subprocess.Popen[str]":
        flags = [f"--{name}={value}" for name, value in self._asdict().items() if value]
        try:
            return subprocess.Popen(
                ["kubectl", *flags, *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise Unavailable(f"cannot run kubectl: {error.strerror}") from None

    def run(self, *words: str, seconds: float) -> "subprocess.CompletedProcess[str]":
        with self.start(*words) as process:
            try:
                return wait_for(process, seconds)
            finally:
                process.kill()

    def is_configured(self) -> bool:
        """Whether kubectl is installed and has a kubeconfig. Without one, it would try localhost:8080."""
        has_config = self.kubeconfig or os.environ.get("KUBECONFIG") or os.path.exists(os.path.expanduser(_KUBECONFIG))
        return bool(has_config and shutil.which("kubectl"))

    def output(self, *words: str) -> str:
        try:
            done = self.run(*words, seconds=_GET_SECONDS)
        except subprocess.TimeoutExpired:
            raise Unavailable(f"`kubectl {' '.join(words[:2])}` took more than {_GET_SECONDS} s") from None
        if done.returncode:
            raise Unavailable(f"`kubectl {' '.join(words[:2])}` failed: {last_line(done.stderr)}")
        return done.stdout

    def get(self, kind: type[_T], *words: str) -> _T:
        try:
            return msgspec.json.decode(self.output("get", *words, "-o", "json"), type=kind)
        except msgspec.DecodeError as error:
            raise Unavailable(f"cannot read what `kubectl get {words[0]}` printed: {error}") from None

    def namespace(self) -> str:
        """The current context's namespace."""
        return self.output("config", "view", "--minify", "-o", "jsonpath={..namespace}").strip() or "default"


def wait_for(process: "subprocess.Popen[str]", seconds: float) -> "subprocess.CompletedProcess[str]":
    """After TimeoutExpired the process still runs, and can be waited for again."""
    stdout, stderr = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def last_line(text: str) -> str:
    """kubectl adds a line of its own after that of the command that failed."""
    lines = [line for line in text.strip().splitlines() if not line.startswith("command terminated with exit code")]
    return lines[-1][:300] if lines else "it printed nothing"
