"""Template merging, overlays and sync, through the `workspace` command."""

import json
import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import build_message, build_shell_argv, wait_until
from swarm_paths import Root
from swarm_tree import ChangeTracker, TemplateWatcher, Tree, diff_layers, merge_layers

TEMPLATE = ".agents/.schedule/a/template.workspace.jsonc"
OVERLAY = ".ws/a/.onlyne/swarm.workspace.jsonc"


def get_settings(swarm, path):
    return swarm.run_cli_json("workspace", "show", path)["settings"]


def sync_workspaces(swarm):
    return json.loads(swarm.run_cli("workspace", "sync").stdout)


def test_workspace_show_merges_layers_and_names_source_files(swarm):
    swarm.write_template(".", name="top", role="be kind", model={"provider": "p", "model": "m"})
    swarm.write_template(
        "a", name="alpha", model={"model": "n"}, back_edges=["c"], agent_args=["x", "y"]
    )
    swarm.write_template(
        "a/b", role="", model={"effort": "high"}, back_edges=["."], agent_args=["./z"]
    )
    swarm.write_template("c")
    description = swarm.run_cli_json("workspace", "show", "a/b")
    assert description["settings"] == {
        "agent": "pi",
        "name": "b",
        "role": "be kind",
        "model": {"provider": "p", "model": "n", "effort": "high"},
        "back_edges": [".", "c"],
        "agent_args": [f"{swarm.root}/.agents/.schedule/a/b/z"],
    }
    assert description["sources"]["model.model"] == TEMPLATE
    assert description["sources"]["name"] == "default"
    assert (
        f'From {TEMPLATE}\n  model.model: "n"' in swarm.run_cli("workspace", "show", "a/b").stdout
    )


@pytest.mark.parametrize(
    ("edge", "target"),
    [
        ("c", "c"),
        ("kid", "a/b/kid"),
        ("sib", "a/sib"),
        ("../c", "a/c"),
        ("../../../c", "c"),
        ("..", "a"),
    ],
)
def test_back_edge_resolves_to_workspace(swarm, edge, target):
    for path in ("c", "a/c", "a/sib", "a/b/kid"):
        swarm.write_template(path)
    swarm.write_template("a/b", back_edges=[edge])
    assert get_settings(swarm, "a/b")["back_edges"] == [target]
    assert get_settings(swarm, "a/b/kid")["back_edges"] == [target]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (b'{\n"rol": "x"}', ":2: unknown key rol; did you mean role?"),
        (b'{"model": {\n\n"efort": "x"}}', ":3: unknown key model.efort; did you mean effort?"),
        (b'{"role": "x", // "role"\n role: "y"}', ":2: duplicate key role"),
        (b'{\n"role": 7}', ":2: role must be a string"),
        (b'{"limits": {"concurrency": NaN}}', "limits.concurrency must be a positive integer"),
        (b'{"agent": "python3 x.py"}', "agent must be an argv array"),
        (
            b'{\n"back_edges": ["codr"]}',
            ":2: unknown workspace codr in back_edges; did you mean coder?",
        ),
        (b'{"role": "x"\n "name": "y"}', ":2:2: invalid JSONC"),
        (b"[]", "must be an object"),
        ('{"role": "é"}'.encode("latin-1"), "save the file as UTF-8"),
        ('{"role": "x"}'.encode("utf-16"), "save the file as UTF-8"),
        pytest.param(b'{"role":' + b"[" * 100_000, "exceeds 16 levels", id="deep"),
        pytest.param(b" " * 2**21, "exceeds 1 MiB", id="large"),
    ],
)
def test_template_error_names_file_line_and_key(swarm, text, expected_error):
    swarm.write_template("coder")
    swarm.write(TEMPLATE, text)
    error_text = swarm.run_cli_expecting_error("workspace", "sync")
    assert TEMPLATE in error_text
    assert expected_error in error_text
    assert not (swarm.root / ".ws").exists()


def test_template_accepts_bom_crlf_comments_and_trailing_commas(swarm):
    swarm.write(TEMPLATE, '\ufeff// a: b\r\n{/* { */\r\n"role": "写 // 代码",\r\n}\r\n')
    assert get_settings(swarm, "a")["role"] == "写 // 代码"


