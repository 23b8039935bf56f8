"""Reading one side of a comparison: building its folders, and reading its files."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vipline.config.stream import display_name, read_whole
from vipline.errors import SourceError
from vipline.review.repository.building import Buildable, Sandbox
from vipline.review.repository.helm import Chart
from vipline.review.repository.kustomize import Kustomization
from vipline.review.repository.objects import Flaw, Identity, Reading, read_objects
from vipline.review.repository.survey import Survey
from vipline.review.repository.tree import Tree
from vipline.review.workloads import Manifest

_MAX_BUILDS_AT_ONCE = 8


class Unit(NamedTuple):
    """A file, or a folder that was built. A flaw that is excusable is no error while the digest stays the same."""

    name: str
    digest: bytes
    items: dict[Identity, Manifest]
    errors: Sequence[str] = ()
    excusable: Sequence[str] = ()


@dataclass
class Side:
    built: dict[str, Unit] = field(default_factory=dict)
    files: dict[str, Unit] = field(default_factory=dict)
    # The names of the kustomizations and charts that others use.
    bases: set[str] = field(default_factory=set)
    # The names of the files that go into what is built.
    inputs: set[str] = field(default_factory=set)
    # Files that play no part, though their author may think so. `excusable` says why.
    unused: list[Unit] = field(default_factory=list)


class Reader:
    """One reads both sides, so that what they have in common is built or parsed once."""

    def __init__(self, allows_remote: bool, follows_links: bool) -> None:
        self._allows_remote, self._follows_links = allows_remote, follows_links
        self._programs: dict[type[Buildable], list[str] | None] = {
            kind: kind.program() for kind in (Kustomization, Chart)
        }
        self._readings: dict[bytes, Reading] = {}
        self.missing_programs: dict[str, None] = {}

    def add_file(self, side: Side, name: str, path: str, shown: str | None = None) -> None:
        """For a file or a pipe that the user has named, and that must therefore hold manifests."""
        data = read_whole(path)
        reading = read_objects(shown or display_name(path), data, must_be_manifest=True)
        side.files[name] = Unit(
            name, hashlib.sha256(data).digest(), reading.items, [it.message for it in reading.flaws]
        )

    def add_tree(self, side: Side, survey: Survey, tops: Sequence[Buildable]) -> None:
        tree, plain = survey.tree, dict.fromkeys(survey.plain)
        side.bases |= {tree.name(it) for it in survey.buildables.keys() - {top.folder for top in tops}}
        buildable = [it for it in tops if self._programs[type(it)]]
        for top in (it for it in tops if not self._programs[type(it)]):
            self.missing_programs[top.without_program] = None
            plain |= dict.fromkeys(sorted(top.manifests))
        side.inputs |= {tree.name(path) for path in {path for it in buildable for path in it.manifests}}
        side.built |= {it.name: it for it in self._build_all(buildable)}
        for path in plain:
            unit = self._read(tree, path)
            if unit.items or unit.errors or unit.excusable:
                side.files[unit.name] = unit
        for unit, path in ((self._read(tree, it), it) for it in survey.unlisted):
            if unit.items or unit.errors or unit.excusable:
                side.unused.append(
                    unit._replace(excusable=[f"{tree.show(path)} is in no kustomization, so is not read"])
                )
        for chart in (it for it in buildable if isinstance(it, Chart)):
            for path in chart.other_values_files():
                remark = f"{tree.show(path)} is not read: a chart is built with its values.yaml alone"
                side.unused.append(Unit(tree.name(path), tree.digest(path.parent, [path]), {}, (), [remark]))

    def _read(self, tree: Tree, path: Path) -> Unit:
        name, shown = tree.name(path), tree.show(path)
        try:
            if not self._follows_links and os.path.islink(path) and not tree.holds(path):
                raise SourceError(tree.why_outside(path))
            if not path.is_file():
                raise SourceError(f"{shown}: it is not a regular file")
            data = read_whole(str(path))
        except SourceError as error:
            return Unit(name, tree.digest(path.parent, [path]), {}, excusable=[str(error)])
        digest = hashlib.sha256(data).digest()
        if not (reading := self._readings.get(digest)) or reading.flaws:
            reading = self._readings[digest] = read_objects(shown, data)
        errors = [it.message for it in reading.flaws if not it.is_template]
        templates = [f"{it.message}; it looks like a template" for it in reading.flaws if it.is_template]
        return Unit(name, digest, reading.items, errors, templates[:1])

    def _build_all(self, tops: Sequence[Buildable]) -> list[Unit]:
        stop = threading.Event()
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_BUILDS_AT_ONCE)) as pool:
            try:
                return list(pool.map(lambda top: self._build(top, stop), tops))
            finally:
                stop.set()

    def _build(self, top: Buildable, stop: threading.Event) -> Unit:
        tree = top.tree
        digest, shown = tree.digest(top.folder, top.inputs), tree.show(top.folder)
        obstacle = next(iter(top.obstacles), None)
        if top.remote and not self._allows_remote:
            obstacle = obstacle or f"it refers to {top.remote[0]}, which only --allow-remote fetches"
        if obstacle:
            reading = Reading({}, [Flaw(obstacle, False)])
        elif not (known := self._readings.get(digest)) or known.flaws:
            reading = self._readings[digest] = self._run(top, stop)
        else:
            reading = known
        if not reading.flaws:
            return Unit(tree.name(top.folder), digest, reading.items)
        if isinstance(top, Kustomization):
            digest = tree.digest(top.folder, [*top.inputs, *top.files_beside(top.folder)])
        return Unit(tree.name(top.folder), digest, {}, (), [f"{shown} cannot be built: {reading.flaws[0].message}"])

    def _run(self, top: Buildable, stop: threading.Event) -> Reading:
        try:
            with tempfile.TemporaryDirectory(prefix="vipline-") as home:
                output = top.build(Sandbox(Path(home), self._allows_remote, stop), self._programs[type(top)] or [])
        except (SourceError, OSError) as error:
            return Reading({}, [Flaw(str(error).replace(str(top.tree.top), top.tree.shown), False)])
        return read_objects("its output", output)
