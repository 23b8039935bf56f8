"""Running kustomize and helm on a stranger's files."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from vipline.config.stream import MAX_BYTES
from vipline.errors import SourceError
from vipline.review.repository.programs import search_path
from vipline.review.repository.tree import Tree

BUILD_SECONDS = 60
_POLL_SECONDS = 0.1
_MAX_COMPLAINT = 500
_FOR_THE_NETWORK = "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"


class Sandbox:
    """An empty home folder, and none of our environment: no token, plug-in, kubeconfig or git setting."""

    def __init__(self, home: Path, allows_remote: bool, stop: threading.Event) -> None:
        self.home, self.allows_remote, self._stop = home, allows_remote, stop
        self._deadline = time.monotonic() + BUILD_SECONDS
        self._variables = {
            "HOME": str(home),
            "TMPDIR": str(home),
            "PATH": search_path(),
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file" if allows_remote else "",
        }
        if allows_remote:
            self._variables |= {name: it for name, it in os.environ.items() if name.upper() in _FOR_THE_NETWORK}

    def run(self, *command: str | Path) -> bytes:
        name = os.path.basename(command[0])
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                command,
                cwd=self.home,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            while process.poll() is None:
                is_late = time.monotonic() > self._deadline or self._stop.is_set()
                if is_late or os.fstat(output.fileno()).st_size > MAX_BYTES:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
                    raise SourceError(f"{name} " + (f"took over {BUILD_SECONDS} s" if is_late else "wrote too much"))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            if process.returncode:
                errors.seek(0)
                raise SourceError(f"{name}: {_complaint(errors.read(1 << 20)) or f'status {process.returncode}'}")
            output.seek(0)
            return output.read()


def _complaint(errors: bytes) -> str:
    """Warnings come before the error. kustomize gives the cause last, after each step that led to it."""
    lines = errors.decode(errors="replace").splitlines()
    start = next((number for number, line in enumerate(lines) if line.lower().startswith("error")), 0)
    text = " ".join(" ".join(lines[start:]).split()).removeprefix("Error: ")
    return text if len(text) <= _MAX_COMPLAINT else f"...{text[-_MAX_COMPLAINT:]}"


class Buildable(ABC):
    """A folder that a program turns into manifests. Making one reads what it refers to, and runs nothing."""

    # What a remark says where the program is missing.
    without_program: ClassVar[str]

    def __init__(self, tree: Tree, folder: Path) -> None:
        self.tree, self.folder = tree, folder
        # A component or a library chart, which is only ever used by others.
        self.is_part = False
        # The files that building it reads, and the folders of those that it uses in turn.
        self.inputs: set[Path] = set()
        self.uses: set[Path] = set()
        # Those of its inputs that can be read as they are, where the program is missing.
        self.manifests: set[Path] = set()
        self.remote: list[str] = []
        self.obstacles: list[str] = []

    @staticmethod
    @abstractmethod
    def program() -> list[str] | None: ...

    @abstractmethod
    def build(self, sandbox: Sandbox, program: list[str]) -> bytes: ...
