"""Running the user's own kubectl, so that every way of logging in works."""

import subprocess
from typing import NamedTuple, TypeVar

import msgspec

from vipline.errors import Unavailable

_T = TypeVar("_T")
_GET_SECONDS = 120


class Kubectl(NamedTuple):
    kubeconfig: str = ""
    context: str = ""

    def run(self, *words: str, seconds: float) -> "subprocess.CompletedProcess[str]":
        flags = [f"--{name}={value}" for name, value in self._asdict().items() if value]
        try:
            return subprocess.run(
                ["kubectl", *flags, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except OSError as error:
            raise Unavailable(f"cannot run kubectl: {error.strerror}") from None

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


def last_line(text: str) -> str:
    """kubectl adds a line of its own after that of the command that failed."""
    lines = [it for it in text.strip().splitlines() if not it.startswith("command terminated with exit code")]
    return lines[-1][:300] if lines else "it printed nothing"
