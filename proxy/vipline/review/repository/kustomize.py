"""What a kustomization refers to, and having kustomize build it.

kustomize has no switch that keeps it off the network or inside a tree. So each reference is checked here, and
kustomize reads each kustomization as it was parsed here, without the entries that must not be followed.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vipline.config.documents import parse_documents
from vipline.config.stream import Content, read_whole
from vipline.errors import SourceError
from vipline.review.repository.building import Buildable, Sandbox
from vipline.review.repository.programs import find_program
from vipline.review.repository.tree import KUSTOMIZATION_FILES, SUFFIXES, Tree

# Field names are case-folded, since Go matches them in any letter case.
_RESOURCES = {"resources", "bases", "components"}
_PLUGINS = {"generators", "transformers", "validators"}
_GENERATORS = {"configmapgenerator", "secretgenerator"}
# The fields that name files, in a kustomization or in the configuration of a built-in transformer or generator.
_FILES = {"crds", "configurations", "patchesstrategicmerge", "path", "paths", "files", "env", "envs", "targetfilepath"}
# The fields that contain such fields. Elsewhere, `path` means a field of an object.
_CONTAINERS = {"patches", "patchesjson6902", "replacements", "openapi", *_GENERATORS}
_REMOTE = re.compile(r"(https?|git|gh):|[a-z][a-z0-9+.-]*://|[^/@]+@[^/]+[:/]|github\.com[:/]", re.IGNORECASE)
_INLINE = re.compile(r"\n|: |^\s*\{")
_PLAIN_TAGS = {
    None,
    "!",
    *(f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "bool", "float", "null", "map", "seq")),
}
_FLUX = re.compile(rb"(?m)^apiVersion:\s*[\"']?kustomize\.toolkit\.fluxcd\.io/")


class _LeftOutError(Exception):
    """An entry of a kustomization cannot be followed, and the rest is built without it."""


def kustomization_in(tree: Tree, directory: Path) -> Path | None:
    """Flux has a kind of the same name, whose file is often called kustomization.yaml too."""
    for file in (directory / name for name in KUSTOMIZATION_FILES):
        if file.is_symlink() and not tree.can_read(file):
            return file
        if file.is_file() and not _FLUX.search(read_whole(str(file))):
            return file
    return None


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """The fields of a mapping, with one pair for each item of a list."""
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from ((name.casefold(), item) for item in (inner if isinstance(inner, list) else [inner]))


class Kustomization(Buildable):
    missing_program = "neither kustomize nor kubectl is installed"
    needs_left_out = re.compile(
        "no matches for|no resource matches|does not match a config|nothing selected|cannot be mapped to a field"
        "|is missing for replacement source|field specified in var"
    )

    def __init__(self, tree: Tree, directory: Path) -> None:
        super().__init__(tree, directory)
        self._reads_other_directories = False
        self._fetches = False
        # What kustomize is given in place of each kustomization file.
        self._rewritten: dict[Path, dict[str, Any]] = {}
        self._referenced: set[Path] = set()
        # Each directory to read. One that only configures plug-ins comes with the directory that runs them.
        self._queue: list[tuple[Path, Path | None]] = [(directory, None)]
        seen = set()
        for entry in self._queue:
            if entry not in seen:
                seen.add(entry)
                try:
                    self._read(*entry)
                except (SourceError, OSError, ValueError) as error:
                    self.errors.append(str(error))
                    self.manifests.update(self._files_beside(entry[0]))
        self.inputs |= self.manifests

    def _files_beside(self, directory: Path) -> list[Path]:
        files = (Path(entry) for entry in self.tree.entries(directory) if not entry.is_dir())
        return [file for file in files if file.name.endswith(SUFFIXES) and file.name not in KUSTOMIZATION_FILES]

    def _read(self, directory: Path, runner: Path | None) -> None:
        if not (file := kustomization_in(self.tree, directory)):
            raise SourceError(f"{self.tree.show(directory)} has no kustomization")
        self.inputs.add(file)
        if not self.tree.can_read(file):
            raise SourceError(self.tree.why_unreadable(file))
        where = self.tree.show(file)
        data = read_whole(str(file))
        self.paste_hint = self.paste_hint or Content(where, data).paste_hint()
        document: Any = next(iter(_parse(where, data)), {})
        if not isinstance(document, dict):
            raise SourceError(f"{where} is not a mapping of fields{self.paste_hint}")
        if directory == self.directory:
            self.is_library = document.get("kind") == "Component"
        # A kustomization that is reached twice, in different roles, is checked again in its rewritten form.
        document = self._rewritten.setdefault(file, document)
        for name, value in list(document.items()):
            if isinstance(value, list):
                document[name] = [
                    entry for entry in value if self._add_entry(directory, runner, name.casefold(), entry, where)
                ]
            elif not self._add_entry(directory, runner, name.casefold(), value, where):
                del document[name]

    def _add_entry(self, directory: Path, runner: Path | None, name: str, value: Any, where: str) -> bool:
        """Return False if the entry is left out."""
        try:
            if runner and name not in ("apiversion", "kind", "metadata", *_RESOURCES):
                # A patch could give a transformer a path that was not checked.
                self.errors.append(f"{where} changes the configuration of transformers, which is not supported")
            elif name in ("helmcharts", "helmchartinflationgenerator"):
                raise _LeftOutError("its helmCharts, since kustomize's plug-ins are never enabled")
            elif name in _RESOURCES or name in _PLUGINS:
                self._add_resource(directory, value, directory if name in _PLUGINS else runner, where)
            else:
                self._add_files(directory, name, value, where)
        except _LeftOutError as reason:
            self.left_out.append(str(reason))
            return False
        return True

    def _add_resource(self, directory: Path, reference: Any, runner: Path | None, where: str) -> None:
        if not isinstance(reference, str):
            return
        if runner and _INLINE.search(reference):
            self._add_plugins(runner, reference.encode(), where)
        if not (path := self._locate(directory, reference, where, may_be_inline=bool(runner))):
            return
        if path.is_dir():
            self.uses.add(path.resolve())
            self._queue.append((path.resolve(), runner))
        elif runner:
            self._add_plugins(runner, read_whole(str(path)), self.tree.show(path))
        else:
            self.manifests.add(path)

    def _add_plugins(self, runner: Path, data: bytes, where: str) -> None:
        queue = _parse(where, data)
        # This text is not rewritten. Under a tag such as `!!binary`, kustomize could read another reference.
        for event in yaml.parse(data, yaml.CSafeLoader):
            if getattr(event, "tag", None) not in _PLAIN_TAGS or getattr(event, "value", None) == "<<":
                raise SourceError(f"{where} has a YAML tag or a merge (<<), behind which a reference could hide")
        for document in queue:
            for name, value in _fields(document):
                if name == "items":
                    queue.append(value)
                elif name == "apiversion" and value not in ("builtin", "v1"):
                    raise _LeftOutError(f"the plug-in in {where}, since plug-ins are never enabled")
                else:
                    self._add_files(runner, name, value, where)

    def _add_files(self, directory: Path, name: str, value: Any, where: str, parent: str = "") -> None:
        if name in _CONTAINERS and isinstance(value, dict):
            for inner_name, inner_value in _fields(value):
                self._add_files(directory, inner_name, inner_value, where, name)
        elif (name in _FILES or name in _CONTAINERS) and isinstance(value, str) and value:
            reference = value.split("=", 1)[-1] if name == "files" else value
            may_be_missing = parent == "secretgenerator" or name != "files"
            if parent not in _GENERATORS or not self._empty_if_private(directory, reference, may_be_missing):
                is_patch = name in ("patchesstrategicmerge", "paths", "patches")
                self._locate(directory, reference, where, may_be_inline=is_patch)

    def _empty_if_private(self, directory: Path, reference: str, may_be_missing: bool) -> bool:
        """A generator's file, such as `.env`, is often kept out of git. The objects can be built without it."""
        path = Path(os.path.normpath(directory / reference))
        if _REMOTE.match(reference) or not self._stays_inside(directory, reference):
            return False
        if not self.tree.can_read(path):
            self.emptied[path] = self.tree.why_unreadable(path)
        elif may_be_missing and not path.exists():
            self.emptied[path] = f"{self.tree.show(path)} is missing"
        return path in self.emptied

    def _stays_inside(self, directory: Path, reference: str) -> bool:
        """A path that is absolute, or that leaves the tree and comes back, would leave the copy for good."""
        from_boundary = os.path.normpath(directory.relative_to(self.tree.boundary) / reference)
        if os.path.isabs(from_boundary) or from_boundary.split(os.sep)[0] == os.pardir:
            return False
        # kustomize takes out `..` before it follows links, as `normpath` does.
        return self.tree.contains(self.tree.boundary / from_boundary) and self.tree.contains(directory / reference)

    def _locate(self, directory: Path, reference: str, where: str, may_be_inline: bool) -> Path | None:
        is_inline = may_be_inline and bool(_INLINE.search(reference))
        if _REMOTE.match(reference) and (not is_inline or re.match(r"\S+://", reference)):
            self._add_remote(reference)
            return None
        path = Path(os.path.normpath(directory / reference))
        if is_inline and not os.path.lexists(path):
            return None
        if not self._stays_inside(directory, reference):
            self.errors.append(f"{where}: {reference} is absolute, or leads out of the tree")
            self.inputs.update([path] if path.is_symlink() else [])
            return None
        self.inputs.add(path)
        if not self.tree.can_read(path):
            raise _LeftOutError(f"a private file: {self.tree.why_unreadable(path)}")
        if path.is_dir() or path.is_file():
            self._reads_other_directories |= path.is_file() and not path.resolve().is_relative_to(directory)
            self._referenced.add(path)
            return path
        if re.match(r"[\w-]+(\.[\w-]+)+/.+/", reference):
            self._add_remote(reference)
        else:
            self.errors.append(f"{where}: there is no file or directory {reference}")
        return None

    def _add_remote(self, reference: str) -> None:
        if not self.tree.allows_remote:
            raise _LeftOutError(f"{reference}, which only --allow-remote fetches")
        self._fetches = True

    @staticmethod
    def program() -> list[str] | None:
        for name, verb in ("kustomize", "build"), ("kubectl", "kustomize"):
            if path := find_program(name):
                return [path, verb]
        return None

    def build(self, sandbox: Sandbox, program: list[str], values: Path | None) -> bytes:
        copy = sandbox.home / "tree"
        for path in self._referenced:
            target = self._place(path, copy)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                shutil.copyfile(path, target)
        for path in self.emptied:
            self._place(path, copy).touch()
        for path, document in self._rewritten.items():
            written = _tolerating_missing_objects(document, path.parent) if self.left_out else document
            # Not through a link: two kustomization files may be links to one, and lose different entries.
            target = self._place(path.parent, copy) / path.name
            target.parent.mkdir(exist_ok=True)
            target.unlink(missing_ok=True)
            target.write_text(yaml.safe_dump(written, default_style='"', sort_keys=False))
        # As Flux does, let a kustomization name files in other directories. They were checked to be in the tree.
        is_unrestricted = (self._reads_other_directories or self.emptied) and not self._fetches
        flags = ["--load-restrictor=LoadRestrictionsNone"] if is_unrestricted else []
        return sandbox.run(*program, copy / self.directory.relative_to(self.tree.boundary), *flags)

    def _place(self, path: Path, copy: Path) -> Path:
        """Where `path` belongs in the copy of the tree. Its parents, and the links on the way, are made."""
        boundary = real = self.tree.boundary
        for part in path.relative_to(boundary).parts:
            link = copy / real.relative_to(boundary) / part
            is_link = (real / part).is_symlink()
            real = Path(os.path.realpath(real / part))
            if not self.tree.contains(real):
                raise SourceError(self.tree.why_unreadable(real))
            if is_link and not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(copy / real.relative_to(boundary))
        target = copy / real.relative_to(boundary)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target


