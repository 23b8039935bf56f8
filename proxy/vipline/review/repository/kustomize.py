"""What a kustomization refers to, and having kustomize build it.

kustomize has no switch that keeps it off the network or inside a tree, so each reference is checked here first.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vipline.config.documents import parse_documents
from vipline.config.stream import Content, read_whole
from vipline.errors import SourceError
from vipline.review.repository.building import Buildable, Sandbox
from vipline.review.repository.programs import find_program
from vipline.review.repository.tree import SUFFIXES, Tree

FILE_NAMES = "kustomization.yaml", "kustomization.yml", "Kustomization"
# Field names are folded, since Go matches them in any letter case.
_RESOURCES = {"resources", "bases", "components"}
_PLUGINS = {"generators", "transformers", "validators"}
# The fields that name files, in a kustomization or in the configuration of a built-in transformer or generator.
_FILES = {"crds", "configurations", "patchesstrategicmerge", "path", "paths", "files", "env", "envs", "targetfilepath"}
# The fields that have such fields inside them. Elsewhere, `path` means a field of an object.
_HOLDERS = {"patches", "patchesjson6902", "replacements", "openapi", "configmapgenerator", "secretgenerator"}
_REMOTE = re.compile(r"(https?|git|gh):|[a-z][a-z0-9+.-]*://|[^/@]+@[^/]+[:/]|github\.com[:/]", re.IGNORECASE)
_INLINE = re.compile(r"\n|: |^\s*\{")
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{it}" for it in ("str", "int", "bool", "float", "null", "map", "seq"))}
_FLUX = re.compile(rb"(?m)^apiVersion:\s*[\"']?kustomize\.toolkit\.fluxcd\.io/")


def kustomization_in(tree: Tree, folder: Path) -> Path | None:
    """Flux has a kind of the same name, whose file is often called the same too."""
    for file in (folder / name for name in FILE_NAMES):
        if file.is_symlink() and not tree.holds(file):
            return file
        if file.is_file() and not _FLUX.search(read_whole(str(file))):
            return file
    return None


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """The fields of a mapping, with one pair for each item of a list."""
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from ((name.casefold(), item) for item in (inner if isinstance(inner, list) else [inner]))


class Kustomization(Buildable):
    without_program = "neither kustomize nor kubectl is installed: resources are read as they are, without patches"

    def __init__(self, tree: Tree, folder: Path) -> None:
        super().__init__(tree, folder)
        self._reads_other_folders = False
        # Each folder to read. One that only configures transformers comes with the folder that runs them.
        self._waiting: list[tuple[Path, Path | None]] = [(folder, None)]
        seen = set()
        for entry in self._waiting:
            if entry not in seen:
                seen.add(entry)
                try:
                    self._read(*entry)
                except (SourceError, OSError, ValueError) as error:
                    self.obstacles.append(str(error))
                    self.manifests.update(it for it in self.files_beside(entry[0]) if it.name not in FILE_NAMES)
        self.inputs |= self.manifests

    def files_beside(self, folder: Path) -> list[Path]:
        return [Path(it) for it in self.tree.entries(folder) if it.name.endswith(SUFFIXES) and not it.is_dir()]

    def _read(self, folder: Path, runner: Path | None) -> None:
        if not (file := kustomization_in(self.tree, folder)):
            raise SourceError(f"{self.tree.show(folder)} has no kustomization")
        self.inputs.add(file)
        if not self.tree.holds(file):
            raise SourceError(self.tree.why_outside(file))
        where = self.tree.show(file)
        for name, value in (it for document in _parse(where, read_whole(str(file))) for it in _fields(document)):
            if name == "kind" and folder == self.folder:
                self.is_part = value == "Component"
            elif runner and name not in ("apiversion", "kind", "metadata", *_RESOURCES):
                # A patch could give a transformer a path that we have not seen.
                self.obstacles.append(f"{where} changes the configuration of transformers, which is not followed")
            elif name in ("helmcharts", "helmchartinflationgenerator"):
                self.obstacles.append(f"{where} needs kustomize's Helm plug-in, and plug-ins are never enabled")
            elif name in _RESOURCES or name in _PLUGINS:
                self._add_resource(folder, value, folder if name in _PLUGINS else runner, where)
            else:
                self._add_files(folder, name, value, where)

    def _add_resource(self, folder: Path, reference: Any, runner: Path | None, where: str) -> None:
        if not isinstance(reference, str):
            return
        if runner and _INLINE.search(reference):
            self._add_plugins(runner, reference.encode(), where)
        if not (path := self._locate(folder, reference, where, may_be_inline=bool(runner))):
            return
        if path.is_dir():
            self.uses.add(path.resolve())
            self._waiting.append((path.resolve(), runner))
        elif runner:
            self._add_plugins(runner, read_whole(str(path)), self.tree.show(path))
        else:
            self.manifests.add(path)

    def _add_plugins(self, runner: Path, data: bytes, where: str) -> None:
        waiting = _parse(where, data)
        for name, value in (it for document in waiting for it in _fields(document)):
            if name == "items":
                waiting.append(value)
            elif name == "apiversion" and value not in ("builtin", "v1"):
                self.obstacles.append(f"{where} needs a plug-in, and plug-ins are never enabled")
            else:
                self._add_files(runner, name, value, where)

    def _add_files(self, folder: Path, name: str, value: Any, where: str) -> None:
        if name in _HOLDERS and isinstance(value, dict):
            for field in _fields(value):
                self._add_files(folder, *field, where)
        elif (name in _FILES or name in _HOLDERS) and isinstance(value, str) and value:
            reference = value.split("=", 1)[-1] if name == "files" else value
            self._locate(folder, reference, where, may_be_inline=name in ("patchesstrategicmerge", "paths", "patches"))

    def _locate(self, folder: Path, reference: str, where: str, may_be_inline: bool) -> Path | None:
        is_inline = may_be_inline and bool(_INLINE.search(reference))
        if _REMOTE.match(reference) and (not is_inline or re.match(r"\S+://", reference)):
            self.remote.append(reference)
            return None
        # kustomize takes out `..` before it follows links, as `normpath` does.
        path = Path(os.path.normpath(folder / reference))
        if is_inline and not os.path.lexists(path):
            return None
        self.inputs.add(path)
        if not (self.tree.holds(path) and self.tree.holds(folder / reference)):
            self.obstacles.append(f"{where}: {self.tree.why_outside(path)}")
        elif path.is_dir():
            return path
        elif path.is_file():
            self._reads_other_folders |= not path.resolve().is_relative_to(folder)
            return path
        elif re.match(r"[\w-]+(\.[\w-]+)+/.+/", reference):
            self.remote.append(reference)
        else:
            self.obstacles.append(f"{where}: there is no file or folder {reference}")
        return None

    @staticmethod
    def program() -> list[str] | None:
        for name, verb in ("kustomize", "build"), ("kubectl", "kustomize"):
            if path := find_program(name):
                return [path, verb]
        return None

    def build(self, sandbox: Sandbox, program: list[str]) -> bytes:
        """Like Flux, we let a kustomization name files in other folders, having seen that they are in the tree."""
        is_free = self._reads_other_folders and not self.remote
        return sandbox.run(*program, self.folder, *(["--load-restrictor=LoadRestrictionsNone"] if is_free else []))


def _parse(where: str, data: bytes) -> list[Any]:
    """Under a tag such as `!!binary`, or in a merge, kustomize could read another reference than we do."""
    documents = [it.value for it in parse_documents(Content(where, data), is_json=False)]
    for event in yaml.parse(data, yaml.CSafeLoader):
        if getattr(event, "tag", None) not in _PLAIN_TAGS or getattr(event, "value", None) == "<<":
            raise SourceError(f"{where} has a YAML tag or a merge (<<), behind which a reference could hide")
    return documents