def test_unedited_overlay_follows_template(swarm):
    swarm.write_template("a", role="first")
    assert sync_workspaces(swarm)["created"] == [".", "a"]
    swarm.write_template("a", role="second")
    assert sync_workspaces(swarm)["created"] == []
    assert '"second"' in (swarm.root / OVERLAY).read_text()


@pytest.mark.slow
def test_edited_overlay_is_kept_and_overrides_only_changed_values(swarm):
    swarm.write_template("a", role="first", model={"model": "m", "effort": "low"})
    sync_workspaces(swarm)
    edited = (swarm.root / OVERLAY).read_text().replace('"low"', '"high" // mine')
    swarm.write(OVERLAY, edited)
    swarm.write_template("a", role="second", model={"model": "n", "effort": "off"})
    sync_workspaces(swarm)
    assert (swarm.root / OVERLAY).read_text() == edited
    assert get_settings(swarm, "a")["role"] == "second"
    assert get_settings(swarm, "a")["model"] == {"model": "n", "effort": "high"}


def test_fifo_links_are_updated_when_children_are_added_and_removed(swarm):
    def assert_links(links):
        for sender in (".", "a"):
            for link, owner in links.items():
                fifo = swarm.get_workspace_directory(owner) / ".onlyne/channels/loopback/in"
                assert (swarm.get_workspace_directory(sender) / "onlyne_in" / link).samefile(fifo)
                assert stat.S_ISFIFO(fifo.stat().st_mode)

    swarm.write_template("a")
    sync_workspaces(swarm)
    assert_links({"a": "a", "_root": "."})
    swarm.write_template("a/b")
    sync_workspaces(swarm)
    assert_links({"a/_self": "a", "a/b": "a/b"})
    shutil.rmtree(swarm.root / ".agents/.schedule/a/b")
    assert sync_workspaces(swarm)["orphans"] == ["a/b"]
    assert_links({"a": "a"})


def test_orphans_and_dangling_links_are_reported_and_not_deleted(swarm):
    for path in ("a", "old", "gone"):
        swarm.write_template(path)
    sync_workspaces(swarm)
    for directory in (".agents/.schedule/old", ".agents/.schedule/gone", ".ws/gone"):
        shutil.rmtree(swarm.root / directory)
    swarm.start()
    assert "1 orphans, 1 dangling links\norphan-instance: old\ndangling-link: gone" in swarm.printed
    assert swarm.call("status")["orphans"] == ["old"]
    assert swarm.get_workspace_directory("old").is_dir()
    assert (swarm.root / "onlyne_in/gone").is_symlink()


def test_sync_preserves_comments_in_config_file(swarm):
    swarm.write_template("a")
    config = swarm.write(".onlyne/config.toml", '# mine\n[logging]\nlevel = "debug"\n')
    sync_workspaces(swarm)
    assert config.read_text().startswith('# mine\n[logging]\nlevel = "debug"\n')
    assert "[swarm]\nenabled = true" in config.read_text()


def test_misspelled_setting_is_rejected(swarm):
    swarm.write_template("a")
    swarm.write(".onlyne/config.toml", "[swarm]\nworker = 2\n")
    assert "did you mean workers?" in swarm.run_cli_expecting_error("run")


def test_generated_files_are_private_and_ignored_by_git(swarm):
    swarm.write_template("a", ["true"])
    subprocess.run(["git", "init", "-q"], cwd=swarm.root, env=swarm.env, check=True)
    swarm.start().run_task("a")
    git_status = subprocess.check_output(["git", "status", "-s"], cwd=swarm.root, env=swarm.env)
    assert git_status == b"?? .agents/\n"
    for directory in (".onlyne", ".ws", "onlyne_in"):
        for path in [swarm.root / directory, *(swarm.root / directory).rglob("*")]:
            assert path.is_symlink() or not os.lstat(path).st_mode & 0o077, path


def list_template_alerts(swarm):
    return [row["message"] for row in swarm.call("status")["alerts"] if row["kind"] == "template"]


