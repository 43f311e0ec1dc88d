"""A root that several hosts share. A `sitecustomize` fakes the host name and filesystem type."""

import os

import pytest

from harness import build_shell_argv

SITECUSTOMIZE = """
import os, psutil
list_partitions = psutil.disk_partitions
uname = os.uname()
psutil.disk_partitions = lambda all: [
    mount._replace(fstype=os.environ["FAKE_FILESYSTEM"]) for mount in list_partitions(all)
]
os.uname = lambda: os.uname_result((uname[0], os.environ["FAKE_HOST"], *uname[2:]))
"""


def build_host_env(swarm, host_name, filesystem):
    """Return the variables that give a command `host_name` and the type `filesystem`."""
    site_directory = swarm.write("../site/sitecustomize.py", SITECUSTOMIZE).parent
    return {
        "PYTHONPATH": str(site_directory),
        "FAKE_HOST": host_name,
        "FAKE_FILESYSTEM": filesystem,
    }


@pytest.mark.parametrize(
    ("filesystem", "journal_mode"), [("ext4", "wal"), ("nfs4", "delete"), ("unknown", "delete")]
)
@pytest.mark.slow
def test_ledger_uses_shared_memory_only_on_a_local_filesystem(swarm, filesystem, journal_mode):
    swarm.write_template("a", build_shell_argv("echo ok"))
    swarm.start().run_task("a")
    swarm.kill()
    swarm.start(env=build_host_env(swarm, os.uname().nodename, filesystem)).run_task("a")
    assert swarm.query_ledger("PRAGMA journal_mode") == [{"journal_mode": journal_mode}]
    assert (swarm.root / ".onlyne/swarm.db-shm").exists() == (journal_mode == "wal")
    assert len(swarm.list_tasks("state = 'closed'")) == 2


@pytest.mark.parametrize("first_filesystem", ["nfs4", "xfs"])
@pytest.mark.slow
def test_second_host_is_rejected_until_the_first_has_stopped(swarm, first_filesystem):
    swarm.write_template("a", build_shell_argv("echo ok"))
    first_env = build_host_env(swarm, "one", first_filesystem)
    second_env = build_host_env(swarm, "two", "nfs4")
    swarm.start(env=first_env).kill()  # simulates a lock that the second host cannot see
    for command in (["run"], ["status"], ["submit", "--to", "a", "x"], ["pause"], ["report"]):
        assert "locked by host one" in swarm.run_cli_expecting_error(*command, env=second_env)
    swarm.start(env=first_env).stop()
    assert swarm.start(env=second_env).run_task("a")["result"] == "ok\n"


def test_renamed_host_is_accepted_on_a_local_filesystem(swarm):
    swarm.write_template("a", build_shell_argv("echo ok"))
    swarm.start(env=build_host_env(swarm, "one", "ext4")).kill()
    swarm.start(env=build_host_env(swarm, "two", "ext4"))
    assert swarm.run_task("a")["result"] == "ok\n"


@pytest.mark.slow
def test_sandbox_files_are_reopened_before_git_reads_them_on_a_network_filesystem(swarm):
    swarm.commit_files({"old": "old"})
    swarm.write_template("a", build_shell_argv("echo new >old"), sandbox={"verify": ["true"]})
    swarm.write("../bin/head", '#!/bin/sh\necho "$@" >>"$HOME/opened"\n').chmod(0o755)
    swarm.start(env=build_host_env(swarm, os.uname().nodename, "nfs4"))
    assert swarm.run_task("a")["outcome"] == "done"
    assert any("/p/old" in line for line in swarm.read_lines("../home/opened"))