def _tolerating_missing_objects(document: dict[str, Any], directory: Path) -> dict[str, Any]:
    """kustomize fails on a patch for an object that was left out, unless the patch has a `target`."""
    result = dict(document)
    # A malformed kustomization stays as it is, for kustomize to report.
    with contextlib.suppress(SourceError, KeyError, TypeError, AttributeError):
        legacy = result.pop("patchesStrategicMerge", None) or ()
        entries = [{"patch" if _INLINE.search(entry) else "path": entry} for entry in legacy]
        entries += result.get("patches") or ()
        result["patches"] = [patch for entry in entries for patch in _with_targets(entry, directory)]
        for name in result.keys() & {"configMapGenerator", "secretGenerator"}:
            result[name] = [
                generator for generator in result[name] or () if generator.get("behavior") not in ("merge", "replace")
            ]
        return result
    return document


def _with_targets(entry: dict[str, Any], directory: Path) -> Iterator[dict[str, Any]]:
    if entry.get("target"):
        yield entry
        return
    path = entry.get("path")
    data = read_whole(os.path.normpath(directory / path)) if path else entry["patch"].encode()
    for patch in _parse("patch", data):
        target = {name: re.escape(value) for name, value in patch["metadata"].items() if name in ("name", "namespace")}
        yield {"patch": yaml.safe_dump(patch), "target": target | {"kind": patch["kind"]}}


def _parse(where: str, data: bytes) -> list[Any]:
    return [document.value for document in parse_documents(Content(where, data), is_json=False)]
