"""Comparing the files on disk with what was last read from them."""

import contextlib
import fcntl
import logging
import os
import signal
import stat
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence

from vipline.errors import SourceError
from vipline.kube.objects import Object
from vipline.sources.files.manifests import Identity, LocatedObject, describe, read_manifests
from vipline.sources.files.spelling import invalid_name

log = logging.getLogger(__name__)

_SUFFIXES = (".yaml", ".yml", ".json")
_Signature = tuple[int, ...]


def _signature(path: str) -> _Signature:
    """The stat fields that show a change to a file. They are empty for a stream, which can be read only once."""
    if path == "-" or not stat.S_ISREG((status := os.stat(path)).st_mode):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_open_for_writing(path: str) -> bool:
    """The kernel refuses a read lease on such a file. Where leases are unavailable, we cannot tell."""
    if sys.platform != "linux":
        return False
    try:
        with open(path, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The default signal would end the process.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _list_directory(path: str, recursive: bool) -> tuple[list[str], list[str]]:
    """The directory's manifests and subdirectories. Links to directories are not followed: they could form a loop."""
    files = []
    directories = [path]
    for directory in directories:
        with os.scandir(directory) as entries:
            for entry in sorted((entry for entry in entries if entry.name[0] != "."), key=lambda entry: entry.name):
                if recursive and entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                elif entry.name.endswith(_SUFFIXES):
                    files.append(os.path.normpath(entry.path))
    return files, directories[1:]


def _warn_of_invalid_names(objects: Iterable[LocatedObject]) -> None:
    """Objects with invalid names are served. But a slice in namespace `Shop` does nothing for a Service in `shop`."""
    invalid = [(found.where, name) for found in objects if (name := invalid_name(found.object))]
    if invalid:
        more = f" (and {len(invalid) - 1} more)" * (len(invalid) > 1)
        log.warning("%s: %r is not a valid Kubernetes name, and matches only the very same text%s", *invalid[0], more)


class Scanner:
    def __init__(self, paths: Sequence[str], stop: threading.Event, recursive: bool = False) -> None:
        self.has_unfinished_files = False
        self._paths = paths
        self._stop = stop
        self._recursive = recursive
        self._subdirectories: dict[str, list[str]] = {}
        # A pipe can keep its reader waiting for ever, so one is read only if `-f` names it, and only at the start.
        self._may_be_streams = set(map(os.path.normpath, paths))
        self._listings: dict[str, list[str]] = {}
        self._signatures: dict[str, _Signature] = {}
        self._errors: dict[str, str] = {}
        self._contents: dict[str, dict[Identity, LocatedObject]] = {}
        self._defining_files: dict[Identity, list[str]] = {}  # The first is the one in use.
        self._duplicated: set[Identity] = set()

    def directories(self) -> set[tuple[str, int]]:
        """The directories to watch, each with its inode, since an inotify watch does not follow a replaced one."""
        found = set()
        for path in self._paths:
            real = os.path.realpath(path)
            for directory in (
                os.path.dirname(os.path.abspath(path)),
                os.path.dirname(real),
                real,
                *self._subdirectories.get(path, ()),
            ):
                if path != "-" and os.path.isdir(directory) and os.access(directory, os.R_OK):
                    with contextlib.suppress(OSError):
                        found.add((os.path.realpath(directory), os.stat(directory).st_ino))
        return found

    def forget_signatures(self) -> None:
        """Have the next scan read every regular file, even one that looks unchanged."""
        self._signatures = {file: signature for file, signature in self._signatures.items() if not signature}

    def scan(self) -> tuple[dict[Identity, Object | None], list[str]]:
        """The objects that changed, and all that is wrong now. A broken file keeps its last good objects."""
        errors: list[str] = []
        touched: set[Identity] = set()
        self.has_unfinished_files = False
        files = dict.fromkeys(file for path in self._paths for file in self._files(path, errors))
        for file in files:
            if (objects := self._read_if_changed(file)) is not None:
                touched |= self._adopt(file, objects)
        self._may_be_streams.clear()
        # A file that is being renamed must not lose its objects while its new name cannot be read.
        if not self.has_unfinished_files:
            for file in (self._signatures.keys() | self._errors.keys() | self._contents.keys()) - files.keys():
                touched |= self._adopt(file, {})
                for known in self._contents, self._signatures, self._errors:
                    known.pop(file, None)
        changes = {identity: self._current(identity) for identity in touched}
        return changes, [*errors, *self._errors.values(), *sorted(map(self._duplicate_error, self._duplicated))]

    def _files(self, path: str, errors: list[str]) -> Iterator[str]:
        """A path that was given and is gone is an error, not a request to remove its Services."""
        try:
            if path != "-" and stat.S_ISDIR(os.stat(path).st_mode):
                self._listings[path], self._subdirectories[path] = _list_directory(path, self._recursive)
            else:
                self._listings[path] = [os.path.normpath(path)]
        except OSError as error:
            errors.append(f"{error.filename or path}: {error.strerror}")
        yield from self._listings.get(path, ())

    def _read_if_changed(self, file: str) -> dict[Identity, LocatedObject] | None:
        try:
            signature = _signature(file)
            if self._signatures.get(file) == signature:
                return None
            if not signature and file not in self._may_be_streams:
                self._signatures.pop(file, None)
                raise SourceError(f"{file}: it is not a regular file")
            if signature and _is_open_for_writing(file):
                self.has_unfinished_files = True
                raise SourceError(f"{file}: it is still being written")
            self._signatures[file] = signature
            objects = read_manifests(file, self._stop)
            if signature and not signature[1]:
                if self._contents.get(file):
                    raise SourceError(f"{file}: it is empty; to remove its objects, leave a comment in it")
                log.warning("%s is empty", file)
            if signature != _signature(file):
                self.has_unfinished_files = True
                raise SourceError(f"{file}: it is still being written")
        except OSError as error:
            self._errors[file] = f"{file}: {error.strerror}"
            self._signatures.pop(file, None)
        except SourceError as error:
            self._errors[file] = str(error)
        else:
            self._errors.pop(file, None)
            _warn_of_invalid_names(objects.values())
            return objects
        return None

    def _adopt(self, file: str, objects: dict[Identity, LocatedObject]) -> set[Identity]:
        before = self._contents.get(file, {})
        self._contents[file] = objects
        for identity in before.keys() ^ objects.keys():
            defining_files = self._defining_files.setdefault(identity, [])
            (defining_files.append if identity in objects else defining_files.remove)(file)
            (self._duplicated.add if len(defining_files) > 1 else self._duplicated.discard)(identity)
            if not defining_files:
                del self._defining_files[identity]
        edited = {
            identity
            for identity in before.keys() & objects.keys()
            if before[identity].object != objects[identity].object
        }
        return edited | (before.keys() ^ objects.keys())

    def _current(self, identity: Identity) -> Object | None:
        defining_files = self._defining_files.get(identity)
        return self._contents[defining_files[0]][identity].object if defining_files else None

    def _duplicate_error(self, identity: Identity) -> str:
        first, second = (self._contents[file][identity].where for file in self._defining_files[identity][:2])
        return f"{second}: {describe(identity)} is already defined at {first}"
