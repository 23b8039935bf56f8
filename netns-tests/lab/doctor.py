"""Asking `vipline doctor` about the lab's node. It runs in this process, which saves the start of an interpreter."""

from unittest import mock

from vipline.config.load import load_settings
from vipline.diagnose.doctor import runner


def examine(proxy, probes_all=False, service="", seconds=0.3):
    settings = load_settings({"--netns": proxy.lab.name()}, "nftables")[0]
    with mock.patch.multiple(runner, WATCH_SECONDS=seconds, WATCH_SECONDS_FOR_DROPS=seconds):
        diagnosis = runner.Doctor(settings, probes_all=probes_all, service=service).run(asks_proxy=True)
    assert not [note for note in diagnosis.notes if "could not" in note.text], diagnosis.notes
    diagnosis.notes = [note for note in diagnosis.notes if note.check != "not-tried"]
    return diagnosis


def findings(proxy):
    """By their checks. It fails if one check has two."""
    listed = examine(proxy).findings
    by_check = {finding.check: finding for finding in listed}
    assert len(by_check) == len(listed), listed
    return by_check


def words(finding):
    return " ".join([finding.summary, *finding.evidence, *finding.services, *finding.clients])


def mend(proxy, *found):
    for finding in found:
        proxy.lab.sh(f"export XTABLES_LOCKFILE={proxy.lab.directory}/xtables.lock; {finding.fix}")