def test_edit_of_a_template_its_parent_or_its_overlay_applies_to_the_next_hop(swarm):
    swarm.write_template(".", build_shell_argv("echo one"))
    swarm.write_template("a")
    assert swarm.start().run_task("a")["result"] == "one\n"
    swarm.write_template(".", build_shell_argv("echo two"))
    swarm.write_fifo("a", build_message("x"))
    wait_until(lambda: len(swarm.read_ledger_file()) == 2)
    assert swarm.read_ledger_file()[-1]["out_head"].strip() == "two"

    overlay = json.loads((swarm.root / OVERLAY).read_text())
    swarm.write(OVERLAY, json.dumps(overlay | {"agent": ["echo", "three"]}))
    assert swarm.run_task("a")["result"] == "three\n"
    (swarm.root / OVERLAY).unlink()
    assert swarm.run_task("a")["result"] == "two\n"
    swarm.write_template("a/new", ["echo", "four"])
    assert swarm.run_task("a/new")["result"] == "four\n"


@pytest.mark.slow
def test_invalid_edit_raises_an_alert_until_it_is_fixed(swarm):
    swarm.write_template("a", ["echo", "one"])
    swarm.start().write_template("b", agnet="x")
    assert "did you mean agent?" in swarm.wait_for_alert("template")["message"]
    assert "did you mean agent?" in swarm.run_cli_expecting_error("submit", "--to", "b", "x")
    swarm.write_template("a", ["echo", "two"])
    assert swarm.run_task("a")["result"] == "one\n"
    swarm.write_template("b", ["true"])
    assert swarm.run_task("a")["result"] == "two\n"
    assert list_template_alerts(swarm) == []


def test_deleted_template_keeps_its_last_version_and_blocks_no_other_edit(swarm):
    for path in ("a", "b"):
        swarm.write_template(path, ["echo", "one"])
    swarm.start()
    shutil.rmtree(swarm.root / ".agents/.schedule/a")
    swarm.write_template("b", ["echo", "two"])
    assert [swarm.run_task(path)["result"] for path in ("b", "a")] == ["two\n", "one\n"]
    [alert] = list_template_alerts(swarm)
    assert f"{TEMPLATE} was deleted" in alert
    swarm.write_template("a", ["echo", "three"])
    assert swarm.run_task("a")["result"] == "three\n"
    assert list_template_alerts(swarm) == []


@pytest.mark.slow
def test_edited_overlay_survives_the_deletion_of_its_instance(swarm):
    swarm.write_template("a", ["echo", "template"])
    swarm.start().write(OVERLAY, '{"agent": ["echo", "overlay"]}')
    assert swarm.run_task("a")["result"] == "overlay\n"
    (swarm.root / ".ws").rename(swarm.base / "deleted")
    wait_until((swarm.root / OVERLAY).exists)
    assert get_settings(swarm, "a")["agent"] == ["echo", "overlay"]


values = st.sampled_from("abc")
layers = st.fixed_dictionaries(
    {},
    optional={
        "role": values,
        "model": st.dictionaries(values, values, min_size=1),
        "back_edges": st.lists(values, min_size=1, unique=True).map(sorted),
        "agent_args": st.lists(values),
    },
)


@given(layers, layers, layers)
@pytest.mark.slow
def test_merge_is_associative(top, middle, bottom):
    assert merge_layers(merge_layers(top, middle), bottom) == merge_layers(
        top, merge_layers(middle, bottom)
    )


@given(layers, layers)
def test_merging_overlay_diff_equals_merging_overlay(base, edited):
    assert merge_layers(base, diff_layers(base, edited)) == merge_layers(base, edited)
    assert diff_layers(base, base) == {}


def test_overlay_that_is_deleted_with_its_directory_keeps_its_edits(swarm):
    swarm.write_template("a", ["cat"])
    sync_workspaces(swarm)
    overlay = swarm.write(".ws/a/.onlyne/swarm.workspace.jsonc", '{"role": "mine"}')
    watcher = TemplateWatcher(Tree(Root(str(swarm.root))))
    shutil.rmtree(overlay.parent)
    overlay.parent.mkdir()  # as the restoration of the ledger does in the root
    assert not watcher.detect_edits(["a"])


