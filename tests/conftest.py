import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from harness import RECORD_START, WAIT_AT_BARRIER, Swarm, build_shell_argv
from model_server import ModelServer
from slurm_cluster import Cluster

settings.register_profile("quick", derandomize=True, max_examples=200, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=25, help="how often the chaos test kills")
    parser.addoption("--keep", action="store_true", help="keep each test's swarm in /tmp/sw*")


@pytest.fixture
def base(request):
    """Return a temporary directory. Its path is short, because agents open sockets by absolute path."""
    directory = Path(tempfile.mkdtemp(prefix="sw", dir="/tmp")).resolve()
    yield directory
    Swarm(directory).close()
    logs = [directory / "stderr", *directory.glob("*/.onlyne/logs/swarm.log")]
    logged = "".join(file.read_text(errors="replace") for file in logs if file.exists())
    if not request.config.getoption("--keep"):
        shutil.rmtree(directory, ignore_errors=True)
    assert "Traceback" not in logged, logged


@pytest.fixture
def swarm(base):
    instance = Swarm(base)
    yield instance
    instance.close()


@pytest.fixture
def swarm_with_running_hop(swarm):
    """A swarm whose one hop waits at the barrier, and will then send a task and finish."""
    swarm.write_template(
        "a",
        build_shell_argv(
            RECORD_START, WAIT_AT_BARRIER, "onlyne-swarm send b onward >&2", "echo kept"
        ),
    )
    swarm.write_template("b", ["cat"])
    swarm.first = swarm.start().submit("a")
    swarm.wait_for_starts(1)
    return swarm


@pytest.fixture(scope="session")
def _cluster():
    options = {
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
        "MessageTimeout": 3,
    }
    with Cluster(
        PreemptType="preempt/partition_prio", PreemptMode="REQUEUE", **options
    ) as instance:
        yield instance


@pytest.fixture
def cluster(_cluster, swarm):
    """Return a real Slurm cluster whose commands are on the swarm's PATH."""
    _cluster.add_to_swarm(swarm)
    yield _cluster
    swarm.close()
    _cluster.reset()


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server
