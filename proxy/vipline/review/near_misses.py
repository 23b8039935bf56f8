"""Telling a selector with a typo from one whose Pods are somewhere else."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from vipline.kube.objects import Key, Pod, key_of
from vipline.review.cluster import Cluster, Labels, PodsByLabel
from vipline.review.pods import sample_pod

Label = tuple[str, str | None]
# Kubernetes allows a prefix of 253 characters, and 63 each for the name and the value.
_MAX_LABEL = 400


class NearMisses:
    def __init__(self, cluster: Cluster, pods: PodsByLabel) -> None:
        self._cluster = cluster
        self._pods = pods

    @cached_property
    def _by_name(self) -> dict[Key, Labels]:
        return {key_of(workload): sample_pod(workload).metadata.labels or {} for workload in self._cluster.workloads()}

    @cached_property
    def _by_spelling(self) -> dict[tuple[str, str], set[Label]]:
        """Two labels that are one typo apart share a spelling, so none has to be compared with all the others."""
        pods = *self._cluster.of(Pod).values(), *map(sample_pod, self._cluster.workloads())
        index = defaultdict(set)
        for namespace, label in {
            (key_of(pod)[0], label) for pod in pods for label in (pod.metadata.labels or {}).items()
        }:
            for spelling in _spellings(label):
                index[namespace, spelling].add(label)
        return index

    def find(self, service: Key, selector: Labels) -> Labels | None:
        """The selector that was probably meant: it differs in one label, and matches Pods."""
        for label in selector.items():
            rest = {name: value for name, value in selector.items() if name != label[0]}
            for name, value in self._alternatives(service, label):
                if self._pods.select(service[0], meant := rest | {name: value}):
                    return meant
        return None

    def _alternatives(self, service: Key, label: Label) -> Iterator[Label]:
        near = {
            candidate
            for spelling in _spellings(label)
            for candidate in self._by_spelling.get((service[0], spelling), ())
        }
        yield from sorted((candidate for candidate in near if _is_typo(_text(label), _text(candidate))), key=_text)
        # A workload of the Service's own name is so likely meant that `web-app` counts as a typo for `web`.
        written = label[1]
        value = self._by_name.get(service, {}).get(label[0])
        if written and value and (written in value or value in written):
            yield label[0], value


def _text(label: Label) -> str:
    return f"{label[0]}={label[1]}"


def _letters(text: str) -> str:
    return re.sub("[-_./]", "", text).lower()


def _spellings(label: Label) -> set[str]:
    letters = _letters(_text(label))[:_MAX_LABEL]
    return {letters, *(letters[:at] + letters[at + 1 :] for at in range(len(letters)))}


def _is_typo(written: str, meant: str) -> bool:
    """For two labels that share a spelling. `v1` and `v2`, or `shard-a` and `shard-b`, are siblings and no typo."""
    if sorted(_letters(written)) == sorted(_letters(meant)):
        return written != meant and re.findall(r"\d+", written) == re.findall(r"\d+", meant)
    if re.sub(r"\d", "", _letters(written)) == re.sub(r"\d", "", _letters(meant)):
        return False
    words = [set(re.split("[-_./=]", text.lower())) for text in (written, meant)]
    is_same_length = len(_letters(written)) == len(_letters(meant))
    changed = sum(a != b for a, b in zip(_letters(written), _letters(meant), strict=False))
    return max(map(len, words[0] ^ words[1]), default=0) > 2 and (not is_same_length or changed == 1)
