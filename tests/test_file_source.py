"""Following files as they are edited, renamed and swapped."""

import json
import os
import shutil
import time

import pytest

from support.commands import write_manifests
from support.following import Following
from support.manifests import service
from support.waiting import eventually
from vipline.sources.files import FileSource


def write(path, *names):
    path.parent.mkdir(exist_ok=True)
    return write_manifests(path, [service(name, "10.96.0.1") for name in names])


def follow(*paths):
    following = Following(FileSource(list(map(str, paths))))
    eventually(lambda: following.complete.is_set() or following.error() is not None)
    return following


def test_a_directory_is_followed_through_additions_renames_moves_and_deletions(tmp_path):
    write(tmp_path / "one.yaml", "a", "b")
    (tmp_path / "notes.txt").write_text("{")
    with follow(tmp_path) as following:
        assert following.services() == {"a", "b"}
        write(tmp_path / "two.json", "b", "c")
        write(tmp_path / "one.yaml", "a")
        (tmp_path / "two.json").rename(tmp_path / "three.yml")
        eventually(following.services, {"a", "b", "c"})
        (tmp_path / "three.yml").unlink()
        eventually(following.services, {"a"})


def test_subdirectories_are_followed_on_request(tmp_path):
    write(tmp_path / "old/one.yaml", "a")
    with Following(FileSource([str(tmp_path)], recursive=True)) as following:
        eventually(following.services, {"a"})
        write(tmp_path / "new/one.yaml", "b")
        eventually(following.services, {"a", "b"})
        write(tmp_path / "new/two.yaml", "c")
        shutil.rmtree(tmp_path / "old")
        eventually(following.services, {"b", "c"})


@pytest.mark.parametrize("given", ["", "services.yaml"])
def test_a_config_map_swap(tmp_path, given):
    write(tmp_path / "..first/services.yaml", "a")
    (tmp_path / "..data").symlink_to("..first")
    (tmp_path / "services.yaml").symlink_to("..data/services.yaml")
    with follow(tmp_path / given) as following:
        for old, new in ("first", "second"), ("second", "third"):
            write(tmp_path / f"..{new}/services.yaml", new)
            (tmp_path / "..data_tmp").symlink_to(f"..{new}")
            (tmp_path / "..data_tmp").rename(tmp_path / "..data")
            shutil.rmtree(tmp_path / f"..{old}")
            eventually(following.services, {new})


def test_a_directory_that_is_replaced_is_followed_on(tmp_path):
    directory = write(tmp_path / "live/one.yaml", "a").parent
    with follow(directory) as following:
        write(tmp_path / "next/one.yaml", "b")
        directory.rename(tmp_path / "old")
        (tmp_path / "next").rename(directory)
        eventually(following.services, {"b"})
        write(directory / "two.yaml", "c")
        eventually(following.services, {"b", "c"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_text("kind: ["), "one.yaml:2"),
        (lambda path: path.write_text(""), "it is empty"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "it is not a regular file"),
        (lambda path: (path.unlink(), path.symlink_to("/dev/zero")), "it is not a regular file"),
        (lambda path: path.write_text("[" * 99 + "&a [], " + "]" * 99 + "\n--- " + "[" * 99 + "[*a]"), "nested"),
    ],
)
def test_a_damaged_file_keeps_its_last_good_objects_and_blocks_no_other(tmp_path, caplog, damage, message):
    one, two = write(tmp_path / "one.yaml", "a"), write(tmp_path / "two.yaml", "b")
    with follow(one, two) as following:
        damage(one)
        eventually(lambda: message in caplog.text)
        write(two, "c")
        eventually(following.services, {"a", "c"})
        write(one, "d")
        eventually(following.services, {"d", "c"})


def test_a_name_that_kubernetes_would_refuse_is_served_with_a_warning(tmp_path, caplog):
    with follow(write(tmp_path / "one.yaml", "a", "Web", "web ")) as following:
        assert following.services() == {"a", "Web", "web "}
    assert "'Web' is not a valid Kubernetes name, and matches only the very same text (and 1 more)" in caplog.text


def test_a_name_that_is_not_utf_8_ends_nothing(tmp_path):
    write(tmp_path / "one.yaml", "a")
    with follow(tmp_path) as following:
        write(tmp_path / "one.yaml", "b")
        eventually(following.services, {"b"})
        write(tmp_path / os.fsdecode(b"caf\xe9.yaml"), "c")
        eventually(following.services, {"b", "c"})
        write(tmp_path / "one.yaml", "d")
        eventually(following.services, {"d", "c"})


def test_without_inotify_the_files_are_still_followed(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError("OS file watch limit reached")

    monkeypatch.setattr("watchfiles.watch", refuse)
    with follow(write(tmp_path / "one.yaml", "a")) as following:
        write(tmp_path / "one.yaml", "b")
        eventually(following.services, {"b"})
    assert caplog.text.count("watch limit reached") == 1


def test_a_reload_reads_a_file_that_looks_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr("vipline.sources.files.scanner._signature", lambda _: (1, 1))
    source = FileSource([str(write(tmp_path / "one.yaml", "a"))])
    with Following(source) as following:
        eventually(following.services, {"a"})
        write(tmp_path / "one.yaml", "b")
        source.reload()
        eventually(following.services, {"b"})


def test_a_file_is_not_read_while_it_is_being_written(tmp_path):
    path = write(tmp_path / "one.yaml", "a", "b")
    with follow(path) as following:
        with path.open("w") as slow:
            print(json.dumps(service("a", "10.96.0.1")), file=slow, flush=True)
            time.sleep(0.7)
            assert following.services() == {"a", "b"}
            print("---\n" + json.dumps(service("c", "10.96.0.1")), file=slow)
        eventually(following.services, {"a", "c"})


def test_a_mistake_at_the_start_is_fatal(tmp_path):
    write(tmp_path / "one.yaml", "a")
    write(tmp_path / "two.yaml", "a")
    with follow(tmp_path) as following:
        assert "two.yaml:1: Service default/a is already defined at" in str(following.error())
        assert not following.complete.is_set()
