"""Running kustomize and helm on untrusted files."""

import contextlib
import os
import re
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
_MAX_ERROR_LENGTH = 500
_NETWORK_VARIABLES = "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"


class Sandbox:
    """An empty home directory, and none of our environment: no token, plug-in, kubeconfig or git setting."""

    def __init__(self, home: Path, allows_remote: bool, stop: threading.Event) -> None:
        self.home = home
        self._stop = stop
        self._deadline = time.monotonic() + BUILD_SECONDS
        self._variables = {
            "HOME": str(home),
            "TMPDIR": str(home),
            "PATH": search_path(),
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file" if allows_remote else "",
        }
        if allows_remote:
            self._variables |= {name: value for name, value in os.environ.items() if name.upper() in _NETWORK_VARIABLES}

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
                if is_late or any(os.fstat(file.fileno()).st_size > MAX_BYTES for file in (output, errors)):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
                    raise SourceError(f"{name} " + (f"took over {BUILD_SECONDS} s" if is_late else "wrote too much"))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            if process.returncode:
                errors.seek(0)
                raise SourceError(f"{name}: {_error_message(errors.read(1 << 20)) or f'status {process.returncode}'}")
            output.seek(0)
            return output.read()


def _error_message(errors: bytes) -> str:
    """Warnings come before the error. kustomize gives the cause last, after each step that led to it."""
    lines = errors.decode(errors="replace").splitlines()
    start = next((number for number, line in enumerate(lines) if line.lower().startswith("error")), 0)
    text = " ".join(" ".join(lines[start:]).split()).removeprefix("Error: ")
    return text if len(text) <= _MAX_ERROR_LENGTH else f"...{text[-_MAX_ERROR_LENGTH:]}"


class Buildable(ABC):
    """A directory that a program turns into manifests. Making one reads what it refers to, and runs nothing.

    The program is given a copy of the files that were checked here, and never the checkout itself.
    """

    missing_program: ClassVar[str]
    # The program's errors that mean that it needs something that was left out.
    needs_left_out: ClassVar[re.Pattern[str]]

    def __init__(self, tree: Tree, directory: Path) -> None:
        self.tree = tree
        self.directory = directory
        # A component or a library chart, which cannot be built by itself.
        self.is_library = False
        # The files that building it reads, and the directories of the kustomizations and charts that it uses.
        self.inputs: set[Path] = set()
        self.uses: set[Path] = set()
        # The inputs that `status` and `explain` read as they are if the program is missing.
        self.manifests: set[Path] = set()
        # What it is built without, each with the reason: remote resources, plug-ins and private files.
        self.left_out: list[str] = []
        # Generators' files that it is built with empty copies of, each with the reason.
        self.emptied: dict[Path, str] = {}
        self.errors: list[str] = []
        # For the program's error, if a file shows signs of having been pasted from a web page.
        self.paste_hint = ""

    def values_files(self) -> list[Path]:
        """The files that each make one more environment of this directory."""
        return []

    @staticmethod
    @abstractmethod
    def program() -> list[str] | None: ...

    @abstractmethod
    def build(self, sandbox: Sandbox, program: list[str], values: Path | None) -> bytes: ...
