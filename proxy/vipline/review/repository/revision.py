"""Reading one revision of a comparison: building its directories, and reading its files."""

import os
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import NamedTuple

from vipline.config.stream import Content, display_name, read_whole
from vipline.errors import SourceError
from vipline.review.repository.building import Buildable, Sandbox
from vipline.review.repository.helm import Chart
from vipline.review.repository.kustomize import Kustomization
from vipline.review.repository.objects import Cause, Parsed, ReadError, read_objects
from vipline.review.repository.scan import Scan
from vipline.review.repository.tree import SUFFIXES, Tree, digest_of

_MAX_PARALLEL_BUILDS = 8


class ManifestSource(NamedTuple):
    """A plain file, or one build of a directory."""

    name: str
    digest: bytes
    parsed: Parsed
    # The digest of each file that it was made from, by name.
    files: Mapping[str, bytes] = {}
    # Its directory, relative to the root of the repository.
    directory: PurePath | None = None
    left_out: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # Whether it may fail to build: a chart that gets required values from an umbrella or from a values file.
    is_optional: bool = False
    # The name of the chart, if it is built with a values file.
    chart: str | None = None
    is_subchart: bool = False


class SkippedFile(NamedTuple):
    digest: bytes
    reason: str


@dataclass
class Revision:
    built: dict[str, ManifestSource] = field(default_factory=dict)
    files: dict[str, ManifestSource] = field(default_factory=dict)
    # The names of the kustomizations that others use.
    bases: set[str] = field(default_factory=set)
    # The names of the manifests that go into builds.
    inputs: set[str] = field(default_factory=set)
    # Files that could affect Services, and that are in no source. By name.
    skipped: dict[str, SkippedFile] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def sources(self) -> list[ManifestSource]:
        return [*self.built.values(), *self.files.values()]


