"""Workspace paths, file helpers, the host claim and the scheduler lock."""

import json
import os
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from swarm_errors import SwarmError
from swarm_paths import (
    Root,
    find_root,
    generate_id,
    hold_scheduler_lock,
    is_locked,
    is_networked,
    iterate_ancestors,
    normalize_workspace_path,
    replace_file,
)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("ONLYNE_SWARM_ROOT", raising=False)
    (tmp_path / ".agents/.schedule").mkdir(parents=True)
    return Root(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [("./a/b/", "a/b"), ("a/_self", "a"), ("_root", "."), ("", "."), ("a/_root", "a/_root")],
)
def test_normalize_workspace_path_returns_the_canonical_path(name, expected_path):
    assert normalize_workspace_path(name) == expected_path


def test_iterate_ancestors_yields_the_nearest_first():
    assert list(iterate_ancestors("/a/b/c")) == ["/a/b", "/a", "/"]


def test_list_workspace_paths_returns_parents_first_and_skips_ignored_directories(root):
    for path in ("b", "a/c", ".hidden/d", "a/__pycache__", "node_modules/e"):
        Path(root.schedule_directory, path).mkdir(parents=True)
    assert root.list_workspace_paths() == [".", "a", "b", "a/c"]


def test_find_root_searches_ancestors_only_without_an_explicit_path(root, monkeypatch):
    monkeypatch.chdir(root.schedule_directory)
    assert find_root(None).path == root.path
    with pytest.raises(SwarmError):
        find_root(root.schedule_directory)


def test_generate_id_returns_a_canonical_uuid_v4():
    for generated_id in (generate_id() for _ in range(100)):
        assert str(uuid.UUID(generated_id, version=4)) == generated_id


def test_replace_file_removes_its_temporary_file_on_failure(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(IsADirectoryError):
        replace_file(str(tmp_path / "directory"), b"data")
    assert os.listdir(tmp_path) == ["directory"]


@pytest.mark.parametrize(
    ("mounts", "expected"),
    [
        ([("/", "ext4"), ("/shared", "nfs4")], True),
        ([("/", "ext4"), ("/share", "nfs4")], False),
        ([("/shared", "nfs4"), ("/shared", "tmpfs")], False),
        ([("/", "unknown")], True),
        ([], True),
    ],
)
def test_is_networked_uses_the_visible_mount(monkeypatch, mounts, expected):
    partitions = [SimpleNamespace(mountpoint=path, fstype=fstype) for path, fstype in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: partitions)
    assert is_networked("/shared/project") is expected


def test_scheduler_lock_is_exclusive_until_released(root):
    with hold_scheduler_lock(root):
        assert is_locked(root)
        with pytest.raises(SwarmError, match="already running"), hold_scheduler_lock(root):
            pass
    assert not is_locked(root)
    assert not os.path.exists(root.host_file)


def test_scheduler_lock_repair_recreates_deleted_files(root):
    with hold_scheduler_lock(root) as lock:
        os.unlink(root.lock_file)
        os.unlink(root.host_file)
        lock.repair()
        assert is_locked(root)
        assert json.loads(Path(root.host_file).read_text())["host"] == os.uname().nodename