@pytest.mark.slow
def test_edited_swarm_setting_raises_an_alert_until_it_is_in_effect(swarm):
    def list_messages():
        return [alert["message"] for alert in swarm.call("status")["alerts"]]

    swarm.write_template("a", ["cat"])
    swarm.start("--workers", "2")
    swarm.write(".onlyne/config.toml", "[swarm]\nworkers = 1\ndaily_budget = { tokens = 5 }\n")
    message = swarm.wait_for_alert("config")["message"]
    assert message.startswith("daily_budget changed in .onlyne/config.toml; restart")
    swarm.write(".onlyne/config.toml", "workers = 1\n")
    wait_until(lambda: any("outside any table" in message for message in list_messages()))
    swarm.write(".onlyne/config.toml", "[swarm]\n")
    wait_until(lambda: not list_messages())
    swarm.write(".onlyne/config.toml", "[swarm]\nmin_free_mb = 1\n")
    swarm.wait_for_alert("config")
    swarm.stop()
    swarm.start()
    assert list_messages() == []


@pytest.mark.slow
def test_tasks_submitted_during_a_long_reload_use_the_edited_template(swarm):
    swarm.write_template(".", ["echo", "old"])
    for index in range(150):
        swarm.write_template(f"w{index}")
    swarm.start().write_template(".", ["echo", "new"])
    with ThreadPoolExecutor() as executor:
        tasks = list(executor.map(swarm.run_task, ["w0", "w75", "w99"]))
    assert [task["result"] for task in tasks] == ["new\n"] * 3


def test_each_edit_in_place_is_detected_however_soon_it_follows(tmp_path):
    path = tmp_path / "template"
    tracker = ChangeTracker()
    for index in range(200):
        path.write_text(str(index % 10))
        assert tracker.has_changed(str(path))
    wait_until(lambda: not tracker.has_changed(str(path)))
    path.unlink()
    assert [tracker.has_changed(str(path)) for _ in range(2)] == [True, False]
    assert tracker.is_missing(str(path))


def test_large_swarm_restores_a_deleted_config(swarm):
    for index in range(25):
        swarm.write_template(f"w{index:02}", ["true"])
    swarm.start("--ready-timeout", "0.2s")  # this also shortens the maintenance interval
    path = swarm.root / ".ws/w24/.onlyne/config.toml"
    content = path.read_bytes()
    path.unlink()
    wait_until(lambda: path.exists() and path.read_bytes() == content)


@pytest.mark.slow
def test_first_sandbox_can_be_added_to_a_running_swarm(swarm):
    swarm.commit_files({"file": "old\n"})
    argv = build_shell_argv("echo new >file")
    swarm.write_template("a", argv)
    swarm.start().write_template("a", argv, sandbox={"verify": ["grep", "new", "file"]})
    task = swarm.run_task("a")
    assert task["verification"]["status"] == "passed"
    assert "+new" in swarm.run_cli("diff", task["task_id"]).stdout


def test_repaired_config_unblocks_a_template_edit(swarm):
    swarm.write_template("a", ["echo", "old"])
    swarm.start()
    path = swarm.root / ".ws/a/.onlyne/config.toml"
    content = path.read_text()
    path.write_text(f"{content}[invalid")
    swarm.write_template("a", ["echo", "new"])
    assert swarm.run_task("a")["result"] == "old\n"
    path.write_text(content)
    assert swarm.run_task("a")["result"] == "new\n"
    assert swarm.call("status")["alerts"] == []


def test_repaired_config_stores_an_earlier_toggle(swarm):
    swarm.write_template("a", ["true"])
    swarm.start("--ready-timeout", "0.2s")
    path = swarm.root / ".ws/a/.onlyne/config.toml"
    content = path.read_text()
    path.write_text(f"{content}[invalid")
    assert "not valid TOML" in swarm.run_cli_expecting_error("toggle", "a", "off")
    path.write_text(content)
    wait_until(lambda: "[swarm]\nenabled = false" in path.read_text())
    assert swarm.call("status")["alerts"] == []