class Reader:
    """One reads both revisions, so that what they have in common is built or parsed once."""

    def __init__(self, follows_links: bool, is_comparison: bool) -> None:
        self._follows_links = follows_links
        self._is_comparison = is_comparison
        self._programs: dict[type[Buildable], list[str] | None] = {
            kind: kind.program() for kind in (Kustomization, Chart)
        }
        self._cache: dict[bytes, Parsed] = {}

    def add_file(self, revision: Revision, name: str, path: str, shown: str | None = None) -> Parsed:
        """For a file or a pipe that the user has named, and that must therefore hold manifests."""
        data = read_whole(path)
        parsed = read_objects(shown or display_name(path), data, must_be_manifest=True)
        revision.files[name] = ManifestSource(name, digest_of(data), parsed, {name: digest_of(data)})
        return parsed

    def add_tree(self, revision: Revision, scan: Scan, roots: Sequence[Buildable]) -> None:
        tree = scan.tree
        plain = dict.fromkeys(scan.plain)
        revision.bases |= {tree.name(path) for path in scan.buildables.keys() - {root.directory for root in roots}}
        self._add_skipped(revision, scan, roots)
        if not self._is_comparison:
            for root in (root for root in roots if not self._programs[type(root)]):
                revision.warnings.append(f"{root.missing_program}: files are read without patches or templates")
                plain |= dict.fromkeys(sorted(root.manifests))
            roots = [root for root in roots if self._programs[type(root)]]
        revision.inputs |= {tree.name(path) for path in {path for root in roots for path in root.manifests}}
        revision.built |= {source.name: source for source in self._build_all(scan, roots)}
        for path in plain:
            source = self._read(tree, path)
            if any(source.parsed):
                revision.files[source.name] = source

    def _add_skipped(self, revision: Revision, scan: Scan, roots: Sequence[Buildable]) -> None:
        tree = scan.tree
        built = {path for root in roots for path in root.inputs}
        reasons = dict.fromkeys(scan.other_tools_files, "it is for a tool that is not run")
        for buildable in scan.buildables.values():
            if buildable.is_library:
                unused = (path for path in buildable.inputs - built if not path.is_dir())
                reasons |= dict.fromkeys(unused, "it is in a component or a library chart that nothing uses")
            elif isinstance(buildable, Chart):
                untracked = (path for path in buildable.untracked if path.name.endswith(SUFFIXES))
                reasons |= dict.fromkeys(untracked, "git does not track it")
        generator_inputs = {
            path for root in roots if isinstance(root, Kustomization) for path in root.inputs - root.manifests
        }
        for path in *scan.plain, *scan.unlisted, *generator_inputs:
            is_values_file = "values" in path.name or path.parent.name == "values"
            if is_values_file and path.name.endswith(SUFFIXES) and not any(self._read(tree, path).parsed):
                reasons[path] = "it has values for a chart that is somewhere else"
        for path in scan.unlisted:
            if any(self._read(tree, path).parsed):
                reasons[path] = "no kustomization lists it"
        for path, reason in reasons.items():
            revision.skipped[tree.name(path)] = SkippedFile(tree.digest(path), reason)

    def _read(self, tree: Tree, path: Path) -> ManifestSource:
        name = tree.name(path)
        shown = tree.show(path)
        try:
            if not self._follows_links and path.resolve() != path and (tree.git_error or not tree.can_read(path)):
                raise SourceError(tree.git_error or tree.why_unreadable(path))
            if not path.is_file():
                raise SourceError(f"{shown}: it is not a regular file")
            data = read_whole(str(path))
        except (SourceError, RuntimeError) as error:  # `resolve` raises RuntimeError for a loop of links.
            digest = tree.combined_digest(path.parent, [path])
            return ManifestSource(name, digest, Parsed.failed(ReadError(str(error), Cause.UNREADABLE, digest)))
        digest = digest_of(data)
        parsed = self._cache.get(digest)
        if not parsed or parsed.errors:  # An error's message names its file.
            parsed = self._cache[digest] = read_objects(shown, data)
        return ManifestSource(
            name, digest, parsed, {name: digest}, PurePath(os.path.relpath(path.parent, tree.boundary))
        )

    def _build_all(self, scan: Scan, roots: Sequence[Buildable]) -> list[ManifestSource]:
        stop = threading.Event()
        builds = [(root, values) for root in roots for values in (None, *root.values_files())]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_PARALLEL_BUILDS)) as pool:
            try:
                sources = list(pool.map(lambda build: self._build(build[0], build[1], stop), builds))
            finally:
                stop.set()
        built_with_values = {source.chart for source in sources if not source.parsed.errors}
        subcharts = {
            scan.tree.name(root.directory) for root in roots if isinstance(root, Chart) and root.directory in scan.used
        }
        return [
            source._replace(
                is_optional=source.name in built_with_values | subcharts, is_subchart=source.name in subcharts
            )
            for source in sources
        ]

    def _build(self, root: Buildable, values: Path | None, stop: threading.Event) -> ManifestSource:
        tree = root.tree
        inputs = root.inputs - (set(root.values_files()) - {values})
        digest = tree.combined_digest(root.directory, inputs)
        subject = tree.show(root.directory) + (f" with {values.name}" if values else "")
        program = self._programs[type(root)]
        if not program or tree.git_error:
            parsed = Parsed.failed(ReadError(tree.git_error or root.missing_program, Cause.NO_PROGRAM))
        elif root.errors:
            parsed = Parsed.failed(*(ReadError(message, Cause.UNREADABLE) for message in root.errors))
        elif not (cached := self._cache.get(digest)):
            parsed = self._cache[digest] = _run(root, program, values, stop)
        else:
            parsed = cached
        if parsed.errors:
            parsed = Parsed.failed(*(_build_error(subject, error) for error in parsed.errors))
        return ManifestSource(
            tree.name(values or root.directory),
            digest,
            parsed,
            files={tree.name(path): tree.digest(path) for path in inputs if not path.is_dir()},
            directory=root.directory.relative_to(tree.boundary),
            left_out=root.left_out,
            warnings=[f"{subject} is built with an empty file, since {reason}" for reason in root.emptied.values()],
            chart=tree.name(root.directory) if values else None,
        )


def _run(root: Buildable, program: list[str], values: Path | None, stop: threading.Event) -> Parsed:
    with tempfile.TemporaryDirectory(prefix="vipline-") as scratch:
        home = Path(scratch).resolve()
        try:
            output = root.build(Sandbox(home, root.tree.allows_remote, stop), program, values)
        except (SourceError, OSError) as error:
            message = str(error).replace(f"{home}/tree/", "").replace(f"{home}/", "")
            message += Content(values.name, read_whole(str(values))).paste_hint() if values else root.paste_hint
            is_incomplete = (root.left_out or root.emptied) and root.needs_left_out.search(message)
            return Parsed.failed(ReadError(message, Cause.INCOMPLETE if is_incomplete else Cause.UNREADABLE))
    return read_objects("its output", output)


def _build_error(subject: str, error: ReadError) -> ReadError:
    """The fingerprint leaves out directories and line numbers, which differ between revisions for the same error."""
    fingerprint = re.sub(r"\S*/|:\d+|line \d+", "", error.message).encode(errors="replace")
    cause = Cause.UNREADABLE if error.cause is Cause.INVALID else error.cause
    return ReadError(f"{subject} cannot be built: {error.message}", cause, fingerprint)
