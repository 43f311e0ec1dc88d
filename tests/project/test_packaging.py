"""The three installation methods: a wheel, a git URL, and a vendored directory."""

import configparser
import shutil
import subprocess
import sys
import sysconfig

import pytest

from harness import PROJECT, build_shell_argv

MODULE_PATHS = list(PROJECT.glob("*.py"))


def run_command(*argv, **options):
    subprocess.run([str(argument) for argument in argv], check=True, **options)


def copy_project(target_directory):
    target_directory.mkdir(parents=True)
    for path in (PROJECT / "setup.cfg", PROJECT / "README.md", *MODULE_PATHS):
        shutil.copy(path, target_directory)
    shutil.copytree(PROJECT / "swarm_data", target_directory / "swarm_data")
    return target_directory


def create_empty_venv(parent_directory):
    """Return the path of the interpreter."""
    run_command(sys.executable, "-m", "venv", "--without-pip", parent_directory / "venv")
    return parent_directory / "venv/bin/python"


def build_wheel(project_directory):
    run_command(sys.executable, "-m", "build", "-q", project_directory)
    [wheel_path] = project_directory.glob("dist/*.whl")
    return wheel_path


def create_git_repository(project_directory, env):
    """Return the URL from which pip installs it."""
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Add the source"]):
        run_command("git", *arguments, cwd=project_directory, env=env)
    return f"git+file://{project_directory}"


def test_setup_cfg_lists_every_module():
    config = configparser.ConfigParser()
    config.read(PROJECT / "setup.cfg")
    module_names = {path.stem for path in MODULE_PATHS} - {"setup"}
    assert set(config["options"]["py_modules"].split()) == module_names


@pytest.mark.interop
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_demo_and_init(swarm, source):
    project_directory = copy_project(swarm.base / "source")
    python = create_empty_venv(swarm.base)
    if source == "wheel":
        requirement = build_wheel(project_directory)
    else:
        requirement = create_git_repository(project_directory, swarm.env)
    run_command(sys.executable, "-m", "pip", "--python", python, "install", "-q", requirement)
    shutil.rmtree(project_directory)
    swarm.env["PATH"] = "/usr/bin:/bin"

    swarm.command = [python.with_name("onlyne-swarm")]
    report = swarm.run_cli_json("demo", swarm.base / "demo")["report"]
    assert report["why"].startswith("5 requests: 3 approved")
    swarm.command = [python, "-m", "onlyne_swarm"]
    assert swarm.run_cli_json("init")["workspaces"] == 4


@pytest.fixture
def vendored_swarm(swarm):
    """A swarm that runs its own copy of the source, in a venv without the dependencies."""
    copy_project(swarm.root / "harness/onlyne-swarm")
    swarm.command = [create_empty_venv(swarm.base), "harness/onlyne-swarm/onlyne_swarm.py"]
    swarm.env["PATH"] = "/usr/bin:/bin"
    return swarm


def test_vendored_copy_reports_how_to_install_missing_dependencies(vendored_swarm):
    python = vendored_swarm.command[0]
    error_text = vendored_swarm.run_cli_expecting_error("run")
    assert f"run `{python} -m pip install gevent" in error_text


def test_vendored_copy_is_the_command_that_hops_run(vendored_swarm):
    swarm = vendored_swarm
    [site_packages] = swarm.base.glob("venv/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    swarm.write_template("a", build_shell_argv("onlyne-swarm send b x"))
    swarm.write_template("b", build_shell_argv('cat "$(command -v onlyne-swarm)"'))
    verdict = swarm.start().wait(swarm.submit("a"))
    assert f"{swarm.root}/harness/onlyne-swarm/" in verdict["last"]["result"]
