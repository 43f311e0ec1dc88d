"""The process time of `send`, `submit` and `status`, compared with `python -c pass`."""

import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path

from harness import PROJECT, wait_until
from measurement import create_swarm, measure_interleaved, print_table, time_call

BASELINE = "python -c pass"


def create_virtual_environment(directory):
    """Create an environment with no editable install, whose finder would slow every start-up.

    Return the paths of its `python` and `onlyne-swarm`.
    """
    venv.create(directory, symlinks=True)
    [site_packages] = directory.glob("lib/*/site-packages")
    (site_packages / "project.pth").write_text(f"{PROJECT}\n{sysconfig.get_path('purelib')}\n")
    python_path = directory / "bin/python"
    script_path = directory / "bin/onlyne-swarm"
    script_body = Path(sys.executable).with_name("onlyne-swarm").read_text().partition("\n")[2]
    script_path.write_text(f"#!{python_path}\n{script_body}")
    script_path.chmod(0o755)
    return python_path, script_path


def time_process(swarm, *argv, **extra_env):
    env = swarm.env | extra_env
    return time_call(
        subprocess.check_call, argv, env=env, cwd=swarm.root, stdout=subprocess.DEVNULL
    )


def main():
    with create_swarm() as swarm:
        python_path, script_path = create_virtual_environment(swarm.base / "venv")
        swarm.command = [script_path]
        swarm.write_template("a", ["sleep", "600"])
        swarm.write_template("off", ["true"])
        swarm.start().run_cli("toggle", "off", "off")
        task_id = swarm.submit("a")
        wait_until(lambda: swarm.get_task(task_id)["state"] == "running")

        shim_path = swarm.root / ".onlyne/bin/onlyne-swarm"
        time_command = partial(time_process, swarm)
        measurements = {
            BASELINE: partial(time_command, python_path, "-c", "pass"),
            "send": partial(time_command, shim_path, "send", "off", "x", ONLYNE_SWARM_TASK=task_id),
            "submit": partial(time_command, script_path, "submit", "--to", "off", "x"),
            "status": partial(time_command, script_path, "status"),
        }
        times_s = measure_interleaved(measurements, 61)
    rows = [
        (name, elapsed_s * 1000, elapsed_s / times_s[BASELINE])
        for name, elapsed_s in times_s.items()
    ]
    print_table("Process time", rows, ("", "ms", "x Python"))


if __name__ == "__main__":
    main()
