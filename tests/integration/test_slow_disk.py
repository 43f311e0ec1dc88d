"""A hop whose start is still being synced has not begun."""

import subprocess

import pytest

from harness import RECORD_START, build_shell_argv, wait_until

pytestmark = pytest.mark.slow

# A fake of a busy disk: in a runner, which leads its process group, a sync waits for a barrier.
SLOW_SYNC_SOURCE = r"""
#include <fcntl.h>
#include <unistd.h>

int fdatasync(int fd) {
    if (getpgrp() != getpid()) return 0;
    close(open(ROOT "/syncing", O_WRONLY | O_CREAT, 0600));
    while (access(ROOT "/barrier", F_OK)) usleep(5000);
    return 0;
}
"""


def submit_until_syncing(swarm, **template):
    library_path = swarm.base / "slow_sync.so"
    argv = ["cc", "-shared", "-fPIC", f'-DROOT="{swarm.root}"', "-xc", "-", "-o", library_path]
    subprocess.run(argv, input=SLOW_SYNC_SOURCE, text=True, check=True)
    swarm.write_template("a", build_shell_argv(RECORD_START, "echo ok"), **template)
    task_id = swarm.start(env={"LD_PRELOAD": str(library_path)}).submit("a")
    wait_until((swarm.root / "syncing").exists)
    return task_id


@pytest.mark.parametrize("force", [False, True])
def test_task_that_is_cancelled_during_the_sync_never_starts(swarm, force):
    task_id = submit_until_syncing(swarm)
    swarm.call("cancel", task_id=task_id, force=force)
    swarm.run_cli("status")  # the hop signals its runner just after the response
    swarm.release_barrier()
    swarm.wait(task_id)
    assert swarm.read_lines("starts") == []
    assert not (swarm.get_hop_directory(task_id) / "stderr").exists()
    assert swarm.call("status")["alerts"] == []
    assert swarm.run_task("a")["result"] == "ok\n"


def test_sync_counts_toward_no_timeout(swarm):
    task_id = submit_until_syncing(swarm, limits={"timeout_s": 1, "silence_s": 1})
    assert not swarm.call("wait", task_id=task_id, timeout_s=1.5)["ended"]
    swarm.release_barrier()
    assert swarm.wait(task_id)["all_done"]
